//! The records of address ranges, each linked to its neighbours in its region.

use std::ops::{Index, IndexMut};

use super::LaneId;
use crate::layout::{Zone, is_too_small_for_segment};

/// The position of a span's record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SpanId(pub(crate) u32);

impl SpanId {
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
}

/// One record fills one cache line.
#[derive(Clone, Copy, Debug)]
#[repr(align(64))]
pub(super) struct Span {
    pub(super) address: u64,
    pub(super) size: u64,
    /// The owner's epoch in which it was freed. Its work is finished once that has completed.
    pub(super) epoch: u64,
    pub(super) before: SpanId,
    pub(super) after: SpanId,
    pub(super) bin_previous: SpanId,
    pub(super) bin_next: SpanId,
    pub(super) owner: LaneId,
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
            epoch: 0,
            before: SpanId::NONE,
            after: SpanId::NONE,
            bin_previous: SpanId::NONE,
            bin_next: SpanId::NONE,
            owner: LaneId::IDLE,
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
    pub(super) fn is_free_in(&self, lane: LaneId) -> bool {
        (self.state == State::Free) & (self.owner == lane)
    }

    /// Whether this is an empty segment that is worth more whole than holding `size` bytes.
    #[inline]
    pub(super) fn is_better_kept_whole(&self, size: u64) -> bool {
        self.fills_its_region() && is_too_small_for_segment(size, self.size)
    }

    #[inline]
    pub(super) fn fills_its_region(&self) -> bool {
        self.before == SpanId::NONE && self.after == SpanId::NONE
    }
}

pub(super) struct Spans {
    records: Vec<Span>,
    /// Unused records, linked through `after`.
    vacant: SpanId,
}

impl Spans {
    pub(super) fn new() -> Self {
        Self { records: vec![Span::whole(0, 0, 0, Zone::Small)], vacant: SpanId::NONE }
    }

    pub(super) fn add(&mut self, span: Span) -> SpanId {
        let id = self.take_vacant();
        self[id] = span;
        id
    }

    #[inline]
    fn take_vacant(&mut self) -> SpanId {
        let id = self.vacant;
        if id == SpanId::NONE {
            return self.append();
        }
        self.vacant = self[id].after;
        id
    }

    #[cold]
    fn append(&mut self) -> SpanId {
        self.records.push(self.records[0]);
        SpanId(self.records.len() as u32 - 1)
    }

    #[inline]
    pub(super) fn remove(&mut self, id: SpanId) {
        self[id].after = std::mem::replace(&mut self.vacant, id);
    }

    /// Moves the first `size` bytes of a span into a new record, which is in no bin.
    #[inline(always)]
    pub(super) fn split_front(&mut self, id: SpanId, size: u64) -> SpanId {
        let front = self.take_vacant();
        // Through a slice, or the vector's pointer and length are loaded again after each store.
        let records = &mut self.records[..];
        let rest = &mut records[id.0 as usize];
        let Span { address, epoch, before, owner, region, state, zone, .. } = *rest;
        (rest.address, rest.size, rest.before) = (address + size, rest.size - size, front);
        // Field by field: a wide load of fields that were just written one by one stalls the CPU.
        let new = &mut records[front.0 as usize];
        (new.address, new.size, new.before, new.after) = (address, size, before, id);
        (new.epoch, new.owner, new.region, new.state, new.zone) =
            (epoch, owner, region, state, zone);
        records[before.0 as usize].after = front;
        front
    }

    /// Grows a span over the one before it, which is in no bin. The later epoch survives.
    #[inline]
    pub(super) fn absorb_before(&mut self, id: SpanId) {
        let gone = self[id].before;
        let Span { address, size, epoch, before, .. } = self[gone];
        let span = &mut self[id];
        (span.address, span.before) = (address, before);
        span.size += size;
        span.epoch = span.epoch.max(epoch);
        self[before].after = id;
        self.remove(gone);
    }

    /// The spans from `first` to the end of its region.
    pub(super) fn starting_at(&self, first: SpanId) -> impl Iterator<Item = SpanId> {
        std::iter::successors(Some(first), |&id| Some(self[id].after))
            .take_while(|&id| id != SpanId::NONE)
    }

    /// Every record in use.
    pub(super) fn in_use(&self) -> impl Iterator<Item = SpanId> {
        let mut is_vacant = vec![false; self.records.len()];
        self.starting_at(self.vacant).for_each(|id| is_vacant[id.0 as usize] = true);
        (1..self.records.len()).filter(move |&at| !is_vacant[at]).map(|at| SpanId(at as u32))
    }
}

impl Index<SpanId> for Spans {
    type Output = Span;

    #[inline]
    fn index(&self, id: SpanId) -> &Span {
        &self.records[id.0 as usize]
    }
}

impl IndexMut<SpanId> for Spans {
    #[inline]
    fn index_mut(&mut self, id: SpanId) -> &mut Span {
        &mut self.records[id.0 as usize]
    }
}
