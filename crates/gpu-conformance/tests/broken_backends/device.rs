//! The simulator, with one flaw in how it is driven.

use std::any::Any;
use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use gpu_core::device::{DeviceInfo, GraphSupport, MemoryInfo, RawEvent, RawStream};
use gpu_core::{Device, Error, ErrorKind, Result};
use gpu_headroom_sim::SimDevice;
use parking_lot::Mutex;

use crate::Flaw;

pub(crate) struct BrokenDevice {
    flaw: Flaw,
    sim: Arc<SimDevice>,
    opener: ThreadId,
    /// What the simulator gave, by the address that was handed on.
    allocations: Mutex<HashMap<u64, (u64, u64)>>,
}

impl BrokenDevice {
    pub(crate) fn new(flaw: Flaw) -> Self {
        let sim = SimDevice::builder().graphs(GraphSupport::Absent).build();
        Self { flaw, sim, opener: thread::current().id(), allocations: Mutex::default() }
    }

    /// Leaves a call out, and says that it worked, if the device has this flaw.
    fn unless(&self, flaw: Flaw, call: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.flaw == flaw { Ok(()) } else { call() }
    }
}

pub(crate) fn lose(device: &dyn Device) -> Result<()> {
    (device as &dyn Any).downcast_ref::<BrokenDevice>().expect("a broken device").sim.lose();
    Ok(())
}

// SAFETY: none, on purpose. But the simulator checks every handle and range that reaches it, so a
// broken promise gives wrong data and not undefined behaviour.
#[allow(unsafe_op_in_unsafe_fn, reason = "each method passes its caller's promise on")]
unsafe impl Device for BrokenDevice {
    fn info(&self) -> &DeviceInfo {
        self.sim.info()
    }

    fn memory(&self) -> Result<MemoryInfo> {
        self.sim.memory()
    }

    fn allocate(&self, bytes: u64) -> Result<u64> {
        let bytes = if self.flaw == Flaw::RefusalIsSwallowed { bytes.min(1 << 30) } else { bytes };
        let real = self.sim.allocate(bytes).map_err(|error| match self.flaw {
            Flaw::RefusalHasTheWrongKind => Error::new(ErrorKind::Other, "status 2"),
            _ => error,
        })?;
        let mut allocations = self.allocations.lock();
        let address = match self.flaw {
            Flaw::AllocationsAreMisaligned => real + 8,
            Flaw::AllocationsOverlap => allocations.keys().max().map_or(real, |last| last + 256),
            _ => real,
        };
        allocations.insert(address, (real, bytes));
        Ok(address)
    }

    unsafe fn free(&self, address: u64, _: u64) -> Result<()> {
        let (real, bytes) = self.allocations.lock().remove(&address).expect("a live allocation");
        self.unless(Flaw::FreeDoesNothing, || self.sim.free(real, bytes))
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>> {
        self.sim.allocate_pinned(bytes)
    }

    unsafe fn free_pinned(&self, memory: NonNull<u8>, bytes: usize) -> Result<()> {
        self.sim.free_pinned(memory, bytes)
    }

    fn create_stream(&self) -> Result<RawStream> {
        self.sim.create_stream()
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        self.sim.destroy_stream(stream)
    }

    unsafe fn synchronize(&self, stream: RawStream) -> Result<()> {
        let outcome = self.unless(Flaw::SynchronizeReturnsEarly, || self.sim.synchronize(stream));
        self.unless(Flaw::LossIsSwallowed, || outcome)
    }

    fn create_event(&self) -> Result<RawEvent> {
        self.sim.create_event()
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        self.sim.destroy_event(event)
    }

    unsafe fn record(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        self.sim.record(event, stream)
    }

    unsafe fn poll(&self, event: RawEvent) -> Result<bool> {
        Ok(self.flaw == Flaw::EventCompletesEarly || self.sim.poll(event)?)
    }

    unsafe fn wait(&self, event: RawEvent) -> Result<()> {
        self.unless(Flaw::WaitReturnsEarly, || self.sim.wait(event))
    }

    unsafe fn queue_wait(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        self.unless(Flaw::StreamIgnoresWaits, || self.sim.queue_wait(stream, event))
    }

    unsafe fn copy_to_device(
        &self,
        to: u64,
        from: *const u8,
        bytes: u64,
        on: RawStream,
    ) -> Result<()> {
        let most = if self.flaw == Flaw::UploadStopsAtOneMebibyte { 1 << 20 } else { bytes };
        self.sim.copy_to_device(to, from, bytes.min(most), on)
    }

    unsafe fn copy_to_host(&self, to: *mut u8, from: u64, bytes: u64, on: RawStream) -> Result<()> {
        self.sim.copy_to_host(to, from, bytes, on)
    }

    unsafe fn copy_on_device(&self, to: u64, from: u64, bytes: u64, on: RawStream) -> Result<()> {
        self.sim.copy_on_device(to, from, bytes, on)
    }

    unsafe fn fill(&self, address: u64, value: u8, bytes: u64, on: RawStream) -> Result<()> {
        if self.flaw == Flaw::FillNeedsTheOpeningThread && thread::current().id() != self.opener {
            return Err(Error::new(ErrorKind::Other, "no current context"));
        }
        let word = if self.flaw == Flaw::FillRoundsUpToWords { 4 } else { 1 };
        self.sim.fill(address, value, bytes.next_multiple_of(word), on)
    }
}
