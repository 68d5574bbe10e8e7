//! The streams behind the lanes, and which of their points freed memory is waiting for.

use std::sync::Arc;

use gpu_core::pool::Sharing;
use gpu_core::timeline::{Clock, Point};

use super::{Heap, LaneId, Role, SpanId};

impl Heap<'_> {
    /// Takes in what the clocks know. Only the holder of the supply may, so that a miss sees
    /// memory either as finished or as something to wait for.
    pub(crate) fn read_clocks(&mut self) {
        for lane in &mut self.lanes {
            lane.reached = lane.clock.reached();
            lane.reclaim();
        }
    }

    /// Every pending span, once for each guest that it waits for, with that guest's point.
    pub(super) fn pending(&self) -> impl Iterator<Item = (SpanId, LaneId, Point)> {
        self.streams().flat_map(move |lane| {
            self[lane].backlogs.iter().flat_map(move |backlog| {
                let entry = move |&(point, slot)| (SpanId { lane, slot }, backlog.guest, point);
                backlog.blocks.iter().map(entry)
            })
        })
    }

    /// By lane, the latest point that a pending block waits for there.
    fn awaited_as_guest(&self) -> Vec<Point> {
        let mut latest = vec![0; self.lanes.len()];
        for backlog in self.lanes.iter().flat_map(|lane| &lane.backlogs) {
            let point = &mut latest[backlog.guest.index()];
            *point = backlog.blocks.back().map_or(0, |newest| newest.0).max(*point);
        }
        latest
    }

    /// Each stream that has freed memory in flight, with the point after which it has none.
    pub(crate) fn unfinished(&self) -> Vec<(LaneId, Point)> {
        let as_guest = self.awaited_as_guest();
        let latest = self.streams().map(|id| (id, self[id].stamped.max(as_guest[id.index()])));
        latest.filter(|&(id, point)| point > self[id].reached).collect()
    }

    /// Those of them whose progress could free memory for `requester`, or for anyone.
    pub(crate) fn worth_polling(&self, requester: Option<LaneId>) -> Vec<(LaneId, Point)> {
        let (mut lanes, as_guest) = (self.unfinished(), self.awaited_as_guest());
        lanes.retain(|&(id, _)| {
            let has_free_spans = self[id].bins.iter().any(|bins| !bins.is_empty());
            !self[id].is_private()
                && (as_guest[id.index()] > 0 || has_free_spans && Some(id) != requester)
        });
        lanes
    }

    /// The one with the most freed memory in flight, among those that may be waited for.
    pub(crate) fn worth_waiting_for(&self) -> Option<(LaneId, Point)> {
        let mut bytes = vec![0; self.lanes.len()];
        self.pending().for_each(|(span, guest, _)| bytes[guest.index()] += self[span].size);
        let waitable =
            self.unfinished().into_iter().filter(|&(id, _)| self[id].may_be_waited_for());
        let with_bytes = waitable.map(|(id, point)| {
            let free = self.free_spans(id).filter(|&span| self[span].freed_at > self[id].reached);
            (bytes[id.index()] + free.map(|span| self[span].size).sum::<u64>(), id, point)
        });
        with_bytes.max().filter(|&(bytes, ..)| bytes > 0).map(|(_, id, point)| (id, point))
    }

    /// A vacant lane whose work has all completed.
    pub(crate) fn reusable_lane(&self) -> Option<LaneId> {
        let as_guest = self.awaited_as_guest();
        self.streams().find(|&id| {
            let lane = &self[id];
            lane.role == Role::Vacant && lane.stamped <= lane.reached && as_guest[id.index()] == 0
        })
    }

    /// Makes a lane for a new stream. A reused one comes with its free memory.
    pub(crate) fn open_lane(&mut self, clock: &Arc<Clock>, sharing: Sharing) -> LaneId {
        let id = self.reusable_lane().unwrap_or_else(|| {
            let id = LaneId(self.lanes.len() as u32);
            self.lanes.push(self.split.add_lane(id, self[LaneId::IDLE].segment_rule));
            id
        });
        // What was stamped by the old clock means nothing on the new one.
        self.lanes.iter_mut().for_each(|lane| lane.backlogs.retain(|backlog| backlog.guest != id));
        self.split.set_clock(id, Arc::clone(clock));
        let lane = &mut self[id];
        lane.spans.restamp(0);
        (lane.clock, lane.stamped, lane.reached) = (Arc::clone(clock), 0, 0);
        (lane.role, lane.sharing, lane.is_out_of_reach) = (Role::Ordinary, sharing, false);
        id
    }

    pub(crate) fn role(&self, lane: LaneId) -> Role {
        self.lanes.get(lane.index()).map_or(Role::Vacant, |lane| lane.role)
    }

    pub(crate) fn set_role(&mut self, id: LaneId, role: Role) {
        if role == Role::Recording {
            // What the lane inherited would be pinned for the life of the graph.
            self.free_spans(id).collect::<Vec<_>>().into_iter().for_each(|span| self.park(span));
        }
        let lane = &mut self[id];
        if lane.is_private() && role == Role::Ordinary {
            // The graph's launches used its memory long after that was freed.
            let now = lane.stamp();
            lane.spans.restamp(now);
        }
        lane.role = role;
    }

    pub(crate) fn set_out_of_reach(&mut self, lane: LaneId, is_out_of_reach: bool) {
        self[lane].is_out_of_reach = is_out_of_reach;
    }

    /// The streams that must not be waited for, even by a driver call.
    pub(crate) fn isolated(&self) -> Vec<LaneId> {
        self.streams().filter(|&id| self[id].sharing != Sharing::Shared).collect()
    }
}
