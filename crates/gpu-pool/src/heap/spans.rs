//! One lane's records of address ranges, each linked to its neighbours in its region.

use std::ops::{Index, IndexMut};

use gpu_core::timeline::Point;

use super::SpanId;
use crate::layout::Zone;
use crate::segments::SegmentRule;

/// The position of a record in its lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Slot(pub(super) u32);

impl Slot {
    /// The end of any list. It has a record of its own, which is never free and whose links may
    /// be overwritten, so that list operations need no branch for it.
    pub(super) const NONE: Self = Self(0);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// In its owner's bins.
    Free,
    /// Handed out.
    Live,
    /// Freed, and listed in the backlog of each other stream that used it.
    Pending,
    /// Set aside by a miss while it calls the driver. It is in no bin, so nothing can merge it.
    Claimed,
    /// No span, but what stands in this lane for a neighbour that is another lane's. So the warm
    /// path relinks its neighbours without touching another lane.
    Edge,
    /// An edge beyond which the rest of the region is unmapped.
    Frontier,
}

/// One record fills one cache line.
#[derive(Clone, Copy, Debug)]
#[repr(align(64))]
pub(super) struct Span {
    pub(super) address: u64,
    pub(super) size: u64,
    /// Its work is finished once its lane's stream has reached this.
    pub(super) freed_at: Point,
    pub(super) before: Slot,
    pub(super) after: Slot,
    pub(super) bin_previous: Slot,
    pub(super) bin_next: Slot,
    /// For an edge, the other lane's edge that faces it.
    pub(super) across: SpanId,
    pub(super) region: u32,
    /// How many backlogs list it, while it is pending.
    pub(super) waits: u32,
    pub(super) bin: u16,
    pub(super) state: State,
    pub(super) zone: Zone,
}

impl Span {
    /// A claimed span with no neighbours.
    pub(super) fn whole(address: u64, size: u64, region: u32, zone: Zone) -> Self {
        Self {
            address,
            size,
            freed_at: 0,
            before: Slot::NONE,
            after: Slot::NONE,
            bin_previous: Slot::NONE,
            bin_next: Slot::NONE,
            across: SpanId::NOWHERE,
            region,
            waits: 0,
            bin: 0,
            state: State::Claimed,
            zone,
        }
    }

    pub(super) fn end(&self) -> u64 {
        self.address + self.size
    }

    #[inline]
    pub(super) fn is_free(&self) -> bool {
        self.state == State::Free
    }

    pub(super) fn is_edge(&self) -> bool {
        matches!(self.state, State::Edge | State::Frontier)
    }

    /// Whether this is an empty segment that a block of `size` should not pin.
    #[inline]
    pub(super) fn is_kept_whole(&self, rule: &SegmentRule, size: u64) -> bool {
        self.fills_its_region() && rule.keeps_whole(self.size, size)
    }

    #[inline]
    pub(super) fn fills_its_region(&self) -> bool {
        self.before == Slot::NONE && self.after == Slot::NONE
    }
}

pub(super) struct Spans {
    records: Vec<Span>,
    /// Unused records, linked through `after`.
    vacant: Slot,
}

impl Spans {
    pub(super) fn new() -> Self {
        Self { records: vec![Span::whole(0, 0, 0, Zone::Small)], vacant: Slot::NONE }
    }

    pub(super) fn add(&mut self, span: Span) -> Slot {
        let id = self.take_vacant();
        self[id] = span;
        id
    }

    #[inline]
    fn take_vacant(&mut self) -> Slot {
        let id = self.vacant;
        if id == Slot::NONE {
            return self.append();
        }
        self.vacant = self[id].after;
        id
    }

    #[cold]
    fn append(&mut self) -> Slot {
        self.records.push(self.records[0]);
        Slot(self.records.len() as u32 - 1)
    }

    #[inline]
    pub(super) fn remove(&mut self, id: Slot) {
        self[id].after = std::mem::replace(&mut self.vacant, id);
    }

    /// Moves the first `size` bytes of a span into a new record, which is in no bin.
    #[inline(always)]
    pub(super) fn split_front(&mut self, id: Slot, size: u64) -> Slot {
        let front = self.take_vacant();
        // Through a slice, or the vector's pointer and length are loaded again after each store.
        let records = &mut self.records[..];
        let rest = &mut records[id.0 as usize];
        let Span { address, freed_at, before, region, state, zone, .. } = *rest;
        (rest.address, rest.size, rest.before) = (address + size, rest.size - size, front);
        // Field by field: a wide load of fields that were just written one by one stalls the CPU.
        let new = &mut records[front.0 as usize];
        (new.address, new.size, new.before, new.after) = (address, size, before, id);
        (new.freed_at, new.region, new.state, new.zone) = (freed_at, region, state, zone);
        records[before.0 as usize].after = front;
        front
    }

    /// Grows a span over the one before it, which is in no bin. The later stamp survives.
    #[inline]
    pub(super) fn absorb_before(&mut self, id: Slot) {
        let gone = self[id].before;
        let Span { address, size, freed_at, before, .. } = self[gone];
        let span = &mut self[id];
        (span.address, span.before) = (address, before);
        span.size += size;
        span.freed_at = span.freed_at.max(freed_at);
        self[before].after = id;
        self.remove(gone);
    }

    /// Makes every span count as freed at `point`.
    pub(super) fn restamp(&mut self, point: Point) {
        self.records.iter_mut().for_each(|span| span.freed_at = point);
    }

    /// Every record in use.
    pub(super) fn in_use(&self) -> impl Iterator<Item = Slot> {
        let mut is_vacant = vec![false; self.records.len()];
        let vacant = std::iter::successors(Some(self.vacant), |&id| Some(self[id].after));
        vacant.take_while(|&id| id != Slot::NONE).for_each(|id| is_vacant[id.0 as usize] = true);
        (1..self.records.len()).filter(move |&at| !is_vacant[at]).map(|at| Slot(at as u32))
    }
}

impl Index<Slot> for Spans {
    type Output = Span;

    #[inline]
    fn index(&self, id: Slot) -> &Span {
        &self.records[id.0 as usize]
    }
}

impl IndexMut<Slot> for Spans {
    #[inline]
    fn index_mut(&mut self, id: Slot) -> &mut Span {
        &mut self.records[id.0 as usize]
    }
}
