//! The two ends of the line to a supervised worker.

use std::ffi::OsString;
use std::io;
use std::process::Command;

use gpu_core::policy::{BatchShape, Outcome};
use gpu_headroom::guard::worker::{self, Readings, WorkerError};
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::meter::{Peaks, Room, headroom, room, with_peaks};
use crate::sizer::duration;
use crate::verdict::Verdict;

/// The parent's end. Dropping it ends the process.
#[pyclass(frozen)]
pub(crate) struct Worker(pub(crate) Mutex<worker::Worker>);

#[pymethods]
impl Worker {
    #[new]
    fn new(program: OsString, arguments: Vec<OsString>, time_limit: Option<f64>) -> PyResult<Self> {
        let worker = worker::Worker::new(move || {
            let mut command = Command::new(&program);
            // Each worker then records its trace in a file of its own.
            command.args(&arguments).env("HEADROOM_WORKER", "python");
            command
        });
        Ok(Self(Mutex::new(match time_limit {
            Some(seconds) => worker.time_limit(duration(seconds)?),
            None => worker,
        })))
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.lock().end());
    }

    fn room(&self) -> Option<Room> {
        self.0.lock().room().map(room)
    }

    /// The seconds and the peaks of the last call.
    fn measured(&self) -> (f64, Peaks) {
        let outcome = self.0.lock().outcome();
        (outcome.elapsed.as_secs_f64(), (outcome.peak, outcome.host_peak))
    }

    /// The reply, or a `WorkerFailure`. An exception from a signal handler kills the process.
    fn call(
        &self,
        py: Python<'_>,
        request: &[u8],
        size: usize,
        longest: usize,
    ) -> PyResult<Py<PyAny>> {
        let mut signals = Ok(());
        let keep_waiting = || {
            signals = Python::attach(|py| py.check_signals());
            signals.is_ok()
        };
        let answer =
            py.detach(|| self.0.lock().call(request, BatchShape::new(size, longest), keep_waiting));
        signals?;
        match answer {
            Ok(reply) => reply.into_py_any(py),
            Err(error) => WorkerFailure(error).into_py_any(py),
        }
    }
}

#[pyclass(frozen)]
pub(crate) struct WorkerFailure(pub(crate) WorkerError);

#[pymethods]
impl WorkerFailure {
    #[getter]
    fn verdict(&self) -> Verdict {
        Verdict(self.0.verdict().clone())
    }

    /// What the worker gave to `Parent.fail`. Empty if it died.
    #[getter]
    fn detail(&self) -> &[u8] {
        self.0.detail()
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}

/// The worker's end.
#[pyclass]
pub(crate) struct Parent(worker::Parent);

#[pymethods]
impl Parent {
    #[new]
    fn new() -> io::Result<Self> {
        worker::Parent::connect().map(Self)
    }

    fn receive(&mut self, py: Python<'_>) -> io::Result<Option<Vec<u8>>> {
        py.detach(|| self.0.receive())
    }

    fn reply(&mut self, body: &[u8], peaks: Option<Peaks>, room: Option<Room>) -> io::Result<()> {
        self.0.reply(body, readings(peaks, room))
    }

    fn fail(
        &mut self,
        message: &str,
        verdict: Option<&Verdict>,
        detail: &[u8],
        room: Option<Room>,
    ) -> io::Result<()> {
        self.0.fail(message, verdict.map(|verdict| verdict.0.clone()), detail, readings(None, room))
    }
}

fn readings(peaks: Option<Peaks>, room: Option<Room>) -> Readings {
    Readings::new(&with_peaks(Outcome::default(), peaks), room.map(headroom))
}
