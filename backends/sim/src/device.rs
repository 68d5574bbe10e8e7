//! The simulated device as a driver.

use std::fmt;
use std::ptr::NonNull;

use gpu_core::device::{
    Capture, DeviceInfo, GraphSupport, MemoryInfo, Paging, RawEvent, RawGraph, RawPage, RawStream,
};
use gpu_core::{Device, Result};
use parking_lot::Mutex;

use crate::checker::Checked;
use crate::state::State;
use crate::work::{Span, Work};
use crate::{Call, SimBuilder};

/// A simulated device.
///
/// It checks what a real driver trusts: a wrong handle or range is an
/// [`InvalidInput`](gpu_core::ErrorKind::InvalidInput) error and a [`Violation`](crate::Violation),
/// never undefined behaviour.
pub struct SimDevice {
    settings: SimBuilder,
    pub(crate) state: Mutex<State>,
}

impl SimDevice {
    pub(crate) fn new(settings: SimBuilder) -> Self {
        Self { state: Mutex::new(State::new(&settings)), settings }
    }

    #[inline]
    fn call<T>(&self, call: Call, body: impl FnOnce(&mut State) -> Checked<T>) -> Result<T> {
        self.state.lock().call(call, body)
    }

    fn release(&self, call: Call, body: impl Fn(&mut State) -> Checked<()>) -> Result<()> {
        self.state.lock().release(call, body)
    }

    pub(crate) fn submit(&self, call: Call, work: Work, on: RawStream) -> Result<()> {
        self.call(call, |state| state.submit(work, on))
    }
}

// SAFETY: addresses are never handed out twice, each lane runs its steps in order, an event
// completes only behind them, and losing the device drops all queued work.
unsafe impl Device for SimDevice {
    fn info(&self) -> &DeviceInfo {
        &self.settings.info
    }

    fn memory(&self) -> Result<MemoryInfo> {
        let total = self.info().total_memory;
        self.call(Call::Memory, |state| Ok(MemoryInfo::new(state.memory.free_bytes(), total)))
    }

    fn allocate(&self, bytes: u64) -> Result<u64> {
        self.call(Call::Allocate, |state| state.memory.allocate(bytes))
    }

    unsafe fn free(&self, address: u64, bytes: u64) -> Result<()> {
        self.release(Call::Free, |state| {
            state.memory.free(address, bytes)?;
            state.check_unused(Span::device(address, bytes));
            if self.settings.free_completes_all {
                state.run_all();
            }
            Ok(())
        })
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>> {
        self.call(Call::AllocatePinned, |state| state.memory.allocate_pinned(bytes))
    }

    unsafe fn free_pinned(&self, memory: NonNull<u8>, bytes: usize) -> Result<()> {
        let span = Span::host(memory.as_ptr(), bytes as u64);
        self.release(Call::FreePinned, |state| {
            state.memory.free_pinned(span).map(|()| state.check_unused(span))
        })
    }

    fn create_stream(&self) -> Result<RawStream> {
        self.call(Call::CreateStream, |state| Ok(state.create_stream()))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        self.release(Call::DestroyStream, |state| state.destroy_stream(stream))
    }

    unsafe fn synchronize(&self, stream: RawStream) -> Result<()> {
        self.call(Call::Synchronize, |state| {
            state.running_lane(stream).map(|lane| state.run_to(state.timeline.end_of(lane, 0)))
        })
    }

    fn create_event(&self) -> Result<RawEvent> {
        self.call(Call::CreateEvent, |state| Ok(state.create_event()))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        self.release(Call::DestroyEvent, |state| state.destroy_event(event))
    }

    unsafe fn record(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        self.call(Call::Record, |state| state.record(event, stream))
    }

    unsafe fn poll(&self, event: RawEvent) -> Result<bool> {
        self.call(Call::Poll, |state| state.poll(event))
    }

    unsafe fn wait(&self, event: RawEvent) -> Result<()> {
        self.call(Call::Wait, |state| state.wait(event))
    }

    unsafe fn queue_wait(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        self.call(Call::QueueWait, |state| state.queue_wait(stream, event))
    }

    unsafe fn copy_to_device(
        &self,
        to: u64,
        from: *const u8,
        bytes: u64,
        on: RawStream,
    ) -> Result<()> {
        let copy = Work::Copy { to: Span::device(to, bytes), from: Span::host(from, bytes) };
        self.submit(Call::CopyToDevice, copy, on)
    }

    unsafe fn copy_to_host(&self, to: *mut u8, from: u64, bytes: u64, on: RawStream) -> Result<()> {
        let copy = Work::Copy { to: Span::host(to, bytes), from: Span::device(from, bytes) };
        self.submit(Call::CopyToHost, copy, on)
    }

    unsafe fn copy_on_device(&self, to: u64, from: u64, bytes: u64, on: RawStream) -> Result<()> {
        let copy = Work::Copy { to: Span::device(to, bytes), from: Span::device(from, bytes) };
        self.submit(Call::CopyOnDevice, copy, on)
    }

    unsafe fn fill(&self, address: u64, value: u8, bytes: u64, on: RawStream) -> Result<()> {
        self.submit(Call::Fill, Work::Fill(Span::device(address, bytes), value), on)
    }

    fn paging(&self) -> Option<&dyn Paging> {
        self.settings.paging.then_some(self)
    }

    fn capture(&self) -> Option<&dyn Capture> {
        (self.info().graphs != GraphSupport::Absent).then_some(self)
    }
}

// SAFETY: reservations come from the same rising addresses as allocations, and contents are kept
// by address, so adjacent mappings are seamless.
unsafe impl Paging for SimDevice {
    fn granularity(&self) -> u64 {
        self.settings.granularity
    }

    fn reserve(&self, bytes: u64) -> Result<u64> {
        self.call(Call::Reserve, |state| state.memory.reserve(bytes))
    }

    unsafe fn unreserve(&self, address: u64, bytes: u64) -> Result<()> {
        self.release(Call::Unreserve, |state| state.memory.unreserve(address, bytes))
    }

    fn create_page(&self, bytes: u64) -> Result<RawPage> {
        self.call(Call::CreatePage, |state| state.memory.create_page(bytes).map(RawPage))
    }

    unsafe fn destroy_page(&self, page: RawPage, bytes: u64) -> Result<()> {
        self.release(Call::DestroyPage, |state| state.memory.destroy_page(page.0, bytes))
    }

    unsafe fn map(&self, address: u64, page: RawPage, bytes: u64) -> Result<()> {
        self.call(Call::Map, |state| state.memory.map(address, page.0, bytes))
    }

    unsafe fn unmap(&self, address: u64, bytes: u64) -> Result<()> {
        let span = Span::device(address, bytes);
        self.release(Call::Unmap, |state| {
            state.memory.unmap(address, bytes).map(|()| state.check_unused(span))
        })
    }
}

// SAFETY: captured work is set aside, and a launch queues it in order.
unsafe impl Capture for SimDevice {
    unsafe fn begin(&self, stream: RawStream) -> Result<()> {
        self.call(Call::BeginCapture, |state| state.begin_capture(stream))
    }

    unsafe fn end(&self, stream: RawStream) -> Result<RawGraph> {
        self.state.lock().end_capture(stream)
    }

    unsafe fn launch(&self, graph: RawGraph, on: RawStream) -> Result<()> {
        self.call(Call::Launch, |state| state.launch(graph, on))
    }

    unsafe fn destroy(&self, graph: RawGraph) -> Result<()> {
        self.release(Call::DestroyGraph, |state| state.destroy_graph(graph))
    }
}

impl fmt::Debug for SimDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SimDevice").field(&self.settings).finish()
    }
}
