//! Everything that calls the driver on the heap's behalf. One thread is in here at a time.

mod miss;

use std::sync::Arc;

use gpu_core::device::RawStream;
use gpu_core::pool::{CapturePhase, Sharing};
use gpu_core::{Device, ErrorKind, Result};

pub(crate) use self::miss::Attempt;
use crate::backing::Backing;
use crate::heap::{LaneId, Role};
use crate::layout::Grid;
use crate::pool::Books;
use crate::sync::BriefLock;
use crate::timeline::{Seal, Timeline};

/// A seal that the host should wait for, with no lock held, before it tries again.
pub(crate) struct Wait {
    pub(crate) lane: LaneId,
    pub(crate) seal: Seal,
}

pub(crate) struct Supply {
    device: Arc<dyn Device>,
    books: Arc<BriefLock<Books>>,
    grid: Option<Grid>,
    backing: Backing,
    /// By lane.
    timelines: Vec<Timeline>,
    /// A stream went away with work that nothing can wait for, so memory is never given back.
    is_orphaned: bool,
}

impl Supply {
    pub(crate) fn new(
        device: Arc<dyn Device>,
        books: Arc<BriefLock<Books>>,
        grid: Option<Grid>,
    ) -> Self {
        let stats = books.lock().heap.stats;
        let backing = Backing::new(Arc::clone(&device), stats.budget, stats.reserve);
        Self { device, books, grid, backing, timelines: Vec::new(), is_orphaned: false }
    }

    fn is_capturing(&self) -> bool {
        self.books.lock().heap.is_capturing()
    }

    fn lanes(&self) -> impl Iterator<Item = LaneId> + use<> {
        self.books.lock().heap.streams()
    }

    pub(crate) fn attach(&mut self, stream: RawStream, sharing: Sharing) -> Result<LaneId> {
        if !self.is_capturing() && self.books.lock().heap.reusable_lane().is_none() {
            for lane in self.lanes() {
                if self.timelines[lane.index()].stream.is_none() {
                    self.poll(lane)?;
                }
            }
        }
        let lane = self.books.lock().heap.open_lane(sharing);
        while self.timelines.len() <= lane.index() {
            self.timelines.push(Timeline::new(Arc::clone(&self.device)));
        }
        self.timelines[lane.index()].stream = Some(stream);
        Ok(lane)
    }

    /// Covers the stream's last frees with an event while it still exists.
    pub(crate) fn detach(&mut self, lane: LaneId) -> Result<()> {
        let is_held = self.books.lock().heap.role(lane) != Role::Ordinary;
        let outcome = if is_held { Ok(()) } else { self.seal(lane).or_else(|_| self.drain(lane)) };
        self.timelines[lane.index()].stream = None;
        // A graph that could not be released keeps its memory for good.
        self.is_orphaned |= is_held || outcome.is_err();
        if !is_held {
            self.books.lock().heap.set_role(lane, Role::Vacant);
        }
        outcome
    }

    fn drain(&mut self, lane: LaneId) -> Result<()> {
        let epoch = self.books.lock().heap.close_epoch(lane, 0);
        self.timelines[lane.index()].drain()?;
        self.complete(lane, epoch.unwrap_or(0));
        Ok(())
    }

    pub(crate) fn set_capture_phase(&mut self, lane: LaneId, phase: CapturePhase) -> Result<()> {
        let role = match phase {
            CapturePhase::Recording => Role::Recording,
            CapturePhase::Released => Role::Ordinary,
            _ => Role::Held,
        };
        if role == Role::Recording {
            // The last chance to learn what is idle, for the graph to use.
            self.catch_up(None)?;
        }
        self.books.lock().heap.set_role(lane, role);
        Ok(())
    }

    /// Records one event for all of a lane's frees that have none yet.
    fn seal(&mut self, lane: LaneId) -> Result<()> {
        let timeline = &mut self.timelines[lane.index()];
        let covered = timeline.latest().map_or(0, |seal| seal.epoch);
        let closed = self.books.lock().heap.close_epoch(lane, covered);
        closed.map_or(Ok(()), |epoch| timeline.seal(epoch))
    }

    /// Seals ahead of need, so that the event does not also wait for later work. Polling here
    /// recycles events, and keeps the backlog short with no help from the allocation path.
    pub(crate) fn seal_early(&mut self, lane: LaneId) -> Result<()> {
        if lane.index() >= self.timelines.len() || self.is_capturing() {
            return Ok(());
        }
        self.poll(lane)?;
        self.seal(lane)
    }

    fn poll(&mut self, lane: LaneId) -> Result<()> {
        if let Some(epoch) = self.timelines[lane.index()].poll()? {
            self.complete(lane, epoch);
        }
        Ok(())
    }

    pub(crate) fn complete(&mut self, lane: LaneId, epoch: u64) {
        self.timelines[lane.index()].complete(epoch);
        self.books.lock().heap.complete(lane, epoch);
    }

    /// Reclaims the pending blocks whose events have completed.
    pub(crate) fn poll_backlogs(&mut self) -> Result<()> {
        for lane in self.lanes() {
            if !self.is_capturing() && self.books.lock().heap.has_backlog(lane) {
                self.poll(lane)?;
            }
        }
        Ok(())
    }

    /// Seals and polls each lane whose progress could free memory for `requester`, or for anyone.
    fn catch_up(&mut self, requester: Option<LaneId>) -> Result<()> {
        if self.is_capturing() {
            return Ok(());
        }
        // Reclaimed blocks go to their home lane, which the second round then finds in flight.
        let mut is_done = vec![false; self.timelines.len()];
        for lane in self.lanes().chain(self.lanes()) {
            if !is_done[lane.index()]
                && self.books.lock().heap.has_memory_in_flight(lane, requester)
            {
                is_done[lane.index()] = true;
                self.seal(lane)?;
                self.poll(lane)?;
            }
        }
        Ok(())
    }

    /// What to wait for so that the most freed memory becomes idle.
    fn next_wait(&mut self) -> Result<Option<Wait>> {
        let Some(lane) = self.books.lock().heap.lane_to_wait_for() else { return Ok(None) };
        self.seal(lane)?;
        Ok(self.timelines[lane.index()].latest().map(|seal| Wait { lane, seal: seal.clone() }))
    }

    /// Takes away parked pages or segments of at least `bytes` in all, or as many as there are.
    /// Returns how much that was.
    fn evict(&mut self, bytes: u64) -> Result<u64> {
        let victims = self.books.lock().heap.claim_victims(bytes);
        let mut outcome = Ok(0);
        for victim in &victims {
            let addresses = &victim.addresses;
            outcome = outcome.and_then(|evicted| {
                // SAFETY: parked memory is idle, and a claim keeps everyone else from it.
                unsafe { self.backing.evict(addresses.start) }?;
                Ok(evicted + addresses.end - addresses.start)
            });
            let mut books = self.books.lock();
            match outcome {
                Ok(_) => books.heap.remove_victim(victim),
                Err(_) => books.heap.restore_victim(victim),
            }
            books.heap.set_reserved(self.backing.held());
        }
        outcome
    }

    fn drop_spares(&mut self, keep: u64) -> Result<()> {
        let outcome = self.backing.drop_spares(keep);
        self.books.lock().heap.set_reserved(self.backing.held());
        outcome
    }

    /// Gives back what is idle above `keep` bytes. Returns how much, and what to wait for if more
    /// should go.
    pub(crate) fn trim(&mut self, keep: u64) -> Result<(u64, Option<Wait>)> {
        let held = self.backing.held();
        if held <= keep || self.is_capturing() {
            return Ok((0, None));
        }
        self.catch_up(None)?;
        self.books.lock().heap.park_finished();
        self.evict((held - self.backing.spare_bytes()).saturating_sub(keep))?;
        self.drop_spares(keep)?;
        let empty = self.books.lock().heap.remove_empty_regions();
        empty.into_iter().try_for_each(|address| self.backing.remove_reservation(address))?;
        let wait = if self.backing.held() > keep { self.next_wait()? } else { None };
        Ok((held - self.backing.held(), wait))
    }

    pub(crate) fn verify(&self) -> Result<(), String> {
        self.books.lock().heap.verify(self.backing.held() - self.backing.spare_bytes())
    }
}

impl Drop for Supply {
    fn drop(&mut self) {
        let finished = self.timelines.iter().try_for_each(|timeline| {
            timeline.drain()?;
            timeline.latest().map_or(Ok(()), Seal::wait)
        });
        let is_lost = self.books.lock().lost.is_some()
            || finished.as_ref().is_err_and(|error| error.kind() == ErrorKind::DeviceLost);
        if is_lost || finished.is_ok() && !self.is_orphaned {
            // SAFETY: all work has completed or will never run, and the pool is gone.
            unsafe { self.backing.release_all() };
        } else {
            tracing::warn!("leaking a pool's memory, which unfinished work may still use");
        }
    }
}
