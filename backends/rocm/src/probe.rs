//! Which devices there are, and what each can do.

use std::ffi::{c_char, c_int};

use gpu_core::Result;
use gpu_core::device::{DeviceInfo, GraphSupport};
use gpu_headroom_driver::{Version, output};

use crate::runtime::Runtime;
use crate::types::hipDeviceProp_tR0600;
use crate::{NAME, VENDOR};

/// Before this, destroying a graph frees it at once, under any launch that is still running.
const FIRST_WITH_SAFE_GRAPHS: Version = Version(6, 2);

pub(crate) fn devices() -> Result<Vec<DeviceInfo>> {
    let runtime = Runtime::get()?;
    (0..count(runtime)?).map(|index| describe(runtime, index)).collect()
}

pub(crate) fn device(index: usize) -> Result<DeviceInfo> {
    let runtime = Runtime::get()?;
    VENDOR.require_device(index, count(runtime)?)?;
    describe(runtime, index)
}

/// Initialises the runtime and counts its devices, which are at least one.
fn count(Runtime { api, .. }: &Runtime) -> Result<usize> {
    // SAFETY: zero is the only valid flag, and the out-parameter is a local.
    VENDOR.count(unsafe { api.hipInit(0).and_then(|()| output(|n| api.hipGetDeviceCount(n))) })
}

fn describe(runtime: &Runtime, index: usize) -> Result<DeviceInfo> {
    // SAFETY: the struct holds only integers.
    let mut device: hipDeviceProp_tR0600 = unsafe { std::mem::zeroed() };
    // SAFETY: the out-parameter is a local.
    unsafe { runtime.api.hipGetDevicePropertiesR0600(&mut device, index as c_int) }
        .map_err(|error| VENDOR.unusable(error))?;

    let architecture = architecture(&text(&device.gcnArchName));
    // The name comes from a table of PCI IDs, which a container or a new card may not be in.
    let name = Some(text(&device.name)).filter(|name| !name.is_empty());
    let name = name.unwrap_or_else(|| "AMD GPU".to_owned());
    let mut info = DeviceInfo::new(NAME, index, name, device.totalGlobalMem as u64);
    info.architecture = architecture;
    info.shares_host_memory = device.integrated != 0;
    info.free_waits_for_device = true;
    info.driver = runtime.kind;
    info.graphs = graph_support(runtime.version);
    Ok(info)
}

fn text(field: &[c_char]) -> String {
    let bytes: Vec<_> = field.iter().map(|&c| c as u8).take_while(|&byte| byte != 0).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The processor of a target ID, which may list features after it: `gfx950:sramecc+:xnack-`.
fn architecture(target_id: &str) -> Option<String> {
    let processor = target_id.split(':').next()?;
    (!processor.is_empty()).then(|| processor.to_owned())
}

/// The capture gate's rule. It fails open: only a runtime known to misbehave is kept off.
fn graph_support(version: Version) -> GraphSupport {
    if version >= FIRST_WITH_SAFE_GRAPHS {
        return GraphSupport::Safe;
    }
    GraphSupport::Hazardous(format!(
        "before {FIRST_WITH_SAFE_GRAPHS}, HIP frees a graph that is still running, and this is HIP \
         {version}; HEADROOM_FORCE_GRAPHS=1 turns capture on"
    ))
}
