//! What the driver's statuses mean, and errors made from them.

use std::ffi::{CStr, c_char};

use cudarc::cublas::result::CublasError;
use cudarc::cublas::sys::cublasStatus_t;
use cudarc::driver::DriverError;
use gpu_core::{DriverCode, Error, ErrorKind};

use crate::NAME;
use crate::api::{Api, CUresult};
use crate::driver::Driver;

/// The kind of a `CUresult`. Each name follows `CUDA_ERROR_`, and CI checks it against the header.
pub(crate) fn kind_of(code: i64) -> ErrorKind {
    match code {
        2 => ErrorKind::OutOfMemory, // OUT_OF_MEMORY

        // The header calls these sticky: the process must restart before it can use CUDA again.
        226 // CONTAINED
        | 700 // ILLEGAL_ADDRESS
        | 702 // LAUNCH_TIMEOUT
        | 710 // ASSERT
        | 714 // HARDWARE_STACK_ERROR
        | 715 // ILLEGAL_INSTRUCTION
        | 716 // MISALIGNED_ADDRESS
        | 717 // INVALID_ADDRESS_SPACE
        | 718 // INVALID_PC
        | 719 // LAUNCH_FAILED
        | 721 // TENSOR_MEMORY_LEAK
        | 810 // MPS_CLIENT_TERMINATED
        | 911 // EXTERNAL_DEVICE
        // After these the context is gone, or its memory cannot be trusted.
        | 4 // DEINITIALIZED
        | 214 // ECC_UNCORRECTABLE
        | 709 => ErrorKind::DeviceLost, // CONTEXT_IS_DESTROYED

        36 // CALL_REQUIRES_NEWER_DRIVER
        | 209 // NO_BINARY_FOR_GPU
        | 215 // UNSUPPORTED_LIMIT
        | 217 // PEER_ACCESS_UNSUPPORTED
        | 221 // JIT_COMPILER_NOT_FOUND
        | 222 // UNSUPPORTED_PTX_VERSION
        | 223 // JIT_COMPILATION_DISABLED
        | 224 // UNSUPPORTED_EXEC_AFFINITY
        | 225 // UNSUPPORTED_DEVSIDE_SYNC
        | 801 // NOT_SUPPORTED
        | 811 => ErrorKind::Unsupported, // CDP_NOT_SUPPORTED

        34 // STUB_LIBRARY
        | 46 // DEVICE_UNAVAILABLE
        | 100 // NO_DEVICE
        | 102 // DEVICE_NOT_LICENSED
        | 802 // SYSTEM_NOT_READY
        | 803 // SYSTEM_DRIVER_MISMATCH
        | 804 => ErrorKind::Unavailable, // COMPAT_NOT_SUPPORTED_ON_DEVICE

        1 // INVALID_VALUE
        | 101 // INVALID_DEVICE
        | 400 => ErrorKind::InvalidInput, // INVALID_HANDLE

        // Among the rest, 701 sounds like lack of memory but is a kernel's use of registers.
        _ => ErrorKind::Other,
    }
}

/// The error for a call that returned `code`, in the driver's words where there is one to ask.
#[cold]
pub(crate) fn failure(api: Option<&Api>, function: &str, code: CUresult) -> Error {
    let words =
        api.and_then(|api| ask(api.cuGetErrorName, code).zip(ask(api.cuGetErrorString, code)));
    let message = match words {
        Some((name, text)) => format!("{function} failed with {name} ({code}): {text}"),
        None => format!("{function} failed with CUDA error {code}"),
    };
    Error::new(kind_of(code.into()), message).with_code(DriverCode::new(NAME, code.into()))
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
