//! The sizer, which a `Batcher` or a trainer keeps from call to call.

use std::time::Duration;

use gpu_core::policy::{BatchShape, Items, Outcome};
use gpu_headroom::batch::{self, Adaptive, Advice, Options};
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::meter::{Peaks, Room, headroom, with_peaks};
use crate::to_python;
use crate::verdict::Verdict;

#[pyclass(frozen)]
pub(crate) struct Sizer {
    pub(crate) inner: Mutex<batch::Sizer>,
    options: Options,
    whole_first: bool,
}

#[pymethods]
impl Sizer {
    /// With `whole_first` it runs all the rows that it is shown until that fails, or unless a
    /// limit is set that kills.
    #[new]
    #[pyo3(signature = (*, whole_first = true, max_size = None, patience = None))]
    fn new(whole_first: bool, max_size: Option<usize>, patience: Option<f64>) -> PyResult<Self> {
        let mut options = Options::default().with_env().map_err(to_python)?;
        options.max_size = max_size.unwrap_or(usize::MAX);
        options.patience = patience.map(duration).transpose()?;
        let sizer = Self { inner: Mutex::default(), options, whole_first };
        sizer.reset().map(|()| sizer)
    }

    /// How many of the leading rows to run, the seconds to wait, or `None` if not even one fits.
    fn next(&self, py: Python<'_>, lengths: Vec<usize>, room: Option<Room>) -> PyResult<Py<PyAny>> {
        let longest = lengths.iter().copied().fold(1, usize::max);
        let ahead = Items::new(&lengths, longest, Some(lengths.len()));
        let advice = self.inner.lock().next(&ahead, room.map(headroom).as_ref());
        match advice {
            Advice::Run(decision) => decision.size.into_py_any(py),
            Advice::Wait(pause) => pause.as_secs_f64().into_py_any(py),
            Advice::Stop(_) => Ok(py.None()),
        }
    }

    fn succeeded(
        &self,
        size: usize,
        longest: usize,
        seconds: f64,
        peak: Option<Peaks>,
    ) -> PyResult<()> {
        let outcome = with_peaks(Outcome::new(duration(seconds)?), peak);
        self.inner.lock().record(&BatchShape::new(size, longest), &outcome);
        Ok(())
    }

    fn failed(&self, size: usize, longest: usize, seconds: f64, verdict: &Verdict) -> PyResult<()> {
        let outcome = Outcome::new(duration(seconds)?).with_verdict(&verdict.0);
        self.inner.lock().record(&BatchShape::new(size, longest), &outcome);
        Ok(())
    }

    /// Forgets all that was learned, for a step that has changed.
    fn reset(&self) -> PyResult<()> {
        let policy = if self.whole_first { Adaptive::whole() } else { Adaptive::new() };
        let mut sizer = batch::Sizer::new(Box::new(policy));
        sizer.begin(&self.options).map_err(to_python)?;
        *self.inner.lock() = sizer;
        Ok(())
    }
}

/// Infinity is as long as can be.
pub(crate) fn duration(seconds: f64) -> PyResult<Duration> {
    if seconds >= 0.0 {
        Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    } else {
        Err(PyValueError::new_err(format!("{seconds} is not a number of seconds")))
    }
}
