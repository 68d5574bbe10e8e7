//! Plain, pinned and virtual memory.

#![allow(clippy::undocumented_unsafe_blocks, reason = "the simulator checks all it is given")]

use std::ptr::NonNull;

use gpu_core::Device;
use gpu_core::device::Paging;

use crate::{Machine, Outcome, Refusal};

/// Plain and pinned memory.
impl Machine {
    /// Writes how much of a device's memory is free, and how much there is.
    ///
    /// # Safety
    ///
    /// As for [`write`](Self::write).
    pub unsafe fn write_memory(
        &mut self,
        device: usize,
        free: *mut usize,
        total: *mut usize,
    ) -> Outcome {
        let memory = self.on(device, |sim| sim.memory())?;
        let reported = memory.free.saturating_sub(self.settings().unreported);
        unsafe { self.write(free, reported as usize).and(self.write(total, memory.total as usize)) }
    }

    /// Allocates device memory. A size of zero is a violation.
    pub fn allocate(&mut self, device: usize, bytes: u64) -> Outcome<u64> {
        self.refuse_under_strict_capture()?;
        let address = self.on(device, |sim| sim.allocate(bytes))?;
        self.allocations.insert(address, (device, bytes));
        Ok(address)
    }

    /// Frees the allocation that starts at `address`.
    pub fn free(&mut self, address: u64) -> Outcome {
        self.refuse_under_strict_capture()?;
        let entry = self.allocations.get(&address).copied();
        let (device, bytes) = self.live(entry, "allocation at", address).map_err(as_bad_value)?;
        let forget = |machine: &mut Self| _ = machine.allocations.remove(&address);
        self.release(device, self.waiting(|sim| unsafe { sim.free(address, bytes) }), forget)
    }

    /// Allocates pinned memory, which other devices treat as pageable.
    pub fn allocate_pinned(&mut self, device: usize, bytes: usize) -> Outcome<*mut u8> {
        self.refuse_under_strict_capture()?;
        let memory = self.on(device, |sim| sim.allocate_pinned(bytes))?.as_ptr();
        self.pinned.insert(memory.addr() as u64, (device, bytes as u64));
        Ok(memory)
    }

    /// Frees the pinned allocation that starts at `memory`.
    pub fn free_pinned(&mut self, memory: *mut u8) -> Outcome {
        self.refuse_under_strict_capture()?;
        let address = memory.addr() as u64;
        let entry = self.pinned.get(&address).copied().zip(NonNull::new(memory));
        let ((device, bytes), memory) =
            self.live(entry, "pinned allocation at", address).map_err(as_bad_value)?;
        let forget = |machine: &mut Self| _ = machine.pinned.remove(&address);
        self.release(device, |sim| unsafe { sim.free_pinned(memory, bytes as usize) }, forget)
    }

    /// Whether `memory` points into an allocation that was pinned for `device`.
    pub fn is_pinned_on(&self, device: usize, memory: *const u8) -> bool {
        let address = memory.addr() as u64;
        let around = self.pinned.range(..=address).next_back();
        around.is_some_and(|(start, &(owner, bytes))| owner == device && address < start + bytes)
    }
}

/// Virtual memory. A page is mapped whole, once, into a reservation made for its own device.
impl Machine {
    /// The smallest page.
    pub fn granularity(&self, device: usize) -> Outcome<u64> {
        Ok(self.sim(device).paging().ok_or(Refusal::Unsupported)?.granularity())
    }

    /// Reserves addresses.
    pub fn reserve(&mut self, device: usize, bytes: u64) -> Outcome<u64> {
        self.granularity(device)?;
        let address = self.on(device, |sim| sim.reserve(bytes))?;
        self.reservations.insert(address, (device, bytes));
        Ok(address)
    }

    /// The size of the reservation that starts at `address`.
    pub fn reservation_size(&mut self, address: u64) -> Outcome<u64> {
        Ok(self.reservation(address)?.1)
    }

    fn reservation(&mut self, address: u64) -> Outcome<(usize, u64)> {
        let entry = self.reservations.get(&address).copied();
        self.live(entry, "reservation at", address).map_err(as_bad_value)
    }

    /// Gives back a whole, empty reservation.
    pub fn unreserve(&mut self, address: u64, bytes: u64) -> Outcome {
        let (device, _) = self.reservation(address)?;
        let forget = |machine: &mut Self| _ = machine.reservations.remove(&address);
        self.release(device, |sim| unsafe { sim.unreserve(address, bytes) }, forget)
    }

    /// Takes physical memory.
    pub fn create_page(&mut self, device: usize, bytes: u64) -> Outcome<u64> {
        self.granularity(device)?;
        let raw = self.on(device, |sim| sim.create_page(bytes))?;
        let handle = self.new_handle();
        self.pages.insert(handle, (device, (raw, bytes)));
        Ok(handle)
    }

    /// Gives back a page that is not mapped.
    pub fn destroy_page(&mut self, page: u64) -> Outcome {
        let (device, (raw, bytes)) = self.live(self.pages.get(&page).copied(), "page", page)?;
        let forget = |machine: &mut Self| _ = machine.pages.remove(&page);
        self.release(device, |sim| unsafe { sim.destroy_page(raw, bytes) }, forget)
    }

    /// Maps a page, ready for use.
    pub fn map(&mut self, address: u64, page: u64, bytes: u64) -> Outcome {
        let (device, (raw, _)) = self.live(self.pages.get(&page).copied(), "page", page)?;
        self.on(device, |sim| unsafe { sim.map(address, raw, bytes) })?;
        self.mappings.insert(address, (device, bytes));
        self.access.insert(address, vec![device]);
        Ok(())
    }

    /// Maps a page that no work may touch before [`grant_access`](Self::grant_access).
    pub fn map_without_access(&mut self, address: u64, page: u64, bytes: u64) -> Outcome {
        self.map(address, page, bytes)?;
        self.access.remove(&address);
        Ok(())
    }

    /// Lets `device` use a run of whole mappings, its own or a peer's.
    pub fn grant_access(&mut self, device: usize, address: u64, bytes: u64) -> Outcome {
        let (mut reached, end) = (address, address.saturating_add(bytes));
        while let Some(&(_, size)) = self.mappings.get(&reached).filter(|_| reached < end) {
            reached += size;
        }
        self.require(bytes > 0 && reached == end, "the range is not a run of whole mappings")?;
        for (&start, _) in self.mappings.range(address..end) {
            self.access.entry(start).or_default().push(device);
        }
        Ok(())
    }

    /// Where each mapping that overlaps a range starts.
    pub fn mappings_under(&self, address: u64, bytes: u64) -> impl Iterator<Item = u64> {
        let below_the_end = self.mappings.range(..address.saturating_add(bytes)).rev();
        below_the_end.take_while(move |(start, (_, size))| **start + size > address).map(|it| *it.0)
    }

    pub(crate) fn can_access(&self, device: usize, address: u64, bytes: u64) -> bool {
        let is_granted = |start| self.access.get(&start).is_some_and(|to| to.contains(&device));
        self.mappings_under(address, bytes).all(is_granted)
    }

    /// The device whose memory is at `address`.
    pub(crate) fn owner_of(&self, address: u64) -> Option<usize> {
        let mut ranges = self.reservations.iter().chain(&self.allocations);
        let around = ranges.find(|&(&start, &(_, size))| (start..start + size).contains(&address));
        around.map(|(_, &(device, _))| device)
    }

    /// The size of the mapping that starts at `address`.
    pub fn mapping_size(&mut self, address: u64) -> Outcome<u64> {
        Ok(self.mapping(address)?.1)
    }

    fn mapping(&mut self, address: u64) -> Outcome<(usize, u64)> {
        let entry = self.mappings.get(&address).copied();
        self.live(entry, "mapping at", address).map_err(as_bad_value)
    }

    /// Undoes exactly one mapping.
    pub fn unmap(&mut self, address: u64, bytes: u64) -> Outcome {
        let (device, _) = self.mapping(address)?;
        let forget = |machine: &mut Self| {
            machine.mappings.remove(&address);
            machine.access.remove(&address);
        };
        self.release(device, self.waiting(|sim| unsafe { sim.unmap(address, bytes) }), forget)
    }
}

/// Drivers take a wrong address for a bad value, not for a bad handle.
fn as_bad_value(_: Refusal) -> Refusal {
    Refusal::BadValue
}
