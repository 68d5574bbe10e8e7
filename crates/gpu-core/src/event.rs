//! Points in a stream's work.

use std::sync::Arc;

use crate::device::RawEvent;
use crate::error::log_failure;
use crate::{Context, Device, Result};

/// A raw event that is destroyed on drop.
pub(crate) struct OwnedEvent {
    device: Arc<dyn Device>,
    pub(crate) raw: RawEvent,
}

impl OwnedEvent {
    pub(crate) fn create(context: &Context) -> Result<Self> {
        let raw = context.call(|device| device.create_event())?;
        Ok(Self { device: Arc::clone(context.device()), raw })
    }

    pub(crate) fn poll(&self) -> Result<bool> {
        // SAFETY: the event is alive, and this device's.
        unsafe { self.device.poll(self.raw) }
    }

    pub(crate) fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive, and this device's.
        unsafe { self.device.wait(self.raw) }
    }

    pub(crate) async fn completed(&self) -> Result<()> {
        // SAFETY: the future borrows the event, which is this device's.
        unsafe { self.device.completed(self.raw) }.await
    }
}

impl Drop for OwnedEvent {
    fn drop(&mut self) {
        // SAFETY: the event is alive, and is not used again.
        log_failure("destroy an event", unsafe { self.device.destroy_event(self.raw) });
    }
}

/// The work that was queued on a stream when [`Stream::record`](crate::Stream::record) was called.
pub struct Event {
    pub(crate) event: OwnedEvent,
    pub(crate) context: Context,
}

impl Event {
    /// Whether that work has completed. Never blocks.
    pub fn is_complete(&self) -> Result<bool> {
        self.context.call(|_| self.event.poll())
    }

    /// Blocks until that work has completed.
    pub fn wait(&self) -> Result<()> {
        self.context.call(|_| self.event.wait())
    }

    /// Resolves once that work has completed, on any executor.
    pub async fn completed(&self) -> Result<()> {
        let outcome = self.event.completed().await;
        self.context.call(|_| outcome)
    }
}

impl std::fmt::Debug for Event {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Event").field(&self.event.raw.0).finish()
    }
}
