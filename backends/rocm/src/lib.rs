//! The AMD backend. It builds with no SDK, and loads the HIP runtime (6 or 7) at run time.
//!
//! Buffers and streams are `gpu-core`'s. To run a kernel on them, load its code object as a
//! [`Module`] and [`lend`] them to it:
//!
//! ```no_run
//! use gpu_core::{Buffer, Result, Stream};
//! use gpu_headroom_rocm::{self as rocm, Kernel, Launch};
//!
//! fn square(kernel: &Kernel, x: &Buffer<f32>, stream: &Stream) -> Result<Buffer<f32>> {
//!     let (mut y, n) = (stream.alloc(x.len())?, x.len() as u32);
//!     rocm::lend(stream, |lender| {
//!         let (x, y) = (lender.read(x)?, lender.write(&mut y)?);
//!         let launch = Launch::new([n.div_ceil(256), 1, 1], [256, 1, 1]);
//!         // SAFETY: the kernel takes these arguments, and stays within `n` elements.
//!         unsafe { kernel.launch(lender, launch, &[&x, &y, &n]) }
//!     })?;
//!     Ok(y)
//! }
//! ```

mod api;
mod capture;
mod device;
mod kernel;
mod paging;
mod probe;
mod runtime;
mod self_test;
mod status;
mod types;

use gpu_headroom_driver::{Vendor, VendorBackend};

pub use gpu_headroom_driver::{Argument, Launch, Lender, Loan, LoanMut};

pub use device::RocmDevice;
pub use kernel::{Kernel, Module, lend};
pub use status::error;

/// What `gpu-headroom-rocm-linked` needs. It may change in any release.
#[doc(hidden)]
pub mod linking {
    pub use crate::runtime::Linked;
    pub use crate::types::*;
}

const NAME: &str = "rocm";
const VENDOR: Vendor = Vendor::new(NAME, "the HIP runtime", types::hipErrorNoDevice as i64);

gpu_core::register_backend!(VendorBackend {
    name: NAME,
    priority: Some(100),
    probe: probe::devices,
    open: RocmDevice::open,
    kind_of: |status| status::STATUSES.kind_of(status),
    rules: include_str!("rules.toml"),
});
