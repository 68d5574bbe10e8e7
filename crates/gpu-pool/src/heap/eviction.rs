//! Choosing idle pages and segments to take away, to use elsewhere or to give back.

use std::ops::Range;

use super::spans::Slot;
use super::{Heap, LaneId, SpanId};

/// A page or segment that is set aside to be taken away.
pub(crate) struct Victim {
    span: SpanId,
    pub(crate) addresses: Range<u64>,
}

impl Heap<'_> {
    /// The addresses within a stretch of one region that the driver can take back: its whole
    /// pages or, without paging, all of it if it is a whole segment.
    fn removable(&self, first: SpanId, last: SpanId) -> Range<u64> {
        let (base, first, last) = (self.region_of(first).base, &self[first], &self[last]);
        match self.grid() {
            Some(grid) => {
                base + grid.round_up(first.address - base)
                    ..base + grid.round_down(last.end() - base)
            }
            None if (first.before, last.after) == (Slot::NONE, Slot::NONE) => {
                first.address..last.end()
            }
            None => 0..0,
        }
    }

    /// The whole pages of a span or, without paging, the span if it is a whole segment.
    pub(super) fn pieces(&self, id: SpanId) -> Vec<Range<u64>> {
        let whole = self.removable(id, id);
        match self.grid() {
            _ if whole.is_empty() => Vec::new(),
            None => vec![whole],
            Some(grid) => {
                let base = self.region_of(id).base;
                let pages = grid.pages(whole.start - base..whole.end - base);
                pages.map(|page| base + page.start..base + page.end).collect()
            }
        }
    }

    /// Makes a free span, which its owner has finished with, nobody's.
    pub(super) fn park(&mut self, id: SpanId) {
        self[id.lane].claim(id.slot);
        self.give(id, LaneId::IDLE);
    }

    /// Parks all finished memory that could be taken away. Left with its stream, it would merge
    /// with the next free beside it and need another wait.
    pub(crate) fn park_finished(&mut self) {
        let is_finished =
            |id: SpanId| self[id].is_free() && id.lane != LaneId::UNMAPPED && self.is_finished(id);
        let all = self.streams().chain([LaneId::IDLE]).flat_map(|lane| self.free_spans(lane));
        let firsts = all.filter(|&id| is_finished(id) && !self.before(id).is_some_and(is_finished));
        let mut chosen = Vec::new();
        for first in firsts {
            let stretch = || self.starting_at(first).take_while(|&id| is_finished(id));
            if stretch().last().is_some_and(|last| !self.removable(first, last).is_empty()) {
                chosen.extend(stretch().filter(|id| id.lane != LaneId::IDLE));
            }
        }
        chosen.into_iter().for_each(|id| self.park(id));
    }

    /// The parked bytes that could be taken away without touching the addresses `spared`.
    pub(crate) fn evictable(&self, spared: &Range<u64>) -> u64 {
        let bytes = |id: SpanId| {
            let whole = self.removable(id, id);
            if spared.start < whole.end && whole.start < spared.end {
                // `spared` cannot begin inside this span, so only pieces after it are left.
                let pieces = self.pieces(id).into_iter().filter(|piece| piece.start >= spared.end);
                pieces.map(|piece| piece.end - piece.start).sum()
            } else {
                whole.end.saturating_sub(whole.start)
            }
        };
        self.free_spans(LaneId::IDLE).map(bytes).sum()
    }

    /// Sets aside parked pages or segments of at least `bytes` in all, or as many as there are.
    /// Small holes go first, as they are the least likely to serve a request where they are.
    pub(crate) fn claim_victims(&mut self, bytes: u64) -> Vec<Victim> {
        let mut parked: Vec<_> = self.free_spans(LaneId::IDLE).collect();
        parked.sort_by_key(|&id| self[id].size);
        let (mut victims, mut found) = (Vec::new(), 0);
        for mut id in parked {
            if found >= bytes {
                break;
            }
            for addresses in self.pieces(id).into_iter().rev() {
                if found >= bytes {
                    break;
                }
                found += addresses.end - addresses.start;
                let span = self.claim_part(id, addresses.clone());
                id = span.with(self[span].before);
                victims.push(Victim { span, addresses });
            }
        }
        victims
    }

    /// Notes that a victim's memory is gone.
    pub(crate) fn remove_victim(&mut self, victim: &Victim) {
        match self.grid() {
            Some(_) => self.give(victim.span, LaneId::UNMAPPED),
            None => self.remove_region(victim.span),
        }
    }

    /// Puts back a victim that could not be taken away.
    pub(crate) fn restore_victim(&mut self, victim: &Victim) {
        self.put_free(victim.span);
    }

    /// Forgets the reservations in which nothing is mapped, and returns where they began.
    pub(crate) fn remove_empty_regions(&mut self) -> Vec<u64> {
        let unmapped = self.free_spans(LaneId::UNMAPPED);
        let empty: Vec<_> = unmapped.filter(|&id| self[id].fills_its_region()).collect();
        let remove = |id: SpanId| {
            let address = self[id].address;
            self[id.lane].claim(id.slot);
            self.remove_region(id);
            address
        };
        empty.into_iter().map(remove).collect()
    }

    fn remove_region(&mut self, only_span: SpanId) {
        let region = self[only_span].region;
        self.common.regions.remove(&region);
        self[only_span.lane].spans.edit().remove(only_span.slot);
    }
}
