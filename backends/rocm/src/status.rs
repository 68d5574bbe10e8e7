//! What the runtime's statuses mean, and errors made from them.

use gpu_core::{DriverCode, Error, Result};
use gpu_headroom_driver::{Statuses, Version, statuses};

use crate::NAME;
use crate::api::Api;
use crate::runtime::Runtime;
use crate::types::*;

/// From here on the thread's last error is a real one, which may be another library's.
const FIRST_WITHOUT_STORED_NOT_READY: Version = Version(7, 0);

/// The statuses that a caller can act on. CI checks each name against the header and the runtime.
pub(crate) const STATUSES: Statuses = statuses! {
    OutOfMemory: hipErrorOutOfMemory;
    // A launch of more than 2^32 threads along one axis, among other bad shapes.
    TooLarge: hipErrorInvalidConfiguration;
    // Unlike CUDA, HIP says that the context is destroyed when it means a stale stream handle.
    DeviceLost:
        hipErrorDeinitialized,
        hipErrorECCNotCorrectable,
        hipErrorIllegalAddress,
        hipErrorLaunchTimeOut,
        hipErrorAssert,
        hipErrorLaunchFailure;
    Unsupported:
        hipErrorInvalidDeviceFunction,
        hipErrorNoBinaryForGpu,
        hipErrorUnsupportedLimit,
        hipErrorPeerAccessUnsupported,
        hipErrorSharedObjectInitFailed,
        hipErrorNotSupported;
    Unavailable: hipErrorInsufficientDriver, hipErrorNoDevice;
    InvalidInput:
        hipErrorInvalidValue,
        hipErrorInvalidDevice,
        hipErrorInvalidImage,
        hipErrorInvalidHandle,
        hipErrorNotFound,
        hipErrorContextIsDestroyed;
};

/// The error for a `hipError_t` that `function` returned to the caller's own code, so that the
/// retry loop can tell lack of memory from a lost device or a bug.
#[cold]
pub fn error(function: &str, status: i32) -> Error {
    let message = match Runtime::get().map(|runtime| runtime.words(status)) {
        Ok([name, text]) => format!("{function} failed with {name} ({status}): {text}"),
        Err(_) => format!("{function} failed with HIP error {status}"),
    };
    Error::new(STATUSES.kind_of(status.into()), message)
        .with_code(DriverCode::new(NAME, status.into()))
}

#[inline]
pub(crate) fn check(api: &Api, function: &str, status: hipError_t) -> Result<()> {
    if status == hipSuccess {
        return Ok(());
    }
    forget_last_error(api);
    Err(error(function, status))
}

/// As [`check`] for a query, whose answer is its status.
#[inline]
pub(crate) fn is_ready(api: &Api, function: &str, status: hipError_t) -> Result<bool> {
    if status == hipErrorNotReady {
        if Runtime::get()?.version < FIRST_WITHOUT_STORED_NOT_READY {
            forget_last_error(api);
        }
        return Ok(false);
    }
    check(api, function, status).map(|()| true)
}

/// Other libraries check their launches with `hipGetLastError`, and would find our failure there.
fn forget_last_error(api: &Api) {
    // SAFETY: the call takes nothing.
    unsafe { (api.hipGetLastError)() };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs AMD's libamdhip64; .ci/vendors runs it"]
    fn the_real_hip_runtime_has_every_symbol_and_error_name() {
        let runtime = Runtime::get().unwrap();
        assert_eq!(runtime.kind, gpu_core::device::DriverKind::Hardware);
        for &(code, name, _) in STATUSES.0 {
            assert_eq!(runtime.words(code as _)[0], name);
        }
        assert_eq!(runtime.words(hipErrorNotReady)[0], "hipErrorNotReady");

        if let Err(reason) = crate::probe::devices() {
            assert!(reason.to_string().starts_with("the HIP runtime sees no device"), "{reason}");
        }
    }
}
