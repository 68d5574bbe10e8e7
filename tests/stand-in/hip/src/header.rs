//! Types and constants of `hip_runtime_api.h`, under its names. CI checks them against the header.

#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

use std::ffi::{c_char, c_int, c_uint, c_void};

pub(crate) type hipError_t = c_int;
pub(crate) type hipEvent_t = u64;
pub(crate) type hipFunction_t = u64;
pub(crate) type hipGraph_t = u64;
pub(crate) type hipGraphExec_t = u64;
pub(crate) type hipMemGenericAllocationHandle_t = u64;
pub(crate) type hipModule_t = u64;
pub(crate) type hipStream_t = u64;

pub(crate) const hipEventBlockingSync: c_uint = 1;
pub(crate) const hipEventDisableTiming: c_uint = 2;
pub(crate) const hipHostMallocPortable: c_uint = 1;
pub(crate) const hipHostMallocMapped: c_uint = 2;
pub(crate) const hipMemAccessFlagsProtReadWrite: c_uint = 3;
pub(crate) const hipMemAllocationGranularityRecommended: c_uint = 1;
pub(crate) const hipMemAllocationTypePinned: c_uint = 1;
pub(crate) const hipMemLocationTypeDevice: c_uint = 1;
pub(crate) const hipMemcpyHostToDevice: c_uint = 1;
pub(crate) const hipMemcpyDeviceToHost: c_uint = 2;
pub(crate) const hipMemcpyDeviceToDevice: c_uint = 3;
pub(crate) const hipStreamNonBlocking: c_uint = 1;

#[repr(C)]
pub(crate) struct hipDeviceProp_tR0600 {
    pub(crate) name: [c_char; 256],
    _before_memory: [u64; 4],
    pub(crate) totalGlobalMem: usize,
    _before_architecture: [u64; 108],
    pub(crate) gcnArchName: [c_char; 256],
    _rest: [u64; 7],
}

#[repr(C)]
pub(crate) struct hipMemLocation {
    pub(crate) r#type: c_uint,
    pub(crate) id: c_int,
}

#[repr(C)]
pub(crate) struct hipMemAccessDesc {
    pub(crate) location: hipMemLocation,
    pub(crate) flags: c_uint,
}

#[repr(C)]
pub(crate) struct hipMemAllocationProp {
    pub(crate) r#type: c_uint,
    pub(crate) requestedHandleType: c_uint,
    pub(crate) location: hipMemLocation,
    pub(crate) win32HandleMetaData: *mut c_void,
    pub(crate) allocFlags: [u8; 4],
}

stand_in_core::statuses! {
    hipSuccess = 0, c"no error";
    hipErrorInvalidValue = 1, c"invalid argument";
    hipErrorOutOfMemory = 2, c"out of memory";
    hipErrorInvalidConfiguration = 9, c"invalid configuration argument";
    hipErrorNoDevice = 100, c"no ROCm-capable device is detected";
    hipErrorInvalidDevice = 101, c"invalid device ordinal";
    hipErrorInvalidHandle = 400, c"invalid resource handle";
    hipErrorNotReady = 600, c"device not ready";
    hipErrorIllegalAddress = 700, c"an illegal memory access was encountered";
    hipErrorLaunchFailure = 719, c"unspecified launch failure";
    hipErrorNotSupported = 801, c"operation not supported by a stand-in driver";
    hipErrorStreamCaptureUnsupported = 900, c"operation not permitted during a capture";
    hipErrorStreamCaptureInvalidated = 901, c"the capture has already failed";
    hipErrorUnknown = 999, c"unknown error";
}
