//! Which devices there are, and what each can do. Nothing here creates a context.

use std::ffi::{CStr, c_int};

use cudarc::driver::sys::CUdevice;
use gpu_core::Result;
use gpu_core::device::{DeviceInfo, GraphSupport};
use gpu_headroom_driver::output;

use crate::api::{
    Api, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, CU_DEVICE_ATTRIBUTE_INTEGRATED,
    CUdevice_attribute,
};
use crate::driver::Driver;
use crate::{NAME, VENDOR};

pub(crate) fn devices() -> Result<Vec<DeviceInfo>> {
    let driver = Driver::get()?;
    let describe = |index| describe(driver, index).map_err(|error| VENDOR.unusable(error));
    (0..count(&driver.api)?).map(describe).collect()
}

pub(crate) fn device(index: usize) -> Result<DeviceInfo> {
    let driver = Driver::get()?;
    VENDOR.require_device(index, count(&driver.api)?)?;
    describe(driver, index).map_err(|error| VENDOR.unusable(error))
}

/// Initialises the driver and counts its devices, which are at least one.
pub(crate) fn count(api: &Api) -> Result<usize> {
    // SAFETY: zero is the only valid flag, and the out-parameter is a local.
    VENDOR.count(unsafe { api.cuInit(0).and_then(|()| output(|n| api.cuDeviceGetCount(n))) })
}

fn describe(Driver { api, kind, .. }: &Driver, index: usize) -> Result<DeviceInfo> {
    let mut name = [0_u8; 256];
    // SAFETY: the driver is initialised, and is told of less room than the name has.
    let (device, total) = unsafe {
        let device = output(|device| api.cuDeviceGet(device, index as c_int))?;
        api.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, device)?;
        (device, output(|bytes| api.cuDeviceTotalMem_v2(bytes, device))?)
    };
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
    let major = attribute(api, device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    let minor = attribute(api, device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    let capability = major.filter(|&major| major > 0).zip(minor);

    let mut info = DeviceInfo::new(NAME, index, name, total as u64);
    info.architecture = capability.map(|(major, minor)| format!("sm_{major}{minor}"));
    info.shares_host_memory = attribute(api, device, CU_DEVICE_ATTRIBUTE_INTEGRATED) == Some(1);
    info.free_waits_for_device = true;
    info.driver = *kind;
    info.graphs =
        capability.map_or(GraphSupport::Safe, |(major, minor)| graph_support(major, minor));
    Ok(info)
}

/// One fact about a device, or `None` if the driver will not say.
pub(crate) fn attribute(api: &Api, device: CUdevice, which: CUdevice_attribute) -> Option<c_int> {
    // SAFETY: the driver checks the device and the attribute, and the out-parameter is a local.
    output(|value| unsafe { api.cuDeviceGetAttribute(value, which, device) }).ok()
}

/// The capture gate's rule, for a device of compute capability `major.minor`.
///
/// It fails open: only a device known to be below sm_80 is kept off.
///
/// ```
/// use gpu_core::device::GraphSupport;
///
/// assert!(matches!(gpu_headroom_cuda::graph_support(7, 5), GraphSupport::Hazardous(_)));
/// assert_eq!(gpu_headroom_cuda::graph_support(8, 0), GraphSupport::Safe);
/// ```
pub fn graph_support(major: i32, minor: i32) -> GraphSupport {
    match major {
        1..8 => GraphSupport::Hazardous(format!(
            "graph capture can abort the process below sm_80, and this device is \
             sm_{major}{minor}; HEADROOM_FORCE_GRAPHS=1 turns it on"
        )),
        _ => GraphSupport::Safe,
    }
}
