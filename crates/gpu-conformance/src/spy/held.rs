//! Work that is kept from the backend for a while.
//!
//! To its callers a held stream is just a very slow one. So a missing wait, which on a real device
//! loses a race once in a million runs, loses it every time.

use std::collections::HashSet;

use gpu_core::device::{RawEvent, RawGraph, RawStream};
use gpu_core::{Device, Result};

use super::forward::{capture_of, give_back};
use super::ledger::{Item, Resource};

/// Something to queue on a stream. Host addresses are kept as integers, like the device's.
#[derive(Clone, Copy, Debug)]
pub(super) enum Work {
    Record(RawEvent),
    Wait(RawEvent),
    Upload { to: u64, from: u64, bytes: u64 },
    Download { to: u64, from: u64, bytes: u64 },
    Copy { to: u64, from: u64, bytes: u64 },
    Fill { to: u64, value: u8, bytes: u64 },
    Launch(RawGraph),
}

impl Work {
    /// # Safety
    ///
    /// As for the method of [`Device`] that the work stands for.
    pub(super) unsafe fn queue(self, device: &dyn Device, on: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Record(event) => device.record(event, on),
                Self::Wait(event) => device.queue_wait(on, event),
                Self::Upload { to, from, bytes } => device.copy_to_device(to, from as _, bytes, on),
                Self::Download { to, from, bytes } => device.copy_to_host(to as _, from, bytes, on),
                Self::Copy { to, from, bytes } => device.copy_on_device(to, from, bytes, on),
                Self::Fill { to, value, bytes } => device.fill(to, value, bytes, on),
                Self::Launch(graph) => capture_of(device)?.launch(graph, on),
            }
        }
    }

    fn touches(self, memory: Item) -> bool {
        let (bytes, on_device, on_host) = match self {
            Self::Upload { to, from, bytes } => (bytes, [to; 2], Some(from)),
            Self::Download { to, from, bytes } => (bytes, [from; 2], Some(to)),
            Self::Copy { to, from, bytes } => (bytes, [to, from], None),
            Self::Fill { to, bytes, .. } => (bytes, [to; 2], None),
            Self::Record(_) | Self::Wait(_) | Self::Launch(_) => return false,
        };
        let overlaps =
            |start| start < memory.handle + memory.bytes && memory.handle < start + bytes;
        match memory.resource {
            Resource::Allocation | Resource::Mapping => on_device.into_iter().any(overlaps),
            Resource::Pinned => on_host.is_some_and(overlaps),
            _ => false,
        }
    }
}

#[derive(Default)]
pub(super) struct Held {
    streams: HashSet<RawStream>,
    /// Events whose recording is among the work.
    events: HashSet<RawEvent>,
    work: Vec<(RawStream, Work)>,
    /// Handles that were destroyed while the work may still name them.
    doomed: Vec<Item>,
}

impl Held {
    pub(super) fn hold(&mut self, stream: RawStream) {
        self.streams.insert(stream);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.work.is_empty()
    }

    pub(super) fn has_stream(&self, stream: RawStream) -> bool {
        self.streams.contains(&stream)
    }

    pub(super) fn has_event(&self, event: RawEvent) -> bool {
        self.events.contains(&event)
    }

    pub(super) fn touches(&self, memory: Item) -> bool {
        self.work.iter().any(|(_, work)| work.touches(memory))
    }

    /// Keeps the work if it must come after work that is held, and says whether it did.
    pub(super) fn keep(&mut self, work: Work, on: RawStream) -> bool {
        if matches!(work, Work::Wait(event) if self.has_event(event)) {
            self.hold(on);
        }
        if !self.has_stream(on) {
            return false;
        }
        if let Work::Record(event) = work {
            self.events.insert(event);
        }
        self.work.push((on, work));
        true
    }

    /// Puts off destroying a handle if held work may name it, and says whether it did.
    pub(super) fn keep_alive(&mut self, item: Item) -> bool {
        let is_handle =
            matches!(item.resource, Resource::Stream | Resource::Event | Resource::Graph);
        if is_handle && !self.is_empty() {
            self.doomed.push(item);
            return true;
        }
        if item.resource == Resource::Stream {
            self.streams.remove(&RawStream(item.handle));
        }
        false
    }

    /// # Safety
    ///
    /// The work is valid on `device`.
    pub(super) unsafe fn release(&mut self, device: &dyn Device) -> Result<()> {
        self.streams.clear();
        self.events.clear();
        // SAFETY: the caller's promise, and the doomed handles go only after the work is queued.
        unsafe {
            self.work.drain(..).try_for_each(|(on, work)| work.queue(device, on))?;
            self.doomed.drain(..).try_for_each(|item| give_back(device, item))
        }
    }
}
