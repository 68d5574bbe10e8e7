//! The pool's bookkeeping: which addresses are live, free, pending or unmapped, and for whom.
//!
//! This file is the warm path. Every operation in it takes constant time and, once the tables
//! have grown, no host allocation.

#![forbid(unsafe_code)]

mod bins;
mod eviction;
mod lane;
mod placement;
mod spans;
mod verify;

use std::collections::BTreeMap;
use std::ops::Range;

use gpu_core::pool::{Block, PoolStats, StreamId};

pub(crate) use self::bins::GRANULE;
use self::bins::{FRONTIER, class_of};
use self::lane::Lane;
pub(crate) use self::lane::{LaneId, Role};
pub(crate) use self::placement::{Plan, Reach};
pub(crate) use self::spans::SpanId;
use self::spans::{Span, Spans, State};
use crate::layout::{Grid, Zone};

/// Up to this many blocks stay pending without a poll, as long as others are at hand.
const SHORT_BACKLOG: usize = 512;
/// A long backlog is polled once in this many allocations.
const POLL_INTERVAL: u64 = 64;
/// An epoch asks for its event once this many bytes wait for it...
const SEAL_BYTES: u64 = 8 << 20;
/// ...or this many blocks. A later event would also wait for later work.
const SEAL_BLOCKS: u64 = 64;

/// A reservation or, without paging, a segment.
struct Region {
    base: u64,
    /// The lane that it was added for.
    founder: LaneId,
}

pub(crate) struct Heap {
    spans: Spans,
    lanes: Vec<Lane>,
    regions: BTreeMap<u32, Region>,
    /// `None` on plain segments.
    grid: Option<Grid>,
    recordings: usize,
    pending_blocks: usize,
    /// The count of allocations at which a long backlog is next polled.
    next_poll: u64,
    /// The most bytes live since `take_recent_peak`.
    recent_peak: u64,
    /// `cached` and `peak_live` are filled in by `stats`.
    pub(crate) stats: PoolStats,
}

impl Heap {
    pub(crate) fn new(grid: Option<Grid>, stats: PoolStats) -> Self {
        Self {
            spans: Spans::new(),
            lanes: (0..LaneId::FIRST_STREAM).map(|_| Lane::new()).collect(),
            regions: BTreeMap::new(),
            grid,
            recordings: 0,
            pending_blocks: 0,
            next_poll: 0,
            recent_peak: 0,
            stats,
        }
    }

    /// Hands out a block that is free on this very stream, if one is at hand.
    #[inline(always)]
    pub(crate) fn take(&mut self, size: u64, lane: LaneId) -> Option<Block> {
        let lane = self.lanes.get_mut(lane.index()).filter(|lane| lane.allocates())?;
        let bins = &mut lane.bins[Zone::of(size) as usize];
        let found = bins.find(&self.spans, size)?;
        let Span { address, size: available, bin, .. } = self.spans[found];
        if available == size {
            bins.remove(&mut self.spans, found);
            return Some(self.hand_out(found));
        }
        if self.grid.is_none() && self.spans[found].is_better_kept_whole(size) {
            return None;
        }
        let class = class_of(available - size);
        if bin != FRONTIER && bin != class {
            bins.remove(&mut self.spans, found);
            bins.insert(&mut self.spans, found, class);
        }
        let front = self.spans.split_front(found, size);
        self.spans[front].state = State::Live;
        self.count_live(size);
        Some(Block::new(address, front.0.into()))
    }

    #[inline]
    fn hand_out(&mut self, id: SpanId) -> Block {
        let span = &mut self.spans[id];
        span.state = State::Live;
        let Span { address, size, .. } = *span;
        self.count_live(size);
        Block::new(address, id.0.into())
    }

    #[inline]
    fn count_live(&mut self, size: u64) {
        self.stats.live += size;
        self.stats.allocations += 1;
        self.recent_peak = self.recent_peak.max(self.stats.live);
    }

    /// Takes a block back. Returns whether a stream in `used_on` should now get an event.
    #[inline]
    pub(crate) fn release(&mut self, block: Block, used_on: &[StreamId]) -> bool {
        let id = SpanId(block.tag as u32);
        let span = &mut self.spans[id];
        debug_assert_eq!((span.state, span.address), (State::Live, block.address));
        span.epoch = self.lanes[span.owner.index()].stamp();
        self.stats.live -= span.size;
        if used_on.is_empty() {
            self.put_free(id);
            return false;
        }
        self.put_pending(id, used_on)
    }

    #[inline(never)]
    fn put_pending(&mut self, id: SpanId, used_on: &[StreamId]) -> bool {
        let span = &mut self.spans[id];
        (span.state, span.waits) = (State::Pending, used_on.len() as u32);
        self.stats.pending += span.size;
        self.pending_blocks += 1;
        used_on.iter().fold(false, |wants_event, &guest| {
            let guest = &mut self.lanes[LaneId::from(guest).index()];
            let epoch = guest.stamp();
            guest.backlog.push_back((epoch, id));
            guest.urgency += span.size.max(SEAL_BYTES / SEAL_BLOCKS);
            wants_event | (guest.urgency >= SEAL_BYTES)
        })
    }

    pub(crate) fn wants_event(&self, lane: LaneId) -> bool {
        self.lanes[lane.index()].urgency >= SEAL_BYTES
    }

    /// Whether an allocation should first poll a long backlog.
    #[inline]
    pub(crate) fn is_poll_due(&self) -> bool {
        self.pending_blocks > SHORT_BACKLOG && self.stats.allocations >= self.next_poll
    }

    /// Whether a poll is due. If so, it is the caller's to make.
    pub(crate) fn claim_poll(&mut self) -> bool {
        let is_due = self.is_poll_due();
        if is_due {
            self.next_poll = self.stats.allocations + POLL_INTERVAL;
        }
        is_due
    }

    /// Frees a span that is in no bin, merging it with free neighbours of the same owner.
    #[inline]
    fn put_free(&mut self, mut id: SpanId) {
        let spans = &mut self.spans;
        let Span { owner, zone, before, after, .. } = spans[id];
        let bins = &mut self.lanes[owner.index()].bins[zone as usize];
        if spans[before].is_free_in(owner) {
            bins.remove(spans, before);
            spans.absorb_before(id);
        }
        let mut next = &spans[after];
        if next.is_free_in(owner) {
            spans.absorb_before(after);
            if spans[after].bin == FRONTIER {
                return;
            }
            bins.remove(spans, after);
            (id, next) = (after, &spans[spans[after].after]);
        }
        let is_frontier = next.owner == LaneId::UNMAPPED && next.after == SpanId::NONE;
        spans[id].state = State::Free;
        let bin = if is_frontier { FRONTIER } else { class_of(spans[id].size) };
        bins.insert(spans, id, bin);
    }

    /// Takes a free span out of its bin.
    fn claim(&mut self, id: SpanId) {
        let Span { owner, zone, .. } = self.spans[id];
        self.lanes[owner.index()].bins[zone as usize].remove(&mut self.spans, id);
        self.spans[id].state = State::Claimed;
    }

    /// Claims the given addresses of a free span, leaving the rest of it free.
    fn claim_part(&mut self, mut id: SpanId, part: Range<u64>) -> SpanId {
        self.claim(id);
        let Span { address, size, .. } = self.spans[id];
        let head = (part.start > address).then(|| self.spans.split_front(id, part.start - address));
        let tail = (part.end < address + size).then_some(id);
        if tail.is_some() {
            id = self.spans.split_front(id, part.end - part.start);
        }
        head.into_iter().chain(tail).for_each(|rest| self.put_free(rest));
        id
    }

    /// Frees a claimed span that no unfinished work touches, for a new owner.
    fn give(&mut self, id: SpanId, owner: LaneId) {
        (self.spans[id].owner, self.spans[id].epoch) = (owner, 0);
        self.put_free(id);
    }

    fn free_spans(&self, lane: LaneId) -> impl Iterator<Item = SpanId> {
        self.lanes[lane.index()].bins.iter().flat_map(|bins| bins.all(&self.spans))
    }

    /// Adds reserved addresses or, without paging, a segment.
    pub(crate) fn add_region(&mut self, addresses: Range<u64>, zone: Zone, founder: LaneId) {
        let region = self.regions.last_key_value().map_or(0, |(last, _)| last + 1);
        self.regions.insert(region, Region { base: addresses.start, founder });
        let size = addresses.end - addresses.start;
        let id = self.spans.add(Span::whole(addresses.start, size, region, zone));
        self.give(id, if self.grid.is_some() { LaneId::UNMAPPED } else { LaneId::IDLE });
    }

    pub(crate) fn set_reserved(&mut self, reserved: u64) {
        self.stats.reserved = reserved;
        self.stats.peak_reserved = self.stats.peak_reserved.max(reserved);
    }

    /// The most bytes that were live since the last call.
    pub(crate) fn take_recent_peak(&mut self) -> u64 {
        self.stats.peak_live = self.stats.peak_live.max(self.recent_peak);
        std::mem::replace(&mut self.recent_peak, self.stats.live)
    }

    pub(crate) fn stats(&self) -> PoolStats {
        let mut stats = self.stats;
        stats.cached = stats.reserved.saturating_sub(stats.live + stats.pending);
        stats.peak_live = stats.peak_live.max(self.recent_peak);
        stats
    }
}
