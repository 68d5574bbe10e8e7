//! The books of device and pinned memory. Device addresses only rise, so a stale one stays wrong.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ptr::{self, NonNull};

use gpu_core::{Error, ErrorKind, display_size};
use slotmap::{DefaultKey, Key, SlotMap};

use crate::checker::{Checked, Failure, dead, require};
use crate::contents::Contents;
use crate::state::key;
use crate::work::{Space, Span, Work};
use crate::{Live, SimBuilder, ViolationKind};

const PINNED_ALIGNMENT: usize = 256;

/// Addresses with memory behind them: an allocation, or a mapped page.
struct Region {
    bytes: u64,
    page: Option<DefaultKey>,
}

struct Page {
    bytes: u64,
    is_mapped: bool,
}

pub(crate) struct Memory {
    capacity: u64,
    granularity: u64,
    alignment: u64,
    next_address: u64,
    used: u64,
    pub(crate) peak: u64,
    pub(crate) co_tenant: u64,
    regions: BTreeMap<u64, Region>,
    reservations: BTreeMap<u64, u64>,
    pages: SlotMap<DefaultKey, Page>,
    pinned: BTreeMap<u64, Layout>,
    pinned_bytes: u64,
    pinned_capacity: u64,
    pub(crate) contents: Contents,
}

impl Memory {
    pub(crate) fn new(settings: &SimBuilder) -> Self {
        Self {
            capacity: settings.info.total_memory,
            granularity: settings.granularity,
            alignment: settings.granularity.max(settings.info.alignment),
            // Devices start far apart, so that one's address means nothing to another.
            next_address: (1 << 44) + ((settings.info.index as u64) << 52),
            used: 0,
            peak: 0,
            co_tenant: 0,
            regions: BTreeMap::new(),
            reservations: BTreeMap::new(),
            pages: SlotMap::new(),
            pinned: BTreeMap::new(),
            pinned_bytes: 0,
            pinned_capacity: settings.pinned_capacity,
            contents: Contents::default(),
        }
    }

    pub(crate) fn free_bytes(&self) -> u64 {
        self.capacity - self.used - self.co_tenant
    }

    pub(crate) fn live(&self) -> Live {
        let mappings = self.pages.values().filter(|page| page.is_mapped).count();
        Live {
            bytes: self.used,
            pinned_bytes: self.pinned_bytes,
            allocations: self.regions.len() - mappings,
            pinned: self.pinned.len(),
            reservations: self.reservations.len(),
            pages: self.pages.len(),
            mappings,
            ..Live::default()
        }
    }

    /// The whole granules that `bytes` take, if that many are free.
    fn room_for(&self, bytes: u64) -> Checked<u64> {
        let whole = bytes.checked_next_multiple_of(self.granularity);
        whole.filter(|&whole| whole <= self.free_bytes()).ok_or(Failure::Refused(bytes))
    }

    fn charge(&mut self, bytes: u64) {
        self.used += bytes;
        self.peak = self.peak.max(self.used);
    }

    /// New addresses, with a gap behind them that catches overruns.
    fn new_range(&mut self, bytes: u64) -> Checked<u64> {
        let start = self.next_address.checked_next_multiple_of(self.alignment);
        let next = start.and_then(|start| start.checked_add(bytes)?.checked_add(self.granularity));
        let Some((start, next)) = start.zip(next) else {
            let message = format!("no room for {} of device addresses", display_size(bytes));
            return Err(Failure::Error(Error::new(ErrorKind::OutOfMemory, message)));
        };
        self.next_address = next;
        Ok(start)
    }

    fn require_granules(&self, bytes: u64) -> Checked<()> {
        let is_whole = bytes > 0 && bytes.is_multiple_of(self.granularity);
        require(is_whole, "a size or address is not a positive multiple of the granularity")
    }

    pub(crate) fn allocate(&mut self, bytes: u64) -> Checked<u64> {
        require(bytes > 0, "the size is zero")?;
        let whole = self.room_for(bytes)?;
        let address = self.new_range(whole)?;
        self.charge(whole);
        self.regions.insert(address, Region { bytes, page: None });
        Ok(address)
    }

    pub(crate) fn free(&mut self, address: u64, bytes: u64) -> Checked<()> {
        let region = self.regions.get(&address).filter(|region| region.page.is_none());
        let region = region.ok_or_else(|| dead("allocation at", address))?;
        require(region.bytes == bytes, "the size is not that of the allocation")?;
        self.used -= bytes.next_multiple_of(self.granularity);
        self.remove_region(address, bytes);
        Ok(())
    }

    fn remove_region(&mut self, address: u64, bytes: u64) {
        self.regions.remove(&address);
        self.contents.forget(address..address + bytes);
    }

    pub(crate) fn reserve(&mut self, bytes: u64) -> Checked<u64> {
        self.require_granules(bytes)?;
        let address = self.new_range(bytes)?;
        self.reservations.insert(address, bytes);
        Ok(address)
    }

    pub(crate) fn unreserve(&mut self, address: u64, bytes: u64) -> Checked<()> {
        let size = self.reservations.get(&address).ok_or_else(|| dead("reservation", address))?;
        require(*size == bytes, "the size is not that of the reservation")?;
        require(self.is_vacant(Span::device(address, bytes)), "a page is still mapped there")?;
        self.reservations.remove(&address);
        Ok(())
    }

    fn is_vacant(&self, span: Span) -> bool {
        let last = self.regions.range(..span.end()).next_back();
        last.is_none_or(|(start, region)| start + region.bytes <= span.start)
    }

    pub(crate) fn create_page(&mut self, bytes: u64) -> Checked<u64> {
        self.require_granules(bytes)?;
        self.charge(self.room_for(bytes)?);
        Ok(self.pages.insert(Page { bytes, is_mapped: false }).data().as_ffi())
    }

    fn require_idle_page(&self, handle: u64, bytes: u64) -> Checked<()> {
        let page = self.pages.get(key(handle)).ok_or_else(|| dead("page", handle))?;
        require(page.bytes == bytes, "the size is not that of the page")?;
        require(!page.is_mapped, "the page is mapped")
    }

    pub(crate) fn destroy_page(&mut self, handle: u64, bytes: u64) -> Checked<()> {
        self.require_idle_page(handle, bytes)?;
        self.pages.remove(key(handle));
        self.used -= bytes;
        Ok(())
    }

    pub(crate) fn map(&mut self, address: u64, handle: u64, bytes: u64) -> Checked<()> {
        self.require_idle_page(handle, bytes)?;
        self.require_granules(address)?;
        let span = Span::device(address, bytes);
        let reservation = self.reservations.range(..=address).next_back();
        let is_reserved = reservation.is_some_and(|(start, size)| span.end() <= start + size);
        require(is_reserved, "the range is not inside one reservation")?;
        require(self.is_vacant(span), "a page is already mapped there")?;
        self.pages[key(handle)].is_mapped = true;
        self.regions.insert(address, Region { bytes, page: Some(key(handle)) });
        Ok(())
    }

    pub(crate) fn unmap(&mut self, address: u64, bytes: u64) -> Checked<()> {
        let Some(&Region { bytes: size, page: Some(page) }) = self.regions.get(&address) else {
            return Err(dead("mapping at", address));
        };
        require(size == bytes, "the size is not that of the mapping")?;
        self.pages[page].is_mapped = false;
        self.remove_region(address, bytes);
        Ok(())
    }

    pub(crate) fn allocate_pinned(&mut self, bytes: usize) -> Checked<NonNull<u8>> {
        require(bytes > 0, "the size is zero")?;
        let fits = bytes as u64 <= self.pinned_capacity - self.pinned_bytes;
        let layout = Layout::from_size_align(bytes, PINNED_ALIGNMENT).ok().filter(|_| fits);
        // SAFETY: the size is not zero.
        let memory = layout.and_then(|layout| NonNull::new(unsafe { alloc::alloc_zeroed(layout) }));
        let Some((memory, layout)) = memory.zip(layout) else {
            let message = format!("cannot pin {} of host memory", display_size(bytes as u64));
            return Err(Failure::Error(Error::new(ErrorKind::HostOutOfMemory, message)));
        };
        self.pinned.insert(memory.expose_provenance().get() as u64, layout);
        self.pinned_bytes += bytes as u64;
        Ok(memory)
    }

    pub(crate) fn free_pinned(&mut self, span: Span) -> Checked<()> {
        let layout = self.pinned.get(&span.start).copied();
        let layout = layout.ok_or_else(|| dead("pinned allocation at", span.start))?;
        require(layout.size() as u64 == span.bytes, "the size is not that of the allocation")?;
        self.pinned.remove(&span.start);
        self.pinned_bytes -= span.bytes;
        // SAFETY: `allocate_pinned` made it with this layout, and it has just left the books.
        unsafe { alloc::dealloc(host_bytes(span).cast(), layout) };
        Ok(())
    }

    fn is_backed(&self, span: Span) -> bool {
        if span.space == Space::Host {
            let around = self.pinned.range(..=span.start).next_back();
            return around.is_some_and(|(at, layout)| span.end() <= at + layout.size() as u64);
        }
        let mut reached = span.start;
        loop {
            match self.regions.range(..=reached).next_back() {
                Some((at, region)) if at + region.bytes > reached => reached = at + region.bytes,
                _ => return false,
            }
            if reached >= span.end() {
                return true;
            }
        }
    }

    pub(crate) fn require_backed(&self, span: Span) -> Checked<()> {
        require(span.bytes > 0, "the size is zero")?;
        if self.is_backed(span) {
            return Ok(());
        }
        let lack = if span.space == Space::Host { "pinned" } else { "mapped" };
        Err(Failure::Misuse(ViolationKind::Unmapped, format!("{span} is not all {lack}")))
    }

    pub(crate) fn run(&mut self, work: Work) {
        // Memory that went away under queued work was reported when it went.
        if !work.uses().all(|(span, _)| self.is_backed(span)) {
            return;
        }
        match work {
            Work::Copy { to, from } if from.space == Space::Host => {
                // SAFETY: the range is pinned memory, which the caller lent until the copy is done.
                self.contents.write(to.start, unsafe { &*host_bytes(from) });
            }
            Work::Copy { to, from } if to.space == Space::Host => {
                // SAFETY: as above, and the loan of a destination is exclusive.
                self.contents.read(from.start, unsafe { &mut *host_bytes(to) });
            }
            Work::Copy { to, from } => self.contents.copy(to.start, from.range()),
            Work::Fill(span, value) => self.contents.fill(span.range(), value),
            Work::Touch(..) => {}
        }
    }
}

fn host_bytes(span: Span) -> *mut [u8] {
    let start = ptr::with_exposed_provenance_mut(span.start as usize);
    ptr::slice_from_raw_parts_mut(start, span.bytes as usize)
}
