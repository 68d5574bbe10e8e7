//! Which devices there are, and what each can do.

use std::ptr::null_mut;
use std::sync::OnceLock;

use gpu_core::device::{DeviceInfo, DriverKind};
use gpu_core::{Error, Result};
use gpu_headroom_driver::{output, unavailable};

use crate::api::*;
use crate::{NAME, VENDOR};

/// That of `long16`, the most that `clSVMAlloc` can be asked for on every device.
const ALIGNMENT: u64 = 128;

/// A device that the backend can use.
pub(crate) struct Found {
    pub(crate) platform: cl_platform_id,
    pub(crate) device: cl_device_id,
    pub(crate) info: DeviceInfo,
}

pub(crate) fn devices() -> Result<Vec<DeviceInfo>> {
    Ok(find()?.iter().map(|found| found.info.clone()).collect())
}

/// The usable devices of every platform, at least one, with the CPUs last.
pub(crate) fn find() -> Result<&'static [Found]> {
    // While one thread starts PoCL, it tells any other that there is no device.
    static FOUND: OnceLock<Result<Vec<Found>>> = OnceLock::new();
    FOUND.get_or_init(search).as_deref().map_err(Error::clone)
}

fn search() -> Result<Vec<Found>> {
    let api = Api::get()?;
    // SAFETY: `handles` gives room for as many as it says.
    let platforms = handles(|room, list, count| unsafe { api.clGetPlatformIDs(room, list, count) });
    let (mut usable, mut reasons) = (Vec::new(), Vec::new());
    for platform in platforms.map_err(|error| VENDOR.unusable(error))? {
        // SAFETY: as above. A platform whose hardware is absent lists no device, with an error.
        let devices = handles(|room, list, count| unsafe {
            api.clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, room, list, count)
        });
        for device in devices.unwrap_or_default() {
            match describe(api, device) {
                Ok(info) => usable.push(Found { platform, device, info }),
                Err(reason) => reasons.push(reason.to_string()),
            }
        }
    }
    if usable.is_empty() && !reasons.is_empty() {
        return Err(unavailable(reasons.join("; ")));
    }
    VENDOR.count(Ok(usable.len()))?;
    usable.sort_by_key(|found| found.info.driver == DriverKind::Cpu);
    usable.iter_mut().enumerate().for_each(|(index, found)| found.info.index = index);
    Ok(usable)
}

fn handles(list: impl Fn(u32, *mut usize, *mut u32) -> Result<()>) -> Result<Vec<usize>> {
    let count = output(|count| list(0, null_mut(), count))?;
    let mut handles = vec![0; count as usize];
    if count > 0 {
        list(count, handles.as_mut_ptr(), null_mut())?;
    }
    Ok(handles)
}

fn describe(api: &Api, device: cl_device_id) -> Result<DeviceInfo> {
    let ask = |which| {
        // SAFETY: `number` and `text` give as much room as they say.
        move |room, value, bytes| unsafe { api.clGetDeviceInfo(device, which, room, value, bytes) }
    };
    let name = text(ask(CL_DEVICE_NAME))?;
    // A plain OpenCL buffer has no address, so the pool could not divide it.
    let sharing: u64 = number(ask(CL_DEVICE_SVM_CAPABILITIES)).unwrap_or(0);
    if sharing & CL_DEVICE_SVM_COARSE_GRAIN_BUFFER == 0 {
        return Err(unavailable(format!("{name} has no shared virtual memory")));
    }
    let is_cpu = number::<u64>(ask(CL_DEVICE_TYPE))? & CL_DEVICE_TYPE_CPU != 0;
    let is_unified = number::<u32>(ask(CL_DEVICE_HOST_UNIFIED_MEMORY)).is_ok_and(|yes| yes != 0);

    let mut info = DeviceInfo::new(NAME, 0, name, number(ask(CL_DEVICE_GLOBAL_MEM_SIZE))?);
    info.largest_allocation = number(ask(CL_DEVICE_MAX_MEM_ALLOC_SIZE))?;
    info.alignment = ALIGNMENT;
    info.shares_host_memory = is_cpu || is_unified;
    info.driver = if is_cpu { DriverKind::Cpu } else { DriverKind::Hardware };
    Ok(info)
}
