//! Starting the driver, describing devices, and their primary contexts.

use std::ffi::{c_char, c_int, c_uint};

use stand_in_core::{Machine, Outcome, Refusal, exports};

use crate::header::*;
use crate::{after_init, any_time, in_context};

/// Above every handle that the core will make.
const FIRST_CONTEXT: CUcontext = 0xc0 << 40;

pub(crate) fn context_of(device: usize) -> CUcontext {
    FIRST_CONTEXT + device as u64
}

pub(crate) fn attribute(machine: &Machine, which: c_uint) -> Outcome<c_int> {
    let settings = machine.settings();
    let capability = || {
        let digits = settings.architecture.as_ref().and_then(|name| name.strip_prefix("sm_"));
        digits.and_then(|digits| digits.parse::<c_int>().ok()).ok_or(Refusal::Unknown)
    };
    Ok(match which {
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => capability()? / 10,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR => capability()? % 10,
        CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED => settings.paging.into(),
        CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED | CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => 1,
        CU_DEVICE_ATTRIBUTE_INTEGRATED => settings.integrated.into(),
        // Of the architectures, only those of the data centre have it.
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED => {
            (capability()? % 10 == 0).into()
        }
        _ => return Err(Refusal::Unsupported),
    })
}

exports! {
    use any_time as |machine, cuda|;

    fn cuInit(flags: c_uint) {
        machine.require(flags == 0, "the flags are not zero")?;
        machine.device(0).or(Err(Refusal::Status(CUDA_ERROR_NO_DEVICE)))?;
        cuda.is_initialised = true;
        Ok(())
    }

    fn cuDriverGetVersion(version: *mut c_int) {
        machine.write(version, machine.settings().version)
    }

    fn cuGetErrorName(status: CUresult, name: *mut *const c_char) {
        machine.write(name, words(status).ok_or(Refusal::BadValue)?.0.as_ptr())
    }

    fn cuGetErrorString(status: CUresult, text: *mut *const c_char) {
        machine.write(text, words(status).ok_or(Refusal::BadValue)?.1.as_ptr())
    }
}

exports! {
    use after_init as |machine, cuda|;

    fn cuDeviceGetCount(count: *mut c_int) {
        machine.write(count, machine.settings().devices as c_int)
    }

    fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int) {
        machine.device(ordinal)?;
        machine.write(device, ordinal)
    }

    fn cuDeviceGetName(name: *mut c_char, capacity: c_int, device: CUdevice) {
        machine.device(device)?;
        machine.require(!name.is_null() && capacity > 0, "there is no room for the name")?;
        let text = machine.settings().name.as_bytes();
        let len = text.len().min(capacity as usize - 1);
        name.copy_from_nonoverlapping(text.as_ptr().cast(), len);
        machine.write(name.add(len), 0)
    }

    fn cuDeviceGetAttribute(value: *mut c_int, which: c_uint, device: CUdevice) {
        machine.device(device)?;
        machine.write(value, attribute(machine, which)?)
    }

    fn cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice) {
        machine.device(device)?;
        machine.write(bytes, machine.settings().capacity as usize)
    }

    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice) {
        let device = machine.device(device)?;
        *cuda.retained.entry(device).or_default() += 1;
        machine.write(context, context_of(device))
    }

    fn cuDevicePrimaryCtxRelease_v2(device: CUdevice) {
        let device = machine.device(device)?;
        if !cuda.is_retained(device) {
            return Err(machine.violation(Refusal::NotBound, "the context is not retained"));
        }
        *cuda.retained.entry(device).or_default() -= 1;
        Ok(())
    }

    fn cuDevicePrimaryCtxGetState(device: CUdevice, flags: *mut c_uint, is_active: *mut c_int) {
        let device = machine.device(device)?;
        machine.write(flags, 0)?;
        machine.write(is_active, cuda.is_retained(device).into())
    }

    fn cuCtxGetCurrent(context: *mut CUcontext) {
        machine.write(context, machine.current().map_or(0, context_of))
    }

    fn cuCtxSetCurrent(context: CUcontext) {
        let device = (0..machine.settings().devices).find(|&device| context_of(device) == context);
        if device.is_none() && context != 0 {
            return Err(machine.violation(Refusal::NotBound, "there is no such context"));
        }
        machine.set_current(device);
        Ok(())
    }
}

exports! {
    use in_context as |machine, (_, device)|;

    fn cuCtxGetDevice(ordinal: *mut CUdevice) {
        machine.write(ordinal, device as CUdevice)
    }

    fn cuCtxSynchronize() {
        machine.synchronize_device(device)
    }
}
