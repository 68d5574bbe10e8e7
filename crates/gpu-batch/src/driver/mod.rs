//! The drivers that run a job's step in this process.

mod lane;
mod spread;

use std::error::Error as StdError;
use std::sync::Arc;
use std::time::Duration;

use futures_timer::Delay;
use gpu_core::BatchPolicy;

use crate::job::{Job, Next};
use crate::{JobError, Options, Report, Results, Sort, StepError, Stop};
pub use lane::{Batch, Lane};
use lane::{Runner, Settled};
pub use spread::Spread;

/// What a sink returns. `?` turns any error into it.
pub type SinkResult = Result<(), Box<dyn StdError + Send + Sync>>;

/// A job that is being set up: its items, its device and its options.
///
/// A step may run more than once for an item, but each result is delivered once, in the order of
/// the items. One item that has succeeded is kept until the job ends, to test the device with.
#[must_use = "nothing happens until the job is run"]
pub struct Batches<'a, I: Iterator> {
    lane: Lane,
    options: Options,
    feed: Feed<'a, I>,
}

/// The caller's ends of a job.
struct Feed<'a, I: Iterator> {
    items: I,
    length: Box<Length<'a, I::Item>>,
    progress: Box<dyn FnMut(&Report) + Send + 'a>,
}

type Length<'a, T> = dyn FnMut(&T) -> usize + Send + 'a;

impl<'a, T, I: Iterator<Item = T>> Batches<'a, I> {
    /// A job over `items`, which are read only as they are needed.
    pub fn new(lane: impl Into<Lane>, items: impl IntoIterator<IntoIter = I>) -> Self {
        let (length, progress) = (Box::new(|_: &T| 1), Box::new(|_: &Report| ()));
        let feed = Feed { items: items.into_iter(), length, progress };
        Self { lane: lane.into(), options: Options::default(), feed }
    }

    /// Gives items a length (tokens, atoms, points), so that batches are sized by padded size.
    pub fn lengths(mut self, length: impl FnMut(&T) -> usize + Send + 'a) -> Self {
        self.feed.length = Box::new(length);
        self
    }

    /// Has `progress` called after every call of the step.
    pub fn on_progress(mut self, progress: impl FnMut(&Report) + Send + 'a) -> Self {
        self.feed.progress = Box::new(progress);
        self
    }

    /// Replaces the device's policy.
    pub fn policy(self, policy: impl BatchPolicy + 'static) -> Self {
        Self { lane: self.lane.with_policy(Box::new(policy)), ..self }
    }

    /// Sets [`Options::sort`].
    pub fn sort(self, sort: Sort) -> Self {
        self.set(|options| options.sort = sort)
    }

    /// Sets [`Options::min_size`].
    pub fn min_size(self, size: usize) -> Self {
        self.set(|options| options.min_size = size)
    }

    /// Sets [`Options::max_size`].
    pub fn max_size(self, size: usize) -> Self {
        self.set(|options| options.max_size = size)
    }

    /// Sets [`Options::multiple_of`].
    pub fn multiple_of(self, size: usize) -> Self {
        self.set(|options| options.multiple_of = size)
    }

    /// Sets [`Options::fixed_size`]. `HEADROOM_BATCH_SIZE` overrides it.
    pub fn fixed_size(self, size: usize) -> Self {
        self.set(|options| options.fixed_size = Some(size))
    }

    /// Sets [`Options::max_skipped`]. [`Report::skipped`] lists the items.
    pub fn max_skipped(self, items: usize) -> Self {
        self.set(|options| options.max_skipped = items)
    }

    /// Sets [`Options::patience`].
    pub fn patience(self, patience: Duration) -> Self {
        self.set(|options| options.patience = Some(patience))
    }

    /// Sets [`Options::look_ahead`].
    pub fn look_ahead(self, items: usize) -> Self {
        self.set(|options| options.look_ahead = Some(items))
    }

    fn set(mut self, change: impl FnOnce(&mut Options)) -> Self {
        change(&mut self.options);
        self
    }

    /// Spreads the job over another device as well. Set the other options first.
    pub fn also_on(self, lane: impl Into<Lane>) -> Spread<'a, I> {
        Spread::new(self).also_on(lane)
    }

    /// Runs `step` over all the items, and returns its results in their order.
    pub fn run<R, E: StepError<M>, M>(
        self,
        step: impl FnMut(&Batch<T>) -> Result<Vec<R>, E>,
    ) -> Result<Results<R>, JobError<E>> {
        let mut values = Vec::new();
        let report = self.run_into(step, collect_into(&mut values))?;
        Ok(Results::new(values, report))
    }

    /// As [`run`](Self::run), but hands each result to `sink`, with its item's index, as soon as
    /// its turn comes. An error of the sink ends the job, and is never retried.
    pub fn run_into<R, E: StepError<M>, M>(
        self,
        mut step: impl FnMut(&Batch<T>) -> Result<Vec<R>, E>,
        mut sink: impl FnMut(usize, R) -> SinkResult,
    ) -> Result<Report, JobError<E>> {
        let (runner, policy) = self.lane.open().map_err(JobError::setup)?;
        let mut session = Session::new(self.feed, self.options, vec![policy])?;
        loop {
            match session.next(0, &runner)? {
                Next::Run(attempt) => {
                    session.record(runner.call(attempt, &mut step), &runner);
                    session.deliver(&mut sink)?;
                }
                Next::Wait(pause) => std::thread::sleep(pause),
                Next::Idle | Next::Done => return Ok(session.finish()),
            }
        }
    }

    /// As [`run`](Self::run), for an async step, on any executor. The step may share the batch
    /// with other tasks, but they must have dropped it by the time that it returns.
    pub async fn run_async<R, E: StepError<M>, M, Step: Future<Output = Result<Vec<R>, E>>>(
        self,
        step: impl FnMut(Arc<Batch<T>>) -> Step,
    ) -> Result<Results<R>, JobError<E>> {
        let mut values = Vec::new();
        let mut collect = collect_into(&mut values);
        let sink = move |index, result| std::future::ready(collect(index, result));
        let report = self.run_into_async(step, sink).await?;
        Ok(Results::new(values, report))
    }

    /// As [`run_into`](Self::run_into), for an async step and sink, on any executor.
    pub async fn run_into_async<
        R,
        E: StepError<M>,
        M,
        Step: Future<Output = Result<Vec<R>, E>>,
        Sink: Future<Output = SinkResult>,
    >(
        self,
        mut step: impl FnMut(Arc<Batch<T>>) -> Step,
        mut sink: impl FnMut(usize, R) -> Sink,
    ) -> Result<Report, JobError<E>> {
        let (runner, policy) = self.lane.open().map_err(JobError::setup)?;
        let mut session = Session::new(self.feed, self.options, vec![policy])?;
        loop {
            let next = session.next(0, &runner)?;
            match next {
                Next::Run(attempt) => {
                    let (batch, call) = runner.begin(attempt);
                    let batch = Arc::new(batch);
                    let returned = step(Arc::clone(&batch)).await;
                    let queued = runner.stream.completed().await;
                    let batch = Arc::into_inner(batch).ok_or_else(|| {
                        session.fail(Stop::Failed, "the step kept its batch after it returned")
                    })?;
                    session.record(call.settle(batch, returned, queued), &runner);
                    while let Some((index, result)) = session.pop() {
                        sink(index, result)
                            .await
                            .map_err(|error| session.fail(Stop::Sink, error))?;
                    }
                }
                Next::Wait(pause) => Delay::new(pause).await,
                Next::Idle | Next::Done => return Ok(session.finish()),
            }
        }
    }
}

fn collect_into<R>(values: &mut Vec<R>) -> impl FnMut(usize, R) -> SinkResult {
    |_, result| {
        values.push(result);
        Ok(())
    }
}

/// A job, joined to the caller's items and callbacks.
struct Session<'a, I: Iterator, R, E> {
    job: Job<I::Item, R, E>,
    feed: Feed<'a, I>,
}

impl<'a, T, I: Iterator<Item = T>, R, E> Session<'a, I, R, E> {
    fn new(
        feed: Feed<'a, I>,
        options: Options,
        policies: Vec<Box<dyn BatchPolicy>>,
    ) -> Result<Self, JobError<E>> {
        let job = options.with_env().and_then(|options| Job::new(options, policies));
        Ok(Self { job: job.map_err(JobError::setup)?, feed })
    }

    fn next(&mut self, lane: usize, runner: &Runner) -> Result<Next<T>, JobError<E>> {
        let Feed { items, length, .. } = &mut self.feed;
        let mut source = items.map(|item| {
            let length = length(&item);
            (item, length)
        });
        self.job.next(lane, runner.room(), &mut source)
    }

    fn record(&mut self, settled: Settled<T, R, E>, runner: &Runner) {
        let Settled { attempt, results, outcome } = settled;
        match results {
            Ok(results) => self.job.succeeded(attempt, results, outcome),
            Err(fault) => {
                if self.job.failed(attempt, fault, outcome) {
                    runner.release_cache();
                }
            }
        }
        (self.feed.progress)(self.job.report());
    }

    fn pop(&mut self) -> Option<(usize, R)> {
        self.job.ready().next()
    }

    fn deliver(&mut self, mut sink: impl FnMut(usize, R) -> SinkResult) -> Result<(), JobError<E>> {
        let delivered = self.job.ready().try_for_each(|(index, result)| sink(index, result));
        delivered.map_err(|error| self.fail(Stop::Sink, error))
    }

    fn fail(&self, stop: Stop, error: impl Into<Box<dyn StdError + Send + Sync>>) -> JobError<E> {
        JobError::outside(stop, error, self.job.report().clone())
    }

    fn finish(self) -> Report {
        self.job.report().clone()
    }
}
