//! One stream's part of the heap. This file is the warm path: an allocation or a free touches only
//! its own lane, in constant time and, once the tables have grown, with no host allocation.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use gpu_core::pool::{Block, Sharing, StreamId};
use gpu_core::timeline::{Clock, Point};
use smallvec::SmallVec;

use super::bins::{Bins, FRONTIER, class_of};
use super::spans::{Editor, Slot, Span, Spans, State};
use super::{LaneId, SpanId};
use crate::layout::Zone;
use crate::segments::SegmentRule;

/// Up to this many blocks stay pending without a poll, as long as others are at hand.
const SHORT_BACKLOG: usize = 512;
/// A long backlog is polled once in this many allocations.
const POLL_INTERVAL: u64 = 64;
/// A backlog asks for a mark once this many bytes wait for one...
const MARK_BYTES: u64 = 8 << 20;
/// ...or this many blocks. A later mark would also wait for later work.
const MARK_BLOCKS: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Ordinary,
    /// A graph is being captured on it. It allocates, but its memory is the graph's alone.
    Recording,
    /// It holds a graph's memory.
    Held,
    /// It has no stream. Its last work may be unfinished.
    Vacant,
}

/// The freed blocks of one lane that another stream, the guest, may still be using.
pub(super) struct Backlog {
    pub(super) guest: LaneId,
    clock: Arc<Clock>,
    /// With the guest's point at their free, oldest first.
    pub(super) blocks: VecDeque<(Point, Slot)>,
    /// How urgently the latest of them ask for a mark.
    urgency: u64,
}

pub(crate) struct Lane {
    id: LaneId,
    /// `None` with paging.
    pub(super) segment_rule: Option<SegmentRule>,
    pub(super) role: Role,
    /// The lane's share of the pool's recent peak, and how much of that is not live. A lane that
    /// stays within its share cannot make a new peak, so it need not know what the others hold.
    pub(super) share: u64,
    pub(super) headroom: u64,
    pub(super) allocations: u64,
    /// The count of allocations at which a long backlog is next polled.
    next_poll: u64,
    pub(super) pending_blocks: usize,
    pub(super) pending_bytes: u64,
    pub(super) clock: Arc<Clock>,
    /// The point of its latest free.
    pub(super) stamped: Point,
    /// Its clock as the supply last read it. It stands still during a miss.
    pub(super) reached: Point,
    pub(super) sharing: Sharing,
    /// No mark can be had for its stream: another library is capturing it, or it went without.
    pub(super) is_out_of_reach: bool,
    pub(super) backlogs: Vec<Backlog>,
    pub(super) spans: Spans,
    pub(super) bins: [Bins; 2],
}

impl Lane {
    pub(super) fn new(id: LaneId, segment_rule: Option<SegmentRule>) -> Self {
        Self {
            id,
            segment_rule,
            role: Role::Vacant,
            share: 0,
            headroom: 0,
            allocations: 0,
            next_poll: 0,
            pending_blocks: 0,
            pending_bytes: 0,
            clock: Arc::default(),
            stamped: 0,
            reached: 0,
            sharing: Sharing::Shared,
            is_out_of_reach: false,
            backlogs: Vec::new(),
            spans: Spans::new(),
            bins: [Bins::new(), Bins::new()],
        }
    }

    /// Hands out a block that is at hand, unless something else has to be seen to first.
    #[inline(always)]
    pub(super) fn take(&mut self, size: u64) -> Option<Block> {
        if size > self.headroom || self.is_poll_due() {
            return None;
        }
        let block = self.cut(size)?;
        self.count_live(size);
        Some(block)
    }

    /// Makes a live block of free memory. The caller counts it.
    #[inline(always)]
    pub(super) fn cut(&mut self, size: u64) -> Option<Block> {
        if !matches!(self.role, Role::Ordinary | Role::Recording) {
            return None;
        }
        let (mut spans, bins) = (self.spans.grow(), &mut self.bins[Zone::of(size) as usize]);
        let found = bins.find(spans.records, size)?;
        let span = &mut spans.records[found];
        if self.segment_rule.as_ref().is_some_and(|rule| span.is_kept_whole(rule, size)) {
            return None;
        }
        let (address, left) = (span.address, span.size - size);
        let slot = if left == 0 {
            span.state = State::Live;
            bins.remove(spans.records, found);
            found
        } else {
            if span.bin != FRONTIER && span.bin != class_of(left) {
                bins.remove(spans.records, found);
                bins.insert(spans.records, found, class_of(left));
            }
            spans.split_front(found, size, State::Live)
        };
        Some(Block::new(address, SpanId { lane: self.id, slot }.tag()))
    }

    pub(super) fn make_live(&mut self, slot: Slot) -> Block {
        let span = &mut self.spans[slot];
        span.state = State::Live;
        Block::new(span.address, SpanId { lane: self.id, slot }.tag())
    }

    #[inline(always)]
    pub(super) fn count_live(&mut self, size: u64) {
        self.headroom -= size;
        self.allocations += 1;
    }

    #[inline]
    pub(super) fn stamp(&mut self) -> Point {
        self.stamped = self.clock.now();
        self.stamped
    }

    /// Takes a block back. Returns whether a stream in `used_on` should now get a mark.
    #[inline(always)]
    pub(super) fn release(
        &mut self,
        block: Block,
        used_on: &[StreamId],
        clock_of: impl Fn(LaneId) -> Arc<Clock>,
    ) -> bool {
        let (slot, now) = (SpanId::of(block).slot, self.stamp());
        let spans = self.spans.edit();
        let span = &mut spans.records[slot];
        debug_assert_eq!((span.state, span.address), (State::Live, block.address));
        span.freed_at = now;
        self.headroom += span.size;
        if used_on.is_empty() {
            merge_and_bin(spans, &mut self.bins, slot);
            return false;
        }
        self.put_pending(slot, used_on, clock_of)
    }

    #[inline(never)]
    fn put_pending(
        &mut self,
        slot: Slot,
        used_on: &[StreamId],
        clock_of: impl Fn(LaneId) -> Arc<Clock>,
    ) -> bool {
        let span = &mut self.spans[slot];
        (span.state, span.waits) = (State::Pending, used_on.len() as u32);
        self.pending_bytes += span.size;
        self.pending_blocks += 1;
        let mut wants_mark = false;
        for guest in used_on.iter().map(|&stream| LaneId::from(stream)) {
            let at = self.backlogs.iter().position(|backlog| backlog.guest == guest);
            let at = at.unwrap_or_else(|| {
                let (clock, blocks) = (clock_of(guest), VecDeque::new());
                self.backlogs.push(Backlog { guest, clock, blocks, urgency: 0 });
                self.backlogs.len() - 1
            });
            let backlog = &mut self.backlogs[at];
            backlog.blocks.push_back((backlog.clock.now(), slot));
            backlog.urgency += span.size.max(MARK_BYTES / MARK_BLOCKS);
            wants_mark |= backlog.urgency >= MARK_BYTES;
        }
        wants_mark
    }

    /// The guests that should now get a mark, which is the caller's to make.
    pub(crate) fn claim_marks(&mut self) -> SmallVec<[LaneId; 4]> {
        let urgent = self.backlogs.iter_mut().filter(|backlog| backlog.urgency >= MARK_BYTES);
        let claim = |backlog: &mut Backlog| {
            backlog.urgency = 0;
            backlog.guest
        };
        urgent.map(claim).collect()
    }

    #[inline]
    fn is_poll_due(&self) -> bool {
        self.pending_blocks > SHORT_BACKLOG && self.allocations >= self.next_poll
    }

    /// The guests to poll, if a long backlog is due for it. That is then the caller's to do.
    pub(crate) fn claim_polls(&mut self) -> SmallVec<[LaneId; 4]> {
        if !self.is_poll_due() {
            return SmallVec::new();
        }
        self.next_poll = self.allocations + POLL_INTERVAL;
        self.backlogs.iter().filter(|b| !b.blocks.is_empty()).map(|b| b.guest).collect()
    }

    /// Frees the pending blocks whose guests are known to have finished. Only the holder of the
    /// supply may, since a miss counts on what it has seen to be pending.
    pub(crate) fn reclaim(&mut self) {
        for at in 0..self.backlogs.len() {
            let reached = self.backlogs[at].clock.reached();
            while let Some((_, slot)) = self.backlogs[at].blocks.pop_front_if(|b| b.0 <= reached) {
                self.spans[slot].waits -= 1;
                if self.spans[slot].waits == 0 {
                    self.end_pending(slot);
                    self.put_free(slot);
                }
            }
        }
    }

    pub(super) fn end_pending(&mut self, slot: Slot) {
        self.pending_blocks -= 1;
        self.pending_bytes -= self.spans[slot].size;
        self.spans[slot].state = State::Claimed;
    }

    /// Frees a span that is in no bin, merging it with free neighbours. Returns the result.
    #[inline(always)]
    pub(super) fn put_free(&mut self, slot: Slot) -> Slot {
        merge_and_bin(self.spans.edit(), &mut self.bins, slot)
    }

    /// Takes a free span out of its bin.
    pub(super) fn claim(&mut self, slot: Slot) {
        self.bins[self.spans[slot].zone as usize].remove(&mut self.spans, slot);
        self.spans[slot].state = State::Claimed;
    }

    /// Claims the given addresses of a free span, leaving the rest of it free.
    pub(super) fn claim_part(&mut self, mut slot: Slot, part: Range<u64>) -> Slot {
        self.claim(slot);
        let Span { address, size, .. } = self.spans[slot];
        let head = part.start > address;
        let head = head.then(|| self.spans.split_front(slot, part.start - address));
        let tail = (part.end < address + size).then_some(slot);
        if tail.is_some() {
            slot = self.spans.split_front(slot, part.end - part.start);
        }
        head.into_iter().chain(tail).for_each(|rest| _ = self.put_free(rest));
        slot
    }

    pub(super) fn is_private(&self) -> bool {
        matches!(self.role, Role::Recording | Role::Held)
    }

    pub(super) fn may_be_waited_for(&self) -> bool {
        self.sharing == Sharing::Shared && !self.is_private() && !self.is_out_of_reach
    }
}

#[inline(always)]
fn merge_and_bin(mut spans: Editor<'_>, bins: &mut [Bins; 2], mut slot: Slot) -> Slot {
    let Span { zone, before, after, .. } = spans.records[slot];
    let bins = &mut bins[zone as usize];
    if spans.records[before].is_free() {
        bins.remove(spans.records, before);
        spans.absorb(before, slot);
    }
    let mut next = spans.records[after].state;
    if next == State::Free {
        spans.absorb(slot, after);
        if spans.records[after].bin == FRONTIER {
            return after;
        }
        bins.remove(spans.records, after);
        (slot, next) = (after, spans.records[spans.records[after].after].state);
    }
    let span = &mut spans.records[slot];
    span.state = State::Free;
    let bin = if next == State::Frontier { FRONTIER } else { class_of(span.size) };
    bins.insert(spans.records, slot, bin);
    slot
}
