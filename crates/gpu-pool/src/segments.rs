//! Without paging: how large a segment to take for a block, and which blocks may use an empty one.
//!
//! A segment goes back only whole, so one block that stays pins all of it. Splitting freely saves
//! driver calls, and splitting seldom saves memory. The rule leans to the second as the pool's
//! peak nears its limit.

use crate::layout::{MIB, Zone};

/// Drivers round an allocation up to this.
const DRIVER_PAGE: u64 = 2 * MIB;
/// Middling blocks share segments of this share of the limit, within these bounds.
const SHARED_SHARE: u64 = 8;
const SHARED_BOUNDS: (u64, u64) = (20 * MIB, 64 * MIB);
/// One block may strand this share of what the peak leaves of the limit, and always a few pages.
const STRANDED_SHARE: u64 = 8;
const LEAST_STRANDED: u64 = 4 * DRIVER_PAGE;
/// Idle segments go back once the pool holds this many times its peak.
const MOST_TIMES_THE_PEAK: u64 = 3;

#[derive(Clone, Copy, Debug)]
pub(crate) struct SegmentRule {
    shared: u64,
    most_stranded: u64,
    /// Above this, what is idle has most likely been outgrown.
    pub(crate) most_held: u64,
}

impl SegmentRule {
    /// The rule for a pool that can hold `limit` bytes, of which `peak` have been live at once.
    pub(crate) fn new(limit: u64, peak: u64) -> Self {
        let shared = (limit / SHARED_SHARE).clamp(SHARED_BOUNDS.0, SHARED_BOUNDS.1);
        Self {
            shared: shared.next_multiple_of(DRIVER_PAGE),
            most_stranded: (limit.saturating_sub(peak) / STRANDED_SHARE).max(LEAST_STRANDED),
            most_held: peak.max(shared).saturating_mul(MOST_TIMES_THE_PEAK),
        }
    }

    /// Whether an empty segment is worth more whole than holding a block of `size`.
    #[inline]
    pub(crate) fn keeps_whole(&self, segment: u64, size: u64) -> bool {
        segment > self.shared
            && (size < segment / 3 || segment.saturating_sub(size) > self.most_stranded)
    }

    /// The sizes of segment to try for a block, best first: one that later blocks can share, then
    /// the least that will do.
    pub(crate) fn sizes_for(&self, size: u64) -> [u64; 3] {
        let whole_pages = size.next_multiple_of(DRIVER_PAGE);
        let shares = Zone::of(size) == Zone::Large && size < self.shared / 2;
        [if shares { self.shared } else { whole_pages }, whole_pages, size]
    }
}
