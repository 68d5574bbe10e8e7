//! The drivers that run a job's step in this process. They differ only in how they wait.

mod batch;
mod drive;
mod lane;
mod service;
mod session;
mod spread;
mod turn;

use std::borrow::{Borrow, BorrowMut};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::FutureExt;
use futures_timer::Delay;
use gpu_core::BatchPolicy;

use crate::job::Next;
use crate::meter::Meter;
use crate::{Cut, JobError, OnError, Options, Report, Results, Sizer, Sort, StepError, Stop};
pub use batch::Batch;
pub use drive::Drive;
pub use lane::{Lane, OnDevice, catch_out_of_memory};
pub use service::{Service, SubmitError};
pub use session::{Feed, SinkResult};
use session::{Session, collect_into};
pub use spread::Spread;

/// A job that is being set up: its items, its device and its options.
///
/// A step may run more than once for an item, but each result is delivered once, in the order of
/// the items. One item that has succeeded is kept until the job ends, to test the device with.
#[must_use = "nothing happens until the job is run"]
pub struct Batches<'a, I: Iterator> {
    lane: Lane,
    kept: Option<&'a mut Sizer>,
    options: Options,
    feed: Feed<'a, I>,
}

/// The sizer that a job uses: its lane's own, or one that the caller keeps.
pub enum SizerOf<'a> {
    /// It lasts as long as the job.
    Lane(Box<Sizer>),
    /// From [`Batches::sizer`].
    Caller(&'a mut Sizer),
}

impl Borrow<Sizer> for SizerOf<'_> {
    fn borrow(&self) -> &Sizer {
        match self {
            Self::Lane(sizer) => sizer,
            Self::Caller(sizer) => sizer,
        }
    }
}

impl BorrowMut<Sizer> for SizerOf<'_> {
    fn borrow_mut(&mut self) -> &mut Sizer {
        match self {
            Self::Lane(sizer) => sizer,
            Self::Caller(sizer) => sizer,
        }
    }
}

impl<'a, T, I: Iterator<Item = T>> Batches<'a, I> {
    /// A job over `items`, which are read only as they are needed.
    pub fn new(lane: impl Into<Lane>, items: impl IntoIterator<IntoIter = I>) -> Self {
        let feed = Feed::new(items.into_iter(), |_| 1);
        Self { lane: lane.into(), kept: None, options: Options::default(), feed }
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

    /// Uses a sizer that outlives the job, so that the next job with this step starts at the size
    /// that this one has found. Its policy replaces the device's.
    pub fn sizer(self, sizer: &'a mut Sizer) -> Self {
        Self { kept: Some(sizer), ..self }
    }

    /// Replaces the readings of the pool, the device and the process.
    pub fn meter(self, meter: impl Meter + 'static) -> Self {
        Self { lane: self.lane.with_meter(Box::new(meter)), ..self }
    }

    /// Sets [`Options::sizes`].
    pub fn sizes(self, sizes: impl IntoIterator<Item = usize>) -> Self {
        self.set(|options| options.sizes = sizes.into_iter().collect())
    }

    /// Sets [`Options::pad`]. [`Batch::padded_size`] tells the step how far.
    pub fn pad(self) -> Self {
        self.set(|options| options.pad = true)
    }

    /// Sets [`Options::on_error`].
    pub fn on_error(self, on_error: OnError) -> Self {
        self.set(|options| options.on_error = on_error)
    }

    /// Sets [`Options::record`].
    pub fn record(self) -> Self {
        self.set(|options| options.record = true)
    }

    /// Sets [`Options::replay`].
    pub fn replay(self, cuts: impl IntoIterator<Item = Cut>) -> Self {
        self.set(|options| options.replay = cuts.into_iter().collect())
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
        self.stream(step)?.into_results()
    }

    /// As [`run`](Self::run), but hands each result to `sink`, with its item's index, as soon as
    /// its turn comes. An error of the sink ends the job, and is never retried.
    pub fn run_into<R, E: StepError<M>, M>(
        self,
        step: impl FnMut(&Batch<T>) -> Result<Vec<R>, E>,
        sink: impl FnMut(usize, R) -> SinkResult,
    ) -> Result<Report, JobError<E>> {
        self.stream(step)?.into_sink(sink)
    }

    /// As [`run`](Self::run), as an iterator of each result with its item's index.
    #[expect(clippy::type_complexity, reason = "callers only iterate it")]
    pub fn stream<R, E: StepError<M>, M, Step: FnMut(&Batch<T>) -> Result<Vec<R>, E>>(
        self,
        step: Step,
    ) -> Result<Drive<'a, I, R, E, OnDevice<Step, M>, SizerOf<'a>>, JobError<E>> {
        let (device, sizer) = self.lane.open(self.kept).map_err(JobError::setup)?;
        Drive::new(self.feed, self.options, sizer, OnDevice::new(device, step))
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
        let (mut device, mut sizer) = self.lane.open(self.kept).map_err(JobError::setup)?;
        let sizer: &mut Sizer = sizer.borrow_mut();
        let mut session = Session::new(self.feed, self.options, [&mut *sizer])?;
        loop {
            session.fill(sizer);
            let next = session.job.next(0, sizer, device.meter.room());
            match next? {
                Next::Run(attempt) => {
                    let batch = Arc::new(device.begin(attempt));
                    let call = AssertUnwindSafe(async { step(Arc::clone(&batch)).await });
                    let returned = call.catch_unwind().await;
                    let queued = device.stream.completed().await;
                    let batch = Arc::into_inner(batch).ok_or_else(|| {
                        session.fail(Stop::Failed, "the step kept its batch after it returned")
                    })?;
                    let (attempt, settled) = device.settle(batch, returned, queued);
                    if session.finish(attempt, sizer, settled) {
                        device.meter.release();
                    }
                    while let Some((index, result)) = session.pop() {
                        sink(index, result)
                            .await
                            .map_err(|error| session.fail(Stop::Sink, error))?;
                    }
                }
                Next::Wait(pause) => Delay::new(pause).await,
                Next::Idle => {}
                Next::Done => return Ok(session.job.report().clone()),
            }
        }
    }
}
