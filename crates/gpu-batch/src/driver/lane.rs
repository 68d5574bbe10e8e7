//! One device's part in a job: readings before a call, the call, and settling it.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use gpu_core::classify::{Class, Failure};
use gpu_core::policy::{Headroom, Outcome};
use gpu_core::{BatchPolicy, Context, ErrorClassifier, ErrorKind, PeakScope, Result, Stream};

use crate::job::{Attempt, Fault};
use crate::{Adaptive, StepError};

/// A device that takes part in a job, with its classifier and its own policy.
pub struct Lane {
    context: Context,
    classifier: Arc<dyn ErrorClassifier>,
    policy: Box<dyn BatchPolicy>,
}

impl Lane {
    /// A lane with the [`Adaptive`] policy that suits the device's kind of memory.
    pub fn new(context: Context, classifier: Arc<dyn ErrorClassifier>) -> Self {
        let on_host = context.info().shares_host_memory;
        let policy = Box::new(if on_host { Adaptive::for_host() } else { Adaptive::new() });
        Self { context, classifier, policy }
    }

    /// Replaces the policy.
    #[must_use]
    pub fn with_policy(self, policy: Box<dyn BatchPolicy>) -> Self {
        Self { policy, ..self }
    }

    pub(super) fn open(self) -> Result<(Runner, Box<dyn BatchPolicy>)> {
        let Self { context, classifier, policy } = self;
        Ok((Runner { stream: context.stream()?, classifier }, policy))
    }
}

/// What a step is given: some of the job's items, and where to run them.
pub struct Batch<T> {
    attempt: Attempt<T>,
    stream: Stream,
    stderr: Mutex<Vec<u8>>,
}

impl<T> Batch<T> {
    /// The items, at least one. The step returns one result for each, in this order.
    pub fn items(&self) -> &[T] {
        self.attempt.items()
    }

    /// The position of each item in the job.
    pub fn indices(&self) -> &[usize] {
        self.attempt.indices()
    }

    /// The length of each item, at least 1.
    pub fn lengths(&self) -> &[usize] {
        self.attempt.lengths()
    }

    /// The greatest length among the items.
    pub fn longest(&self) -> usize {
        self.lengths().iter().copied().max().unwrap_or(1)
    }

    /// The stream to queue work on. Results are delivered only once that work has completed.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The device that runs this batch.
    pub fn device(&self) -> &Context {
        self.stream().context()
    }

    /// That device's position in the job: 0, then 1 for the first
    /// [`also_on`](crate::Batches::also_on), and so on. It picks the device's own copy of a model.
    pub fn lane(&self) -> usize {
        self.attempt.lane()
    }

    /// Adds what a library or a subprocess logged during this call. If the call fails, the
    /// classifier reads it beside the error.
    pub fn add_stderr(&self, text: impl AsRef<[u8]>) {
        self.stderr.lock().unwrap_or_else(PoisonError::into_inner).extend(text.as_ref());
    }
}

/// A lane at work.
pub(super) struct Runner {
    pub(super) stream: Stream,
    classifier: Arc<dyn ErrorClassifier>,
}

/// A call whose device work has completed or failed.
pub(super) struct Settled<T, R, E> {
    pub(super) attempt: Attempt<T>,
    pub(super) results: Result<Vec<R>, Fault<E>>,
    pub(super) outcome: Outcome,
}

impl Runner {
    pub(super) fn room(&self) -> Option<Headroom> {
        let context = self.stream.context();
        let (memory, stats) = (context.memory().ok()?, context.stats());
        let if_alone = stats.budget.min(memory.total.saturating_sub(stats.reserve));
        let now = stats.reserved.saturating_add(memory.free).saturating_sub(stats.reserve);
        let available = now.min(if_alone).saturating_sub(stats.live);
        Some(Headroom::new(available).with_uncontested(now >= if_alone))
    }

    pub(super) fn release_cache(&self) {
        if let Err(error) = self.stream.context().trim(0) {
            tracing::debug!(%error, "could not release cached memory");
        }
    }

    /// Runs the step, and blocks until its device work has completed.
    pub(super) fn call<T, R, E: StepError<M>, M>(
        &self,
        attempt: Attempt<T>,
        step: impl FnOnce(&Batch<T>) -> Result<Vec<R>, E>,
    ) -> Settled<T, R, E> {
        let (batch, call) = self.begin(attempt);
        let returned = step(&batch);
        call.settle(batch, returned, self.stream.synchronize())
    }

    pub(super) fn begin<T>(&self, attempt: Attempt<T>) -> (Batch<T>, Call<'_>) {
        let context = self.stream.context();
        let stats = context.stats();
        let call = Call {
            runner: self,
            live_before: stats.live,
            evicted_before: stats.evicted_bytes,
            peak: context.measure_peak(),
            start: Instant::now(),
        };
        (Batch { attempt, stream: self.stream.clone(), stderr: Mutex::default() }, call)
    }
}

/// A call that is being measured.
pub(super) struct Call<'a> {
    runner: &'a Runner,
    live_before: u64,
    evicted_before: u64,
    peak: PeakScope,
    start: Instant,
}

impl Call<'_> {
    /// Joins what the step `returned` with how its `queued` work ended.
    pub(super) fn settle<T, R, E: StepError<M>, M>(
        self,
        batch: Batch<T>,
        returned: Result<Vec<R>, E>,
        queued: Result<()>,
    ) -> Settled<T, R, E> {
        let evicted = self.runner.stream.context().stats().evicted_bytes;
        let outcome = Outcome::new(self.start.elapsed())
            .with_peak(self.peak.finish().map(|peak| peak.saturating_sub(self.live_before)))
            .with_evicted(evicted.saturating_sub(self.evicted_before));
        let stderr = batch.stderr.into_inner().unwrap_or_else(PoisonError::into_inner);
        let failure = Failure::default().with_stderr(&stderr);
        let classifier = &self.runner.classifier;
        let of_device = |error: gpu_core::Error| {
            let verdict = classifier.classify(&failure.with_error(&error));
            Fault::outside(error, verdict)
        };
        let results = match (returned, queued) {
            (Ok(results), Ok(())) => Ok(results),
            (Ok(_), Err(error)) => Err(of_device(error)),
            (Err(error), queued) => {
                let verdict = classifier.classify(&failure.with_error(error.as_error()));
                let fault = Fault::step(error, verdict);
                match queued {
                    // Whatever the step made of a lost device, the loss is the cause.
                    Err(lost)
                        if lost.kind() == ErrorKind::DeviceLost
                            && fault.class() != Class::DeviceLost =>
                    {
                        Err(of_device(lost))
                    }
                    _ => Err(fault),
                }
            }
        };
        Settled { attempt: batch.attempt, results, outcome }
    }
}
