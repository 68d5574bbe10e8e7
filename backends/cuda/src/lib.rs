//! The NVIDIA backend. It builds with no toolkit, and loads the driver (11.4 or later) at run time.
//!
//! Buffers and streams are `gpu-core`'s. To run kernels or cuBLAS on them, [`lend`] them to
//! [`cudarc`]:
//!
//! ```no_run
//! use gpu_core::{Buffer, Result, Stream};
//! use gpu_headroom_cuda as cuda;
//! use cuda::cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg};
//!
//! fn square(kernel: &CudaFunction, x: &Buffer<f32>, stream: &Stream) -> Result<Buffer<f32>> {
//!     let (mut y, n) = (stream.alloc(x.len())?, x.len() as u32);
//!     cuda::lend(stream, |lender| {
//!         let (x, mut y) = (lender.read(x)?, lender.write(&mut y)?);
//!         let mut launch = lender.stream().launch_builder(kernel);
//!         launch.arg(&x).arg(&mut y).arg(&n);
//!         // SAFETY: the kernel takes these arguments, and stays within `n` elements.
//!         unsafe { launch.launch(LaunchConfig::for_num_elems(n)) }.map_err(cuda::error)
//!     })?;
//!     Ok(y)
//! }
//! ```

mod api;
mod binding;
mod blas;
mod capture;
mod device;
mod driver;
mod lend;
mod paging;
mod probe;
mod status;

use gpu_headroom_driver::{Vendor, VendorBackend};

pub use cudarc;

pub use device::CudaDevice;
pub use driver::load_driver;
pub use lend::{Lender, Loan, LoanMut, adopt_stream, lend};
pub use probe::graph_support;
pub use status::{CudarcError, error};

const NAME: &str = "cuda";
const VENDOR: Vendor = Vendor::new(NAME, "the NVIDIA driver", api::CUDA_ERROR_NO_DEVICE as i64);

gpu_core::register_backend!(VendorBackend {
    name: NAME,
    priority: Some(100),
    probe: probe::devices,
    open: CudaDevice::open,
    kind_of: |status| status::STATUSES.kind_of(status),
    rules: include_str!("rules.toml"),
});
