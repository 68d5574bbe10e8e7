//! One lane's records of address ranges, each linked to its neighbours in its region.

use std::ops::{Deref, DerefMut, Index, IndexMut};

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

    #[inline(always)]
    pub(super) fn edit(&mut self) -> Editor<'_> {
        Editor { records: &mut self.records, vacant: &mut self.vacant }
    }

    /// An editor that has a record to spare, for one split.
    #[inline(always)]
    pub(super) fn grow(&mut self) -> Editor<'_> {
        if self.vacant == Slot::NONE {
            self.append();
        }
        self.edit()
    }

    #[cold]
    fn append(&mut self) {
        self.vacant = Slot(self.records.len() as u32);
        self.records.push(Span::whole(0, 0, 0, Zone::Small));
    }

    pub(super) fn add(&mut self, span: Span) -> Slot {
        let id = self.grow().take_vacant();
        self[id] = span;
        id
    }

    /// Moves the first `size` bytes of a claimed span into a new record.
    pub(super) fn split_front(&mut self, id: Slot, size: u64) -> Slot {
        self.grow().split_front(id, size, State::Claimed)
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

/// A lane's records as a slice. Through the vector, its pointer and length would be loaded again
/// after each store.
pub(super) struct Editor<'a> {
    pub(super) records: &'a mut [Span],
    vacant: &'a mut Slot,
}

impl Editor<'_> {
    #[inline(always)]
    fn take_vacant(&mut self) -> Slot {
        debug_assert_ne!(*self.vacant, Slot::NONE);
        std::mem::replace(self.vacant, self.records[*self.vacant].after)
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, id: Slot) {
        self.records[id].after = std::mem::replace(self.vacant, id);
    }

    /// Moves the first `size` bytes of a span into a new record, which is in no bin.
    #[inline(always)]
    pub(super) fn split_front(&mut self, id: Slot, size: u64, state: State) -> Slot {
        let front = self.take_vacant();
        let rest = &mut self.records[id];
        let Span { address, freed_at, before, region, zone, .. } = *rest;
        (rest.address, rest.size, rest.before) = (address + size, rest.size - size, front);
        // Field by field: a wide load of fields that were just written one by one stalls the CPU.
        let new = &mut self.records[front];
        (new.address, new.size, new.before, new.after) = (address, size, before, id);
        (new.freed_at, new.region, new.state, new.zone) = (freed_at, region, state, zone);
        self.records[before].after = front;
        front
    }

    /// Grows a span over `gone`, which is just before it and in no bin. The later stamp survives.
    #[inline(always)]
    pub(super) fn absorb(&mut self, gone: Slot, id: Slot) {
        debug_assert_eq!(self.records[id].before, gone);
        let Span { address, size, freed_at, before, .. } = self.records[gone];
        let span = &mut self.records[id];
        (span.address, span.before) = (address, before);
        span.size += size;
        span.freed_at = span.freed_at.max(freed_at);
        self.records[before].after = id;
        self.remove(gone);
    }
}

impl Deref for Spans {
    type Target = [Span];

    #[inline]
    fn deref(&self) -> &[Span] {
        &self.records
    }
}

impl DerefMut for Spans {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Span] {
        &mut self.records
    }
}

impl Index<Slot> for [Span] {
    type Output = Span;

    #[inline]
    fn index(&self, id: Slot) -> &Span {
        &self[id.0 as usize]
    }
}

impl IndexMut<Slot> for [Span] {
    #[inline]
    fn index_mut(&mut self, id: Slot) -> &mut Span {
        &mut self[id.0 as usize]
    }
}
