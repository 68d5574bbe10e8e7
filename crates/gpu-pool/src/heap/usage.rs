//! The pool's figures, and exact peaks with no counter that threads share.
//!
//! The lanes' shares always add up to the most bytes that were live since a measurement last
//! began. A lane that needs more takes it from the others' headroom, and only what they cannot
//! spare is a new peak.

use gpu_core::pool::PoolStats;

use super::lane::Lane;
use super::{Heap, LaneId};

impl Heap<'_> {
    pub(super) fn count_live(&mut self, lane: LaneId, size: u64) {
        let lacking = size.saturating_sub(self[lane].headroom);
        if lacking > 0 {
            let mut gathered = 0;
            for other in self.streams().filter(|&other| other != lane) {
                let Lane { share, headroom, .. } = &mut self[other];
                // At least half, so that a lane that keeps growing seldom comes back here.
                let part = lacking.saturating_sub(gathered).clamp(*headroom / 2, *headroom);
                (*share, *headroom, gathered) = (*share - part, *headroom - part, gathered + part);
            }
            self[lane].share += gathered.max(lacking);
            self[lane].headroom += gathered.max(lacking);
        }
        self[lane].count_live(size);
    }

    fn sum(&self, of: impl Fn(&Lane) -> u64) -> u64 {
        self.lanes.iter().map(|lane| of(lane)).sum()
    }

    pub(crate) fn stats(&self) -> PoolStats {
        let mut stats = self.common.stats;
        stats.live = self.sum(|lane| lane.share - lane.headroom);
        stats.pending = self.sum(|lane| lane.pending_bytes);
        stats.cached = stats.reserved.saturating_sub(stats.live + stats.pending);
        stats.peak_live = stats.peak_live.max(self.sum(|lane| lane.share));
        stats.allocations = self.sum(|lane| lane.allocations);
        stats
    }

    /// For counting failures, evictions and waits.
    pub(crate) fn tally(&mut self) -> &mut PoolStats {
        &mut self.common.stats
    }

    pub(crate) fn set_reserved(&mut self, reserved: u64) {
        let stats = self.tally();
        (stats.reserved, stats.peak_reserved) = (reserved, stats.peak_reserved.max(reserved));
    }

    pub(crate) fn begin_peak(&mut self) -> u64 {
        self.note_recent_peak();
        for lane in &mut self.lanes {
            lane.share -= std::mem::take(&mut lane.headroom);
        }
        let peaks = &mut self.common.peaks;
        let token = peaks.iter().position(Option::is_none).unwrap_or_else(|| {
            peaks.push(None);
            peaks.len() - 1
        });
        peaks[token] = Some(0);
        token as u64
    }

    pub(crate) fn end_peak(&mut self, token: u64) -> Option<u64> {
        self.note_recent_peak();
        self.common.peaks.get_mut(token as usize)?.take()
    }

    fn note_recent_peak(&mut self) {
        let (recent, common) = (self.sum(|lane| lane.share), &mut *self.common);
        let peaks = common.peaks.iter_mut().flatten().chain([&mut common.stats.peak_live]);
        peaks.for_each(|peak| *peak = recent.max(*peak));
    }
}
