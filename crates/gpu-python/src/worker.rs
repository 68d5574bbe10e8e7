//! The two ends of the line to a supervised worker.

use std::ffi::OsString;
use std::io;
use std::process::Command;

use gpu_headroom::guard::worker::{self, WorkerError};
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::job::duration;
use crate::verdict::Verdict;

/// The parent's end. Dropping it ends the process.
#[pyclass(frozen)]
pub(crate) struct Worker(pub(crate) Mutex<worker::Worker>);

#[pymethods]
impl Worker {
    #[new]
    fn new(program: OsString, arguments: Vec<OsString>, time_limit: f64) -> PyResult<Self> {
        let worker = worker::Worker::new(move || {
            let mut command = Command::new(&program);
            command.args(&arguments);
            command
        });
        Ok(Self(Mutex::new(worker.time_limit(duration(time_limit)?))))
    }

    /// The reply, or a `WorkerFailure`. An exception from a signal handler kills the process.
    fn call(&self, py: Python<'_>, request: &[u8]) -> PyResult<Py<PyAny>> {
        let mut signals = Ok(());
        let keep_waiting = || {
            signals = Python::attach(|py| py.check_signals());
            signals.is_ok()
        };
        let answer = py.detach(|| self.0.lock().call(request, keep_waiting));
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

    fn reply(&mut self, body: &[u8]) -> io::Result<()> {
        self.0.reply(body)
    }

    fn fail(&mut self, message: &str, verdict: Option<&Verdict>, detail: &[u8]) -> io::Result<()> {
        self.0.fail(message, verdict.map(|verdict| verdict.0.clone()), detail)
    }
}
