//! What all host devices of this process have been promised.
//!
//! The kernel counts memory only once it is touched, and kills when a touch cannot be served. So
//! what was promised but is still untouched has to come off the kernel's figures.

use std::collections::HashMap;
use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use gpu_core::Result;
use gpu_core::device::MemoryInfo;
use parking_lot::Mutex;

use crate::limits::Sources;
use crate::mapping::resident_bytes;

/// A reading costs far more than a mapping, so a burst of requests shares one.
const READING_LASTS: Duration = Duration::from_millis(10);

pub(crate) static LEDGER: LazyLock<Mutex<Ledger>> = LazyLock::new(|| {
    Mutex::new(Ledger {
        sources: Sources::find(Path::new("/proc")),
        promised: 0,
        ranges: HashMap::new(),
        credit: 0,
        read_at: Instant::now(),
    })
});

struct Range {
    bytes: u64,
    resident: u64,
}

pub(crate) struct Ledger {
    sources: Sources,
    promised: u64,
    /// The promised memory that is mapped, by address.
    ranges: HashMap<u64, Range>,
    /// What may be promised without a new reading.
    credit: u64,
    read_at: Instant,
}

impl Ledger {
    pub(crate) fn read(&mut self) -> Result<MemoryInfo> {
        // Looking before reading errs on the safe side for memory that is touched in between.
        let (mut mapped, mut resident) = (0, 0);
        for (&address, range) in &mut self.ranges {
            if range.resident < range.bytes {
                range.resident = resident_bytes(address, range.bytes);
            }
            mapped += range.bytes;
            resident += range.resident;
        }
        let reading = self.sources.read()?;
        // Memory that was only read looks resident, though it is the kernel's shared zero page.
        let untouched = self.promised - resident.min(reading.anonymous);
        let to_touch = reading.room_to_touch().saturating_sub(untouched);
        let free = to_touch.min(reading.room_to_map().saturating_sub(self.promised - mapped));
        let totals = reading.resident.iter().chain(&reading.mapped).map(|limit| limit.total);
        (self.credit, self.read_at) = (free / 2, Instant::now());
        Ok(MemoryInfo::new(free, totals.fold(u64::MAX, u64::min)))
    }

    /// Promises `bytes` if they can be backed, and says whether it did.
    pub(crate) fn promise(&mut self, bytes: u64) -> Result<bool> {
        let is_covered = bytes <= self.credit && self.read_at.elapsed() < READING_LASTS;
        if !is_covered && bytes > self.read()?.free {
            return Ok(false);
        }
        self.credit = self.credit.saturating_sub(bytes);
        self.promised += bytes;
        Ok(true)
    }

    pub(crate) fn withdraw(&mut self, bytes: u64) {
        self.promised -= bytes;
    }

    pub(crate) fn note_mapped(&mut self, address: u64, bytes: u64) {
        self.ranges.insert(address, Range { bytes, resident: 0 });
    }

    /// Called before the range is unmapped, while nobody else can be given its address.
    pub(crate) fn note_unmapped(&mut self, address: u64) {
        self.ranges.remove(&address);
    }
}
