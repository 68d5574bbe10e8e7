//! The events that tell when a stream's epochs have completed.

use std::collections::VecDeque;
use std::sync::Arc;

use gpu_core::device::{RawEvent, RawStream};
use gpu_core::{Device, Result};

/// Drivers limit events, so a stream that runs far ahead gets coarser ones instead of more.
const MOST_EVENTS: usize = 256;

/// An event that is destroyed on drop.
pub(crate) struct Event {
    device: Arc<dyn Device>,
    raw: RawEvent,
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is alive, and is not used again.
        if let Err(error) = unsafe { self.device.destroy_event(self.raw) } {
            tracing::debug!(%error, "could not destroy an event");
        }
    }
}

/// A recorded event, and the last epoch that it covers. A clone keeps it from being recorded again.
#[derive(Clone)]
pub(crate) struct Seal {
    pub(crate) epoch: u64,
    event: Arc<Event>,
}

impl Seal {
    fn poll(&self) -> Result<bool> {
        // SAFETY: the event is alive and recorded.
        unsafe { self.event.device.poll(self.event.raw) }
    }

    pub(crate) fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive and recorded.
        unsafe { self.event.device.wait(self.event.raw) }
    }

    pub(crate) async fn completed(&self) -> Result<()> {
        // SAFETY: the event is recorded, and the future borrows it.
        unsafe { self.event.device.completed(self.event.raw) }.await
    }
}

/// One stream's unfinished epochs. It outlives the stream.
pub(crate) struct Timeline {
    device: Arc<dyn Device>,
    /// Alive as long as it is here.
    pub(crate) stream: Option<RawStream>,
    /// Oldest first.
    seals: VecDeque<Seal>,
    /// Completed events, to record again.
    spare: Vec<Arc<Event>>,
}

impl Timeline {
    pub(crate) fn new(device: Arc<dyn Device>) -> Self {
        Self { device, stream: None, seals: VecDeque::new(), spare: Vec::new() }
    }

    pub(crate) fn latest(&self) -> Option<&Seal> {
        self.seals.back()
    }

    /// The earliest seal that covers `epoch`.
    pub(crate) fn covering(&self, epoch: u64) -> Option<&Seal> {
        self.seals.iter().find(|seal| seal.epoch >= epoch)
    }

    /// Records an event for an epoch that has been closed.
    pub(crate) fn seal(&mut self, epoch: u64) -> Result<()> {
        let Some(stream) = self.stream else { return Ok(()) };
        let event = match self.spare.pop() {
            Some(event) => event,
            None => {
                Arc::new(Event { raw: self.device.create_event()?, device: self.device.clone() })
            }
        };
        // SAFETY: both handles are alive, and the event is new or has completed.
        unsafe { self.device.record(event.raw, stream) }?;
        self.seals.truncate(MOST_EVENTS - 1);
        self.seals.push_back(Seal { epoch, event });
        Ok(())
    }

    /// Makes this stream's later work wait for another's seal.
    pub(crate) fn follow(&self, seal: &Seal) -> Result<()> {
        // SAFETY: both handles are alive, and the event is recorded.
        self.stream
            .map_or(Ok(()), |stream| unsafe { self.device.queue_wait(stream, seal.event.raw) })
    }

    /// Blocks until the stream's work has completed, with no event.
    pub(crate) fn drain(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.stream.map_or(Ok(()), |stream| unsafe { self.device.synchronize(stream) })
    }

    /// The latest sealed epoch that has completed, if any has.
    ///
    /// Events complete in order, so it bisects, starting with the two usual answers: none and all.
    pub(crate) fn poll(&self) -> Result<Option<u64>> {
        let (mut done, mut undone) = (0, self.seals.len());
        let mut guesses = [0, undone.saturating_sub(1)].into_iter();
        while done < undone {
            let at = guesses.next().unwrap_or(done.midpoint(undone));
            if self.seals[at].poll()? { done = at + 1 } else { undone = at }
        }
        Ok(done.checked_sub(1).map(|last| self.seals[last].epoch))
    }

    /// Forgets the seals up to an epoch that has completed.
    pub(crate) fn complete(&mut self, epoch: u64) {
        while let Some(Seal { event, .. }) = self.seals.pop_front_if(|seal| seal.epoch <= epoch) {
            self.spare.extend(Some(event).filter(|event| Arc::strong_count(event) == 1));
        }
    }
}
