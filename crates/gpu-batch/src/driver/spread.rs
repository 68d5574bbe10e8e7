//! One job on several devices: a thread for each, and the job on the caller's.

use std::borrow::BorrowMut;
use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Batch, Batches, Lane, OnDevice, Session, SinkResult, SizerOf, collect_into};
use crate::job::{Attempt, Next};
use crate::{Called, JobError, Report, Results, Runner, StepError, Stop};

/// A job on several devices, from [`Batches::also_on`]. Each takes the next items whenever it is
/// free, as many as its own policy says. When one is lost, the others finish its items.
#[must_use = "nothing happens until the job is run"]
pub struct Spread<'a, I: Iterator> {
    first: Batches<'a, I>,
    others: Vec<Lane>,
}

/// What a device's thread sends back: its number, and the call or its panic.
type Reply<T, R, E> = (usize, thread::Result<Called<T, R, E>>);

/// The job's view of a device's thread.
struct LaneThread<'a, 's, T, Run> {
    /// The thread holds this while it is busy, and the job only while it is not.
    runner: &'a Mutex<Run>,
    sizer: SizerOf<'s>,
    attempts: Sender<Attempt<T>>,
    busy: bool,
    resting_until: Option<Instant>,
}

impl<'a, T, I: Iterator<Item = T>> Spread<'a, I> {
    pub(super) fn new(first: Batches<'a, I>) -> Self {
        Self { first, others: Vec::new() }
    }

    /// Adds one more device.
    pub fn also_on(mut self, lane: impl Into<Lane>) -> Self {
        self.others.push(lane.into());
        self
    }
}

impl<T: Send, I: Iterator<Item = T>> Spread<'_, I> {
    /// As [`Batches::run`]. The step runs on all the devices at once.
    pub fn run<R: Send, E: StepError<M> + Send, M>(
        self,
        step: impl Fn(&Batch<T>) -> Result<Vec<R>, E> + Sync,
    ) -> Result<Results<R>, JobError<E>> {
        let mut values = Vec::new();
        let report = self.run_into(step, collect_into(&mut values))?;
        Ok(Results::new(values, report))
    }

    /// As [`Batches::run_into`]. The items are read, and the sink is called, on this thread.
    pub fn run_into<R: Send, E: StepError<M> + Send, M>(
        self,
        step: impl Fn(&Batch<T>) -> Result<Vec<R>, E> + Sync,
        sink: impl FnMut(usize, R) -> SinkResult,
    ) -> Result<Report, JobError<E>> {
        let Batches { lane, mut kept, options, feed } = self.first;
        let (mut runners, mut sizers) = (Vec::new(), Vec::new());
        for lane in [lane].into_iter().chain(self.others) {
            let (device, sizer) = lane.open(kept.take()).map_err(JobError::setup)?;
            let mut runner = OnDevice::new(device, &step);
            runner.overlaps = false;
            runners.push(Mutex::new(runner));
            sizers.push(sizer);
        }
        let session = Session::new(feed, options, sizers.iter_mut().map(BorrowMut::borrow_mut))?;
        let (reply, replies) = mpsc::channel();
        thread::scope(|scope| {
            let threads = runners.iter().zip(sizers).enumerate().map(|(lane, (runner, sizer))| {
                let (attempts, inbox) = mpsc::channel();
                let reply = reply.clone();
                scope.spawn(move || {
                    inbox.into_iter().try_for_each(|attempt| {
                        let call = AssertUnwindSafe(|| runner.lock().call(attempt));
                        reply.send((lane, panic::catch_unwind(call))).ok()
                    })
                });
                LaneThread { runner, sizer, attempts, busy: false, resting_until: None }
            });
            coordinate(session, threads.collect(), &replies, sink)
        })
    }
}

fn coordinate<T, I: Iterator<Item = T>, R, E>(
    mut session: Session<'_, I, R, E>,
    mut threads: Vec<LaneThread<'_, '_, T, impl Runner<T, R, E>>>,
    replies: &Receiver<Reply<T, R, E>>,
    mut sink: impl FnMut(usize, R) -> SinkResult,
) -> Result<Report, JobError<E>> {
    loop {
        let now = Instant::now();
        for (lane, thread) in threads.iter_mut().enumerate() {
            thread.resting_until.take_if(|until| *until <= now);
            if thread.busy || thread.resting_until.is_some() {
                continue;
            }
            while let Some((index, result)) = session.pop() {
                sink(index, result).map_err(|error| session.fail(Stop::Sink, error))?;
            }
            let sizer = thread.sizer.borrow_mut();
            session.fill(sizer);
            match session.job.next(lane, sizer, thread.runner.lock().room())? {
                Next::Run(attempt) => thread.busy = thread.attempts.send(attempt).is_ok(),
                Next::Wait(pause) => thread.resting_until = now.checked_add(pause),
                Next::Idle => {}
                Next::Done => return Ok(session.job.report().clone()),
            }
        }
        let wake = threads.iter().filter_map(|thread| thread.resting_until).min();
        // With none at work, a lane has just dropped out, and one that was idle must take over.
        let longest = if threads.iter().any(|it| it.busy) { Duration::MAX } else { Duration::ZERO };
        let timeout = wake.map_or(longest, |wake| wake - now);
        if let Ok((lane, call)) = replies.recv_timeout(timeout) {
            let call = call.unwrap_or_else(|payload| panic::resume_unwind(payload));
            let thread = &mut threads[lane];
            thread.busy = false;
            if session.finish(call.attempt, thread.sizer.borrow_mut(), call.settled) {
                thread.runner.lock().release();
            }
        }
    }
}
