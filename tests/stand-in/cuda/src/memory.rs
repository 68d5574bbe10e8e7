//! Plain, pinned, stream-ordered and virtual memory.

use std::ffi::{c_uint, c_ulonglong, c_void};

use stand_in_core::{Machine, Outcome, Refusal, exports};

use crate::device::attribute;
use crate::header::*;
use crate::streams::stream_in;
use crate::{after_init, in_context};

/// Where `gpuDirectRDMACapable` is among an allocation's flags.
const RDMA_FLAG: usize = 1;

fn device_at(machine: &mut Machine, location: CUmemLocation) -> Outcome<usize> {
    machine.require(location.r#type == CU_MEM_LOCATION_TYPE_DEVICE, "the location is no device")?;
    machine.device(location.id)
}

/// The device on which `kind` asks for ordinary memory.
fn device_for(machine: &mut Machine, kind: Option<&CUmemAllocationProp>) -> Outcome<usize> {
    let is_ordinary = |kind: &&CUmemAllocationProp| {
        kind.r#type == CU_MEM_ALLOCATION_TYPE_PINNED
            && kind.requestedHandleTypes == 0
            && kind.win32HandleMetaData.is_null()
            && matches!(kind.allocFlags, [0, 0 | 1, 0, 0, 0, 0, 0, 0])
    };
    match kind.filter(is_ordinary) {
        Some(kind) => device_at(machine, kind.location),
        None => Err(machine.violation(Refusal::BadValue, "that is not ordinary device memory")),
    }
}

exports! {
    use in_context as |machine, (_, device)|;

    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) {
        machine.write_memory(device, free, total)
    }

    fn cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize) {
        let allocated = machine.allocate(device, bytes as u64)?;
        machine.write(address, allocated)
    }

    fn cuMemFree_v2(address: CUdeviceptr) {
        machine.free(address)
    }

    fn cuMemAllocAsync(address: *mut CUdeviceptr, bytes: usize, on: CUstream) {
        stream_in(machine, device, on)?;
        let allocated = if bytes == 0 { 0 } else { machine.allocate(device, bytes as u64)? };
        machine.write(address, allocated)
    }

    fn cuMemFreeAsync(address: CUdeviceptr, on: CUstream) {
        let on = stream_in(machine, device, on)?;
        let drained = machine.synchronize(on);
        if address == 0 { drained } else { machine.free(address).and(drained) }
    }

    fn cuMemHostAlloc(memory: *mut *mut c_void, bytes: usize, flags: c_uint) {
        let known =
            CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED;
        machine.require(flags & !known == 0, "a flag is unknown")?;
        let pinned = machine.allocate_pinned(device, bytes)?;
        machine.write(memory, pinned.cast())
    }

    fn cuMemFreeHost(memory: *mut c_void) {
        machine.free_pinned(memory.cast())
    }

    // The real call needs no context, but the simulator gives each device addresses of its own.
    fn cuMemAddressReserve(
        address: *mut CUdeviceptr,
        bytes: usize,
        alignment: usize,
        hint: CUdeviceptr,
        flags: c_ulonglong,
    ) {
        machine.require(flags == 0, "the flags are not zero")?;
        machine.require(alignment.count_ones() <= 1, "the alignment is not a power of two")?;
        if alignment as u64 > machine.granularity(device)? {
            return Err(Refusal::Unsupported);
        }
        let reserved = machine.reserve(device, bytes as u64)?;
        machine.write(address, reserved)
    }
}

exports! {
    use after_init as |machine, cuda|;

    // Nothing is cached, so a device's pool is only a name.
    fn cuDeviceGetDefaultMemPool(pool: *mut u64, device: CUdevice) {
        machine.write(pool, machine.device(device)? as u64 + 1)
    }

    fn cuMemPoolSetAttribute(pool: u64, which: c_uint, value: *mut c_void) {
        machine.require(pool != 0 && !value.is_null(), "an argument is null")?;
        if which == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD { Ok(()) } else { Err(Refusal::Unsupported) }
    }

    fn cuMemPoolTrimTo(pool: u64, keep: usize) {
        machine.require(pool != 0, "the pool is null")
    }

    fn cuMemGetAllocationGranularity(
        bytes: *mut usize,
        kind: *const CUmemAllocationProp,
        which: c_uint,
    ) {
        machine.require(which <= CU_MEM_ALLOC_GRANULARITY_RECOMMENDED, "the option is unknown")?;
        let device = device_for(machine, kind.as_ref())?;
        machine.write(bytes, machine.granularity(device)? as usize)
    }

    fn cuMemAddressFree(address: CUdeviceptr, bytes: usize) {
        machine.unreserve(address, bytes as u64)
    }

    fn cuMemCreate(
        page: *mut CUmemGenericAllocationHandle,
        bytes: usize,
        kind: *const CUmemAllocationProp,
        flags: c_ulonglong,
    ) {
        machine.require(flags == 0, "the flags are not zero")?;
        let device = device_for(machine, kind.as_ref())?;
        let flags = (*kind).allocFlags;
        let has_rdma = attribute(machine, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
        machine.require(flags[RDMA_FLAG] == 0 || has_rdma == Ok(1), "the device has no RDMA")?;
        let created = machine.create_page(device, bytes as u64)?;
        cuda.pages.insert(created, (device, flags));
        machine.write(page, created)
    }

    fn cuMemGetAllocationPropertiesFromHandle(
        kind: *mut CUmemAllocationProp,
        page: CUmemGenericAllocationHandle,
    ) {
        let &(device, flags) = cuda.pages.get(&page).ok_or(Refusal::BadValue)?;
        let location = CUmemLocation { r#type: CU_MEM_LOCATION_TYPE_DEVICE, id: device as _ };
        let r#type = CU_MEM_ALLOCATION_TYPE_PINNED;
        machine.write(kind, CUmemAllocationProp { r#type, location, allocFlags: flags, ..std::mem::zeroed() })
    }

    fn cuMemRelease(page: CUmemGenericAllocationHandle) {
        machine.destroy_page(page).map(|()| _ = cuda.pages.remove(&page))
    }

    fn cuMemMap(
        address: CUdeviceptr,
        bytes: usize,
        offset: usize,
        page: CUmemGenericAllocationHandle,
        flags: c_ulonglong,
    ) {
        machine.require(offset == 0 && flags == 0, "the offset or the flags are not zero")?;
        machine.map_without_access(address, page, bytes as u64)
    }

    fn cuMemSetAccess(address: CUdeviceptr, bytes: usize, to: *const CUmemAccessDesc, count: usize) {
        machine.require(!to.is_null() && count > 0, "no access is described")?;
        std::slice::from_raw_parts(to, count).iter().try_for_each(|access| {
            let device = device_at(machine, access.location)?;
            if access.flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE {
                return Err(Refusal::Unsupported);
            }
            machine.grant_access(device, address, bytes as u64)
        })
    }

    fn cuMemUnmap(address: CUdeviceptr, bytes: usize) {
        machine.unmap(address, bytes as u64)
    }
}
