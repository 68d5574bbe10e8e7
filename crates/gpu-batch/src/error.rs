//! How a step fails, and how a job ends early.

use std::error::Error as StdError;
use std::fmt;
use std::ops::Deref;
use std::time::Duration;

use gpu_core::classify::{Class, Verdict};
use gpu_core::{Error, ErrorKind};

use crate::Report;

type DynError = dyn StdError + 'static;

/// What a step may fail with: any error type, `Box<dyn Error>` or `anyhow::Error`.
///
/// The compiler infers `Marker`, which only keeps the implementations from overlapping.
pub trait StepError<Marker> {
    /// The error, with its chain of causes.
    fn as_error(&self) -> &DynError;
}

impl<E: StdError + 'static> StepError<()> for E {
    fn as_error(&self) -> &DynError {
        self
    }
}

impl<E: Deref<Target = DynError>> StepError<Box<DynError>> for E {
    fn as_error(&self) -> &DynError {
        &**self
    }
}

impl<E> StepError<Box<dyn StdError + Send + Sync>> for E
where
    E: Deref<Target = dyn StdError + Send + Sync>,
{
    fn as_error(&self) -> &DynError {
        &**self
    }
}

/// The error behind a failure.
pub(crate) enum Cause<E> {
    Step(E, fn(&E) -> &DynError),
    Other(Box<dyn StdError + Send + Sync>),
}

impl<E> Cause<E> {
    fn as_error(&self) -> &DynError {
        match self {
            Self::Step(error, view) => view(error),
            Self::Other(error) => &**error,
        }
    }
}

/// A failed call: its error, and what the classifier made of it.
pub struct Fault<E> {
    cause: Cause<E>,
    pub(crate) verdict: Box<Verdict>,
}

impl<E> Fault<E> {
    /// The step returned `error`. With no verdict, its class is `other`.
    pub fn step<M>(error: E, verdict: Option<Verdict>) -> Self
    where
        E: StepError<M>,
    {
        Self::new(Cause::Step(error, E::as_error), verdict)
    }

    /// The call failed outside the step: in its queued work, say, or by the death of its process.
    pub fn outside(
        error: impl Into<Box<dyn StdError + Send + Sync>>,
        verdict: Option<Verdict>,
    ) -> Self {
        Self::new(Cause::Other(error.into()), verdict)
    }

    fn new(cause: Cause<E>, verdict: Option<Verdict>) -> Self {
        let unrecognised =
            || Verdict::new(Class::Other, "unrecognised", cause.as_error().to_string());
        Self { verdict: Box::new(verdict.unwrap_or_else(unrecognised)), cause }
    }

    /// What the classifier made of it.
    pub fn verdict(&self) -> &Verdict {
        &self.verdict
    }

    /// The step's own error, unless the call failed outside the step.
    pub fn into_step_error(self) -> Option<E> {
        match self.cause {
            Cause::Step(error, _) => Some(error),
            Cause::Other(_) => None,
        }
    }

    /// What kind of failure it was.
    pub fn class(&self) -> Class {
        self.verdict.class
    }
}

impl<E> fmt::Debug for Fault<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.class(), self.cause.as_error())
    }
}

/// Why a job ended early.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// A call failed in a way that a smaller batch cannot help.
    Failed,
    /// One item fails alone in such a way.
    ItemFailed {
        /// Its position among the job's items.
        index: usize,
    },
    /// A failure that may or may not be lack of memory persisted down to the smallest batch.
    StillSuspected {
        /// The first item of that batch.
        index: usize,
    },
    /// One item fails alone while others succeed, and no more may be skipped.
    ItemNeverFits {
        /// Its position among the job's items.
        index: usize,
    },
    /// Not even the smallest batch fits, and waiting did not help.
    NothingFits {
        /// How long the job waited.
        waited: Duration,
    },
    /// Trying again is of no use.
    GaveUp {
        /// Why.
        reason: &'static str,
    },
    /// The step did not return one result for each item.
    WrongCount {
        /// The size of the batch.
        items: usize,
        /// The number of results.
        results: usize,
    },
    /// The sink refused a result.
    Sink,
    /// The job could not start.
    Setup,
}

impl Stop {
    /// The item that is to blame, if one is.
    pub fn item(self) -> Option<usize> {
        match self {
            Self::ItemFailed { index }
            | Self::StillSuspected { index }
            | Self::ItemNeverFits { index } => Some(index),
            _ => None,
        }
    }
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed => write!(f, "a batch failed"),
            Self::ItemFailed { index } => write!(f, "item {index} fails"),
            Self::StillSuspected { index } => write!(
                f,
                "the smallest batch still fails at item {index}; lack of memory is suspected, \
                 but not proven"
            ),
            Self::ItemNeverFits { index } => {
                write!(f, "item {index} does not fit even alone, though other items do")
            }
            Self::NothingFits { waited } => {
                write!(f, "not even the smallest batch fits, after waiting {waited:.1?} for memory")
            }
            Self::GaveUp { reason } => write!(f, "the job gave up: {reason}"),
            Self::WrongCount { items, results } => {
                write!(f, "the step returned {results} results for {items} items")
            }
            Self::Sink => write!(f, "a result could not be delivered"),
            Self::Setup => write!(f, "the job could not start"),
        }
    }
}

/// The early end of a job whose step fails with `E`. The original error is its source.
pub struct JobError<E>(Box<Details<E>>);

struct Details<E> {
    stop: Stop,
    cause: Option<Cause<E>>,
    verdict: Option<Verdict>,
    report: Report,
}

impl<E> JobError<E> {
    /// A job ended for the reason `stop`, after `fault`, having done what `report` says.
    pub(crate) fn new(stop: Stop, fault: Option<Fault<E>>, report: Report) -> Self {
        let (cause, verdict) = fault.map(|fault| (fault.cause, *fault.verdict)).unzip();
        Self(Box::new(Details { stop, cause, verdict, report }))
    }

    /// As [`new`](Self::new), for an `error` that no call returned and so has no verdict.
    pub(crate) fn outside(
        stop: Stop,
        error: impl Into<Box<dyn StdError + Send + Sync>>,
        report: Report,
    ) -> Self {
        let cause = Some(Cause::Other(error.into()));
        Self(Box::new(Details { stop, cause, verdict: None, report }))
    }

    /// A job that could not start.
    pub fn setup(error: Error) -> Self {
        Self::outside(Stop::Setup, error, Report::default())
    }

    /// Why the job ended.
    pub fn stop(&self) -> Stop {
        self.0.stop
    }

    /// What the classifier made of the failure, if a call failed.
    pub fn verdict(&self) -> Option<&Verdict> {
        self.0.verdict.as_ref()
    }

    /// The verdict's class, or `other` with no verdict.
    pub fn class(&self) -> Class {
        self.verdict().map_or(Class::Other, |verdict| verdict.class)
    }

    /// What the job had done by then.
    pub fn report(&self) -> &Report {
        &self.0.report
    }

    /// The step's own error, if that is what ended the job.
    pub fn step_error(&self) -> Option<&E> {
        match &self.0.cause {
            Some(Cause::Step(error, _)) => Some(error),
            _ => None,
        }
    }

    /// As [`step_error`](Self::step_error), by value.
    pub fn into_step_error(self) -> Result<E, Self> {
        match self.0.cause {
            Some(Cause::Step(error, _)) => Ok(error),
            _ => Err(self),
        }
    }
}

impl<E> fmt::Display for JobError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.stop().fmt(f)
    }
}

// Returning an error from `main` prints this form, so it reads as a sentence too.
impl<E> fmt::Debug for JobError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")?;
        self.source().iter().try_for_each(|source| write!(f, ": {source}"))
    }
}

impl<E> StdError for JobError<E> {
    fn source(&self) -> Option<&DynError> {
        self.0.cause.as_ref().map(Cause::as_error)
    }
}

impl<E: Send + Sync + 'static> From<JobError<E>> for Error {
    fn from(error: JobError<E>) -> Self {
        let original = error.source().and_then(|source| source.downcast_ref::<Self>());
        let kind = original.map_or(ErrorKind::Other, Self::kind);
        Self::new(kind, error.to_string()).with_source(error)
    }
}
