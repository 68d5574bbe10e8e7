//! The wording of the failures that every vendor has.

use std::ffi::c_void;
use std::fmt::Display;
use std::ptr::NonNull;

use gpu_core::device::DeviceInfo;
use gpu_core::{Error, ErrorKind, Result, display_size};

/// Why a backend has no device on this machine.
pub fn unavailable(reason: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unavailable, reason)
}

/// A driver's error, where the caller knows better than its status what it means.
pub fn explained(error: &Error, kind: ErrorKind, meaning: impl Display) -> Error {
    let explained = Error::new(kind, format!("{meaning}: {error}"));
    error.code().into_iter().fold(explained, Error::with_code)
}

/// What the failure to take `bytes` of a device's memory means.
pub fn memory_refused(error: Error, bytes: u64, device: &DeviceInfo) -> Error {
    // A driver may call an absurd size invalid, not too much.
    let is_absurd = error.kind() == ErrorKind::InvalidInput && bytes > device.total_memory;
    if error.kind() != ErrorKind::OutOfMemory && !is_absurd {
        return error;
    }
    let meaning = format_args!("out of device memory: asked for {}", display_size(bytes));
    explained(&error, ErrorKind::OutOfMemory, meaning)
}

/// The memory from a call that pins `bytes`. When that fails, drivers use a full device's status.
pub fn pinned(outcome: Result<*mut c_void>, bytes: usize) -> Result<NonNull<u8>> {
    let memory = outcome.map_err(|error| match error.kind() {
        // The size is the only argument that can be invalid.
        ErrorKind::OutOfMemory | ErrorKind::InvalidInput => {
            let meaning = format_args!("cannot pin {} of host memory", display_size(bytes as u64));
            explained(&error, ErrorKind::HostOutOfMemory, meaning)
        }
        _ => error,
    })?;
    NonNull::new(memory.cast()).ok_or_else(|| Error::invalid_input("cannot pin zero bytes"))
}

/// Logs the failure of a clean-up step, which has no caller to return it to.
pub fn log_failure(what: &str, result: Result<(), impl Display>) {
    if let Err(error) = result {
        tracing::debug!(%error, "could not {what}");
    }
}
