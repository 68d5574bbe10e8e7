//! The driver's events: recorded as marks, and recycled once they have completed.

use std::sync::Arc;

use concurrent_queue::ConcurrentQueue;

use super::MOST_MARKS;
use super::clock::{Clock, Coverage, Point};
use crate::device::{RawEvent, RawStream};
use crate::error::log_failure;
use crate::fork::Origin;
use crate::{Device, Result};

/// The source of one timeline's marks, which they keep alive.
pub(super) struct Events {
    pub(super) device: Arc<dyn Device>,
    pub(super) clock: Arc<Clock>,
    pub(super) origin: Origin,
    spare: ConcurrentQueue<RawEvent>,
}

impl Events {
    pub(super) fn new(device: Arc<dyn Device>) -> Self {
        let spare = ConcurrentQueue::bounded(MOST_MARKS);
        Self { device, clock: Arc::default(), origin: Origin::here(), spare }
    }

    pub(super) fn has_spare(&self) -> bool {
        !self.spare.is_empty()
    }

    /// # Safety
    ///
    /// The stream is alive, and is the one whose clock gave `coverage`.
    pub(super) unsafe fn record(
        self: &Arc<Self>,
        stream: RawStream,
        coverage: Coverage,
    ) -> Result<Mark> {
        let raw = self.spare.pop().or_else(|_| self.device.create_event())?;
        // SAFETY: the caller's promise, and the event is new or has completed.
        unsafe { self.device.record(raw, stream) }.inspect_err(|_| self.destroy(raw))?;
        Ok(Mark(Arc::new(Recording { raw, coverage, events: Arc::clone(self) })))
    }

    /// Stops recycling, since some drivers keep a stream for as long as its events.
    pub(super) fn close(&self) {
        self.spare.close();
        self.spare.try_iter().for_each(|raw| self.destroy(raw));
    }

    fn destroy(&self, raw: RawEvent) {
        // SAFETY: the callers own the event, and give it up.
        log_failure("destroy an event", unsafe { self.device.destroy_event(raw) });
    }
}

struct Recording {
    raw: RawEvent,
    coverage: Coverage,
    events: Arc<Events>,
}

impl Drop for Recording {
    fn drop(&mut self) {
        let events = &self.events;
        if events.origin.is_elsewhere() {
            return;
        }
        if self.coverage.point > events.clock.reached() || events.spare.push(self.raw).is_err() {
            events.destroy(self.raw);
        }
    }
}

/// An event that was recorded on a timeline. Whoever sees it complete moves the [`Clock`] for all.
#[derive(Clone)]
pub struct Mark(Arc<Recording>);

impl Mark {
    /// The latest point that is reached once this has completed.
    pub fn point(&self) -> Point {
        self.0.coverage.point
    }

    /// Whether it has completed. Never blocks.
    pub fn poll(&self) -> Result<bool> {
        // SAFETY: the event is alive, recorded and this device's.
        let is_complete = unsafe { self.device()?.poll(self.0.raw) }?;
        if is_complete {
            self.note_completed();
        }
        Ok(is_complete)
    }

    /// Blocks until it has completed.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive, recorded and this device's.
        unsafe { self.device()?.wait(self.0.raw) }.inspect(|()| self.note_completed())
    }

    /// Resolves once it has completed, on any executor.
    pub async fn completed(&self) -> Result<()> {
        // SAFETY: the event is recorded and this device's, and the future borrows it.
        unsafe { self.device()?.completed(self.0.raw) }.await.inspect(|()| self.note_completed())
    }

    pub(super) fn submission(&self) -> Point {
        self.0.coverage.submission
    }

    /// The event, if it is one of `device`.
    pub(super) fn event_of(&self, device: &Arc<dyn Device>) -> Option<RawEvent> {
        Arc::ptr_eq(device, &self.0.events.device).then_some(self.0.raw)
    }

    fn device(&self) -> Result<&dyn Device> {
        self.0.events.origin.expect_here().map(|()| &*self.0.events.device)
    }

    fn note_completed(&self) {
        self.0.events.clock.reach(self.0.coverage);
    }
}

impl std::fmt::Debug for Mark {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Mark").field(&self.point()).finish()
    }
}
