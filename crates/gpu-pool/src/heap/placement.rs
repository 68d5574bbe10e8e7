//! Finding room for a block that is not at hand, across owners and unmapped addresses.

use std::ops::Range;

use gpu_core::pool::Block;
use gpu_core::timeline::Point;

use super::bins::class_of;
use super::lane::Lane;
use super::spans::{Span, State};
use super::{Heap, LaneId, SpanId};
use crate::layout::Zone;

/// The search ends after this many places that need no new memory.
const ENOUGH_CANDIDATES: usize = 32;

/// Streams take turns over this many sets of regions.
const REGION_SETS: u32 = 8;
/// Free memory in another stream's region is worth using in place if it is this share of the pool.
const WORTHWHILE_SHARE: u64 = 4;

/// Which of other streams' memory a search may use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    /// What they have finished with, where using it will not make later requests harder.
    Tidy,
    /// All that they have finished with.
    Finished,
    /// Also what the requesting stream would have to wait for.
    InFlight,
}

/// A place for a block. It holds only until the heap's lock is released.
#[derive(Clone, Debug)]
pub(crate) struct Plan {
    first: SpanId,
    pub(crate) addresses: Range<u64>,
    /// The bytes of the pages that would have to be mapped.
    pub(crate) lacking: u64,
    /// The size of the whole stretch of usable addresses around it.
    stretch: u64,
}

/// The spans of a plan, set aside in address order.
pub(crate) struct Claim {
    spans: Vec<SpanId>,
    size: u64,
    /// The pages to map, in address order.
    pub(crate) lacking: Vec<Range<u64>>,
}

/// In-flight spans that a stream will own once it has been made to wait for them.
pub(crate) struct Handover {
    spans: Vec<SpanId>,
    /// The other streams and the points to wait for.
    pub(crate) waits: Vec<(LaneId, Point)>,
}

struct Search<'a, 'h> {
    heap: &'a Heap<'h>,
    size: u64,
    lane: LaneId,
    reach: Reach,
    /// Pending spans that wait for a stream that must not be waited for, sorted.
    barred: Vec<SpanId>,
}

impl Search<'_, '_> {
    fn can_use(&self, id: SpanId) -> bool {
        let in_flight = self.reach == Reach::InFlight;
        let owner_allows = || {
            id.lane == self.lane
                || self.heap.is_finished(id)
                || in_flight && self.heap[id.lane].may_be_waited_for()
        };
        match self.heap[id].state {
            State::Free => owner_allows() && (self.reach != Reach::Tidy || self.is_tidy(id)),
            State::Pending => {
                in_flight && owner_allows() && self.barred.binary_search(&id).is_err()
            }
            _ => false,
        }
    }

    /// Blocks of different streams have different lifetimes, and mixing them leaves holes that
    /// each strand a page. So a stream keeps to its own regions, and pages move between them.
    fn is_tidy(&self, id: SpanId) -> bool {
        let span = &self.heap[id];
        if let Some(rule) = &self.heap[self.lane].segment_rule {
            return !span.is_kept_whole(rule, self.size);
        }
        let founder = self.heap.region_of(id).founder;
        let is_large = span.size >= self.heap.common.stats.reserved / WORTHWHILE_SHARE;
        id.lane == self.lane
            || founder.0 % REGION_SETS == self.lane.0 % REGION_SETS
            || is_large && id.lane != LaneId::UNMAPPED
    }

    /// The start of the stretch of usable spans in which `id` is the first that is not the
    /// stream's own. So each stretch is visited once, and the stream's own spans, which can be
    /// very many and are already merged, are not visited for themselves.
    fn stretch_led_by(&self, id: SpanId) -> Option<SpanId> {
        let is_own = |id: &SpanId| id.lane == self.lane && self.heap[*id].is_free();
        let first = self.heap.before(id).filter(is_own).unwrap_or(id);
        let is_inside = || self.heap.before(first).is_some_and(|before| self.can_use(before));
        (self.can_use(id) && !is_inside()).then_some(first)
    }

    /// The place in a stretch that lacks least, found with a sliding window.
    fn best_in(&self, first: SpanId) -> Option<Plan> {
        let spans = self.heap;
        let stretch = || spans.starting_at(first).take_while(|&id| self.can_use(id));
        let unmapped = |id: SpanId| u64::from(id.lane == LaneId::UNMAPPED) * spans[id].size;
        let length = spans[stretch().last()?].end() - spans[first].address;

        let (mut ahead, mut last) = (stretch().skip(1), first);
        let mut unmapped_before_last = 0;
        let mut best: Option<Plan> = None;
        for start in stretch() {
            let addresses = spans[start].address..spans[start].address + self.size;
            while spans[last].end() < addresses.end {
                let Some(next) = ahead.next() else { return best };
                unmapped_before_last += unmapped(std::mem::replace(&mut last, next));
            }
            let needed_of_last = self.heap.needed_end(last, addresses.end) - spans[last].address;
            let lacking = unmapped_before_last.wrapping_add(unmapped(last).min(needed_of_last));
            if best.as_ref().is_none_or(|best| lacking < best.lacking) {
                best = Some(Plan { first: start, addresses, lacking, stretch: length });
            }
            if start == last {
                let Some(next) = ahead.next() else { return best };
                last = next;
            } else {
                unmapped_before_last -= unmapped(start);
            }
        }
        best
    }
}

impl Heap<'_> {
    /// Whether the owner of a freed span has finished with it, and lets others have it.
    pub(super) fn is_finished(&self, id: SpanId) -> bool {
        self[id].freed_at <= self[id.lane].reached && !self[id.lane].is_private()
    }

    /// Where the part of a span ends that a block ending at `end` needs. Pages are mapped whole.
    fn needed_end(&self, id: SpanId, end: u64) -> u64 {
        let span = &self[id];
        match self.grid() {
            Some(grid) if id.lane == LaneId::UNMAPPED && end < span.end() => {
                let base = self.region_of(id).base;
                base + grid.round_up(end - base)
            }
            // A stream takes a whole segment, so that its blocks merge on the warm path.
            None if id.lane == LaneId::IDLE => span.end(),
            _ => end.min(span.end()),
        }
    }

    /// The place that needs the least new memory and, of those, fits most tightly.
    pub(crate) fn plan(&self, size: u64, lane: LaneId, zone: Zone, reach: Reach) -> Option<Plan> {
        let pending = || (reach == Reach::InFlight).then(|| self.pending()).into_iter().flatten();
        let is_barred = |guest: LaneId| guest != lane && !self[guest].may_be_waited_for();
        let mut barred: Vec<_> = pending().filter(|p| is_barred(p.1)).map(|p| p.0).collect();
        barred.sort_unstable();
        let search = Search { heap: self, size, lane, reach, barred };

        // Spans that are large enough alone come first, so that a search can end early.
        let others = self.all_lanes().filter(|&other| other != lane);
        let large = others.clone().flat_map(|lane| {
            let Lane { bins, spans, .. } = &self[lane];
            bins[zone as usize].upward_from(spans, size).map(move |slot| SpanId { lane, slot })
        });
        let small = others.flat_map(|lane| {
            let Lane { bins, spans, .. } = &self[lane];
            let all = bins[zone as usize].all(spans).map(move |slot| SpanId { lane, slot });
            all.take_while(|&id| self[id].bin < class_of(size))
        });
        let pending = pending().map(|entry| entry.0).filter(|&id| self[id].zone == zone);
        let leaders = large.chain(small).chain(pending);

        let mut complete = 0;
        let plans = leaders.filter_map(|id| search.best_in(search.stretch_led_by(id)?));
        let plans = plans.take_while(|plan| {
            complete += usize::from(plan.lacking == 0);
            complete <= ENOUGH_CANDIDATES
        });
        plans.min_by_key(|plan| (plan.lacking, plan.stretch))
    }

    /// Like `take`, but it looks at every span of the stream's own, in either zone.
    pub(crate) fn take_any(&mut self, size: u64, lane: LaneId, zone: Zone) -> Option<Block> {
        let Lane { bins, spans, .. } = &self[lane];
        let slot = bins[zone as usize].upward_from(spans, size).find(|&s| spans[s].size >= size)?;
        let found = SpanId { lane, slot };
        let start = self[found].address;
        let id = self.claim_part(found, start..start + size);
        Some(self.hand_out(id))
    }

    fn spans_of(&self, plan: &Plan) -> Vec<SpanId> {
        let spans = self.starting_at(plan.first);
        spans.take_while(|&id| self[id].address < plan.addresses.end).collect()
    }

    fn claim_up_to(&mut self, id: SpanId, end: u64) -> SpanId {
        self.claim_part(id, self[id].address..self.needed_end(id, end))
    }

    /// Sets aside a plan that has nothing in flight.
    pub(crate) fn claim_plan(&mut self, plan: &Plan) -> Claim {
        let mut spans = self.spans_of(plan);
        spans.iter_mut().for_each(|id| *id = self.claim_up_to(*id, plan.addresses.end));
        let unmapped = spans.iter().filter(|id| id.lane == LaneId::UNMAPPED);
        let lacking = unmapped.flat_map(|&id| self.pieces(id)).collect();
        Claim { spans, size: plan.addresses.end - plan.addresses.start, lacking }
    }

    /// Makes one block of a claim whose pages are all mapped.
    pub(crate) fn commit(&mut self, claim: Claim, lane: LaneId) -> Block {
        let spans: Vec<_> = claim.spans.into_iter().map(|id| self.move_to(id, lane)).collect();
        for pair in spans.windows(2) {
            self[lane].spans.edit().absorb(pair[0].slot, pair[1].slot);
        }
        let whole = spans[spans.len() - 1];
        if self[whole].size == claim.size {
            return self.hand_out(whole);
        }
        let block = whole.with(self[lane].spans.split_front(whole.slot, claim.size));
        // The rest of the last page is fresh.
        self.give(whole, lane);
        self.hand_out(block)
    }

    /// Undoes a claim of which only the first `mapped` lacking pages were mapped. Those stay.
    pub(crate) fn abandon(&mut self, claim: Claim, mapped: usize) {
        let mapped_end = claim.lacking[..mapped].last().map_or(0, |page| page.end);
        for id in claim.spans {
            let Span { address, size, .. } = self[id];
            if id.lane != LaneId::UNMAPPED || mapped_end <= address {
                self.put_free(id);
            } else if mapped_end >= address + size {
                self.give(id, LaneId::IDLE);
            } else {
                let front = self[id.lane].spans.split_front(id.slot, mapped_end - address);
                self.give(id.with(front), LaneId::IDLE);
                self.put_free(id);
            }
        }
    }

    /// Sets aside the spans that keep a plan of `Reach::InFlight` from being a finished one.
    pub(crate) fn begin_handover(&mut self, plan: &Plan, lane: LaneId) -> Handover {
        let mut spans = self.spans_of(plan);
        spans.retain(|&id| !self[id].is_free() || id.lane != lane && !self.is_finished(id));
        let mut latest = vec![0; self.lanes.len()];
        for id in &mut spans {
            latest[id.lane.index()] = self[*id].freed_at.max(latest[id.lane.index()]);
            if self[*id].is_free() {
                *id = self.claim_up_to(*id, plan.addresses.end);
            }
        }
        spans.sort_unstable();
        for (_, guest, point) in self.pending().filter(|p| spans.binary_search(&p.0).is_ok()) {
            latest[guest.index()] = point.max(latest[guest.index()]);
        }
        let waits = self.streams().map(|other| (other, latest[other.index()]));
        let waits = waits.filter(|&(other, point)| other != lane && point > self[other].reached);
        Handover { waits: waits.collect(), spans }
    }

    /// Gives the spans to the stream, which now waits for all that was in flight on them.
    pub(crate) fn finish_handover(&mut self, handover: Handover, taker: LaneId) {
        for lane in self.streams() {
            let stays = |slot| handover.spans.binary_search(&SpanId { lane, slot }).is_err();
            self[lane].backlogs.iter_mut().for_each(|b| b.blocks.retain(|entry| stays(entry.1)));
        }
        let now = self[taker].stamp();
        for id in handover.spans {
            if self[id].state == State::Pending {
                self[id.lane].end_pending(id.slot);
            }
            let id = self.move_to(id, taker);
            self[id].freed_at = now;
            self.put_free(id);
        }
    }

    /// Gives the spans back to their owners.
    pub(crate) fn cancel_handover(&mut self, handover: Handover) {
        for id in handover.spans {
            if self[id].state == State::Claimed {
                self.put_free(id);
            }
        }
    }
}
