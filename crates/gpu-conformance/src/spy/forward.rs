//! The spy's side of the driver traits.

use std::ptr::NonNull;
use std::time::Duration;

use futures_timer::Delay;
use gpu_core::device::{
    Capture, DeviceInfo, MemoryInfo, Paging, RawEvent, RawGraph, RawPage, RawStream,
};
use gpu_core::{Device, Error, ErrorKind, Result, async_trait};

use super::held::{Held, Work};
use super::ledger::{Item, Resource};
use super::{Call, Spy};

pub(super) fn capture_of(device: &dyn Device) -> Result<&dyn Capture> {
    device.capture().ok_or_else(|| Error::new(ErrorKind::Unsupported, "capture has vanished"))
}

fn paging_of(device: &dyn Device) -> Result<&dyn Paging> {
    device.paging().ok_or_else(|| Error::new(ErrorKind::Unsupported, "paging has vanished"))
}

fn pointer(address: u64) -> Result<NonNull<u8>> {
    NonNull::new(address as _).ok_or_else(|| Error::invalid_input("a null pointer"))
}

/// # Safety
///
/// As for the method of [`Device`] that frees or destroys such an item.
pub(super) unsafe fn give_back(device: &dyn Device, item: Item) -> Result<()> {
    let Item { resource, handle, bytes } = item;
    // SAFETY: the caller's promise.
    unsafe {
        match resource {
            Resource::Allocation => device.free(handle, bytes),
            Resource::Pinned => device.free_pinned(pointer(handle)?, bytes as usize),
            Resource::Stream => device.destroy_stream(RawStream(handle)),
            Resource::Event => device.destroy_event(RawEvent(handle)),
            Resource::Reservation => paging_of(device)?.unreserve(handle, bytes),
            Resource::Page => paging_of(device)?.destroy_page(RawPage(handle), bytes),
            Resource::Mapping => paging_of(device)?.unmap(handle, bytes),
            Resource::Graph => capture_of(device)?.destroy(RawGraph(handle)),
        }
    }
}

impl Spy {
    fn admit(&self, call: Call) -> Result<()> {
        self.state.lock().admit(call)
    }

    /// Gets a handle from the backend, and enters it in the ledger.
    fn take(
        &self,
        call: Call,
        resource: Resource,
        bytes: u64,
        make: impl FnOnce(&dyn Device) -> Result<u64>,
    ) -> Result<u64> {
        self.admit(call)?;
        if resource.is_device_memory() && self.room().is_some_and(|room| bytes > room) {
            return Err(Error::new(ErrorKind::OutOfMemory, "the device is full"));
        }
        let handle = make(&*self.inner)?;
        let mut state = self.state.lock();
        state.ledger.add(Item { resource, handle, bytes }).map_err(|why| state.violation(why))?;
        Ok(handle)
    }

    fn room(&self) -> Option<u64> {
        Some(self.capacity?.saturating_sub(self.bytes_taken()))
    }

    unsafe fn give_back(&self, resource: Resource, handle: u64, bytes: u64) -> Result<()> {
        let item = Item { resource, handle, bytes };
        let mut state = self.state.lock();
        // A device that is only said to be lost must still get its memory back.
        let admitted = state.admit(Call::GiveBack(resource));
        if admitted.is_err() && state.lost.is_none() {
            return admitted;
        }
        state.ledger.remove(item).map_err(|why| state.violation(why))?;
        if state.held.touches(item) {
            let why = format!("{resource:?} {handle:#x} was given back under unfinished work");
            return Err(state.violation(why));
        }
        if state.held.keep_alive(item) {
            return Ok(());
        }
        drop(state);
        // SAFETY: the caller's promise.
        match unsafe { give_back(&*self.inner, item) } {
            // Most callers are destructors, which could not report this.
            Err(error) if error.kind() != ErrorKind::DeviceLost => {
                Err(self.state.lock().violation(format!("cannot free a {resource:?}: {error}")))
            }
            outcome => outcome.and(admitted),
        }
    }

    unsafe fn queue(&self, call: Call, work: Work, on: RawStream) -> Result<()> {
        let mut state = self.state.lock();
        state.admit(call)?;
        if matches!(work, Work::Record(event) if state.held.has_event(event)) {
            return Err(state.violation("an event was recorded again while pending".into()));
        }
        if state.held.keep(work, on) {
            return Ok(());
        }
        drop(state);
        // SAFETY: the caller's promise.
        unsafe { work.queue(&*self.inner, on) }
    }

    /// Releases the held work if the host is about to block on it.
    fn before_blocking(&self, call: Call, is_held: impl FnOnce(&Held) -> bool) -> Result<()> {
        let mut state = self.state.lock();
        state.admit(call)?;
        if is_held(&state.held) {
            self.release_locked(&mut state);
        }
        Ok(())
    }

    fn is_held(&self, call: Call, event: RawEvent) -> Result<bool> {
        let mut state = self.state.lock();
        state.admit(call).map(|()| state.held.has_event(event))
    }
}

// SAFETY: every call reaches the backend with the caller's own arguments, in stream order, or
// fails without effect. A held event counts as pending, and work is drained before a loss.
#[allow(unsafe_op_in_unsafe_fn, reason = "each method passes its caller's promise on")]
#[async_trait]
unsafe impl Device for Spy {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn memory(&self) -> Result<MemoryInfo> {
        self.admit(Call::Memory)?;
        match self.room() {
            Some(room) => Ok(MemoryInfo::new(room, self.info.total_memory)),
            None => self.inner.memory(),
        }
    }

    fn allocate(&self, bytes: u64) -> Result<u64> {
        self.take(Call::Allocate, Resource::Allocation, bytes, |device| device.allocate(bytes))
    }

    unsafe fn free(&self, address: u64, bytes: u64) -> Result<()> {
        self.give_back(Resource::Allocation, address, bytes)
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>> {
        pointer(self.take(Call::AllocatePinned, Resource::Pinned, bytes as u64, |device| {
            Ok(device.allocate_pinned(bytes)?.as_ptr() as u64)
        })?)
    }

    unsafe fn free_pinned(&self, memory: NonNull<u8>, bytes: usize) -> Result<()> {
        self.give_back(Resource::Pinned, memory.as_ptr() as u64, bytes as u64)
    }

    fn create_stream(&self) -> Result<RawStream> {
        self.take(Call::CreateStream, Resource::Stream, 0, |device| Ok(device.create_stream()?.0))
            .map(RawStream)
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        self.give_back(Resource::Stream, stream.0, 0)
    }

    unsafe fn synchronize(&self, stream: RawStream) -> Result<()> {
        self.before_blocking(Call::Synchronize, |held| held.has_stream(stream))?;
        self.inner.synchronize(stream)
    }

    unsafe fn is_captured_elsewhere(&self, stream: RawStream) -> Result<bool> {
        self.inner.is_captured_elsewhere(stream)
    }

    fn create_event(&self) -> Result<RawEvent> {
        self.take(Call::CreateEvent, Resource::Event, 0, |device| Ok(device.create_event()?.0))
            .map(RawEvent)
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        self.give_back(Resource::Event, event.0, 0)
    }

    unsafe fn record(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        self.queue(Call::Record, Work::Record(event), stream)
    }

    unsafe fn poll(&self, event: RawEvent) -> Result<bool> {
        Ok(!self.is_held(Call::Poll, event)? && self.inner.poll(event)?)
    }

    unsafe fn wait(&self, event: RawEvent) -> Result<()> {
        self.before_blocking(Call::Wait, |held| held.has_event(event))?;
        self.inner.wait(event)
    }

    unsafe fn queue_wait(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        self.queue(Call::QueueWait, Work::Wait(event), stream)
    }

    unsafe fn copy_to_device(
        &self,
        to: u64,
        from: *const u8,
        bytes: u64,
        on: RawStream,
    ) -> Result<()> {
        self.queue(Call::Copy, Work::Upload { to, from: from as u64, bytes }, on)
    }

    unsafe fn copy_to_host(&self, to: *mut u8, from: u64, bytes: u64, on: RawStream) -> Result<()> {
        self.queue(Call::Copy, Work::Download { to: to as u64, from, bytes }, on)
    }

    unsafe fn copy_on_device(&self, to: u64, from: u64, bytes: u64, on: RawStream) -> Result<()> {
        self.queue(Call::Copy, Work::Copy { to, from, bytes }, on)
    }

    unsafe fn fill(&self, address: u64, value: u8, bytes: u64, on: RawStream) -> Result<()> {
        self.queue(Call::Fill, Work::Fill { to: address, value, bytes }, on)
    }

    async unsafe fn completed(&self, event: RawEvent) -> Result<()> {
        while self.is_held(Call::Poll, event)? {
            Delay::new(Duration::from_millis(2)).await;
        }
        self.inner.completed(event).await
    }

    fn paging(&self) -> Option<&dyn Paging> {
        self.inner.paging().and(Some(self))
    }

    fn capture(&self) -> Option<&dyn Capture> {
        self.inner.capture().and(Some(self))
    }
}

// SAFETY: as for `Device`.
#[allow(unsafe_op_in_unsafe_fn, reason = "each method passes its caller's promise on")]
unsafe impl Paging for Spy {
    fn granularity(&self) -> u64 {
        self.inner.paging().map_or(0, Paging::granularity)
    }

    fn reserve(&self, bytes: u64) -> Result<u64> {
        self.take(Call::Reserve, Resource::Reservation, bytes, |d| paging_of(d)?.reserve(bytes))
    }

    unsafe fn unreserve(&self, address: u64, bytes: u64) -> Result<()> {
        self.give_back(Resource::Reservation, address, bytes)
    }

    fn create_page(&self, bytes: u64) -> Result<RawPage> {
        let create = |device: &dyn Device| Ok(paging_of(device)?.create_page(bytes)?.0);
        self.take(Call::CreatePage, Resource::Page, bytes, create).map(RawPage)
    }

    unsafe fn destroy_page(&self, page: RawPage, bytes: u64) -> Result<()> {
        self.give_back(Resource::Page, page.0, bytes)
    }

    unsafe fn map(&self, address: u64, page: RawPage, bytes: u64) -> Result<()> {
        let map =
            |device: &dyn Device| paging_of(device)?.map(address, page, bytes).and(Ok(address));
        self.take(Call::Map, Resource::Mapping, bytes, map).map(drop)
    }

    unsafe fn unmap(&self, address: u64, bytes: u64) -> Result<()> {
        self.give_back(Resource::Mapping, address, bytes)
    }
}

// SAFETY: as for `Device`.
#[allow(unsafe_op_in_unsafe_fn, reason = "each method passes its caller's promise on")]
unsafe impl Capture for Spy {
    unsafe fn begin(&self, stream: RawStream) -> Result<()> {
        self.before_blocking(Call::BeginCapture, |held| held.has_stream(stream))?;
        capture_of(&*self.inner)?.begin(stream)
    }

    unsafe fn end(&self, stream: RawStream) -> Result<RawGraph> {
        // A capture stops even when this call fails.
        let capture = capture_of(&*self.inner)?;
        let graph = capture.end(stream)?;
        self.take(Call::EndCapture, Resource::Graph, 0, |_| Ok(graph.0))
            .map(RawGraph)
            .or_else(|error| capture.destroy(graph).and(Err(error)))
    }

    unsafe fn launch(&self, graph: RawGraph, on: RawStream) -> Result<()> {
        self.queue(Call::Launch, Work::Launch(graph), on)
    }

    unsafe fn destroy(&self, graph: RawGraph) -> Result<()> {
        self.give_back(Resource::Graph, graph.0, 0)
    }
}
