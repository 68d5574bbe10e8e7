//! Which devices there are, and what each can do.

use std::sync::OnceLock;

use ascend_sys::*;
use gpu_core::Result;
use gpu_core::device::{DeviceInfo, GraphSupport, MemoryInfo};
use gpu_headroom_driver::output;

use crate::context::DefaultContext;
use crate::runtime::{Runtime, acl, text_from};
use crate::{NAME, VENDOR};

/// Huawei's rules for the parts of an allocation: each starts at a multiple of 64 bytes, and kernels
/// may touch 32 bytes beyond its size, rounded up to 32.
pub(crate) const ALIGNMENT: u64 = 64;
const PADDING: u64 = 32;

pub(crate) fn devices() -> Result<Vec<DeviceInfo>> {
    let runtime = Runtime::get()?;
    let (acl, count) = (&runtime.acl, count(&runtime.acl)?);
    let describe = |index| {
        let total = stated_memory(acl, index).map_or_else(|| measured_memory(acl, count), Ok)?;
        Ok(describe(runtime, index, total))
    };
    (0..count).map(|index| describe(index).map_err(|error| VENDOR.unusable(error))).collect()
}

/// Initialises the runtime and counts its devices, which are at least one.
pub(crate) fn count(acl: &Acl) -> Result<usize> {
    // Another library may have come first, and may be last, so the runtime is never finalised.
    static STARTED: OnceLock<Result<()>> = OnceLock::new();
    // SAFETY: null asks for the default configuration.
    let start = || match unsafe { acl!(acl.aclInit(std::ptr::null())) } {
        Err(error) if VENDOR.returned(&error, ACL_ERROR_REPEAT_INITIALIZE) => Ok(()),
        started => started,
    };
    STARTED.get_or_init(start).clone().map_err(|error| VENDOR.unusable(error))?;
    // SAFETY: the out-parameter is a local.
    VENDOR.count(output(|count| unsafe { acl!(acl.aclrtGetDeviceCount(count)) }))
}

/// The size of a device's memory, where the runtime tells it without opening the device.
fn stated_memory(acl: &Acl, index: usize) -> Option<u64> {
    let which = ACL_DEV_ATTR_TOTAL_GLOBAL_MEM_SIZE;
    // SAFETY: the out-parameter is a local.
    let bytes = output(|at| unsafe { acl!(acl.aclrtGetDeviceInfo(index as u32, which, at)) });
    bytes.ok().filter(|&bytes| bytes > 0).map(|bytes| bytes as u64)
}

/// Opening a device is slow and takes some of its memory. A machine has one kind of chip, so the
/// first that opens stands for all, and only once.
fn measured_memory(acl: &'static Acl, count: usize) -> Result<u64> {
    static MEASURED: OnceLock<u64> = OnceLock::new();
    if let Some(&bytes) = MEASURED.get() {
        return Ok(bytes);
    }
    let measure = |index| Ok(memory(&DefaultContext::retain(acl, index)?)?.total);
    let bytes: Result<u64> =
        (1..count).fold(measure(0), |earlier, index| earlier.or_else(|_| measure(index)));
    bytes.map(|bytes| *MEASURED.get_or_init(|| bytes))
}

pub(crate) fn memory(context: &DefaultContext) -> Result<MemoryInfo> {
    let (mut free, mut total) = (0, 0);
    // SAFETY: the out-parameters are locals. A device with no HBM answers for its DDR.
    context.call(|acl| unsafe { acl!(acl.aclrtGetMemInfo(ACL_HBM_MEM, &mut free, &mut total)) })?;
    Ok(MemoryInfo::new(free as u64, total as u64))
}

pub(crate) fn describe(runtime: &Runtime, index: usize, total_memory: u64) -> DeviceInfo {
    let acl = &runtime.acl;
    // SAFETY: the name is a static C string, and the out-parameter is a local.
    let (soc, mode) =
        unsafe { (text_from(&acl.aclrtGetSocName), output(|it| acl!(acl.aclrtGetRunMode(it)))) };

    let mut info =
        DeviceInfo::new(NAME, index, soc.as_deref().unwrap_or("Ascend NPU"), total_memory);
    (info.alignment, info.padding) = (ALIGNMENT, PADDING);
    // The program runs on the chip's own CPU.
    info.shares_host_memory = mode.is_ok_and(|mode| mode == ACL_DEVICE);
    info.driver = runtime.kind;
    if runtime.has_capture && soc.as_deref().is_none_or(can_capture) {
        info.graphs = GraphSupport::Safe;
    }
    info.architecture = soc;
    info
}

/// The capture gate's rule. It fails open: only the chips that Huawei excludes are kept off. The
/// first 910s are among them, and the 910B1 and later are not.
fn can_capture(soc: &str) -> bool {
    let first_910s = ["A", "B", "ProA", "ProB", "PremiumA"];
    let is_first_910 = soc.strip_prefix("Ascend910").is_some_and(|rest| first_910s.contains(&rest));
    !is_first_910 && !soc.starts_with("Ascend310B")
}
