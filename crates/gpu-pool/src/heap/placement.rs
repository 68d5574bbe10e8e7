//! Finding room for a block that is not at hand, across owners and unmapped addresses.

use std::ops::Range;

use gpu_core::pool::Block;

use super::spans::{Span, SpanId, State};
use super::{Heap, LaneId};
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
pub(crate) struct Loan {
    spans: Vec<SpanId>,
    /// The other streams and the epochs to wait for.
    pub(crate) waits: Vec<(LaneId, u64)>,
}

struct Search<'a> {
    heap: &'a Heap,
    size: u64,
    lane: LaneId,
    reach: Reach,
    /// Pending spans that wait for a stream that must not be waited for, sorted.
    barred: Vec<SpanId>,
}

impl Search<'_> {
    fn can_use(&self, id: SpanId) -> bool {
        let span = &self.heap.spans[id];
        let owner = &self.heap.lanes[span.owner.index()];
        let in_flight = self.reach == Reach::InFlight;
        let owner_allows = span.owner == self.lane
            || self.heap.is_finished(span)
            || in_flight && owner.may_be_waited_for();
        match span.state {
            State::Free => owner_allows && (self.reach != Reach::Tidy || self.is_tidy(span)),
            State::Pending => in_flight && owner_allows && self.barred.binary_search(&id).is_err(),
            State::Live | State::Claimed => false,
        }
    }

    /// Blocks of different streams have different lifetimes, and mixing them leaves holes that
    /// each strand a page. So a stream keeps to its own regions, and pages move between them.
    fn is_tidy(&self, span: &Span) -> bool {
        if self.heap.grid.is_none() {
            return !span.is_better_kept_whole(self.size);
        }
        let founder = self.heap.regions[&span.region].founder;
        let is_large = span.size >= self.heap.stats.reserved / WORTHWHILE_SHARE;
        span.owner == self.lane
            || founder.0 % REGION_SETS == self.lane.0 % REGION_SETS
            || is_large && span.owner != LaneId::UNMAPPED
    }

    /// The start of the stretch of usable spans in which `id` is the first that is not the
    /// stream's own. So each stretch is visited once, and the stream's own spans, which can be
    /// very many and are already merged, are not visited for themselves.
    fn stretch_led_by(&self, id: SpanId) -> Option<SpanId> {
        let spans = &self.heap.spans;
        let before = spans[id].before;
        let first = if spans[before].is_free_in(self.lane) { before } else { id };
        (self.can_use(id) && !self.can_use(spans[first].before)).then_some(first)
    }

    /// The place in a stretch that lacks least, found with a sliding window.
    fn best_in(&self, first: SpanId) -> Option<Plan> {
        let spans = &self.heap.spans;
        let stretch = || spans.starting_at(first).take_while(|&id| self.can_use(id));
        let unmapped = |id: SpanId| u64::from(spans[id].owner == LaneId::UNMAPPED) * spans[id].size;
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

impl Heap {
    /// Whether the owner of a freed span has finished with it, and lets others have it.
    pub(super) fn is_finished(&self, span: &Span) -> bool {
        let owner = &self.lanes[span.owner.index()];
        span.epoch <= owner.completed && !owner.is_private()
    }

    /// Where the part of a span ends that a block ending at `end` needs. Pages are mapped whole.
    fn needed_end(&self, id: SpanId, end: u64) -> u64 {
        let span = &self.spans[id];
        match self.grid {
            Some(grid) if span.owner == LaneId::UNMAPPED && end < span.end() => {
                let base = self.regions[&span.region].base;
                base + grid.round_up(end - base)
            }
            // A stream takes a whole segment, so that its blocks merge on the warm path.
            None if span.owner == LaneId::IDLE => span.end(),
            _ => end.min(span.end()),
        }
    }

    /// The place that needs the least new memory and, of those, fits most tightly.
    pub(crate) fn plan(&self, size: u64, lane: LaneId, zone: Zone, reach: Reach) -> Option<Plan> {
        let others = self.lanes.iter().enumerate().filter(|(id, _)| *id != lane.index());
        let others = others.map(|(_, other)| other);
        let backlogs = self.lanes.iter().filter(|_| reach == Reach::InFlight);
        let pending = backlogs.flat_map(|lane| &lane.backlog).map(|entry| entry.1);
        let unwaitable =
            others.clone().filter(|l| reach == Reach::InFlight && !l.may_be_waited_for());
        let mut barred: Vec<_> = unwaitable.flat_map(|l| &l.backlog).map(|entry| entry.1).collect();
        barred.sort_unstable();
        let search = Search { heap: self, size, lane, reach, barred };

        // Spans that are large enough alone come first, so that a search can end early.
        let bins = others.map(|other| &other.bins[zone as usize]);
        let large = bins.clone().flat_map(|bins| bins.upward_from(&self.spans, size));
        let class = super::class_of(size);
        let small = bins
            .flat_map(|bins| bins.all(&self.spans).take_while(|&id| self.spans[id].bin < class));
        let leaders = large.chain(small).chain(pending.filter(|&id| self.spans[id].zone == zone));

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
        let bins = &self.lanes[lane.index()].bins[zone as usize];
        let found = bins.upward_from(&self.spans, size).find(|&id| self.spans[id].size >= size)?;
        let start = self.spans[found].address;
        let id = self.claim_part(found, start..start + size);
        Some(self.hand_out(id))
    }

    fn spans_of(&self, plan: &Plan) -> Vec<SpanId> {
        let spans = self.spans.starting_at(plan.first);
        spans.take_while(|&id| self.spans[id].address < plan.addresses.end).collect()
    }

    fn claim_up_to(&mut self, id: SpanId, end: u64) -> SpanId {
        self.claim_part(id, self.spans[id].address..self.needed_end(id, end))
    }

    /// Sets aside a plan that has nothing in flight.
    pub(crate) fn claim_plan(&mut self, plan: &Plan) -> Claim {
        let mut spans = self.spans_of(plan);
        spans.iter_mut().for_each(|id| *id = self.claim_up_to(*id, plan.addresses.end));
        let unmapped = spans.iter().filter(|&&id| self.spans[id].owner == LaneId::UNMAPPED);
        let lacking = unmapped.flat_map(|&id| self.pieces(id)).collect();
        Claim { spans, size: plan.addresses.end - plan.addresses.start, lacking }
    }

    /// Makes one block of a claim whose pages are all mapped.
    pub(crate) fn commit(&mut self, claim: Claim, lane: LaneId) -> Block {
        claim.spans[1..].iter().for_each(|&id| self.spans.absorb_before(id));
        let whole = claim.spans[claim.spans.len() - 1];
        self.spans[whole].owner = lane;
        if self.spans[whole].size == claim.size {
            return self.hand_out(whole);
        }
        let block = self.spans.split_front(whole, claim.size);
        // The rest of the last page is fresh.
        self.give(whole, lane);
        self.hand_out(block)
    }

    /// Undoes a claim of which only the first `mapped` lacking pages were mapped. Those stay.
    pub(crate) fn abandon(&mut self, claim: Claim, mapped: usize) {
        let mapped_end = claim.lacking[..mapped].last().map_or(0, |page| page.end);
        for id in claim.spans {
            let Span { address, size, owner, .. } = self.spans[id];
            if owner != LaneId::UNMAPPED || mapped_end <= address {
                self.put_free(id);
            } else if mapped_end >= address + size {
                self.give(id, LaneId::IDLE);
            } else {
                let front = self.spans.split_front(id, mapped_end - address);
                self.give(front, LaneId::IDLE);
                self.put_free(id);
            }
        }
    }

    /// Sets aside the spans that keep a plan of `Reach::InFlight` from being a finished one.
    pub(crate) fn borrow(&mut self, plan: &Plan, lane: LaneId) -> Loan {
        let mut spans = self.spans_of(plan);
        spans.retain(|&id| {
            let span = &self.spans[id];
            span.state == State::Pending || span.owner != lane && !self.is_finished(span)
        });
        let mut latest = vec![0; self.lanes.len()];
        for id in &mut spans {
            let Span { owner, epoch, state, .. } = self.spans[*id];
            latest[owner.index()] = latest[owner.index()].max(epoch);
            if state == State::Free {
                *id = self.claim_up_to(*id, plan.addresses.end);
            }
        }
        spans.sort_unstable();
        let waits = self.streams().filter(|&other| other != lane).filter_map(|id| {
            let other = &self.lanes[id.index()];
            let used = other.backlog.iter().rfind(|entry| spans.binary_search(&entry.1).is_ok());
            let epoch = latest[id.index()].max(used.map_or(0, |entry| entry.0));
            (epoch > other.completed).then_some((id, epoch))
        });
        Loan { waits: waits.collect(), spans }
    }

    /// Gives a loan's spans to the stream, which now waits for all that was in flight on them.
    pub(crate) fn adopt(&mut self, loan: Loan, lane: LaneId) {
        for other in &mut self.lanes {
            other.backlog.retain(|entry| loan.spans.binary_search(&entry.1).is_err());
        }
        let epoch = self.lanes[lane.index()].stamp();
        for id in loan.spans {
            if self.spans[id].state == State::Pending {
                self.end_pending(id);
            }
            (self.spans[id].owner, self.spans[id].epoch) = (lane, epoch);
            self.put_free(id);
        }
    }

    /// Gives a loan's spans back to their owners.
    pub(crate) fn cancel(&mut self, loan: Loan) {
        for id in loan.spans {
            if self.spans[id].state == State::Claimed {
                self.put_free(id);
            }
        }
    }
}
