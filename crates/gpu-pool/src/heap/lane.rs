//! What the heap knows of each stream, and how freed memory becomes safe for the others.
//!
//! A stream's history is cut into *epochs*. A free stamps its block with the open epoch, and one
//! event, recorded when the epoch is closed, then covers all of its frees.

use std::collections::VecDeque;

use gpu_core::pool::{Sharing, StreamId};

use super::Heap;
use super::bins::Bins;
use super::spans::{SpanId, State};

/// A stream's place in the heap, or one of the two owners that are not streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LaneId(pub(crate) u32);

impl LaneId {
    /// Owns memory that no work touches. Frees do not merge into it, so it stays ready to move.
    pub(super) const IDLE: Self = Self(0);
    /// Owns addresses with no memory behind them.
    pub(super) const UNMAPPED: Self = Self(1);
    pub(super) const FIRST_STREAM: u32 = 2;

    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

impl From<StreamId> for LaneId {
    #[inline]
    fn from(stream: StreamId) -> Self {
        Self(stream.0.saturating_add(Self::FIRST_STREAM))
    }
}

impl From<LaneId> for StreamId {
    fn from(lane: LaneId) -> Self {
        Self(lane.0 - LaneId::FIRST_STREAM)
    }
}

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

pub(super) struct Lane {
    pub(super) bins: [Bins; 2],
    pub(super) role: Role,
    pub(super) sharing: Sharing,
    pub(super) open: u64,
    /// The latest epoch that stamped anything.
    pub(super) stamped: u64,
    pub(super) completed: u64,
    /// Other streams' blocks that this one used, with the epoch of their free, oldest first.
    pub(super) backlog: VecDeque<(u64, SpanId)>,
    /// How urgently the open epoch's backlog asks for an event.
    pub(super) urgency: u64,
}

impl Lane {
    pub(super) fn new() -> Self {
        Self {
            bins: [Bins::new(), Bins::new()],
            role: Role::Vacant,
            sharing: Sharing::Shared,
            open: 1,
            stamped: 0,
            completed: 0,
            backlog: VecDeque::new(),
            urgency: 0,
        }
    }

    #[inline]
    pub(super) fn stamp(&mut self) -> u64 {
        if self.stamped != self.open {
            self.stamped = self.open;
        }
        self.open
    }

    #[inline]
    pub(super) fn allocates(&self) -> bool {
        matches!(self.role, Role::Ordinary | Role::Recording)
    }

    pub(super) fn is_private(&self) -> bool {
        matches!(self.role, Role::Recording | Role::Held)
    }

    pub(super) fn may_be_waited_for(&self) -> bool {
        self.sharing == Sharing::Shared && !self.is_private()
    }
}

impl Heap {
    pub(crate) fn streams(&self) -> impl Iterator<Item = LaneId> + use<> {
        (LaneId::FIRST_STREAM..self.lanes.len() as u32).map(LaneId)
    }

    /// A vacant lane whose work has all completed.
    pub(crate) fn reusable_lane(&self) -> Option<LaneId> {
        self.streams().find(|&id| {
            let lane = &self.lanes[id.index()];
            lane.role == Role::Vacant && lane.stamped <= lane.completed
        })
    }

    /// Makes a lane for a new stream. A reused one comes with its free memory and keeps counting
    /// its epochs, so that old stamps stay true.
    pub(crate) fn open_lane(&mut self, sharing: Sharing) -> LaneId {
        let id = self.reusable_lane().unwrap_or_else(|| {
            self.lanes.push(Lane::new());
            LaneId(self.lanes.len() as u32 - 1)
        });
        let lane = &mut self.lanes[id.index()];
        (lane.role, lane.sharing) = (Role::Ordinary, sharing);
        id
    }

    pub(crate) fn role(&self, lane: LaneId) -> Role {
        self.lanes.get(lane.index()).map_or(Role::Vacant, |lane| lane.role)
    }

    pub(crate) fn set_role(&mut self, lane: LaneId, role: Role) {
        if role == Role::Recording {
            // What the lane inherited would be pinned for the life of the graph.
            self.free_spans(lane).collect::<Vec<_>>().into_iter().for_each(|id| self.park(id));
        }
        self.recordings -= usize::from(self.role(lane) == Role::Recording);
        self.recordings += usize::from(role == Role::Recording);
        self.lanes[lane.index()].role = role;
    }

    pub(crate) fn is_capturing(&self) -> bool {
        self.recordings > 0
    }

    /// Ends the open epoch, if a stamp is later than the epoch `covered`, and returns it. An event
    /// recorded afterwards covers it. A graph's lane stays in one epoch until the graph is gone.
    pub(crate) fn close_epoch(&mut self, id: LaneId, covered: u64) -> Option<u64> {
        let lane = &mut self.lanes[id.index()];
        if lane.stamped <= covered.max(lane.completed) || lane.is_private() {
            return None;
        }
        lane.urgency = 0;
        lane.open += 1;
        Some(lane.open - 1)
    }

    /// Notes that an epoch has completed, and frees the blocks that waited only for it.
    pub(crate) fn complete(&mut self, lane: LaneId, epoch: u64) {
        let completed = &mut self.lanes[lane.index()].completed;
        *completed = epoch.max(*completed);
        while let Some((_, id)) = self.lanes[lane.index()].backlog.pop_front_if(|e| e.0 <= epoch) {
            self.spans[id].waits -= 1;
            if self.spans[id].waits == 0 {
                self.end_pending(id);
                self.put_free(id);
            }
        }
    }

    pub(super) fn end_pending(&mut self, id: SpanId) {
        self.pending_blocks -= 1;
        self.stats.pending -= self.spans[id].size;
        self.spans[id].state = State::Claimed;
    }

    /// Whether the completion of this lane's work could free memory for `other`.
    pub(crate) fn has_memory_in_flight(&self, id: LaneId, other: Option<LaneId>) -> bool {
        let lane = &self.lanes[id.index()];
        let has_free_spans = lane.bins.iter().any(|bins| !bins.is_empty());
        lane.stamped > lane.completed
            && !lane.is_private()
            && (!lane.backlog.is_empty() || has_free_spans && Some(id) != other)
    }

    pub(crate) fn has_backlog(&self, lane: LaneId) -> bool {
        !self.lanes[lane.index()].backlog.is_empty()
    }

    /// The lane with the most freed memory in flight, among those that may be waited for.
    pub(crate) fn lane_to_wait_for(&self) -> Option<LaneId> {
        let bytes_in_flight = |id: LaneId| {
            let lane = &self.lanes[id.index()];
            let free = self.free_spans(id).filter(|&span| self.spans[span].epoch > lane.completed);
            let backlog = lane.backlog.iter().map(|entry| entry.1);
            free.chain(backlog).map(|span| self.spans[span].size).sum::<u64>()
        };
        let waitable = self.streams().filter(|id| self.lanes[id.index()].may_be_waited_for());
        let busiest = waitable.map(|id| (bytes_in_flight(id), id)).max();
        busiest.filter(|&(bytes, _)| bytes > 0).map(|(_, id)| id)
    }
}
