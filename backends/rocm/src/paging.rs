//! Virtual memory.
//!
//! ROCm is reported to refuse access to mappings of mixed sizes, and to corrupt its books when one
//! call unmaps several. So a page is a list of equal chunks, each mapped and unmapped by itself.

use std::collections::{HashMap, VecDeque};
use std::ptr::null_mut;

use gpu_core::device::{Paging, RawPage};
use gpu_core::{Device, Error, ErrorKind, Result};
use gpu_headroom_driver::{log_failure, memory_refused, output};
use parking_lot::Mutex;

use crate::RocmDevice;
use crate::types::*;

/// A huge page, so that the device's page tables stay small.
pub(crate) const CHUNK: u64 = 2 << 20;

#[derive(Default)]
pub(crate) struct Chunks {
    /// The handles of each page, which goes by its first.
    pages: Mutex<HashMap<RawPage, Vec<u64>>>,
    /// A page cannot be left half mapped or half destroyed. What the runtime refuses to undo
    /// waits here, oldest first, and nothing is made or mapped until it has been undone.
    debts: Mutex<VecDeque<Debt>>,
}

#[derive(Clone, Copy)]
enum Debt {
    Unmap { address: u64 },
    Release { handle: u64 },
}

fn chunks_at(address: u64, bytes: u64) -> impl Iterator<Item = u64> {
    (address..address + bytes).step_by(CHUNK as usize)
}

impl RocmDevice {
    fn location(&self) -> hipMemLocation {
        hipMemLocation { r#type: hipMemLocationTypeDevice, id: self.ordinal() }
    }

    /// Ordinary device memory, which this API calls pinned because it does not migrate.
    fn chunk_kind(&self) -> hipMemAllocationProp {
        let (r#type, location) = (hipMemAllocationTypePinned, self.location());
        hipMemAllocationProp { r#type, location, ..Default::default() }
    }

    /// What the runtime wants every size to be a multiple of.
    pub(crate) fn runtime_granularity(&self) -> Result<u64> {
        let (kind, which) = (self.chunk_kind(), hipMemAllocationGranularityRecommended);
        let bytes = self.call(|api| {
            // SAFETY: both pointers are to locals.
            output(|bytes| unsafe { api.hipMemGetAllocationGranularity(bytes, &kind, which) })
        })?;
        Ok(bytes as u64)
    }

    /// Pays the debts, up to the first that the runtime refuses. A lost device forgives them.
    pub(crate) fn settle(&self) -> Result<()> {
        let (mut debts, mut outcome) = (self.chunks.debts.lock(), Ok(()));
        while let Some(&debt) = debts.front() {
            // SAFETY: a debt is for a chunk that is idle, and its unmapping precedes its release.
            let paid = self.call(|api| unsafe {
                match debt {
                    Debt::Unmap { address } => api.hipMemUnmap(address as _, CHUNK as _),
                    Debt::Release { handle } => api.hipMemRelease(handle as _),
                }
            });
            match paid {
                Err(error) if error.kind() != ErrorKind::DeviceLost => return Err(error),
                paid => outcome = outcome.and(paid),
            }
            debts.pop_front();
        }
        outcome
    }

    /// Undoes something now or later. Only a lost device makes that fail.
    fn undo(&self, debts: impl Iterator<Item = Debt>) -> Result<()> {
        self.chunks.debts.lock().extend(debts);
        match self.settle() {
            Err(lost) if lost.kind() == ErrorKind::DeviceLost => return Err(lost),
            outcome => log_failure("give back virtual memory yet", outcome),
        }
        Ok(())
    }

    fn release(&self, handles: Vec<u64>) -> Result<()> {
        self.undo(handles.into_iter().map(|handle| Debt::Release { handle }))
    }
}

// SAFETY: the runtime keeps reservations and chunks disjoint, and the self-test has shown that work
// may cross from one chunk to the next.
unsafe impl Paging for RocmDevice {
    fn granularity(&self) -> u64 {
        CHUNK
    }

    fn reserve(&self, bytes: u64) -> Result<u64> {
        let address = self.call(|api| {
            // SAFETY: the out-parameter is a local.
            output(|at| unsafe {
                api.hipMemAddressReserve(at, bytes as _, CHUNK as _, null_mut(), 0)
            })
        })? as u64;
        if address.is_multiple_of(CHUNK) {
            return Ok(address);
        }
        // SAFETY: the reservation is new.
        log_failure("give back a reservation", unsafe { self.unreserve(address, bytes) });
        Err(Error::new(ErrorKind::Unsupported, "hipMemAddressReserve ignores its alignment"))
    }

    unsafe fn unreserve(&self, address: u64, bytes: u64) -> Result<()> {
        self.settle()?;
        // SAFETY: the caller's promise.
        self.call(|api| unsafe { api.hipMemAddressFree(address as _, bytes as _) })
    }

    fn create_page(&self, bytes: u64) -> Result<RawPage> {
        self.settle()?;
        let (kind, mut handles) = (self.chunk_kind(), Vec::new());
        let created = self.call(|api| {
            chunks_at(0, bytes).try_for_each(|_| {
                // SAFETY: both pointers are to locals.
                let handle =
                    output(|chunk| unsafe { api.hipMemCreate(chunk, CHUNK as _, &kind, 0) });
                handle.map(|handle| handles.push(handle as u64))
            })
        });
        if let Err(error) = created {
            self.release(handles)?;
            return Err(memory_refused(error, bytes, self.info()));
        }
        let page = RawPage(handles.first().copied().unwrap_or_default());
        self.chunks.pages.lock().insert(page, handles);
        Ok(page)
    }

    unsafe fn destroy_page(&self, page: RawPage, _bytes: u64) -> Result<()> {
        let handles = self.chunks.pages.lock().remove(&page);
        self.release(handles.unwrap_or_default())
    }

    unsafe fn map(&self, address: u64, page: RawPage, bytes: u64) -> Result<()> {
        self.settle()?;
        let handles = self.chunks.pages.lock().get(&page).cloned().unwrap_or_default();
        let access =
            hipMemAccessDesc { location: self.location(), flags: hipMemAccessFlagsProtReadWrite };
        let mut mapped = 0;
        // SAFETY: the caller's promise.
        let outcome = self.call(|api| unsafe {
            chunks_at(address, bytes).zip(handles).try_for_each(|(at, handle)| {
                api.hipMemMap(at as _, CHUNK as _, 0, handle as _, 0)?;
                mapped += CHUNK;
                api.hipMemSetAccess(at as _, CHUNK as _, &access, 1)
            })
        });
        // SAFETY: no work can have used what was mapped so far.
        outcome.or_else(|error| unsafe { self.unmap(address, mapped) }.and(Err(error)))
    }

    unsafe fn unmap(&self, address: u64, bytes: u64) -> Result<()> {
        self.undo(chunks_at(address, bytes).map(|address| Debt::Unmap { address }))
    }
}
