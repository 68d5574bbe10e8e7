//! The heap as threads share it: a lock for each lane, so that streams do not wait for each other.

use std::sync::Arc;

use concurrent_queue::ConcurrentQueue;
use gpu_core::pool::{Block, PoolStats, StreamId};
use gpu_core::timeline::Clock;
use smallvec::SmallVec;

use super::cells::Cells;
use super::lane::Lane;
use super::{Common, Heap, LaneId, SpanId};
use crate::layout::Grid;
use crate::segments::SegmentRule;
use crate::sync::{BriefGuard, Mutex};

pub(crate) struct SplitHeap {
    /// It grows only under `common`.
    cells: Cells,
    /// Frees that found their lane locked. The next to lock the whole heap carries them out.
    deferred: ConcurrentQueue<(Block, SmallVec<[StreamId; 2]>)>,
    common: Mutex<Common>,
}

impl SplitHeap {
    pub(crate) fn new(grid: Option<Grid>, stats: PoolStats) -> Self {
        let (cells, deferred) = (Cells::new(), ConcurrentQueue::unbounded());
        let heap = Self { cells, deferred, common: Mutex::new(Common::new(grid, stats)) };
        let rule = grid.is_none().then(|| SegmentRule::new(stats.budget, 0));
        (0..LaneId::FIRST_STREAM).for_each(|id| drop(heap.add_lane(LaneId(id), rule)));
        heap
    }

    /// A block that is at hand on this very stream.
    #[inline(always)]
    pub(crate) fn take(&self, size: u64, lane: LaneId) -> Option<Block> {
        self.lane(lane)?.take(size)
    }

    /// Takes a block back, and never waits. Returns whether its lane has marks to claim.
    #[inline(always)]
    pub(crate) fn release(&self, block: Block, used_on: &[StreamId]) -> bool {
        match self.try_lane(SpanId::of(block).lane) {
            Some(mut lane) => lane.release(block, used_on, |guest| self.clock_of(guest)),
            None => self.defer(block, used_on),
        }
    }

    #[cold]
    fn defer(&self, block: Block, used_on: &[StreamId]) -> bool {
        // The queue has no bound, and is never closed.
        _ = self.deferred.push((block, used_on.into()));
        false
    }

    #[inline(always)]
    pub(crate) fn lane(&self, lane: LaneId) -> Option<BriefGuard<'_, Lane>> {
        Some(self.cells.get(lane)?.lane.lock())
    }

    #[inline(always)]
    pub(crate) fn try_lane(&self, lane: LaneId) -> Option<BriefGuard<'_, Lane>> {
        self.cells.get(lane)?.lane.try_lock()
    }

    /// Locks every lane. That holds up every stream, so it is never held across a driver call.
    pub(crate) fn lock(&self) -> Heap<'_> {
        let common = self.common.lock();
        let lanes = self.cells.iter().map(|cell| cell.lane.lock()).collect();
        let mut heap = Heap { lanes, common, split: self };
        for (block, used_on) in self.deferred.try_iter() {
            heap[SpanId::of(block).lane].release(block, &used_on, |guest| self.clock_of(guest));
        }
        heap
    }

    pub(super) fn add_lane(&self, id: LaneId, rule: Option<SegmentRule>) -> BriefGuard<'_, Lane> {
        self.cells.push(id, Lane::new(id, rule)).lane.lock()
    }

    pub(super) fn set_clock(&self, lane: LaneId, clock: Arc<Clock>) {
        *self.cells[lane].clock.lock() = clock;
    }

    #[cold]
    fn clock_of(&self, lane: LaneId) -> Arc<Clock> {
        Arc::clone(&self.cells[lane].clock.spin())
    }
}
