//! The simulated device as a test sees it: steering, faults and reports.

use std::any::Any;

use gpu_core::device::RawStream;
use gpu_core::{Device, ErrorKind, Result};

use crate::faults::Trigger;
use crate::state::State;
use crate::work::{Span, Work};
use crate::{Access, Call, Counters, Live, SimBuilder, SimDevice, Violation, ViolationKind};

impl SimDevice {
    /// Starts describing a device.
    pub fn builder() -> SimBuilder {
        SimBuilder::default()
    }

    /// The simulator behind `device`, if it is one.
    pub fn of(device: &dyn Device) -> Option<&Self> {
        (device as &dyn Any).downcast_ref()
    }
}

/// Progress. None of this counts as a driver call, and a dead stream is a violation.
impl SimDevice {
    /// Runs all of a stream's work, and that of the streams it waits for as far as needed.
    pub fn complete(&self, stream: RawStream) {
        self.complete_all_but(stream, 0);
    }

    /// Runs a stream until only its newest `pending` recorded events have not completed.
    pub fn complete_all_but(&self, stream: RawStream, pending: u64) {
        self.steer(stream, |state, lane| state.run_to(state.timeline.end_of(lane, pending)));
    }

    /// Runs the work of every stream, destroyed ones included.
    pub fn complete_all(&self) {
        self.state.lock().run_all();
    }

    /// Stops a stream from advancing by itself, as [`Progress::Manual`](crate::Progress::Manual)
    /// does for all. Completing it or blocking on it still runs it, so a test cannot hang.
    pub fn hold(&self, stream: RawStream) {
        self.steer(stream, |state, lane| state.timeline[lane].is_held = true);
    }

    /// Undoes [`hold`](Self::hold), as destroying the stream does.
    pub fn resume(&self, stream: RawStream) {
        self.steer(stream, |state, lane| state.timeline[lane].is_held = false);
    }

    /// Whether all of a stream's work has run and all its events have completed.
    pub fn is_idle(&self, stream: RawStream) -> bool {
        let state = self.state.lock();
        state.lane(stream).is_ok_and(|lane| state.timeline[lane].is_idle())
    }

    fn steer(&self, stream: RawStream, change: impl FnOnce(&mut State, usize)) {
        let mut state = self.state.lock();
        let Ok(lane) = state.lane(stream) else {
            let message = format!("there is no stream {:#x} to steer", stream.0);
            return state.violations.report(ViolationKind::DeadHandle, message);
        };
        change(&mut state, lane);
        state.catch_up();
    }
}

/// Memory, apart from the driver's calls.
impl SimDevice {
    /// Queues what stands for a kernel: it uses the range, and leaves its contents as they are.
    pub fn touch(&self, address: u64, bytes: u64, access: Access, on: RawStream) -> Result<()> {
        self.submit(Call::Touch, Work::Touch(Span::device(address, bytes), access), on)
    }

    /// Reads device memory as it is now, without running any work.
    pub fn read(&self, address: u64, out: &mut [u8]) -> Result<()> {
        let span = Span::device(address, out.len() as u64);
        self.state.lock().call(Call::CopyToHost, |state| {
            state.memory.require_backed(span).map(|()| state.memory.contents.read(address, out))
        })
    }

    /// Writes device memory now, ahead of any queued work.
    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let span = Span::device(address, bytes.len() as u64);
        self.state.lock().call(Call::CopyToDevice, |state| {
            state.memory.require_backed(span).map(|()| state.memory.contents.write(address, bytes))
        })
    }

    /// Has another process take `bytes`, or as much as is free. Returns what it took.
    pub fn co_tenant_take(&self, bytes: u64) -> u64 {
        let memory = &mut self.state.lock().memory;
        let taken = bytes.min(memory.free_bytes());
        memory.co_tenant += taken;
        taken
    }

    /// Has that process give back `bytes`, or as much as it holds. Returns what it gave back.
    pub fn co_tenant_return(&self, bytes: u64) -> u64 {
        let memory = &mut self.state.lock().memory;
        let returned = bytes.min(memory.co_tenant);
        memory.co_tenant -= returned;
        returned
    }
}

/// Faults. A call that is struck does nothing, and [`ErrorKind::DeviceLost`] loses the device.
impl SimDevice {
    /// Makes the next call of this kind fail. Asking twice fails the next two.
    pub fn fail_next(&self, call: Call, kind: ErrorKind) {
        self.fail_nth(call, 1, kind);
    }

    /// Makes the `n`th call of this kind from now fail, where 1 is the next.
    pub fn fail_nth(&self, call: Call, n: u64, kind: ErrorKind) {
        self.state.lock().faults.plan(call, Trigger::After(n.saturating_sub(1)), kind);
    }

    /// Makes each call of this kind fail with probability `rate`, as the seed decides.
    pub fn fail_randomly(&self, call: Call, rate: f64, kind: ErrorKind) {
        self.state.lock().faults.plan(call, Trigger::Rate(rate), kind);
    }

    /// Cancels all planned faults. A lost device stays lost.
    pub fn clear_faults(&self) {
        self.state.lock().faults.clear();
    }

    /// Loses the device for good: queued work never runs, and every call returns
    /// [`ErrorKind::DeviceLost`]. Calls that give something back still take it off [`Live`].
    pub fn lose(&self) {
        self.state.lock().lose();
    }

    /// Whether the device is lost.
    pub fn is_lost(&self) -> bool {
        self.state.lock().is_lost
    }
}

/// Reports.
impl SimDevice {
    /// The calls made so far, and the peak of memory.
    pub fn counters(&self) -> Counters {
        let state = self.state.lock();
        Counters { peak_bytes: state.memory.peak, ..state.counters.clone() }
    }

    /// What has not been given back.
    pub fn live(&self) -> Live {
        self.state.lock().live()
    }

    /// The rules broken so far, oldest first, up to a thousand.
    pub fn violations(&self) -> Vec<Violation> {
        self.state.lock().violations.0.clone()
    }

    /// As [`violations`](Self::violations), and empties the list.
    pub fn take_violations(&self) -> Vec<Violation> {
        std::mem::take(&mut self.state.lock().violations.0)
    }
}
