//! The traits, errors, buffers and streams that gpu-headroom is built on.
//!
//! There are two layers. The raw one is what a backend or an allocator implements: [`device`],
//! [`pool`], [`classify`], [`policy`] and [`registry`]. It trusts its caller and barely validates.
//! The safe one ([`Context`], [`Stream`], [`Buffer`], [`Pinned`], [`Graph`]) checks once for every
//! backend, and guarantees that safe code cannot make the device touch memory after it was freed:
//!
//! - A buffer remembers the streams that used it, and the pool holds it back until they are done.
//! - An operation orders itself after conflicting uses of its buffers on other streams.
//! - A [`Transfer`] owns its host memory, so dropping or forgetting it is harmless.
//! - A graph keeps alive every buffer that it touches.

pub mod classify;
pub mod device;
pub mod observe;
pub mod policy;
pub mod pool;
pub mod registry;

mod allocation;
mod buffer;
mod context;
mod error;
mod event;
mod graph;
mod pinned;
mod size;
mod stream;
mod transfer;

pub use async_trait::async_trait;
pub use bytemuck::Pod;

pub use buffer::{Buffer, Slice, SliceMut};
pub use classify::ErrorClassifier;
pub use context::{Context, PeakScope, PressureCallback, WeakContext};
pub use device::Device;
pub use error::{DriverCode, Error, ErrorKind, Result, Shortfall};
pub use event::Event;
pub use graph::{Graph, Repeatable};
pub use pinned::Pinned;
pub use policy::BatchPolicy;
pub use pool::MemoryPool;
pub use size::{display_size, parse_size};
pub use stream::{Stream, Submission};
pub use transfer::Transfer;
