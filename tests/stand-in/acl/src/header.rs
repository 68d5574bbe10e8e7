//! Types and constants of `acl.h`, under its names. CI checks them against two releases of it.

#![allow(non_camel_case_types, non_snake_case)]

pub(crate) type aclmdlRI = u64;
pub(crate) type aclrtContext = u64;
pub(crate) type aclrtDrvMemHandle = u64;
pub(crate) type aclrtEvent = u64;
pub(crate) type aclrtStream = u64;

pub(crate) const ACL_DEV_ATTR_TOTAL_GLOBAL_MEM_SIZE: u32 = 301;
pub(crate) const ACL_EVENT_CAPTURE_STREAM_PROGRESS: u32 = 2;
pub(crate) const ACL_EVENT_RECORDED_STATUS_COMPLETE: u32 = 1;
pub(crate) const ACL_EVENT_RECORDED_STATUS_NOT_READY: u32 = 0;
pub(crate) const ACL_EVENT_SYNC: u32 = 1;
pub(crate) const ACL_FORMAT_ND: i32 = 2;
pub(crate) const ACL_HBM_MEM: u32 = 1;
pub(crate) const ACL_HBM_MEM_HUGE: u32 = 4;
pub(crate) const ACL_HOST: u32 = 1;
pub(crate) const ACL_INT64: i32 = 9;
pub(crate) const ACL_MEM_LOCATION_TYPE_DEVICE: u32 = 1;
pub(crate) const ACL_MEM_MALLOC_NORMAL_ONLY: u32 = 2;
pub(crate) const ACL_MEMCPY_DEVICE_TO_DEVICE: u32 = 3;
pub(crate) const ACL_MEMCPY_DEVICE_TO_HOST: u32 = 2;
pub(crate) const ACL_MEMCPY_HOST_TO_DEVICE: u32 = 1;
pub(crate) const ACL_STOP_ON_FAILURE: u64 = 1;
pub(crate) const ACL_STREAM_STATUS_COMPLETE: u32 = 0;
pub(crate) const ACL_STREAM_STATUS_NOT_READY: u32 = 1;

#[repr(C)]
pub(crate) struct aclrtMemLocation {
    pub(crate) id: u32,
    pub(crate) r#type: u32,
}

#[repr(C)]
pub(crate) struct aclrtPhysicalMemProp {
    pub(crate) handleType: u32,
    pub(crate) allocationType: u32,
    pub(crate) memAttr: u32,
    pub(crate) location: aclrtMemLocation,
    pub(crate) reserve: u64,
}

// Asking for the current context where there is none leaves no text, so that status is apart.
pub(crate) const ACL_ERROR_RT_CONTEXT_NULL: i32 = 107002;

stand_in_core::statuses! {
    ACL_SUCCESS = 0, c"no error";
    ACL_ERROR_UNINITIALIZE = 100001, c"the runtime has not been started";
    ACL_ERROR_REPEAT_INITIALIZE = 100002, c"the runtime has been started already";
    ACL_ERROR_RT_PARAM_INVALID = 107000, c"an argument is invalid";
    ACL_ERROR_RT_INVALID_DEVICEID = 107001, c"there is no such device";
    ACL_ERROR_RT_STREAM_CONTEXT = 107003, c"the stream is another context's";
    ACL_ERROR_RT_INVALID_HANDLE = 107017, c"a handle is invalid";
    ACL_ERROR_RT_STREAM_CAPTURED = 107027, c"the stream is capturing";
    ACL_ERROR_RT_FEATURE_NOT_SUPPORT = 207000, c"not supported by a stand-in driver";
    ACL_ERROR_RT_MEMORY_ALLOCATION = 207001, c"there is not enough memory";
    ACL_ERROR_RT_NO_DEVICE = 207004, c"there is no device";
    ACL_ERROR_RT_NO_EVENT_RESOURCE = 207007, c"too many events are pending";
    ACL_ERROR_RT_NO_STREAM_RESOURCE = 207008, c"there are too many streams";
    ACL_ERROR_RT_INTERNAL_ERROR = 507000, c"a fault was injected";
    ACL_ERROR_RT_AICORE_EXCEPTION = 507015, c"a task has failed";
    ACL_ERROR_RT_STREAM_CAPTURE_INVALIDATED = 507903, c"the capture has already failed";
}
