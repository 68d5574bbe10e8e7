//! One device's part in a job: calling the step there, measuring it and judging its failures.

use std::any::Any;
use std::collections::VecDeque;
use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use gpu_core::classify::{Class, Failure, Verdict};
use gpu_core::policy::{Headroom, Outcome};
use gpu_core::{BatchPolicy, Context, Error, ErrorClassifier, ErrorKind, Event, Result, Stream};

use super::{Batch, SizerOf};
use crate::job::{Attempt, Fault, Settled};
use crate::meter::{DeviceMeter, Meter};
use crate::{Adaptive, Called, Runner, Sizer, StepError};

/// A device that takes part in a job, with its classifier and its own policy.
pub struct Lane {
    context: Context,
    classifier: Arc<dyn ErrorClassifier>,
    policy: Box<dyn BatchPolicy>,
    meter: Option<Box<dyn Meter>>,
}

impl Lane {
    /// A lane with the [`Adaptive`] policy.
    pub fn new(context: Context, classifier: Arc<dyn ErrorClassifier>) -> Self {
        Self { context, classifier, policy: Box::new(Adaptive::new()), meter: None }
    }

    /// Replaces the policy.
    #[must_use]
    pub fn with_policy(self, policy: Box<dyn BatchPolicy>) -> Self {
        Self { policy, ..self }
    }

    /// Replaces the readings of the pool, the device and the process.
    #[must_use]
    pub fn with_meter(self, meter: Box<dyn Meter>) -> Self {
        Self { meter: Some(meter), ..self }
    }

    pub(super) fn open(self, kept: Option<&mut Sizer>) -> Result<(Device, SizerOf<'_>)> {
        let Self { context, classifier, policy, meter } = self;
        // A classifier may build its rules at its first verdict, when memory would be full.
        classifier.classify(&Failure::default().with_stderr(b"ready"));
        let stream = context.stream()?;
        let meter = meter.unwrap_or_else(|| Box::new(DeviceMeter::new(context)));
        let sizer = kept.map_or_else(|| SizerOf::Lane(Sizer::new(policy).into()), SizerOf::Caller);
        Ok((Device { stream, meter, classifier, start: Instant::now() }, sizer))
    }
}

/// A lane at work.
pub(super) struct Device {
    pub(super) stream: Stream,
    pub(super) meter: Box<dyn Meter>,
    classifier: Arc<dyn ErrorClassifier>,
    start: Instant,
}

impl Device {
    pub(super) fn begin<T>(&mut self, attempt: Attempt<T>) -> Batch<T> {
        if attempt.is_news() {
            self.meter.begin();
        }
        self.start = Instant::now();
        Batch { attempt, stream: self.stream.clone(), stderr: Default::default() }
    }

    /// Joins what the step `returned` with how its `queued` work ended.
    pub(super) fn settle<T, R, E: StepError<M>, M>(
        &mut self,
        batch: Batch<T>,
        returned: thread::Result<Result<Vec<R>, E>>,
        queued: Result<()>,
    ) -> (Attempt<T>, Settled<R, E>) {
        let mut outcome = Outcome::new(self.start.elapsed());
        if batch.attempt.is_news() {
            outcome = self.meter.end(outcome);
        }
        let stderr = batch.stderr.into_inner();
        let failure = Failure::default().with_stderr(&stderr);
        let returned = match returned {
            Ok(returned) => returned.map_err(|error| {
                let verdict = self.classifier.classify(&failure.with_error(error.as_error()));
                Fault::step(error, verdict)
            }),
            Err(payload) => {
                let (error, verdict) = out_of_memory_or_resume(payload, &*self.classifier);
                Err(Fault::outside(error, Some(verdict)))
            }
        };
        let results = match (returned, queued) {
            (Ok(_), Err(error)) => Err(self.fault(error, failure)),
            // Whatever the step made of a lost device, the loss is the cause.
            (Err(fault), Err(lost))
                if lost.kind() == ErrorKind::DeviceLost && fault.class() != Class::DeviceLost =>
            {
                Err(self.fault(lost, failure))
            }
            (returned, _) => returned,
        };
        (batch.attempt, Settled { results, outcome })
    }

    fn fault<E>(&self, error: Error, failure: Failure<'_>) -> Fault<E> {
        let verdict = self.classifier.classify(&failure.with_error(&error));
        Fault::outside(error, verdict)
    }
}

/// Runs a blocking step on a lane's device.
pub struct OnDevice<Step, M> {
    device: Device,
    step: Step,
    /// The end of each call's queued work, for the calls that were not waited for.
    running: VecDeque<Event>,
    pub(super) overlaps: bool,
    marker: PhantomData<fn(M)>,
}

impl<Step, M> OnDevice<Step, M> {
    pub(super) fn new(device: Device, step: Step) -> Self {
        Self { device, step, running: VecDeque::new(), overlaps: true, marker: PhantomData }
    }
}

impl<T, R, E, M, Step> Runner<T, R, E> for OnDevice<Step, M>
where
    E: StepError<M>,
    Step: FnMut(&Batch<T>) -> Result<Vec<R>, E>,
{
    fn room(&mut self) -> Option<Headroom> {
        self.device.meter.room()
    }

    fn call(&mut self, attempt: Attempt<T>) -> Called<T, R, E> {
        let batch = self.device.begin(attempt);
        let returned = panic::catch_unwind(AssertUnwindSafe(|| (self.step)(&batch)));
        let is_routine = batch.attempt.is_routine() && matches!(returned, Ok(Ok(_)));
        let end = (self.overlaps && is_routine).then(|| self.device.stream.record());
        let running = end.and_then(Result::ok).filter(|end| matches!(end.is_complete(), Ok(false)));
        let is_running = running.is_some();
        self.running.extend(running);
        let queued = if is_running { Ok(()) } else { self.device.stream.synchronize() };
        let (attempt, settled) = self.device.settle(batch, returned, queued);
        Called { attempt, settled, is_running }
    }

    fn complete(&mut self, call: &mut Settled<R, E>) {
        if let Some(Err(error)) = self.running.pop_front().map(|end| end.wait()) {
            call.results = Err(self.device.fault(error, Failure::default()));
        }
    }

    fn is_complete(&mut self) -> bool {
        self.running.front().is_none_or(|end| !matches!(end.is_complete(), Ok(false)))
    }

    fn release(&mut self) {
        self.device.meter.release();
    }
}

/// Runs `work`, and turns a panic that reports lack of memory into an error. tch, burn and cudarc
/// report it so. Any other panic goes on.
pub fn catch_out_of_memory<V>(
    classifier: &dyn ErrorClassifier,
    work: impl FnOnce() -> V,
) -> Result<V> {
    let caught = panic::catch_unwind(AssertUnwindSafe(work));
    caught.map_err(|payload| out_of_memory_or_resume(payload, classifier).0)
}

fn out_of_memory_or_resume(
    payload: Box<dyn Any + Send>,
    classifier: &dyn ErrorClassifier,
) -> (Error, Verdict) {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or_default();
    let error = Error::new(ErrorKind::Other, format!("the step panicked: {text}"));
    match classifier.classify(&Failure::default().with_stderr(text.as_bytes())) {
        Some(verdict) if verdict.class.smaller_batch_can_help() => (error, verdict),
        _ => panic::resume_unwind(payload),
    }
}
