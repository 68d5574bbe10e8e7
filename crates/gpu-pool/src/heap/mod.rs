//! The pool's bookkeeping: which addresses are live, free, pending or unmapped, and for whom.
//!
//! Each span belongs to one [`Lane`], which has its own lock and its own records. A [`Heap`] is all
//! of them locked together, for what concerns more than one: a miss, a new peak, the figures.

#![forbid(unsafe_code)]

mod bins;
mod cells;
mod eviction;
mod lane;
mod links;
mod placement;
mod progress;
mod spans;
mod split;
mod usage;
mod verify;

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut, Range};

use gpu_core::pool::{Block, PoolStats, StreamId};
use smallvec::SmallVec;

pub(crate) use self::bins::GRANULE;
use self::lane::Lane;
pub(crate) use self::lane::Role;
pub(crate) use self::placement::{Plan, Reach};
use self::spans::{Slot, Span};
pub(crate) use self::split::SplitHeap;
use crate::layout::{Grid, Zone};
use crate::segments::SegmentRule;
use crate::sync::{BriefGuard, MutexGuard};

/// A stream's place in the heap, or one of the two owners that are not streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LaneId(u32);

impl LaneId {
    /// Owns memory that no work touches. Frees do not merge into it, so it stays ready to move.
    const IDLE: Self = Self(0);
    /// Owns addresses with no memory behind them.
    const UNMAPPED: Self = Self(1);
    const FIRST_STREAM: u32 = 2;

    /// The lane that a block was allocated on.
    pub(crate) fn of(block: Block) -> Self {
        SpanId::of(block).lane
    }

    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

impl From<StreamId> for LaneId {
    #[inline]
    fn from(stream: StreamId) -> Self {
        Self(stream.0.saturating_add(Self::FIRST_STREAM))
    }
}

impl From<LaneId> for StreamId {
    fn from(lane: LaneId) -> Self {
        Self(lane.0 - LaneId::FIRST_STREAM)
    }
}

/// Where a span's record is. It changes with the span's owner, so never while the span is live.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct SpanId {
    lane: LaneId,
    slot: Slot,
}

impl SpanId {
    const NOWHERE: Self = Self { lane: LaneId::IDLE, slot: Slot::NONE };

    #[inline]
    fn of(block: Block) -> Self {
        Self { lane: LaneId((block.tag >> 32) as u32), slot: Slot(block.tag as u32) }
    }

    #[inline]
    fn tag(self) -> u64 {
        u64::from(self.lane.0) << 32 | u64::from(self.slot.0)
    }

    /// Another record of the same lane.
    fn with(self, slot: Slot) -> Self {
        Self { slot, ..self }
    }
}

/// A reservation or, without paging, a segment.
struct Region {
    base: u64,
    /// The lane that it was added for.
    founder: LaneId,
}

/// What belongs to no lane.
struct Common {
    regions: BTreeMap<u32, Region>,
    /// `None` on plain segments.
    grid: Option<Grid>,
    /// The figures that the lanes do not keep.
    stats: PoolStats,
    /// The peak so far of each open measurement, by token.
    peaks: Vec<Option<u64>>,
}

impl Common {
    fn new(grid: Option<Grid>, stats: PoolStats) -> Self {
        Self { regions: BTreeMap::new(), grid, stats, peaks: Vec::new() }
    }
}

/// The whole heap, locked.
pub(crate) struct Heap<'a> {
    lanes: SmallVec<[BriefGuard<'a, Lane>; 8]>,
    common: MutexGuard<'a, Common>,
    split: &'a SplitHeap,
}

impl Heap<'_> {
    /// Hands out a block that is at hand on this very stream, even if that makes a new peak.
    pub(crate) fn take(&mut self, size: u64, lane: LaneId) -> Option<Block> {
        let block = self.lanes.get_mut(lane.index())?.cut(size)?;
        self.count_live(lane, size);
        Some(block)
    }

    /// Adds reserved addresses or, without paging, a segment.
    pub(crate) fn add_region(&mut self, addresses: Range<u64>, zone: Zone, founder: LaneId) {
        let regions = &mut self.common.regions;
        let region = regions.last_key_value().map_or(0, |(last, _)| last + 1);
        regions.insert(region, Region { base: addresses.start, founder });
        let whole = Span::whole(addresses.start, addresses.end - addresses.start, region, zone);
        let lane = if self.grid().is_some() { LaneId::UNMAPPED } else { LaneId::IDLE };
        let slot = self[lane].spans.add(whole);
        self.put_free(SpanId { lane, slot });
    }

    pub(crate) fn set_segment_rule(&mut self, rule: SegmentRule) {
        self.lanes.iter_mut().for_each(|lane| lane.segment_rule = Some(rule));
    }

    fn grid(&self) -> Option<Grid> {
        self.common.grid
    }

    fn region_of(&self, id: SpanId) -> &Region {
        &self.common.regions[&self[id].region]
    }

    fn all_lanes(&self) -> impl Iterator<Item = LaneId> + Clone + use<> {
        (0..self.lanes.len() as u32).map(LaneId)
    }

    pub(crate) fn streams(&self) -> impl Iterator<Item = LaneId> + use<> {
        self.all_lanes().skip(LaneId::FIRST_STREAM as usize)
    }

    fn free_spans(&self, lane: LaneId) -> impl Iterator<Item = SpanId> {
        let Lane { bins, spans, .. } = &self[lane];
        bins.iter().flat_map(|bins| bins.all(spans)).map(move |slot| SpanId { lane, slot })
    }

    fn hand_out(&mut self, id: SpanId) -> Block {
        self.count_live(id.lane, self[id].size);
        self[id.lane].make_live(id.slot)
    }

    /// Claims the given addresses of a free span, leaving the rest of it free.
    fn claim_part(&mut self, id: SpanId, part: Range<u64>) -> SpanId {
        id.with(self[id.lane].claim_part(id.slot, part))
    }

    /// Frees a claimed span that no unfinished work touches, for a new owner.
    fn give(&mut self, id: SpanId, owner: LaneId) {
        let id = self.move_to(id, owner);
        self[id].freed_at = 0;
        self.put_free(id);
    }
}

impl Index<LaneId> for Heap<'_> {
    type Output = Lane;

    fn index(&self, lane: LaneId) -> &Lane {
        &self.lanes[lane.index()]
    }
}

impl IndexMut<LaneId> for Heap<'_> {
    fn index_mut(&mut self, lane: LaneId) -> &mut Lane {
        &mut self.lanes[lane.index()]
    }
}

impl Index<SpanId> for Heap<'_> {
    type Output = Span;

    fn index(&self, id: SpanId) -> &Span {
        &self[id.lane].spans[id.slot]
    }
}

impl IndexMut<SpanId> for Heap<'_> {
    fn index_mut(&mut self, id: SpanId) -> &mut Span {
        &mut self[id.lane].spans[id.slot]
    }
}
