//! The backend's own declarations against those of hip-sys.

use std::alloc::Layout;
use std::mem::offset_of;

use gpu_headroom_rocm::linking as ours;
use hip_sys::hiprt as theirs;

macro_rules! assert_same_layout {
    ($($type:ident { $($our_field:ident = $their_field:ident),* })*) => {$(
        let layouts = [Layout::new::<ours::$type>(), Layout::new::<theirs::$type>()];
        assert_eq!(layouts[0], layouts[1], stringify!($type));
        $(assert_eq!(
            offset_of!(ours::$type, $our_field),
            offset_of!(theirs::$type, $their_field),
            stringify!($type::$our_field),
        );)*
    )*};
}

macro_rules! assert_same_values {
    ($($enum:ident: $($name:ident)*;)*) => {$($(
        assert_eq!(ours::$name as i64, theirs::$enum::$name as i64, stringify!($name));
    )*)*};
}

#[test]
fn types_have_the_same_layout() {
    assert_same_layout! {
        hipMemLocation { r#type = type_, id = id }
        hipMemAccessDesc { location = location, flags = flags }
        hipMemAllocationProp {
            r#type = type_,
            requestedHandleType = requestedHandleType,
            location = location,
            win32HandleMetaData = win32HandleMetaData,
            allocFlags = allocFlags
        }
        hipError_t {} hipMemcpyKind {} hipMemAllocationGranularity_flags {} hipStreamCaptureMode {}
        hipEvent_t {} hipFunction_t {} hipGraph_t {} hipGraphExec_t {} hipModule_t {} hipStream_t {}
        hipMemGenericAllocationHandle_t {}
    }
}

#[test]
fn constants_have_the_same_values() {
    assert_same_values! {
        hipError_t:
            hipSuccess hipErrorInvalidValue hipErrorOutOfMemory hipErrorDeinitialized
            hipErrorInvalidConfiguration hipErrorInsufficientDriver hipErrorInvalidDeviceFunction
            hipErrorNoDevice hipErrorInvalidDevice hipErrorInvalidImage hipErrorNoBinaryForGpu
            hipErrorECCNotCorrectable hipErrorUnsupportedLimit hipErrorPeerAccessUnsupported
            hipErrorSharedObjectInitFailed hipErrorInvalidHandle hipErrorNotFound hipErrorNotReady
            hipErrorIllegalAddress hipErrorLaunchTimeOut hipErrorContextIsDestroyed hipErrorAssert
            hipErrorLaunchFailure hipErrorNotSupported;
        hipMemAccessFlags: hipMemAccessFlagsProtReadWrite;
        hipMemAllocationGranularity_flags: hipMemAllocationGranularityRecommended;
        hipMemAllocationType: hipMemAllocationTypePinned;
        hipMemLocationType: hipMemLocationTypeDevice;
        hipMemcpyKind: hipMemcpyHostToDevice hipMemcpyDeviceToHost hipMemcpyDeviceToDevice;
        hipStreamCaptureMode: hipStreamCaptureModeRelaxed;
    }
    assert_eq!(
        [ours::hipEventDisableTiming, ours::hipHostMallocDefault, ours::hipStreamNonBlocking],
        [theirs::hipEventDisableTiming, theirs::hipHostMallocDefault, theirs::hipStreamNonBlocking],
    );
}
