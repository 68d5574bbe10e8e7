//! What the runtime's statuses mean, and errors made from them.

use ascend_sys::*;
use gpu_core::{DriverCode, Error, ErrorKind, Result};

use crate::NAME;
use crate::runtime::{Runtime, text_from};

// From `aclnn/opdev/op_errno.h`, which is not among the headers that the bindings come from.
const ACLNN_ERR_PARAM_NULLPTR: i32 = 161001;
const ACLNN_ERR_PARAM_INVALID: i32 = 161002;

/// The statuses that have a name in messages, by what a caller can do about them.
const KINDS: &[(i64, &str, ErrorKind)] = gpu_headroom_driver::status_table! {
    OutOfMemory: ACL_ERROR_RT_MEMORY_ALLOCATION, ACL_ERROR_RT_DEVICE_OOM;
    // Huawei lists no sticky errors. These report a failed task, after which our streams stop, or
    // a device, link or memory that has failed.
    DeviceLost:
        ACL_ERROR_RT_LOST_HEARTBEAT,
        ACL_ERROR_RT_MODEL_EXECUTE,
        ACL_ERROR_RT_SYS_DMA,
        ACL_ERROR_RT_AICORE_TIMEOUT,
        ACL_ERROR_RT_AICORE_EXCEPTION,
        ACL_ERROR_RT_AICORE_TRAP_EXCEPTION,
        ACL_ERROR_RT_AICPU_TIMEOUT,
        ACL_ERROR_RT_AICPU_EXCEPTION,
        ACL_ERROR_RT_VECTOR_CORE_TIMEOUT,
        ACL_ERROR_RT_VECTOR_CORE_EXCEPTION,
        ACL_ERROR_RT_VECTOR_CORE_TRAP_EXCEPTION,
        ACL_ERROR_RT_AICORE_TRAP_READ_OVERFLOW,
        ACL_ERROR_RT_AICORE_TRAP_WRITE_OVERFLOW,
        ACL_ERROR_RT_VECTOR_CORE_TRAP_READ_OVERFLOW,
        ACL_ERROR_RT_VECTOR_CORE_TRAP_WRITE_OVERFLOW,
        ACL_ERROR_RT_FFTS_PLUS_TIMEOUT,
        ACL_ERROR_RT_FFTS_PLUS_EXCEPTION,
        ACL_ERROR_RT_FFTS_PLUS_TRAP_EXCEPTION,
        ACL_ERROR_RT_DEVICE_MEM_ERROR,
        ACL_ERROR_RT_HBM_MULTI_BIT_ECC_ERROR,
        ACL_ERROR_RT_SUSPECT_DEVICE_MEM_ERROR,
        ACL_ERROR_RT_LINK_ERROR,
        ACL_ERROR_RT_SUSPECT_REMOTE_ERROR;
    Unsupported:
        ACL_ERROR_RT_FEATURE_NOT_SUPPORT,
        ACL_ERROR_API_NOT_SUPPORT,
        ACL_ERROR_FEATURE_UNSUPPORTED,
        ACL_ERROR_UNSUPPORTED_DATA_TYPE,
        ACL_ERROR_OP_NOT_FOUND;
    Unavailable: ACL_ERROR_RT_NO_DEVICE, ACL_ERROR_RT_NO_PERMISSION;
    InvalidInput:
        ACL_ERROR_INVALID_PARAM,
        ACL_ERROR_RT_PARAM_INVALID,
        ACL_ERROR_RT_INVALID_DEVICEID,
        ACL_ERROR_RT_INVALID_HANDLE,
        ACL_ERROR_RT_ADDR_UNALIGNED,
        ACLNN_ERR_PARAM_NULLPTR,
        ACLNN_ERR_PARAM_INVALID;
    // A smaller batch brings back no stream or event, so these are no lack of memory.
    Other: ACL_ERROR_RT_NO_EVENT_RESOURCE, ACL_ERROR_RT_NO_STREAM_RESOURCE;
};

pub(crate) fn kind_of(code: i64) -> ErrorKind {
    KINDS.iter().find(|known| known.0 == code).map_or(ErrorKind::Other, |known| known.2)
}

/// The error for an `aclError` or `aclnnStatus` that `function` returned to the caller's own code,
/// so that the retry loop can tell lack of memory from a lost device or a bug.
///
/// Call it at once and on the same thread: it takes the runtime's own account of the failure.
#[cold]
pub fn error(function: &str, status: i32) -> Error {
    let code = i64::from(status);
    let name = KINDS.iter().find(|known| known.0 == code).map(|known| format!(" ({})", known.1));
    let account = take_account().map(|text| format!(": {text}"));
    let [name, account] = [name, account].map(Option::unwrap_or_default);
    let message = format!("{function} failed with error code {status}{name}{account}");
    Error::new(kind_of(code), message).with_code(DriverCode::new(NAME, code))
}

/// What the runtime has said on this thread since it was last asked. Unread text piles up, and would
/// be taken for the cause of the next failure.
fn take_account() -> Option<String> {
    // SAFETY: the text lasts until the thread asks again.
    unsafe { text_from(&Runtime::get().ok()?.acl.aclGetRecentErrMsg) }
}

#[inline]
pub(crate) fn check(function: &str, status: aclError) -> Result<()> {
    if status == ACL_SUCCESS { Ok(()) } else { Err(error(function, status)) }
}

#[cold]
pub(crate) fn absent(function: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("the Ascend runtime lacks the symbol {function}"))
}
