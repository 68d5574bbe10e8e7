//! The heap's invariants, checked the slow way.

use std::collections::BTreeMap;

use super::bins::{FRONTIER, class_of};
use super::spans::{SpanId, State};
use super::{Heap, LaneId};

fn expect(holds: bool, invariant: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(format!("it should hold that {invariant}")) }
}

impl Heap {
    /// Checks a heap on which no miss is at work, given the bytes that the driver has behind it.
    pub(crate) fn verify(&self, backed: u64) -> Result<(), String> {
        let all: Vec<_> = self.spans.in_use().collect();
        for &id in &all {
            self.verify_span(id).map_err(|broken| format!("{broken}: {:?}", self.spans[id]))?;
        }
        let mut by_address: Vec<_> = all.iter().map(|&id| &self.spans[id]).collect();
        by_address.sort_by_key(|span| span.address);
        expect(by_address.windows(2).all(|w| w[0].end() <= w[1].address), "spans are disjoint")?;

        let in_state = |state| by_address.iter().filter(move |span| span.state == state);
        let bytes = |state| in_state(state).map(|span| span.size).sum::<u64>();
        expect(bytes(State::Live) == self.stats.live, "live bytes add up")?;
        expect(bytes(State::Pending) == self.stats.pending, "pending bytes add up")?;
        expect(in_state(State::Pending).count() == self.pending_blocks, "pending blocks add up")?;
        let mapped = by_address.iter().filter(|span| span.owner != LaneId::UNMAPPED);
        expect(mapped.map(|span| span.size).sum::<u64>() == backed, "mapped bytes add up")?;
        expect(self.stats.reserved <= self.stats.budget, "the pool is within its budget")?;

        let mut binned = 0;
        for lane in (0..self.lanes.len() as u32).map(LaneId) {
            for id in self.free_spans(lane) {
                expect(self.spans[id].is_free_in(lane), "bins hold their lane's free spans")?;
                binned += 1;
            }
        }
        expect(binned == in_state(State::Free).count(), "every free span is in a bin")?;

        let mut listings = BTreeMap::new();
        for (_, id) in self.lanes.iter().flat_map(|lane| &lane.backlog) {
            *listings.entry(*id).or_insert(0) += 1;
        }
        let pending = all.iter().filter(|&&id| self.spans[id].state == State::Pending);
        let waits: BTreeMap<_, _> = pending.map(|&id| (id, self.spans[id].waits)).collect();
        expect(listings == waits, "backlogs list exactly the pending spans")
    }

    fn verify_span(&self, id: SpanId) -> Result<(), String> {
        let span = &self.spans[id];
        expect(span.size > 0, "no span is empty")?;
        expect(span.state != State::Claimed, "no claim outlives its miss")?;
        if span.before == SpanId::NONE {
            let base = self.regions.get(&span.region).map(|region| region.base);
            expect(base == Some(span.address), "a region's first span is at its start")?;
        }
        if span.after != SpanId::NONE {
            let next = &self.spans[span.after];
            expect(next.before == id && next.address == span.end(), "neighbours are adjacent")?;
            let unmerged = span.state == State::Free && next.is_free_in(span.owner);
            expect(!unmerged, "free neighbours with one owner are merged")?;
        }
        if span.state == State::Free {
            let in_class = span.bin == FRONTIER || span.bin == class_of(span.size);
            expect(in_class, "a free span is in the bin of its size")?;
            expect(span.epoch <= self.lanes[span.owner.index()].stamped, "stamps are known")?;
        }
        Ok(())
    }
}
