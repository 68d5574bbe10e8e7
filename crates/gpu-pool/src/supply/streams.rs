//! Following the streams' timelines: marking, polling and choosing what to wait for.

use std::sync::Arc;
use std::time::Duration;

use gpu_core::Result;
use gpu_core::pool::{CapturePhase, Sharing, StreamId};
use gpu_core::timeline::{Mark, Timeline};

use super::Supply;
use crate::heap::{LaneId, Role};

/// The pauses, in microseconds, in which a mark on an idle stream completes.
const IDLE_PAUSES: [u64; 6] = [0, 20, 80, 200, 500, 1000];

impl Supply {
    pub(super) fn timeline(&self, lane: LaneId) -> &Timeline {
        &self.timelines[StreamId::from(lane).0 as usize]
    }

    pub(super) fn is_capturing(&self) -> bool {
        self.recordings > 0
    }

    pub(crate) fn attach(&mut self, timeline: Arc<Timeline>, sharing: Sharing) -> Result<LaneId> {
        let mut heap = self.heap.lock();
        heap.read_clocks();
        if !self.is_capturing() && heap.reusable_lane().is_none() {
            let mut vacant = heap.unfinished();
            vacant.retain(|&(lane, _)| heap.role(lane) == Role::Vacant);
            drop(heap);
            vacant.into_iter().try_for_each(|(lane, _)| self.timeline(lane).catch_up(None))?;
            heap = self.heap.lock();
            heap.read_clocks();
        }
        let lane = heap.open_lane(timeline.clock(), sharing);
        // Dropping the lane's old timeline calls the driver.
        drop(heap);
        match self.timelines.get_mut(StreamId::from(lane).0 as usize) {
            Some(old) => *old = timeline,
            None => self.timelines.push(timeline),
        }
        Ok(lane)
    }

    /// Covers the stream's last frees with a mark while it still exists.
    pub(crate) fn detach(&mut self, lane: LaneId) -> Result<()> {
        let mut heap = self.heap.lock();
        if heap.role(lane) != Role::Ordinary {
            // A graph that could not be released keeps its memory for good.
            self.recordings -= usize::from(heap.role(lane) == Role::Recording);
            self.has_lost_track = true;
            heap.set_role(lane, Role::Held);
            return Ok(());
        }
        let last = heap.unfinished().into_iter().find(|entry| entry.0 == lane).map_or(0, |e| e.1);
        drop(heap);

        let timeline = self.timeline(lane);
        // SAFETY: the stream is destroyed only after it is detached.
        let mark =
            timeline.covering(last).or_else(|_| unsafe { timeline.synchronize() }.and(Ok(None)));
        let is_covered = matches!(mark, Ok(Some(_))) || last <= timeline.clock().reached();
        let mut heap = self.heap.lock();
        heap.set_role(lane, Role::Vacant);
        heap.set_out_of_reach(lane, !is_covered);
        drop(heap);
        mark.map(drop)
    }

    pub(crate) fn set_capture_phase(&mut self, lane: LaneId, phase: CapturePhase) -> Result<()> {
        let role = match phase {
            CapturePhase::Recording => Role::Recording,
            CapturePhase::Released => Role::Ordinary,
            _ => Role::Held,
        };
        if role == Role::Recording && !self.is_capturing() {
            // The last chance to learn what is idle, for the graph to use.
            self.catch_up(None)?;
        }
        let mut heap = self.heap.lock();
        self.recordings -= usize::from(heap.role(lane) == Role::Recording);
        self.recordings += usize::from(role == Role::Recording);
        heap.set_role(lane, role);
        Ok(())
    }

    /// Marks the guests that `home`'s latest frees wait for, and waits for no thread. Its polls
    /// recycle events, and keep the backlog short with no help from the allocation path.
    pub(crate) fn mark_guests_of(&self, home: LaneId) -> Result<()> {
        if self.is_capturing() {
            return Ok(());
        }
        let guests = self.heap.try_lane(home).map(|mut lane| lane.claim_marks());
        guests.into_iter().flatten().try_for_each(|guest| self.timeline(guest).try_mark())?;
        self.heap.try_lane(home).into_iter().for_each(|mut lane| lane.reclaim());
        Ok(())
    }

    /// Reclaims the pending blocks of `home` that these guests have finished with.
    pub(crate) fn poll_guests_of(&self, home: LaneId, guests: &[LaneId]) -> Result<()> {
        if !self.is_capturing() {
            guests.iter().try_for_each(|&guest| self.timeline(guest).catch_up(None))?;
        }
        self.heap.lane(home).into_iter().for_each(|mut lane| lane.reclaim());
        Ok(())
    }

    /// Marks and polls each stream whose progress could free memory for `requester`, or for anyone.
    pub(super) fn catch_up(&mut self, requester: Option<LaneId>) -> Result<()> {
        // Each stream that was polled, and whether another library is capturing it.
        let mut polled: Vec<(LaneId, bool)> = Vec::new();
        // Reclaimed blocks go to their home lane, which the next round then finds in flight.
        loop {
            let mut heap = self.heap.lock();
            for &(lane, is_captured) in &polled {
                if heap.role(lane) != Role::Vacant {
                    heap.set_out_of_reach(lane, is_captured);
                }
            }
            heap.read_clocks();
            let mut lanes = heap.worth_polling(requester);
            drop(heap);
            lanes.retain(|(lane, _)| polled.iter().all(|(done, _)| done != lane));
            if lanes.is_empty() {
                return Ok(());
            }
            for (lane, point) in lanes {
                self.timeline(lane).catch_up(Some(point))?;
                polled.push((lane, self.timeline(lane).is_captured_elsewhere()?));
            }
        }
    }

    /// What to wait for so that the most freed memory becomes idle, if any is in flight. It has no
    /// mark if that has just happened.
    pub(super) fn next_wait(&self) -> Result<Option<Option<Mark>>> {
        let best = self.heap.lock().worth_waiting_for();
        best.map(|(lane, point)| self.timeline(lane).covering(point)).transpose()
    }

    /// Whether memory may go back to the driver now. Where freeing a segment waits for the whole
    /// device, it would also wait for an isolated stream, and would spoil another library's capture.
    pub(super) fn may_free(&self) -> Result<bool> {
        if self.grid.is_some() || !self.device.info().free_waits_for_device {
            return Ok(true);
        }
        for timeline in &self.timelines {
            if timeline.is_captured_elsewhere()? {
                return Ok(false);
            }
        }
        let isolated = self.heap.lock().isolated();
        isolated.into_iter().try_fold(true, |all, lane| Ok(all && self.is_idle(lane)?))
    }

    fn is_idle(&self, lane: LaneId) -> Result<bool> {
        let timeline = self.timeline(lane);
        let Some(mark) = timeline.last_mark()? else { return Ok(true) };
        for pause in IDLE_PAUSES {
            std::thread::sleep(Duration::from_micros(pause));
            if mark.poll()? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
