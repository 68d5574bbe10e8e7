//! The retry loop's state machine, for a driver that is written in Python.
//!
//! Exceptions stay on the Python side. A job has one lane, so its last failure is what ended it.

use std::convert::Infallible;
use std::time::Duration;

use gpu_core::policy::{Headroom, Outcome};
use gpu_headroom::batch::job::{self, Attempt, Fault, Next};
use gpu_headroom::batch::{JobError, Options, Sort, Stop};
use parking_lot::Mutex;
use pyo3::exceptions::{PyException, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyIterator, PyList};

use crate::policy::Policy;
use crate::to_python;
use crate::verdict::Verdict;
use crate::worker::{Worker, WorkerFailure};

/// How many items are sorted at a time where the source's size is unknown.
const SORTING_WINDOW: usize = 4096;

pyo3::create_exception!(_native, Stopped, PyException, "The job has given up, for this reason.");

type Object = Py<PyAny>;

#[pyclass]
pub(crate) struct Job {
    /// Never locked: Python lends it exclusively, but asks for `Sync`.
    machine: Mutex<job::Job<Object, Object, Infallible>>,
    source: Py<PyIterator>,
    unread: Option<usize>,
    attempt: Option<Attempt<Object>>,
    /// One for each item up to the last that was delivered, `None` where that was skipped.
    #[pyo3(get)]
    results: Py<PyList>,
}

#[pymethods]
impl Job {
    /// A job over the (item, length) pairs of `source`, of which there are `total`.
    #[new]
    #[pyo3(signature = (
        source, total, policy, *,
        sort = false, min_size = 1, max_size = None, multiple_of = 1, max_skipped = 0, patience = None,
    ))]
    #[expect(clippy::too_many_arguments, reason = "Python passes them by name")]
    fn new(
        source: Bound<'_, PyIterator>,
        total: Option<usize>,
        policy: &Policy,
        sort: bool,
        min_size: usize,
        max_size: Option<usize>,
        multiple_of: usize,
        max_skipped: usize,
        patience: Option<f64>,
    ) -> PyResult<Self> {
        let mut options = Options::default().with_env().map_err(to_python)?;
        if sort {
            options.sort = total.map_or(Sort::Window(SORTING_WINDOW), |_| Sort::All);
        }
        options.min_size = min_size;
        options.max_size = max_size.unwrap_or(usize::MAX);
        options.multiple_of = multiple_of;
        options.max_skipped = max_skipped;
        options.patience = patience.map(duration).transpose()?;
        let machine = job::Job::new(options, vec![Box::new(policy.clone())]).map_err(to_python)?;
        Ok(Self {
            machine: Mutex::new(machine),
            results: PyList::empty(source.py()).unbind(),
            source: source.unbind(),
            unread: total,
            attempt: None,
        })
    }

    /// The items to run, the seconds to wait, or `None` at the end. `room` is the bytes available
    /// and whether they are uncontested.
    fn next<'py>(
        &mut self,
        py: Python<'py>,
        room: Option<(u64, bool)>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let room = room.map(|(bytes, alone)| Headroom::new(bytes).with_uncontested(alone));
        let pairs = self.source.bind(py).clone();
        let mut source = Source { pairs, unread: &mut self.unread, error: None };
        let machine = self.machine.get_mut();
        let next = machine.next(0, room, &mut source);
        if let Some(error) = source.error {
            return Err(error);
        }
        let results = self.results.bind(py);
        let fill_to = |end| (results.len()..end).try_for_each(|_| results.append(py.None()));
        for (index, result) in machine.ready() {
            fill_to(index)?;
            results.append(result)?;
        }
        match next.map_err(stopped)? {
            Next::Run(attempt) => {
                let items = PyList::new(py, self.attempt.insert(attempt).items())?;
                Ok(Some(items.into_any()))
            }
            Next::Wait(pause) => Ok(Some(PyFloat::new(py, pause.as_secs_f64()).into_any())),
            _ => fill_to(machine.report().total.unwrap_or(0)).map(|()| None),
        }
    }

    fn succeeded(&mut self, results: Vec<Object>, seconds: f64, peak: Option<u64>) -> PyResult<()> {
        let (attempt, outcome) = (self.take_attempt()?, Outcome::new(duration(seconds)?));
        self.machine.get_mut().succeeded(attempt, results, outcome.with_peak(peak));
        Ok(())
    }

    /// Takes a failure that a smaller batch can help, after which the driver releases memory.
    fn failed(&mut self, verdict: &Verdict, seconds: f64) -> PyResult<()> {
        let (attempt, outcome) = (self.take_attempt()?, Outcome::new(duration(seconds)?));
        let fault = Fault::outside("the step raised an exception", Some(verdict.0.clone()));
        let _release = self.machine.get_mut().failed(attempt, fault, outcome);
        Ok(())
    }

    /// Lets `worker` decide what its failure means for the job.
    fn worker_failed(
        &mut self,
        py: Python<'_>,
        worker: &Worker,
        failure: &WorkerFailure,
    ) -> PyResult<()> {
        let (attempt, machine) = (self.take_attempt()?, self.machine.get_mut());
        py.detach(|| worker.0.lock().recover(machine, attempt, failure.0.clone())).map_err(stopped)
    }

    /// How many items have a result or were skipped.
    #[getter]
    fn settled(&mut self) -> usize {
        let report = self.machine.get_mut().report();
        report.done + report.skipped.len()
    }

    /// The indices of the items that were skipped.
    #[getter]
    fn skipped(&mut self) -> Vec<usize> {
        self.machine.get_mut().report().skipped.iter().map(|item| item.index).collect()
    }
}

impl Job {
    fn take_attempt(&mut self) -> PyResult<Attempt<Object>> {
        self.attempt.take().ok_or_else(|| PyRuntimeError::new_err("no batch is running"))
    }
}

/// A Python iterator as a job's source. It ends at an exception, and keeps that.
struct Source<'a, 'py> {
    pairs: Bound<'py, PyIterator>,
    unread: &'a mut Option<usize>,
    error: Option<PyErr>,
}

impl Iterator for Source<'_, '_> {
    type Item = (Object, usize);

    fn next(&mut self) -> Option<Self::Item> {
        let pair = self.pairs.next()?.and_then(|pair| pair.extract());
        *self.unread = self.unread.map(|unread| unread.saturating_sub(1));
        pair.map_err(|error| self.error = Some(error)).ok()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.unread.unwrap_or(0), *self.unread)
    }
}

fn stopped(error: JobError<Infallible>) -> PyErr {
    match error.stop() {
        Stop::WrongCount { .. } => PyValueError::new_err(error.to_string()),
        _ => Stopped::new_err(error.to_string()),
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
