//! Everything that calls the driver on the heap's behalf. One thread is in here at a time.

mod miss;
mod streams;

use std::sync::Arc;

use gpu_core::timeline::{Mark, Timeline};
use gpu_core::{Device, Error, ErrorKind, Result};

pub(crate) use self::miss::Answer;
use crate::backing::Backing;
use crate::heap::SplitHeap;
use crate::layout::Grid;

pub(crate) struct Supply {
    device: Arc<dyn Device>,
    heap: Arc<SplitHeap>,
    grid: Option<Grid>,
    backing: Backing,
    /// By stream.
    timelines: Vec<Arc<Timeline>>,
    /// How many graphs are being captured.
    recordings: usize,
    /// A graph could not be released, so nothing can tell when its memory is idle.
    has_lost_track: bool,
}

impl Supply {
    pub(crate) fn new(device: Arc<dyn Device>, heap: Arc<SplitHeap>, grid: Option<Grid>) -> Self {
        let stats = heap.lock().stats();
        let backing = Backing::new(Arc::clone(&device), stats.budget, stats.reserve);
        let timelines = Vec::new();
        Self { device, heap, grid, backing, timelines, recordings: 0, has_lost_track: false }
    }

    /// Takes away parked pages or segments of at least `bytes` in all, or as many as there are.
    /// Returns how much that was.
    fn evict(&mut self, bytes: u64) -> Result<u64> {
        let victims = self.heap.lock().claim_victims(bytes);
        // SAFETY: parked memory is idle, and a claim keeps everyone else from it.
        let mut outcomes = victims.iter().map(|v| unsafe { self.backing.evict(v.addresses.start) });
        let mut gone = 0;
        let outcome = outcomes.try_for_each(|outcome| outcome.map(|()| gone += 1));

        let mut heap = self.heap.lock();
        victims[..gone].iter().for_each(|victim| heap.remove_victim(victim));
        victims[gone..].iter().for_each(|victim| heap.restore_victim(victim));
        heap.set_reserved(self.backing.held());
        outcome.map(|()| victims.iter().map(|v| v.addresses.end - v.addresses.start).sum())
    }

    /// Gives back what is idle above `keep` bytes. Returns how much and, if more should go, what
    /// [`Answer::Wait`] would hold.
    pub(crate) fn trim(&mut self, keep: u64) -> Result<(u64, Option<Option<Mark>>)> {
        let held = self.backing.held();
        if held <= keep || self.is_capturing() {
            return Ok((0, None));
        }
        self.catch_up(None)?;
        self.heap.lock().park_finished();
        let excess = (held - self.backing.spare_bytes()).saturating_sub(keep);
        if excess > 0 && self.may_free()? {
            self.evict(excess)?;
        }
        let dropped = self.backing.drop_spares(keep);
        self.heap.lock().set_reserved(self.backing.held());
        dropped?;
        let empty = self.heap.lock().remove_empty_regions();
        empty.into_iter().try_for_each(|address| self.backing.remove_reservation(address))?;
        let wait = if self.backing.held() > keep { self.next_wait()? } else { None };
        Ok((held - self.backing.held(), wait))
    }

    pub(crate) fn verify(&self) -> Result<(), String> {
        self.heap.lock().verify(self.backing.held() - self.backing.spare_bytes())
    }

    /// Waits for all work on the pool's memory, and says whether it has ended.
    fn drain(&self) -> Result<bool> {
        let unfinished = self.heap.lock().unfinished();
        unfinished.into_iter().try_fold(!self.has_lost_track, |all, (lane, point)| {
            self.timeline(lane).covering(point)?.as_ref().map_or(Ok(()), Mark::wait)?;
            Ok(all && point <= self.timeline(lane).clock().reached())
        })
    }
}

impl Drop for Supply {
    fn drop(&mut self) {
        // Only the device's own word counts: anyone can tell the pool that it is lost.
        let is_loss = |error: Error| error.kind() == ErrorKind::DeviceLost;
        if self.drain().unwrap_or_else(is_loss) || self.device.memory().is_err_and(is_loss) {
            // SAFETY: all work has completed or will never run, and the pool is gone.
            unsafe { self.backing.release_all() };
        } else {
            tracing::warn!("leaking a pool's memory, which unfinished work may still use");
        }
    }
}
