//! The OpenCL backend, for any device with shared virtual memory, such as Intel's GPUs. It builds
//! with no SDK, and loads the OpenCL loader at run time.
//!
//! Buffers and streams are `gpu-core`'s. To run a kernel on them, build its [`Program`] and
//! [`lend`] them to it:
//!
//! ```no_run
//! use gpu_core::{Buffer, Result, Stream};
//! use gpu_headroom_opencl::{self as opencl, Kernel, Launch};
//!
//! fn square(kernel: &Kernel, x: &Buffer<f32>, stream: &Stream) -> Result<Buffer<f32>> {
//!     let (mut y, n) = (stream.alloc(x.len())?, x.len() as u32);
//!     opencl::lend(stream, |lender| {
//!         let (x, y) = (lender.read(x)?, lender.write(&mut y)?);
//!         let launch = Launch::new([n.div_ceil(256), 1, 1], [256, 1, 1]);
//!         // SAFETY: the kernel takes these arguments, and stays within `n` elements.
//!         unsafe { kernel.launch(lender, launch, &[&x, &y, &n]) }
//!     })?;
//!     Ok(y)
//! }
//! ```

mod api;
mod device;
mod kernel;
mod probe;
mod status;

use gpu_headroom_driver::{Vendor, VendorBackend};

pub use gpu_headroom_driver::{Argument, Launch, Lender, Loan, LoanMut};

pub use device::OpenClDevice;
pub use kernel::{Kernel, Program, lend};
pub use status::error;

const NAME: &str = "opencl";
const VENDOR: Vendor = Vendor::new(NAME, "the OpenCL loader", api::NO_PLATFORM as i64);

gpu_core::register_backend!(VendorBackend {
    name: NAME,
    // A vendor's own backend has paging and graphs, so it comes first.
    priority: Some(50),
    probe: probe::devices,
    open: OpenClDevice::open,
    kind_of: |status| status::STATUSES.kind_of(status),
    rules: include_str!("rules.toml"),
});
