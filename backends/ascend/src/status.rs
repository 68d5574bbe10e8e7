//! What the runtime's statuses mean, and errors made from them.

use ascend_sys::*;
use gpu_core::{DriverCode, Error, ErrorKind, Result};
use gpu_headroom_driver::{Statuses, statuses};

use crate::NAME;
use crate::runtime::{Runtime, text_from};

/// The statuses that have a name in messages, by what a caller can do about them.
/// Those with a value here are not in the headers that the bindings come from.
pub(crate) const STATUSES: Statuses = statuses! {
    OutOfMemory: ACL_ERROR_RT_MEMORY_ALLOCATION, ACL_ERROR_RT_DEVICE_OOM;
    // Huawei lists no sticky errors. These report a failed task, after which our streams stop, or
    // a device, link or memory that has failed.
    DeviceLost:
        ACL_ERROR_RT_TASK_TIMEOUT,
        ACL_ERROR_RT_DEVICE_TASK_ABORT,
        ACL_ERROR_RT_STREAM_ABORT,
        ACL_ERROR_RT_TS_ERROR,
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
        ACL_ERROR_RT_SUSPECT_REMOTE_ERROR,
        ACL_ERROR_RT_L3_PORT_ERROR = 507914,
        ACL_ERROR_RT_CCU_TIMEOUT = 507915,
        ACL_ERROR_RT_CCU_EXCEPTION = 507916;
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
        ACLNN_ERR_PARAM_NULLPTR = 161001,
        ACLNN_ERR_PARAM_INVALID = 161002;
    // A smaller batch brings back no stream or event, so these are no lack of memory.
    Other: ACL_ERROR_RT_NO_EVENT_RESOURCE, ACL_ERROR_RT_NO_STREAM_RESOURCE;
};

/// The error for an `aclError` or `aclnnStatus` that `function` returned to the caller's own code,
/// so that the retry loop can tell lack of memory from a lost device or a bug.
///
/// Call it at once and on the same thread: it takes the runtime's own account of the failure.
#[cold]
pub fn error(function: &str, status: i32) -> Error {
    let code = i64::from(status);
    let name = STATUSES.name_of(code).map(|name| format!(" ({name})"));
    let account = take_account().map(|text| format!(": {text}"));
    let [name, account] = [name, account].map(Option::unwrap_or_default);
    let message = format!("{function} failed with error code {status}{name}{account}");
    Error::new(STATUSES.kind_of(code), message).with_code(DriverCode::new(NAME, code))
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
