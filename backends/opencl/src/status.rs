//! What OpenCL's statuses mean, and errors made from them.

use gpu_core::{DriverCode, Error, Result};
use gpu_headroom_driver::{Statuses, statuses};

use crate::NAME;

/// The statuses that have a name in messages. CI checks each against the header.
///
/// None means a lost device, since OpenCL does not promise that other work stops after a failure.
pub(crate) const STATUSES: Statuses = statuses! {
    OutOfMemory: CL_MEM_OBJECT_ALLOCATION_FAILURE = -4;
    HostOutOfMemory: CL_OUT_OF_HOST_MEMORY = -6;
    TooLarge: CL_INVALID_BUFFER_SIZE = -61, CL_INVALID_GLOBAL_WORK_SIZE = -63;
    Unsupported: CL_COMPILER_NOT_AVAILABLE = -3, CL_INVALID_OPERATION = -59;
    Unavailable: CL_DEVICE_NOT_FOUND = -1, CL_DEVICE_NOT_AVAILABLE = -2;
    InvalidInput:
        CL_BUILD_PROGRAM_FAILURE = -11,
        CL_INVALID_VALUE = -30,
        CL_INVALID_COMMAND_QUEUE = -36,
        CL_INVALID_MEM_OBJECT = -38,
        CL_INVALID_BUILD_OPTIONS = -43,
        CL_INVALID_KERNEL_NAME = -46,
        CL_INVALID_ARG_VALUE = -50,
        CL_INVALID_ARG_SIZE = -51,
        CL_INVALID_KERNEL_ARGS = -52,
        CL_INVALID_WORK_GROUP_SIZE = -54,
        CL_INVALID_WORK_ITEM_SIZE = -55;
    // Drivers give the first for a lack of memory, and for a kernel's fault too.
    Other: CL_OUT_OF_RESOURCES = -5, CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST = -14;
};

/// The error for a `cl_int` that `function` returned to the caller's own code, so that the retry
/// loop can tell lack of memory from a bug.
#[cold]
pub fn error(function: &str, status: i32) -> Error {
    let code = i64::from(status);
    let message = match STATUSES.name_of(code) {
        Some(name) => format!("{function} failed with {name} ({status})"),
        None => format!("{function} failed with OpenCL error {status}"),
    };
    Error::new(STATUSES.kind_of(code), message).with_code(DriverCode::new(NAME, code))
}

#[inline]
pub(crate) fn check(function: &str, status: i32) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(error(function, status)) }
}
