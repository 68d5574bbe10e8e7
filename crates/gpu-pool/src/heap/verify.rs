//! The heap's invariants, checked the slow way.

use std::collections::BTreeMap;

use super::bins::{FRONTIER, class_of};
use super::spans::State;
use super::{Heap, LaneId, SpanId};

fn expect(holds: bool, invariant: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(format!("it should hold that {invariant}")) }
}

impl Heap<'_> {
    /// Checks a heap on which no miss is at work, given the bytes that the driver has behind it.
    pub(crate) fn verify(&self, backed: u64) -> Result<(), String> {
        let records = self
            .all_lanes()
            .flat_map(|lane| self[lane].spans.in_use().map(move |slot| SpanId { lane, slot }));
        let (edges, all): (Vec<_>, Vec<_>) = records.partition(|&id| self[id].is_edge());
        let borders = all.iter().filter(|&&id| self.after(id).is_some_and(|n| n.lane != id.lane));
        expect(edges.len() == 2 * borders.count(), "two edges stand at each change of owner")?;
        let stats = self.stats();
        for &id in &all {
            self.verify_span(id).map_err(|broken| format!("{broken}: {:?}", self[id]))?;
        }
        let mut by_address: Vec<_> = all.iter().map(|&id| &self[id]).collect();
        by_address.sort_by_key(|span| span.address);
        expect(by_address.windows(2).all(|w| w[0].end() <= w[1].address), "spans are disjoint")?;

        let in_state = |state| by_address.iter().filter(move |span| span.state == state);
        let bytes = |state| in_state(state).map(|span| span.size).sum::<u64>();
        expect(bytes(State::Live) == stats.live, "live bytes add up")?;
        expect(bytes(State::Pending) == stats.pending, "pending bytes add up")?;
        let pending_blocks: usize = self.lanes.iter().map(|lane| lane.pending_blocks).sum();
        expect(in_state(State::Pending).count() == pending_blocks, "pending blocks add up")?;
        let mapped = all.iter().filter(|id| id.lane != LaneId::UNMAPPED);
        expect(mapped.map(|&id| self[id].size).sum::<u64>() == backed, "mapped bytes add up")?;
        expect(stats.reserved <= stats.budget, "the pool is within its budget")?;

        let mut binned = 0;
        for lane in self.all_lanes() {
            for id in self.free_spans(lane) {
                expect(self[id].is_free(), "bins hold free spans")?;
                binned += 1;
            }
        }
        expect(binned == in_state(State::Free).count(), "every free span is in a bin")?;

        let mut listings = BTreeMap::new();
        for (id, ..) in self.pending() {
            *listings.entry(id).or_insert(0) += 1;
        }
        let pending = all.iter().filter(|&&id| self[id].state == State::Pending);
        let waits: BTreeMap<_, _> = pending.map(|&id| (id, self[id].waits)).collect();
        expect(listings == waits, "backlogs list exactly the pending spans")
    }

    fn verify_span(&self, id: SpanId) -> Result<(), String> {
        let span = &self[id];
        expect(span.size > 0, "no span is empty")?;
        expect(span.state != State::Claimed, "no claim outlives its miss")?;
        if self.before(id).is_none() {
            let base = self.common.regions.get(&span.region).map(|region| region.base);
            expect(base == Some(span.address), "a region's first span is at its start")?;
        }
        if let Some(next) = self.after(id) {
            let is_adjacent = self.before(next) == Some(id) && self[next].address == span.end();
            expect(is_adjacent, "neighbours are adjacent")?;
            let unmerged = span.is_free() && self[next].is_free() && next.lane == id.lane;
            expect(!unmerged, "free neighbours with one owner are merged")?;
        }
        if span.state == State::Free {
            let in_class = span.bin == FRONTIER || span.bin == class_of(span.size);
            expect(in_class, "a free span is in the bin of its size")?;
            expect(span.freed_at <= self[id.lane].stamped, "stamps are known")?;
        }
        Ok(())
    }
}
