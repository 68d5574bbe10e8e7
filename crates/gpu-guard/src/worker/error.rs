//! How a call to a worker fails.

use std::fmt;
use std::process::ExitStatus;
use std::time::Duration;

use gpu_core::classify::Verdict;

/// What became of the worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fate {
    /// It answered with an error.
    Complained,
    /// It died.
    Died(ExitStatus),
    /// It gave no answer within this time, and was killed.
    TimedOut(Duration),
    /// The caller stopped waiting, and it was killed.
    Cancelled,
    /// It could not be started, or broke the protocol.
    Unusable,
}

/// A failed call to a worker.
#[derive(Clone)]
pub struct WorkerError(pub(super) Box<Details>);

#[derive(Clone)]
pub(super) struct Details {
    pub(super) fate: Fate,
    /// The worker's own words, or the end of its stderr.
    pub(super) message: String,
    pub(super) detail: Vec<u8>,
    pub(super) verdict: Verdict,
    pub(super) while_starting: bool,
}

impl WorkerError {
    /// What became of the worker.
    pub fn fate(&self) -> Fate {
        self.0.fate
    }

    /// What the failure means, going by the error, stderr, the exit status and the cgroup.
    pub fn verdict(&self) -> &Verdict {
        &self.0.verdict
    }

    /// What the worker gave to [`Parent::fail`](super::Parent::fail) as its detail.
    pub fn detail(&self) -> &[u8] {
        &self.0.detail
    }
}

impl fmt::Display for WorkerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { fate, message, while_starting, .. } = &*self.0;
        let when = if *while_starting { " while starting" } else { "" };
        match fate {
            Fate::Complained | Fate::Unusable => {
                return write!(f, "the worker failed{when}: {message}");
            }
            Fate::Died(status) => write!(f, "the worker died{when} ({status})")?,
            Fate::TimedOut(limit) => {
                write!(f, "the worker passed its time limit of {limit:?}{when}")?
            }
            Fate::Cancelled => write!(f, "the call to the worker was cancelled")?,
        }
        if message.is_empty() { Ok(()) } else { write!(f, "; its stderr ends with:\n{message}") }
    }
}

impl fmt::Debug for WorkerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {self}", self.verdict().class)
    }
}

impl std::error::Error for WorkerError {}
