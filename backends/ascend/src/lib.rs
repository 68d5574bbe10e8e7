//! The Huawei Ascend backend. It builds with no SDK, and loads CANN's runtime (ACL) at run time.
//!
//! Buffers and streams are `gpu-core`'s. To run one of CANN's `aclnn` operators on them, load it as
//! an [`Operator`] and [`lend`] them to it as [`Tensor`]s:
//!
//! ```no_run
//! use gpu_core::{Buffer, Result, Stream};
//! use gpu_headroom_ascend::{self as ascend, Operator, RawPlan, RawTensor, Tensor};
//!
//! /// `aclnnAbsGetWorkspaceSize`.
//! type PlanAbs = unsafe extern "C" fn(RawTensor, RawTensor, *mut u64, *mut RawPlan) -> i32;
//!
//! fn abs(x: &Buffer<f32>, stream: &Stream) -> Result<Buffer<f32>> {
//!     // SAFETY: that is the function's type.
//!     let abs = unsafe { Operator::<PlanAbs>::load("aclnnAbs") }?;
//!     let (mut y, shape) = (stream.alloc(x.len())?, [x.len()]);
//!     ascend::lend(stream, |lender| {
//!         let (x, y) = (Tensor::read(lender, x, &shape)?, Tensor::write(lender, &mut y, &shape)?);
//!         // SAFETY: the operator reads `x` and writes `y`.
//!         unsafe { abs.run(lender, |plan, bytes, out| plan(x.raw(), y.raw(), bytes, out)) }
//!     })?;
//!     Ok(y)
//! }
//! ```

mod capture;
mod context;
mod device;
mod libraries;
mod operator;
mod paging;
mod probe;
mod runtime;
mod staging;
mod status;
mod tensor;

use gpu_headroom_driver::{Vendor, VendorBackend};

pub use gpu_headroom_driver::{Lender, Loan, LoanMut};

pub use device::AscendDevice;
pub use operator::{Operator, RawPlan, lend};
pub use status::error;
pub use tensor::{Element, RawTensor, Tensor};

const NAME: &str = "ascend";
const VENDOR: Vendor =
    Vendor::new(NAME, "the Ascend runtime", ascend_sys::ACL_ERROR_RT_NO_DEVICE as i64);

gpu_core::register_backend!(VendorBackend {
    name: NAME,
    priority: Some(100),
    probe: probe::devices,
    open: AscendDevice::open,
    kind_of: |status| status::STATUSES.kind_of(status),
    rules: include_str!("rules.toml"),
});
