//! Makes the `rocm` backend use the HIP runtime that the program is linked to, through `hip-sys`.
//!
//! ```
//! use gpu_headroom_rocm_linked as _;
//! ```
//!
//! Building then needs ROCm 6 or later, under `HIP_PATH` or `/opt/rocm`, and the program does not
//! start on a machine without it. That is why the backend loads HIP at run time by default.

use std::ffi::{c_int, c_void};

use gpu_headroom_rocm::linking::{Linked, hipDeviceProp_tR0600, hipError_t};
use hip_sys::hiprt;
use libloading::os::unix::Library;

inventory::submit!(Linked(address_of));

// hip-sys binds HIP 5.4, which has only the older layout.
unsafe extern "C" {
    fn hipGetDevicePropertiesR0600(device: *mut hipDeviceProp_tR0600, index: c_int) -> hipError_t;
}

/// The backend calls these by its own types, since a newer runtime's status does not fit the closed
/// enum of hip-sys.
fn address_of(symbol: &str) -> Option<*const c_void> {
    macro_rules! from_hip_sys {
        ($($function:ident)*) => {
            [$((stringify!($function), hiprt::$function as *const c_void)),*]
        };
    }
    let functions = from_hip_sys!(
        hipEventCreateWithFlags hipEventDestroy hipEventQuery hipEventRecord hipEventSynchronize
        hipFree hipGetDevice hipGetDeviceCount hipGetErrorName hipGetErrorString hipGetLastError
        hipGraphDestroy hipGraphExecDestroy hipGraphInstantiateWithFlags hipGraphLaunch hipHostFree
        hipHostMalloc hipInit hipMalloc hipMemAddressFree hipMemAddressReserve hipMemCreate
        hipMemGetAllocationGranularity hipMemGetInfo hipMemMap hipMemRelease hipMemSetAccess
        hipMemUnmap hipMemcpyAsync hipMemsetAsync hipModuleGetFunction hipModuleLaunchKernel
        hipModuleLoadData hipModuleUnload hipRuntimeGetVersion hipSetDevice hipStreamBeginCapture
        hipStreamCreateWithFlags hipStreamDestroy hipStreamEndCapture hipStreamIsCapturing
        hipStreamQuery hipStreamSynchronize hipStreamWaitEvent hipThreadExchangeStreamCaptureMode
    );
    match symbol {
        "hipGetDevicePropertiesR0600" => Some(hipGetDevicePropertiesR0600 as *const c_void),
        _ if symbol.starts_with("hip") => functions.iter().find(|it| it.0 == symbol).map(|it| it.1),
        // SAFETY: any symbol has an address. This finds the mark of a stand-in.
        _ => unsafe { Library::this().get(symbol) }.ok().map(|address| *address),
    }
}
