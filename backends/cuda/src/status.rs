//! What the driver's statuses mean, and errors made from them.

use std::ffi::{CStr, c_char};

use cudarc::cublas::result::CublasError;
use cudarc::cublas::sys::cublasStatus_t;
use cudarc::driver::DriverError;
use gpu_core::{DriverCode, Error, ErrorKind};
use gpu_headroom_driver::{Statuses, statuses};

use crate::NAME;
use crate::api::{Api, CUresult};
use crate::driver::Driver;

/// The statuses that a caller can act on. CI checks each against the header. Among the rest, 701
/// sounds like lack of memory but is a kernel's use of registers.
pub(crate) const STATUSES: Statuses = statuses! {
    OutOfMemory: CUDA_ERROR_OUT_OF_MEMORY = 2;
    // The header calls these sticky, but for the last four, after which the context is gone or its
    // memory cannot be trusted.
    DeviceLost:
        CUDA_ERROR_CONTAINED = 226,
        CUDA_ERROR_ILLEGAL_ADDRESS = 700,
        CUDA_ERROR_LAUNCH_TIMEOUT = 702,
        CUDA_ERROR_ASSERT = 710,
        CUDA_ERROR_HARDWARE_STACK_ERROR = 714,
        CUDA_ERROR_ILLEGAL_INSTRUCTION = 715,
        CUDA_ERROR_MISALIGNED_ADDRESS = 716,
        CUDA_ERROR_INVALID_ADDRESS_SPACE = 717,
        CUDA_ERROR_INVALID_PC = 718,
        CUDA_ERROR_LAUNCH_FAILED = 719,
        CUDA_ERROR_TENSOR_MEMORY_LEAK = 721,
        CUDA_ERROR_MPS_CLIENT_TERMINATED = 810,
        CUDA_ERROR_EXTERNAL_DEVICE = 911,
        CUDA_ERROR_DEINITIALIZED = 4,
        CUDA_ERROR_ECC_UNCORRECTABLE = 214,
        CUDA_ERROR_NVLINK_UNCORRECTABLE = 220,
        CUDA_ERROR_CONTEXT_IS_DESTROYED = 709;
    Unsupported:
        CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER = 36,
        CUDA_ERROR_NO_BINARY_FOR_GPU = 209,
        CUDA_ERROR_UNSUPPORTED_LIMIT = 215,
        CUDA_ERROR_PEER_ACCESS_UNSUPPORTED = 217,
        CUDA_ERROR_JIT_COMPILER_NOT_FOUND = 221,
        CUDA_ERROR_UNSUPPORTED_PTX_VERSION = 222,
        CUDA_ERROR_JIT_COMPILATION_DISABLED = 223,
        CUDA_ERROR_UNSUPPORTED_EXEC_AFFINITY = 224,
        CUDA_ERROR_UNSUPPORTED_DEVSIDE_SYNC = 225,
        CUDA_ERROR_NOT_SUPPORTED = 801,
        CUDA_ERROR_CDP_NOT_SUPPORTED = 811;
    Unavailable:
        CUDA_ERROR_STUB_LIBRARY = 34,
        CUDA_ERROR_DEVICE_UNAVAILABLE = 46,
        CUDA_ERROR_NO_DEVICE = 100,
        CUDA_ERROR_DEVICE_NOT_LICENSED = 102,
        CUDA_ERROR_SYSTEM_NOT_READY = 802,
        CUDA_ERROR_SYSTEM_DRIVER_MISMATCH = 803,
        CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE = 804;
    InvalidInput:
        CUDA_ERROR_INVALID_VALUE = 1,
        CUDA_ERROR_INVALID_DEVICE = 101,
        CUDA_ERROR_INVALID_HANDLE = 400;
};

/// The error for a call that returned `code`, in the driver's words where there is one to ask.
#[cold]
pub(crate) fn failure(api: Option<&Api>, function: &str, code: CUresult) -> Error {
    let words =
        api.and_then(|api| ask(api.cuGetErrorName, code).zip(ask(api.cuGetErrorString, code)));
    let message = match words {
        Some((name, text)) => format!("{function} failed with {name} ({code}): {text}"),
        None => format!("{function} failed with CUDA error {code}"),
    };
    Error::new(STATUSES.kind_of(code.into()), message).with_code(DriverCode::new(NAME, code.into()))
}

type Describe = unsafe extern "system" fn(CUresult, *mut *const c_char) -> CUresult;

fn ask(describe: Describe, code: CUresult) -> Option<String> {
    let mut text = std::ptr::null();
    // SAFETY: both such calls take any status at any time, and give a static C string or null.
    unsafe {
        let is_known = describe(code, &mut text) == 0 && !text.is_null();
        is_known.then(|| CStr::from_ptr(text).to_string_lossy().into())
    }
}

/// Turns one of cudarc's errors into ours, so that the retry loop can tell lack of memory from a
/// lost device or a bug: `.map_err(cuda::error)`.
pub fn error(error: impl CudarcError) -> Error {
    error.convert()
}

/// The errors that [`error`] takes: cudarc's `DriverError` and `CublasError`.
pub trait CudarcError: sealed::Convert {}

impl CudarcError for DriverError {}
impl CudarcError for CublasError {}

mod sealed {
    pub trait Convert {
        fn convert(self) -> gpu_core::Error;
    }
}

// The original is not kept as the source, since formatting it panics where there is no driver.
impl sealed::Convert for DriverError {
    fn convert(self) -> Error {
        failure(Driver::get().ok().map(|driver| &driver.api), "a CUDA call", self.0 as CUresult)
    }
}

impl sealed::Convert for CublasError {
    fn convert(self) -> Error {
        let kind = match self.0 {
            cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED => ErrorKind::OutOfMemory,
            cublasStatus_t::CUBLAS_STATUS_INVALID_VALUE => ErrorKind::InvalidInput,
            cublasStatus_t::CUBLAS_STATUS_ARCH_MISMATCH
            | cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED => ErrorKind::Unsupported,
            _ => ErrorKind::Other,
        };
        Error::new(kind, format!("a cuBLAS call failed with {:?}", self.0))
    }
}
