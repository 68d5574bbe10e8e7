//! The two ends of the stderr tap.

use std::ffi::OsString;
use std::io;
use std::process::Command;

use gpu_headroom::guard::tap::{self, StderrTap};
use pyo3::prelude::*;

#[pyclass]
pub(crate) struct Tap(StderrTap);

#[pymethods]
impl Tap {
    /// Starts the relay process, and sends stderr through it.
    #[new]
    fn new(program: OsString, arguments: Vec<OsString>) -> io::Result<Self> {
        let mut relay = Command::new(program);
        relay.args(arguments);
        StderrTap::start(relay).map(Self)
    }

    /// What was written since the last call.
    fn take(&mut self) -> io::Result<Vec<u8>> {
        self.0.take()
    }

    /// Gives the process its own stderr back, and leaves the relay running.
    fn pause(&mut self) -> io::Result<()> {
        self.0.pause()
    }

    /// Sends stderr through the relay again, unless it has been redirected since.
    fn resume(&mut self) -> io::Result<bool> {
        self.0.resume()
    }
}

/// The relay process's whole life.
#[pyfunction]
pub(crate) fn serve_tap(py: Python<'_>) -> io::Result<()> {
    py.detach(tap::serve)
}
