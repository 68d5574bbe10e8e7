//! The traits, errors, buffers and streams that gpu-headroom is built on.
//!
//! There are two layers. The raw one is what a backend or an allocator implements: [`device`],
//! [`pool`], [`timeline`], [`classify`], [`policy`] and [`registry`]. It trusts its caller and barely validates.
//! The safe one ([`Context`], [`Stream`], [`Buffer`], [`Pinned`], [`Graph`]) checks once for every
//! backend, and guarantees that safe code cannot make the device touch memory after it was freed:
//!
//! - A buffer remembers the streams that used it, and the pool holds it back until they are done.
//! - An operation waits for the conflicting uses of its buffers on other streams, and no more.
//! - A [`Transfer`] owns its host memory, so dropping or forgetting it is harmless.
//! - A graph keeps alive every buffer that it touches, and counts as writing those that it made.

pub mod classify;
pub mod device;
pub mod observe;
pub mod policy;
pub mod pool;
pub mod registry;
pub mod timeline;

mod allocation;
mod buffer;
mod context;
mod error;
mod event;
mod fork;
mod graph;
mod pinned;
mod pressure;
mod raw_buffer;
mod repeatable;
mod size;
mod stream;
mod submission;
mod sync;
mod transfer;
mod users;

pub use async_trait::async_trait;
pub use bytemuck::Pod;

pub use buffer::{Buffer, Slice, SliceMut};
pub use classify::ErrorClassifier;
pub use context::{Context, PeakScope, WeakContext};
pub use device::Device;
pub use error::{DriverCode, Error, ErrorKind, Result, Shortfall};
pub use event::Event;
pub use graph::Graph;
pub use pinned::Pinned;
pub use policy::BatchPolicy;
pub use pool::MemoryPool;
pub use pressure::PressureCallback;
pub use raw_buffer::RawBuffer;
pub use repeatable::{Arguments, Repeatable};
pub use size::{display_size, parse_size};
pub use stream::Stream;
pub use submission::Submission;
pub use transfer::Transfer;
