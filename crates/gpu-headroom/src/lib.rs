//! Batched work that uses the accelerator memory that is there, and survives running out.
//!
//! Open a [`Gpu`], then allocate [`Buffer`]s on its [`Stream`]s:
//!
//! ```
//! let gpu = gpu_headroom::open_best()?;
//! let stream = gpu.stream()?;
//! let values = stream.alloc_from(&[1.0f32, 2.0, 3.0])?;
//! let mut copy = stream.zeros(4)?;
//! stream.copy(&values, copy.slice_mut(1..)?)?;
//! assert_eq!(stream.read(&copy)?, [0.0, 1.0, 2.0, 3.0]);
//! # Ok::<(), gpu_headroom::Error>(())
//! ```
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `host` (default) | The CPU as a device |
//! | `cuda`, `rocm`, `ascend`, `opencl` | That vendor's devices. The driver loads at run time, so no SDK is needed |
//! | `sim` | A simulated device with fault injection, for tests |
//! | `cpp-guard` | Catching C++ exceptions. Needs a C++ compiler |

mod batches;
mod classify;
mod gpu;
mod open;
mod trace;

pub use classify::*;
pub use gpu::Gpu;
pub use gpu_batch as batch;
pub use gpu_core::classify::{Class, Diagnosis, Failure, Verdict};
pub use gpu_core::device::{DeviceInfo, DriverKind, GraphSupport, MemoryInfo, RawStream};
pub use gpu_core::pool::{PoolStats, Sharing};
pub use gpu_core::registry::{Backend, backends};
pub use gpu_core::{
    BatchPolicy, Buffer, Context, Device, DriverCode, Error, ErrorClassifier, ErrorKind, Event,
    Graph, MemoryPool, PeakScope, Pinned, Pod, PressureCallback, Repeatable, Result, Shortfall,
    Slice, SliceMut, Stream, Transfer, display_size, parse_size,
};
pub use gpu_guard as guard;
#[cfg(feature = "ascend")]
pub use gpu_headroom_ascend as ascend;
#[cfg(feature = "cuda")]
pub use gpu_headroom_cuda as cuda;
#[cfg(feature = "host")]
pub use gpu_headroom_host as host;
#[cfg(feature = "opencl")]
pub use gpu_headroom_opencl as opencl;
#[cfg(feature = "rocm")]
pub use gpu_headroom_rocm as rocm;
#[cfg(feature = "sim")]
pub use gpu_headroom_sim as sim;
pub use open::{GpuBuilder, open, open_best};
