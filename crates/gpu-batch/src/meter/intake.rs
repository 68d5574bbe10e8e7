//! Bounding, in bytes, how far a source is read ahead.
//!
//! Only the source knows what its items hold, so this watches the process grow as they are read.

use gpu_limits::{Limits, Room};

use super::process::{Process, trim_heap};
use crate::Sizer;
use crate::job::Job;
use crate::policies::SHARE_OF_FATAL;

/// A heap grows in steps of about this, whatever it is asked for.
const SLACK: u64 = 2 << 20;
/// The most that is read with no look at memory.
const LONGEST_STRIDE: usize = 64;
/// Under an rlimit, waiting items may hold this share. The step needs as much again for a copy.
const SHARE_OF_REFUSING: f64 = 0.42;
/// With no tighter limit, waiting items may hold this much.
const MOST_BYTES: u64 = 256 << 20;
/// Items above this size are worth the cost of an exact measurement.
const HEAVY_BYTES: u64 = 4 << 10;

/// Says how many more items may be read from a source that makes them as it goes.
#[derive(Debug)]
pub struct Intake {
    limits: Limits,
    process: Option<Process>,
    item_bytes: u64,
    /// As they were when this round of reading began.
    earlier_item_bytes: u64,
    used: u64,
    budget: u64,
}

impl Default for Intake {
    fn default() -> Self {
        let (limits, process) = (Limits::find(), Process::own());
        Self { limits, process, item_bytes: 0, earlier_item_bytes: 0, used: 0, budget: 0 }
    }
}

impl Intake {
    /// How many items to push before asking again, when `read` have come since the last batch ran.
    pub fn allowance<T, R, E>(&mut self, job: &Job<T, R, E>, sizer: &Sizer, read: usize) -> usize {
        let (wanted, waiting) = (job.wants(sizer), job.waiting());
        let needed = job.needs().saturating_sub(waiting);
        if wanted == 0 { 0 } else { self.affordable(waiting, read).max(needed).min(wanted) }
    }

    fn affordable(&mut self, waiting: usize, read: usize) -> usize {
        match read {
            0 => self.begin(waiting),
            _ => {
                let each = self.used().saturating_sub(self.used + SLACK) / read as u64;
                // A source's start may take much, once. So an estimate fades.
                self.item_bytes = each.max(self.earlier_item_bytes / 2);
            }
        }
        let most = usize::try_from(self.budget / self.item_bytes.max(1)).unwrap_or(usize::MAX);
        // Three significant bits, so that the batches keep one size.
        let dropped_bits = (most | 7).ilog2() - 2;
        (most >> dropped_bits << dropped_bits)
            .saturating_sub(waiting)
            .min(read.clamp(1, LONGEST_STRIDE))
    }

    fn begin(&mut self, waiting: usize) {
        if self.item_bytes > HEAVY_BYTES {
            trim_heap();
        }
        let held = self.item_bytes.saturating_mul(waiting as u64);
        let part = |room: Room, share| (room.free.saturating_add(held) as f64 * share) as u64;
        let fatal = self.limits.fatal().map_or(u64::MAX, |room| part(room, SHARE_OF_FATAL));
        let refusing =
            self.limits.refusing().map_or(u64::MAX, |room| part(room, SHARE_OF_REFUSING));
        self.budget = fatal.min(refusing).min(MOST_BYTES);
        (self.earlier_item_bytes, self.used) = (self.item_bytes, self.used());
    }

    fn used(&self) -> u64 {
        self.process.as_ref().and_then(Process::usage).map_or(0, |usage| usage.anonymous)
    }
}
