//! Readings that need no framework: the process's, and a device's own.

use gpu_core::policy::{Headroom, Outcome};
use gpu_headroom::Gpu;
use gpu_headroom::batch::meter::{self, Meter, Refusal};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::to_python;

/// The fields of a `Headroom`, in their order.
pub(crate) type Room = (Option<u64>, bool, Option<u64>, Option<u64>);
/// An outcome's `peak` and `host_peak`.
pub(crate) type Peaks = (Option<u64>, Option<u64>);

pub(crate) fn headroom((available, uncontested, fatal, ample): Room) -> Headroom {
    let room = Headroom::new(available.unwrap_or(u64::MAX)).with_uncontested(uncontested);
    room.with_fatal(fatal).with_ample(ample)
}

pub(crate) fn room(room: Headroom) -> Room {
    let available = Some(room.available).filter(|&bytes| bytes < u64::MAX);
    (available, room.uncontested, room.fatal, room.ample)
}

pub(crate) fn with_peaks(outcome: Outcome, peaks: Option<Peaks>) -> Outcome {
    let (peak, host_peak) = peaks.unwrap_or_default();
    outcome.with_peak(peak).with_host_peak(host_peak)
}

#[pyclass(frozen)]
pub(crate) struct HostMeter(Mutex<meter::HostMeter>);

#[pymethods]
impl HostMeter {
    #[new]
    fn new() -> Self {
        Self(Mutex::new(meter::HostMeter::new(Refusal::Raises)))
    }

    fn room(&self) -> Option<Room> {
        self.0.lock().room().map(room)
    }

    fn begin(&self) {
        self.0.lock().begin();
    }

    fn end(&self, py: Python<'_>) -> Peaks {
        let outcome = py.detach(|| self.0.lock().end(Outcome::default()));
        (outcome.peak, outcome.host_peak)
    }
}

#[pyfunction]
pub(crate) fn release_heap() {
    meter::release_heap();
}

/// A device as its driver sees it, for a step that uses no framework that we can ask.
#[pyclass(frozen)]
pub(crate) struct Device(Gpu);

#[pymethods]
impl Device {
    #[new]
    fn new(name: &str) -> PyResult<Self> {
        gpu_headroom::open(name).map(Self).map_err(to_python)
    }

    fn free(&self) -> PyResult<u64> {
        self.0.memory().map(|memory| memory.free).map_err(to_python)
    }
}
