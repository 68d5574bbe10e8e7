//! Plain, pinned and virtual memory, copies and fills.

use std::ffi::c_void;

use stand_in_core::{Refusal, exports};

use crate::header::*;
use crate::in_context;
use crate::streams::stream_in;

exports! {
    use in_context as |machine, (_, device)|;

    fn aclrtGetMemInfo(which: u32, free: *mut usize, total: *mut usize) {
        if which == ACL_HBM_MEM { machine.write_memory(device, free, total) } else { Err(Refusal::Unsupported) }
    }

    fn aclrtMallocAlign32(memory: *mut *mut c_void, bytes: usize, policy: u32) {
        if policy > ACL_MEM_MALLOC_NORMAL_ONLY {
            return Err(Refusal::Unsupported);
        }
        machine.allocate(device, bytes as u64).and_then(|at| machine.write(memory, at as _))
    }

    fn aclrtFree(memory: *mut c_void) {
        machine.free(memory as u64)
    }

    fn aclrtMallocHost(memory: *mut *mut c_void, bytes: usize) {
        machine.allocate_pinned(device, bytes).and_then(|at| machine.write(memory, at.cast()))
    }

    fn aclrtFreeHost(memory: *mut c_void) {
        machine.free_pinned(memory.cast())
    }

    fn aclrtReserveMemAddress(
        address: *mut *mut c_void,
        bytes: usize,
        alignment: usize,
        wanted: *mut c_void,
        flags: u64,
    ) {
        machine.require(alignment == 0 && wanted.is_null() && flags == 0, "a reserved argument is set")?;
        machine.reserve(device, bytes as u64).and_then(|at| machine.write(address, at as _))
    }

    fn aclrtReleaseMemAddress(address: *mut c_void) {
        let bytes = machine.reservation_size(address as u64)?;
        machine.unreserve(address as u64, bytes)
    }

    fn aclrtMallocPhysical(
        page: *mut aclrtDrvMemHandle,
        bytes: usize,
        kind: *const aclrtPhysicalMemProp,
        flags: u64,
    ) {
        let is_huge_page_here = kind.as_ref().is_some_and(|kind| {
            (kind.handleType, kind.allocationType, kind.reserve, flags) == (0, 0, 0, 0)
                && kind.memAttr == ACL_HBM_MEM_HUGE
                && kind.location.r#type == ACL_MEM_LOCATION_TYPE_DEVICE
                && kind.location.id as usize == device
        });
        machine.require(is_huge_page_here, "those are not the current device's huge pages")?;
        machine.create_page(device, bytes as u64).and_then(|created| machine.write(page, created))
    }

    fn aclrtFreePhysical(page: aclrtDrvMemHandle) {
        machine.destroy_page(page)
    }

    fn aclrtMapMem(
        address: *mut c_void,
        bytes: usize,
        offset: usize,
        page: aclrtDrvMemHandle,
        flags: u64,
    ) {
        machine.require(offset == 0 && flags == 0, "a reserved argument is set")?;
        machine.map(address as u64, page, bytes as u64)
    }

    fn aclrtUnmapMem(address: *mut c_void) {
        let bytes = machine.mapping_size(address as u64)?;
        machine.unmap(address as u64, bytes)
    }

    fn aclrtMemcpyAsync(
        to: *mut c_void,
        room: usize,
        from: *const c_void,
        bytes: usize,
        kind: u32,
        on: aclrtStream,
    ) {
        machine.require(bytes <= room, "the copy is larger than its destination")?;
        let (bytes, on) = (bytes as u64, stream_in(machine, device, on)?);
        match kind {
            ACL_MEMCPY_HOST_TO_DEVICE => machine.copy_to_device(to as u64, from.cast(), bytes, on),
            ACL_MEMCPY_DEVICE_TO_HOST => machine.copy_to_host(to.cast(), from as u64, bytes, on),
            ACL_MEMCPY_DEVICE_TO_DEVICE => {
                let is_aligned = (to.addr() | from.addr()).is_multiple_of(64);
                machine.require(is_aligned, "an address is not a multiple of 64")?;
                machine.copy_on_device(to as u64, from as u64, bytes, on)
            }
            _ => Err(Refusal::Unsupported),
        }
    }

    fn aclrtMemsetAsync(memory: *mut c_void, room: usize, value: i32, bytes: usize, on: aclrtStream) {
        machine.require(bytes <= room, "the fill is larger than its destination")?;
        let on = stream_in(machine, device, on)?;
        machine.fill(memory as u64, value as u8, bytes as u64, on)
    }
}
