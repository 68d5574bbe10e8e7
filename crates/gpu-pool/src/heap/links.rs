//! Neighbours across lanes.
//!
//! Where two neighbouring spans have different owners, each is linked to an edge in its own lane,
//! and the two edges name each other. Edges come and go only here, with the whole heap locked.

use super::spans::{Slot, Span, State};
use super::{Heap, LaneId, SpanId};

impl Heap<'_> {
    /// The span just below, whoever owns it.
    pub(super) fn before(&self, id: SpanId) -> Option<SpanId> {
        self.neighbour(id, |span| span.before)
    }

    /// The span just above, whoever owns it.
    pub(super) fn after(&self, id: SpanId) -> Option<SpanId> {
        self.neighbour(id, |span| span.after)
    }

    #[inline]
    fn neighbour(&self, id: SpanId, side: impl Fn(&Span) -> Slot) -> Option<SpanId> {
        let next = id.with(side(&self[id]));
        if self[next].is_edge() {
            let across = self[next].across;
            return Some(across.with(side(&self[across])));
        }
        (next.slot != Slot::NONE).then_some(next)
    }

    /// The spans from `first` to the end of its region.
    pub(super) fn starting_at(&self, first: SpanId) -> impl Iterator<Item = SpanId> {
        std::iter::successors(Some(first), |&id| self.after(id))
    }

    /// Moves the record of a claimed span to another lane, and returns where it is now.
    pub(super) fn move_to(&mut self, id: SpanId, lane: LaneId) -> SpanId {
        if id.lane == lane {
            return id;
        }
        let (before, after) = (self.before(id), self.after(id));
        let Span { address, size, region, zone, .. } = self[id];
        for edge in [self[id].before, self[id].after].map(|slot| id.with(slot)) {
            if self[edge].is_edge() {
                let across = self[edge].across;
                [edge, across]
                    .into_iter()
                    .for_each(|id| self[id.lane].spans.edit().remove(id.slot));
            }
        }
        self[id.lane].spans.edit().remove(id.slot);

        let slot = self[lane].spans.add(Span::whole(address, size, region, zone));
        let moved = SpanId { lane, slot };
        after.into_iter().for_each(|after| self.link(moved, after));
        before.into_iter().for_each(|before| self.link(before, moved));
        moved
    }

    /// Frees a span that is in no bin, for its present owner.
    pub(super) fn put_free(&mut self, id: SpanId) {
        let merged = id.with(self[id.lane].put_free(id.slot));
        self.note_frontier(merged);
    }

    fn link(&mut self, low: SpanId, high: SpanId) {
        if low.lane == high.lane {
            (self[low].after, self[high].before) = (high.slot, low.slot);
            return;
        }
        let edge = Span { state: State::Edge, ..Span::whole(0, 0, 0, self[low].zone) };
        let above_low = low.with(self[low.lane].spans.add(Span { before: low.slot, ..edge }));
        let below_high = high.with(self[high.lane].spans.add(Span { after: high.slot, ..edge }));
        (self[low].after, self[high].before) = (above_low.slot, below_high.slot);
        (self[above_low].across, self[below_high].across) = (below_high, above_low);
        self.note_frontier(high);
    }

    /// If a span is the unmapped end of its region, tells the lane below it.
    fn note_frontier(&mut self, id: SpanId) {
        let below = id.with(self[id].before);
        if id.lane == LaneId::UNMAPPED && self[id].after == Slot::NONE && self[below].is_edge() {
            let facing = self[below].across;
            self[facing].state = State::Frontier;
        }
    }
}
