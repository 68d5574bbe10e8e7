//! The retry loop's state machine, for a driver that is written in Python.

use std::collections::HashSet;

use gpu_core::policy::Outcome;
use gpu_headroom::batch::job::{self, Attempt, Fault, Next, Settled};
use gpu_headroom::batch::meter::Intake;
use gpu_headroom::batch::{Cut, OnError, Options, Sort};
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

use crate::meter::{Peaks, Room, headroom, with_peaks};
use crate::sizer::{Sizer, duration};
use crate::to_python;
use crate::verdict::Verdict;
use crate::worker::Worker;

type Object = Py<PyAny>;
type Machine = job::Job<Object, Object, Raised>;

/// The exception of a failed call. It stays an object, so that its traceback stays its own.
#[derive(Debug)]
struct Raised(Object);

impl std::fmt::Display for Raised {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the step raised an exception")
    }
}

impl std::error::Error for Raised {}

/// A job's options, read from the attributes of a Python object.
#[derive(FromPyObject)]
struct Settings {
    min_size: usize,
    max_size: Option<usize>,
    multiple_of: usize,
    sizes: Vec<usize>,
    pad: bool,
    max_skipped: Option<usize>,
    on_error: String,
    patience: Option<f64>,
}

impl Settings {
    fn into_options(self) -> PyResult<Options> {
        let mut options = Options::default().with_env().map_err(to_python)?;
        options.on_error = match self.on_error.as_str() {
            "raise" => OnError::Stop,
            "find" => OnError::Find,
            "skip" => OnError::Skip,
            other => {
                let message = format!("on_error must be 'find', 'raise' or 'skip', not {other:?}");
                return Err(PyValueError::new_err(message));
            }
        };
        let skips = if options.on_error == OnError::Skip { usize::MAX } else { 0 };
        options.max_skipped = self.max_skipped.unwrap_or(skips);
        (options.min_size, options.max_size) = (self.min_size, self.max_size.unwrap_or(usize::MAX));
        (options.multiple_of, options.sizes, options.pad) =
            (self.multiple_of, self.sizes, self.pad);
        options.patience = self.patience.map(duration).transpose()?;
        Ok(options)
    }
}

/// The batch to run now.
#[pyclass(frozen, get_all)]
pub(crate) struct Turn {
    items: Object,
    indices: Object,
    longest: usize,
    padded_size: usize,
    is_news: bool,
    is_witness: bool,
}

/// Why the job has ended early.
#[pyclass(frozen, get_all)]
pub(crate) struct Stopped {
    reason: String,
    item: Option<usize>,
    error: Option<Object>,
}

#[pyclass]
pub(crate) struct Job {
    /// Never locked: Python lends it exclusively, but asks for `Sync`. Empty after `abandon`.
    machine: Mutex<Option<Machine>>,
    sizer: Py<Sizer>,
    intake: Option<Intake>,
    attempt: Option<Attempt<Object>>,
}

#[pymethods]
impl Job {
    /// `window` items are sorted at a time: all of them if it is 0, and none if it is `None`.
    /// The source `is_lazy` if reading its items takes memory.
    #[new]
    #[pyo3(signature = (
        sizer, settings, *, total = None, window = None, is_lazy = false, record = false,
        replay = Vec::new(),
    ))]
    fn new(
        sizer: Py<Sizer>,
        settings: Settings,
        total: Option<usize>,
        window: Option<usize>,
        is_lazy: bool,
        record: bool,
        replay: Vec<Cut>,
    ) -> PyResult<Self> {
        let mut options = settings.into_options()?;
        options.sort =
            window.map_or(Sort::Never, |it| if it == 0 { Sort::All } else { Sort::Window(it) });
        (options.record, options.replay) = (record, replay);
        let mut machine =
            Machine::new(options, [&mut *sizer.get().inner.lock()]).map_err(to_python)?;
        total.inspect(|&total| machine.expect(total));
        let intake = is_lazy.then(Intake::default);
        Ok(Self { machine: Mutex::new(Some(machine)), sizer, intake, attempt: None })
    }

    /// How many items to push before asking again, if `read` have come since the last batch.
    fn wants(&mut self, read: usize) -> PyResult<usize> {
        let (machine, sizer) = (live(&mut self.machine)?, self.sizer.get().inner.lock());
        Ok(match &mut self.intake {
            Some(intake) => intake.allowance(machine, &sizer, read),
            None => machine.wants(&sizer),
        })
    }

    fn push(&mut self, items: Vec<Object>, lengths: Vec<usize>, keys: Vec<u64>) -> PyResult<()> {
        let (machine, mut lengths, mut keys) =
            (live(&mut self.machine)?, lengths.into_iter(), keys.into_iter());
        for item in items {
            machine.push_keyed(item, lengths.next().unwrap_or(1), keys.next().unwrap_or(0));
        }
        Ok(())
    }

    fn push_done(&mut self, result: Object) -> PyResult<()> {
        live(&mut self.machine).map(|machine| machine.push_done(result))
    }

    /// Drops those of `indices` that still wait, and says which they were.
    fn withdraw(&mut self, indices: HashSet<usize>) -> PyResult<Vec<usize>> {
        let mut dropped = Vec::new();
        live(&mut self.machine)?.withdraw(|index| {
            dropped.extend(indices.get(&index));
            indices.contains(&index)
        });
        Ok(dropped)
    }

    fn close(&mut self) -> PyResult<()> {
        live(&mut self.machine).map(Machine::close)
    }

    /// A `Turn`, the seconds to wait, `Stopped`, or else whether the job is done.
    fn next(&mut self, py: Python<'_>, room: Option<Room>) -> PyResult<Object> {
        let machine = live(&mut self.machine)?;
        let next = machine.next(0, &mut self.sizer.get().inner.lock(), room.map(headroom));
        match next {
            Ok(Next::Run(attempt)) => {
                let attempt = self.attempt.insert(attempt);
                let turn = Turn {
                    items: attempt.items().into_py_any(py)?,
                    indices: attempt.indices().into_py_any(py)?,
                    longest: attempt.lengths().iter().copied().fold(1, usize::max),
                    padded_size: attempt.padded_size(),
                    is_news: attempt.is_news(),
                    is_witness: attempt.is_witness(),
                };
                turn.into_py_any(py)
            }
            Ok(Next::Wait(pause)) => pause.as_secs_f64().into_py_any(py),
            Ok(next) => matches!(next, Next::Done).into_py_any(py),
            Err(error) => {
                let (reason, item) = (error.to_string(), error.stop().item());
                let error = error.into_step_error().ok().map(|raised| raised.0);
                Stopped { reason, item, error }.into_py_any(py)
            }
        }
    }

    /// The indices and the items that are likely to follow the running batch.
    fn foresee(&mut self, py: Python<'_>) -> PyResult<(Vec<usize>, Vec<Object>)> {
        let (machine, sizer) = (live(&mut self.machine)?, self.sizer.get().inner.lock());
        let ahead = self.attempt.as_ref().map(|running| machine.foresee(running, &sizer));
        Ok(ahead.into_iter().flatten().map(|(index, item)| (index, item.clone_ref(py))).unzip())
    }

    fn succeeded(
        &mut self,
        results: Vec<Object>,
        seconds: f64,
        peak: Option<Peaks>,
    ) -> PyResult<()> {
        let outcome = with_peaks(Outcome::new(duration(seconds)?), peak);
        self.finish(Settled { results: Ok(results), outcome }).map(drop)
    }

    /// Returns whether to release cached memory. A `worker` knows whether it survived the call.
    fn failed(
        &mut self,
        error: Object,
        verdict: &Verdict,
        worker: Option<&Worker>,
    ) -> PyResult<bool> {
        let outcome = worker.map(|worker| worker.0.lock().outcome()).unwrap_or_default();
        let results = Err(Fault::step(Raised(error), Some(verdict.0.clone())));
        self.finish(Settled { results, outcome })
    }

    /// The indices and results whose turn has come, and which of them were skipped for what.
    #[expect(clippy::type_complexity, reason = "Python unpacks it")]
    fn pop(&mut self, py: Python<'_>) -> PyResult<(Vec<usize>, Vec<Object>, Vec<(usize, Object)>)> {
        let (machine, mut skipped) = (live(&mut self.machine)?, Vec::new());
        let popped = std::iter::from_fn(|| machine.pop()).map(|(index, fate)| {
            let result = fate.unwrap_or_else(|fault| {
                skipped.extend(fault.into_step_error().map(|raised| (index, raised.0)));
                py.None()
            });
            (index, result)
        });
        let (indices, results) = popped.unzip();
        Ok((indices, results, skipped))
    }

    /// Lets go of every object, and returns the results that were still waiting for their turn.
    fn abandon(&mut self) -> Vec<(usize, Object)> {
        self.attempt = None;
        self.machine.get_mut().take().into_iter().flat_map(Machine::into_finished).collect()
    }

    /// How many items have a result or were skipped.
    #[getter]
    fn settled(&mut self) -> PyResult<usize> {
        let report = live(&mut self.machine)?.report();
        Ok(report.done + report.skipped.len())
    }

    #[getter]
    fn cuts(&mut self) -> PyResult<Vec<Cut>> {
        Ok(live(&mut self.machine)?.report().cuts.clone())
    }
}

impl Job {
    fn finish(&mut self, settled: Settled<Object, Raised>) -> PyResult<bool> {
        let attempt =
            self.attempt.take().ok_or_else(|| PyRuntimeError::new_err("no batch runs"))?;
        let machine = live(&mut self.machine)?;
        // Dropping an item may run Python code that uses this sizer, so it is not locked meanwhile.
        let mut sizer = std::mem::take(&mut *self.sizer.get().inner.lock());
        let ran_out = machine.finish(attempt, &mut sizer, settled);
        *self.sizer.get().inner.lock() = sizer;
        Ok(ran_out)
    }
}

fn live(machine: &mut Mutex<Option<Machine>>) -> PyResult<&mut Machine> {
    machine.get_mut().as_mut().ok_or_else(|| PyRuntimeError::new_err("the job has ended"))
}
