//! The memory that the pool holds from the driver: pages in reserved addresses, or segments.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use gpu_core::device::{Paging, RawPage};
use gpu_core::{Device, Error, ErrorKind, Result};

pub(crate) struct Backing {
    device: Arc<dyn Device>,
    budget: u64,
    reserve: u64,
    /// Sizes by address.
    segments: BTreeMap<u64, u64>,
    reservations: BTreeMap<u64, u64>,
    /// Pages and their sizes, by address.
    mapped: BTreeMap<u64, (RawPage, u64)>,
    /// Unmapped pages and their sizes, kept because creating one costs as much as mapping it.
    spare: Vec<(RawPage, u64)>,
    /// Segments and pages, spare ones included.
    held: u64,
}

fn paging_of(device: &dyn Device) -> Result<&dyn Paging> {
    device.paging().ok_or_else(|| Error::new(ErrorKind::Unsupported, "the device has no paging"))
}

impl Backing {
    pub(crate) fn new(device: Arc<dyn Device>, budget: u64, reserve: u64) -> Self {
        let (segments, reservations, mapped) = Default::default();
        Self { device, budget, reserve, segments, reservations, mapped, spare: Vec::new(), held: 0 }
    }

    pub(crate) fn held(&self) -> u64 {
        self.held
    }

    pub(crate) fn spare_bytes(&self) -> u64 {
        self.spare.iter().map(|page| page.1).sum()
    }

    /// The most that the pool could hold now, by its budget and by what others leave of the device.
    pub(crate) fn limit(&self) -> Result<u64> {
        let free = match self.device.memory() {
            Ok(memory) => memory.free,
            Err(error) if error.kind() == ErrorKind::DeviceLost => return Err(error),
            Err(_) => return Ok(self.budget),
        };
        Ok(self.budget.min(self.held.saturating_add(free).saturating_sub(self.reserve)))
    }

    /// Whether the driver has `bytes` beyond the reserve, whatever it calls free. It finds out by
    /// taking them for a moment, as a page if `is_paged`.
    pub(crate) fn probe(&self, bytes: u64, is_paged: bool) -> Result<bool> {
        let bytes = bytes.saturating_add(self.reserve);
        let outcome = if is_paged {
            let paging = paging_of(&*self.device)?;
            let bytes = bytes.next_multiple_of(paging.granularity());
            // SAFETY: the page is new, and is not mapped.
            paging.create_page(bytes).and_then(|page| unsafe { paging.destroy_page(page, bytes) })
        } else {
            // SAFETY: the allocation is new, and no work has seen it.
            self.device.allocate(bytes).and_then(|at| unsafe { self.device.free(at, bytes) })
        };
        match outcome {
            Err(error) if error.kind() == ErrorKind::DeviceLost => Err(error),
            outcome => Ok(outcome.is_ok()),
        }
    }

    pub(crate) fn add_segment(&mut self, bytes: u64) -> Result<Range<u64>> {
        let address = self.device.allocate(bytes)?;
        self.segments.insert(address, bytes);
        self.held += bytes;
        Ok(address..address + bytes)
    }

    pub(crate) fn add_reservation(&mut self, bytes: u64) -> Result<Range<u64>> {
        let address = paging_of(&*self.device)?.reserve(bytes)?;
        self.reservations.insert(address, bytes);
        Ok(address..address + bytes)
    }

    /// Gives back the reservation at `address`, in which nothing is mapped. After a failure it is
    /// tried again when the pool drops.
    pub(crate) fn remove_reservation(&mut self, address: u64) -> Result<()> {
        if let Some(&bytes) = self.reservations.get(&address) {
            // SAFETY: the reservation is ours and whole, and nothing is mapped in it.
            unsafe { paging_of(&*self.device)?.unreserve(address, bytes) }?;
            self.reservations.remove(&address);
        }
        Ok(())
    }

    /// Puts memory behind an unmapped page of a reservation, holding
    /// at most `limit` bytes in all.
    pub(crate) fn map(&mut self, addresses: &Range<u64>, limit: u64) -> Result<()> {
        let (address, bytes) = (addresses.start, addresses.end - addresses.start);
        let page = match self.spare.iter().rposition(|page| page.1 == bytes) {
            Some(at) => self.spare.remove(at).0,
            None => {
                self.drop_spares(limit.saturating_sub(bytes))?;
                let page = paging_of(&*self.device)?.create_page(bytes)?;
                self.held += bytes;
                page
            }
        };
        // SAFETY: the page is unmapped, and the addresses are reserved and have nothing behind them.
        let mapping = unsafe { paging_of(&*self.device)?.map(address, page, bytes) };
        match mapping {
            Ok(()) => drop(self.mapped.insert(address, (page, bytes))),
            Err(_) => self.spare.push((page, bytes)),
        }
        mapping
    }

    /// Unmaps the page at `address` and keeps it spare, or frees the segment there.
    ///
    /// # Safety
    ///
    /// No unfinished work touches it, and no block in it is live.
    pub(crate) unsafe fn evict(&mut self, address: u64) -> Result<()> {
        if let Some(&(page, bytes)) = self.mapped.get(&address) {
            // SAFETY: this is one whole mapping, and the caller says that it is idle.
            unsafe { paging_of(&*self.device)?.unmap(address, bytes) }?;
            self.mapped.remove(&address);
            self.spare.push((page, bytes));
        } else if let Some(&bytes) = self.segments.get(&address) {
            // SAFETY: this is one whole allocation, and the caller says that it is idle.
            unsafe { self.device.free(address, bytes) }?;
            self.segments.remove(&address);
            self.held -= bytes;
        }
        Ok(())
    }

    /// Gives back spare pages until at most `keep` bytes are held or none is left.
    pub(crate) fn drop_spares(&mut self, keep: u64) -> Result<()> {
        while let Some(&(page, bytes)) = self.spare.last().filter(|_| self.held > keep) {
            // SAFETY: a spare page is ours, and is not mapped.
            unsafe { paging_of(&*self.device)?.destroy_page(page, bytes) }?;
            self.spare.pop();
            self.held -= bytes;
        }
        Ok(())
    }

    /// Gives back all that the driver will take, going on after a failure.
    ///
    /// # Safety
    ///
    /// No unfinished work touches any of it, and it is not used again.
    pub(crate) unsafe fn release_all(&mut self) {
        let addresses: Vec<_> = self.mapped.keys().chain(self.segments.keys()).copied().collect();
        // SAFETY: the caller's promise.
        let mut outcomes: Vec<_> =
            addresses.into_iter().map(|at| unsafe { self.evict(at) }).collect();
        outcomes.push(self.drop_spares(0));
        for (address, bytes) in self.reservations.clone() {
            if self.mapped.range(address..address + bytes).next().is_none() {
                outcomes.push(self.remove_reservation(address));
            }
        }
        if let Some(error) = outcomes.into_iter().find_map(Result::err) {
            tracing::debug!(%error, "the driver did not take back all of a pool's memory");
        }
    }
}
