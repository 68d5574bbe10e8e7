//! Plain, pinned and virtual memory.

use std::ffi::{c_uint, c_ulonglong, c_void};
use std::ptr::null_mut;

use stand_in_core::{Machine, Outcome, Refusal, exports};

use crate::header::*;
use crate::on_device;

const ROCM_6_4_0: i32 = 60_443_482;

impl hipMemLocation {
    fn device(&self, machine: &mut Machine) -> Outcome<usize> {
        machine.require(self.r#type == hipMemLocationTypeDevice, "the location is no device")?;
        machine.device(self.id)
    }
}

/// The device on which `kind` asks for memory that is not shared with another process.
fn device_for(machine: &mut Machine, kind: Option<&hipMemAllocationProp>) -> Outcome<usize> {
    let kind = kind.filter(|kind| kind.r#type == hipMemAllocationTypePinned);
    match kind.ok_or_else(|| machine.violation(Refusal::BadValue, "the memory is not pinned"))? {
        kind if kind.requestedHandleType == 0 => kind.location.device(machine),
        _ => Err(Refusal::Unsupported),
    }
}

exports! {
    use on_device as |machine, (hip, device)|;

    fn hipMemGetInfo(free: *mut usize, total: *mut usize) {
        machine.write_memory(device, free, total)
    }

    fn hipMalloc(memory: *mut *mut c_void, bytes: usize) {
        let address = if bytes == 0 { 0 } else { machine.allocate(device, bytes as u64)? };
        machine.write(memory, address as _)
    }

    fn hipFree(memory: *mut c_void) {
        if memory.is_null() { Ok(()) } else { machine.free(memory as u64) }
    }

    fn hipHostMalloc(memory: *mut *mut c_void, bytes: usize, flags: c_uint) {
        if flags & !(hipHostMallocPortable | hipHostMallocMapped) != 0 {
            return Err(Refusal::Unsupported);
        }
        let pinned = if bytes == 0 { null_mut() } else { machine.allocate_pinned(device, bytes)? };
        machine.write(memory, pinned.cast())
    }

    fn hipHostFree(memory: *mut c_void) {
        machine.sim(device).complete_all();
        if memory.is_null() { Ok(()) } else { machine.free_pinned(memory.cast()) }
    }

    fn hipMemGetAllocationGranularity(
        bytes: *mut usize,
        kind: *const hipMemAllocationProp,
        which: c_uint,
    ) {
        machine.require(which <= hipMemAllocationGranularityRecommended, "the option is unknown")?;
        let granularity = device_for(machine, kind.as_ref()).and_then(|it| machine.granularity(it))?;
        machine.write(bytes, granularity as usize)
    }

    fn hipMemAddressReserve(
        address: *mut *mut c_void,
        bytes: usize,
        alignment: usize,
        hint: *mut c_void,
        flags: c_ulonglong,
    ) {
        machine.require(flags == 0 && alignment.count_ones() <= 1, "bad flags or alignment")?;
        let reserved = machine.reserve(device, bytes as u64)?;
        machine.write(address, reserved as _)
    }

    fn hipMemAddressFree(address: *mut c_void, bytes: usize) {
        machine.unreserve(address as u64, bytes as u64)
    }

    fn hipMemCreate(
        page: *mut hipMemGenericAllocationHandle_t,
        bytes: usize,
        kind: *const hipMemAllocationProp,
        flags: c_ulonglong,
    ) {
        let owner = device_for(machine, kind.as_ref().filter(|_| flags == 0))?;
        machine.create_page(owner, bytes as u64).and_then(|created| machine.write(page, created))
    }

    fn hipMemRelease(page: hipMemGenericAllocationHandle_t) {
        let held = machine.sim(device).live().bytes;
        machine.destroy_page(page)?;
        if machine.settings().version == ROCM_6_4_0 {
            machine.sim(device).co_tenant_take(held - machine.sim(device).live().bytes);
        }
        Ok(())
    }

    fn hipMemMap(
        address: *mut c_void,
        bytes: usize,
        offset: usize,
        page: hipMemGenericAllocationHandle_t,
        flags: c_ulonglong,
    ) {
        machine.require(offset == 0 && flags == 0, "the offset or the flags are not zero")?;
        hip.has_fresh_mapping = true;
        machine.map_without_access(address as u64, page, bytes as u64)
    }

    fn hipMemSetAccess(address: *mut c_void, bytes: usize, to: *const hipMemAccessDesc, n: usize) {
        let is_usual = *hip.first_mapping_size.get_or_insert(bytes) == bytes;
        machine.require(is_usual, "the mappings differ in size")?;
        let Some(access) = to.as_ref().filter(|_| n == 1) else { return Err(Refusal::Unsupported) };
        machine.require(access.flags == hipMemAccessFlagsProtReadWrite, "the access is partial")?;
        let user = access.location.device(machine)?;
        machine.grant_access(user, address as u64, bytes as u64)
    }

    fn hipMemUnmap(address: *mut c_void, bytes: usize) {
        machine.unmap(address as u64, bytes as u64)
    }
}
