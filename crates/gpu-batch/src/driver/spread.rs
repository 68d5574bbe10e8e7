//! One job on several devices: a thread for each, and the job on the caller's.

use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use super::lane::{Runner, Settled};
use super::{Batch, Batches, Feed, Lane, Session, SinkResult, collect_into};
use crate::job::{Attempt, Next};
use crate::{JobError, Options, Report, Results, StepError};

/// A job on several devices, from [`Batches::also_on`]. Each takes the next items whenever it is
/// free, as many as its own policy says. When one is lost, the others finish its items.
#[must_use = "nothing happens until the job is run"]
pub struct Spread<'a, I: Iterator> {
    lanes: Vec<Lane>,
    options: Options,
    feed: Feed<'a, I>,
}

/// What a device's thread sends back: its number, and the call or its panic.
type Reply<T, R, E> = (usize, thread::Result<Settled<T, R, E>>);

/// The job's view of a device's thread.
struct Worker<'a, T> {
    runner: &'a Runner,
    attempts: Sender<Attempt<T>>,
    busy: bool,
    resting_until: Option<Instant>,
}

impl<'a, T, I: Iterator<Item = T>> Spread<'a, I> {
    pub(super) fn new(first: Batches<'a, I>) -> Self {
        Self { lanes: vec![first.lane], options: first.options, feed: first.feed }
    }

    /// Adds one more device.
    pub fn also_on(mut self, lane: impl Into<Lane>) -> Self {
        self.lanes.push(lane.into());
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
        let opened: Result<(Vec<_>, _), _> = self.lanes.into_iter().map(Lane::open).collect();
        let (runners, policies) = opened.map_err(JobError::setup)?;
        let session = Session::new(self.feed, self.options, policies)?;
        let (reply, replies) = mpsc::channel();
        thread::scope(|scope| {
            let workers = runners.iter().enumerate().map(|(lane, runner)| {
                let (attempts, inbox) = mpsc::channel();
                let (reply, step) = (reply.clone(), &step);
                scope.spawn(move || {
                    inbox.into_iter().try_for_each(|attempt| {
                        let call = AssertUnwindSafe(|| runner.call(attempt, step));
                        let settled = panic::catch_unwind(call);
                        reply.send((lane, settled)).ok()
                    })
                });
                Worker { runner, attempts, busy: false, resting_until: None }
            });
            coordinate(session, workers.collect(), &replies, sink)
        })
    }
}

fn coordinate<T, I: Iterator<Item = T>, R, E>(
    mut session: Session<'_, I, R, E>,
    mut workers: Vec<Worker<'_, T>>,
    replies: &Receiver<Reply<T, R, E>>,
    mut sink: impl FnMut(usize, R) -> SinkResult,
) -> Result<Report, JobError<E>> {
    loop {
        let (now, lost) = (Instant::now(), session.job.report().lost.len());
        for (lane, worker) in workers.iter_mut().enumerate() {
            worker.resting_until.take_if(|until| *until <= now);
            if worker.busy || worker.resting_until.is_some() {
                continue;
            }
            let next = session.next(lane, worker.runner);
            session.deliver(&mut sink)?;
            match next? {
                Next::Run(attempt) => worker.busy = worker.attempts.send(attempt).is_ok(),
                Next::Wait(pause) => worker.resting_until = now.checked_add(pause),
                Next::Idle => {}
                Next::Done => return Ok(session.finish()),
            }
        }
        if session.job.report().lost.len() > lost {
            continue; // A lane that was idle may now have to take over.
        }
        let wake = workers.iter().filter_map(|worker| worker.resting_until).min();
        let timeout = wake.map_or(Duration::MAX, |wake| wake - now);
        if let Ok((lane, settled)) = replies.recv_timeout(timeout) {
            let settled = settled.unwrap_or_else(|payload| panic::resume_unwind(payload));
            workers[lane].busy = false;
            session.record(settled, workers[lane].runner);
            session.deliver(&mut sink)?;
        }
    }
}
