//! The types and constants of `hip_runtime_api.h` that the backend uses, under their own names.
//!
//! Enums are integers, so that a newer runtime's values fit. CI checks all of it against the header.

#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals, missing_docs)]

use std::ffi::{c_char, c_int, c_uint, c_ushort, c_void};

pub type hipError_t = c_int;
pub type hipMemcpyKind = c_uint;
pub type hipMemAllocationGranularity_flags = c_uint;
pub type hipStreamCaptureMode = c_uint;
pub type hipStreamCaptureStatus = c_uint;

pub type hipEvent_t = *mut c_void;
pub type hipFunction_t = *mut c_void;
pub type hipGraph_t = *mut c_void;
pub type hipGraphExec_t = *mut c_void;
pub type hipMemGenericAllocationHandle_t = *mut c_void;
pub type hipModule_t = *mut c_void;
pub type hipStream_t = *mut c_void;

pub const hipSuccess: hipError_t = 0;
pub const hipErrorInvalidValue: hipError_t = 1;
pub const hipErrorOutOfMemory: hipError_t = 2;
pub const hipErrorDeinitialized: hipError_t = 4;
pub const hipErrorInvalidConfiguration: hipError_t = 9;
pub const hipErrorInsufficientDriver: hipError_t = 35;
pub const hipErrorInvalidDeviceFunction: hipError_t = 98;
pub const hipErrorNoDevice: hipError_t = 100;
pub const hipErrorInvalidDevice: hipError_t = 101;
pub const hipErrorInvalidImage: hipError_t = 200;
pub const hipErrorNoBinaryForGpu: hipError_t = 209;
pub const hipErrorECCNotCorrectable: hipError_t = 214;
pub const hipErrorUnsupportedLimit: hipError_t = 215;
pub const hipErrorPeerAccessUnsupported: hipError_t = 217;
pub const hipErrorSharedObjectInitFailed: hipError_t = 303;
pub const hipErrorInvalidHandle: hipError_t = 400;
pub const hipErrorNotFound: hipError_t = 500;
pub const hipErrorNotReady: hipError_t = 600;
pub const hipErrorIllegalAddress: hipError_t = 700;
pub const hipErrorLaunchTimeOut: hipError_t = 702;
pub const hipErrorContextIsDestroyed: hipError_t = 709;
pub const hipErrorAssert: hipError_t = 710;
pub const hipErrorLaunchFailure: hipError_t = 719;
pub const hipErrorNotSupported: hipError_t = 801;
pub const hipErrorStreamCaptureImplicit: hipError_t = 906;

pub const hipEventDisableTiming: c_uint = 2;
pub const hipHostMallocDefault: c_uint = 0;
pub const hipMemAccessFlagsProtReadWrite: c_uint = 3;
pub const hipMemAllocationGranularityRecommended: hipMemAllocationGranularity_flags = 1;
pub const hipMemAllocationTypePinned: c_uint = 1;
pub const hipMemLocationTypeDevice: c_uint = 1;
pub const hipMemcpyHostToDevice: hipMemcpyKind = 1;
pub const hipMemcpyDeviceToHost: hipMemcpyKind = 2;
pub const hipMemcpyDeviceToDevice: hipMemcpyKind = 3;
pub const hipStreamCaptureModeRelaxed: hipStreamCaptureMode = 2;
pub const hipStreamCaptureStatusNone: hipStreamCaptureStatus = 0;
pub const hipStreamNonBlocking: c_uint = 1;

/// The layout that HIP 6 introduced. The fields that we do not read are lumped together.
#[repr(C)]
pub struct hipDeviceProp_tR0600 {
    pub name: [c_char; 256],
    _identity: [u8; 32],
    pub totalGlobalMem: usize,
    _limits: [u8; 100],
    pub integrated: c_int,
    _features: [u8; 760],
    pub gcnArchName: [c_char; 256],
    _amd_features: [u8; 56],
}

#[repr(C)]
#[derive(Default)]
pub struct hipMemLocation {
    pub r#type: c_uint,
    pub id: c_int,
}

#[repr(C)]
pub struct hipMemAccessDesc {
    pub location: hipMemLocation,
    pub flags: c_uint,
}

#[repr(C)]
#[derive(Default)]
pub struct hipMemAllocationProp {
    pub r#type: c_uint,
    pub requestedHandleType: c_uint,
    pub location: hipMemLocation,
    pub win32HandleMetaData: *mut c_void,
    pub allocFlags: [c_ushort; 2],
}
