//! The retry loop, as a state machine with no device, clock or thread of its own.
//!
//! A driver asks [`Job::next`] what to do, runs the step, and reports how it went:
//!
//! ```
//! use std::time::Instant;
//!
//! use gpu_batch::job::{Fault, Job, Next};
//! use gpu_batch::policy::Outcome;
//! use gpu_batch::{Adaptive, Options};
//!
//! # fn step(items: &[u32]) -> std::io::Result<Vec<u32>> { Ok(items.to_vec()) }
//! let mut job = Job::new(Options::default().with_env()?, vec![Box::new(Adaptive::new())])?;
//! let mut source = (0..1000).map(|item| (item, 1)); // each item with its length
//! let mut results = Vec::new();
//! loop {
//!     match job.next(0, None, &mut source)? {
//!         Next::Run(attempt) => {
//!             let start = Instant::now();
//!             let returned = step(attempt.items());
//!             let outcome = Outcome::new(start.elapsed());
//!             match returned {
//!                 Ok(values) => job.succeeded(attempt, values, outcome),
//!                 Err(error) => {
//!                     let verdict = None; // from an `ErrorClassifier`
//!                     if job.failed(attempt, Fault::step(error, verdict), outcome) {
//!                         // Release cached memory here.
//!                     }
//!                 }
//!             }
//!         }
//!         Next::Wait(pause) => std::thread::sleep(pause),
//!         Next::Idle | Next::Done => break, // a job on one device is never idle
//!     }
//!     results.extend(job.ready().map(|(_index, result)| result));
//! }
//! assert_eq!(results.len(), 1000);
//! # Ok::<_, Box<dyn std::error::Error>>(())
//! ```

mod isolate;
mod queue;

use std::time::Duration;

use gpu_core::BatchPolicy;
use gpu_core::classify::Class;
use gpu_core::policy::{Action, Headroom, Outcome};

pub use crate::error::Fault;
use crate::policies::Fixed;
use crate::{JobError, Options, Report, Sort, Stop};
use isolate::{Misfit, Outage, Trial};
use queue::{Group, Queue, Reorder};

/// After this many failures in a row the job halves the size itself, whatever the policy says.
const FAILURES_BEFORE_OVERRULING: u32 = 32;

/// What a driver does next on one device. A driver must act on every case, so none will be added.
#[derive(Debug)]
pub enum Next<T> {
    /// Run the step, and hand the attempt back.
    Run(Attempt<T>),
    /// Ask again after this long. The job counts the time as spent.
    Wait(Duration),
    /// Nothing for this device now. Ask again once another has reported.
    Idle,
    /// Every item has its result or was skipped.
    Done,
}

/// One call of the step. It goes back to the job that made it, through [`Job::succeeded`],
/// [`Job::failed`] or [`Job::put_back`].
#[derive(Debug)]
#[must_use = "the job cannot finish without these items"]
pub struct Attempt<T> {
    group: Group<T>,
    lane: usize,
    role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    /// The policy chose it.
    Batch,
    /// An item that failed alone, once more.
    Suspect,
    /// Another item, to show whether anything fits.
    Control,
    /// As a control, with an item that already has its result.
    Repeat,
}

impl<T> Attempt<T> {
    /// The items, at least one.
    pub fn items(&self) -> &[T] {
        &self.group.items
    }

    /// The position of each item in the source.
    pub fn indices(&self) -> &[usize] {
        &self.group.indices
    }

    /// The length of each item.
    pub fn lengths(&self) -> &[usize] {
        &self.group.lengths
    }

    /// The lane that is to run it.
    pub fn lane(&self) -> usize {
        self.lane
    }

    /// Whether this runs an item that already has its result, only to learn whether anything
    /// fits. The new result is dropped.
    pub fn is_repeat(&self) -> bool {
        self.role == Role::Repeat
    }
}

/// What the job knows about one device.
struct LaneState<T, E> {
    policy: Box<dyn BatchPolicy>,
    /// The failures since the last success: their number, and the last one's size.
    streak: (u32, usize),
    last_fault: Option<Fault<E>>,
    /// Whether the least multiple has failed, and not succeeded since.
    below_multiple: bool,
    /// The longest item that has succeeded here.
    witness: Option<Group<T>>,
    trial: Option<Trial<T, E>>,
    outage: Outage,
}

/// A job over items `T`, whose step gives results `R` or fails with `E`.
///
/// It runs on one device or several, called lanes and numbered as their policies are given.
/// Each lane has at most one attempt out at a time.
pub struct Job<T, R, E> {
    options: Options,
    lanes: Vec<LaneState<T, E>>,
    queue: Queue<T>,
    misfits: Vec<Misfit<T, E>>,
    results: Reorder<R>,
    report: Report,
    ended: Option<(Stop, Option<Fault<E>>)>,
}

impl<T, R, E> Job<T, R, E> {
    /// A job with one lane for each policy. Fails if the options contradict each other.
    pub fn new(options: Options, policies: Vec<Box<dyn BatchPolicy>>) -> gpu_core::Result<Self> {
        options.validate()?;
        if policies.is_empty() {
            return Err(gpu_core::Error::invalid_input("a job needs at least one policy"));
        }
        let lanes = policies.into_iter().map(|policy| LaneState {
            policy: options.fixed_size.map_or(policy, |size| Box::new(Fixed::new(size))),
            streak: (0, 0),
            last_fault: None,
            below_multiple: false,
            witness: None,
            trial: None,
            outage: Outage::default(),
        });
        Ok(Self {
            lanes: lanes.collect(),
            options,
            queue: Queue::new(),
            misfits: Vec::new(),
            results: Reorder::new(),
            report: Report::default(),
            ended: None,
        })
    }

    /// What `lane` should do, given the latest reading of its memory. An error ends the job.
    ///
    /// `source` yields the remaining items, each with its length (1 where there is none), and is
    /// read only as far as needed. An exact `size_hint` tells the job its total.
    ///
    /// # Panics
    ///
    /// If the job has no such lane.
    pub fn next(
        &mut self,
        lane: usize,
        room: Option<Headroom>,
        source: &mut impl Iterator<Item = (T, usize)>,
    ) -> Result<Next<T>, JobError<E>> {
        let next = match self.ended {
            None if self.is_live(lane) => self.plan(lane, room, source),
            _ => Next::Idle,
        };
        if let Some((stop, fault)) = &mut self.ended {
            return Err(JobError::new(*stop, fault.take(), self.report.clone()));
        }
        let settled = self.report.done + self.report.skipped.len();
        Ok(if self.queue.exhausted && settled == self.queue.taken { Next::Done } else { next })
    }

    /// Takes the `results` of an attempt, one for each item, once its device work has completed.
    pub fn succeeded(&mut self, attempt: Attempt<T>, results: Vec<R>, outcome: Outcome) {
        let Attempt { group, lane, role } = attempt;
        let shape = group.shape();
        if results.len() != shape.size {
            return self.end(Stop::WrongCount { items: shape.size, results: results.len() }, None);
        }
        self.report.batches += 1;
        self.report.peak = self.report.peak.max(outcome.peak);
        let state = &mut self.lanes[lane];
        state.below_multiple &= shape.size < self.options.least_batch();
        if role != Role::Repeat {
            for (&index, result) in group.indices.iter().zip(results) {
                self.results.settle(index, Some(result));
            }
            self.report.done += shape.size;
            (state.streak, state.last_fault, state.outage) = Default::default();
        }
        if state.witness.as_ref().is_none_or(|witness| witness.lengths[0] <= shape.longest) {
            state.witness = Some(group.into_longest());
        }
        match role {
            Role::Batch => state.policy.observe(&shape, &outcome.with_failure(None)),
            Role::Suspect => state.trial = None,
            Role::Control | Role::Repeat => self.control_succeeded(lane),
        }
    }

    /// Takes the failure of an attempt. Returns whether the driver should now release cached
    /// memory, which is so only where a smaller batch can help.
    #[must_use = "cached memory should be released before a retry"]
    pub fn failed(&mut self, attempt: Attempt<T>, fault: Fault<E>, outcome: Outcome) -> bool {
        let (class, lane, shape) = (fault.class(), attempt.lane, attempt.group.shape());
        tracing::info!(lane, size = shape.size, %class, fault.verdict.evidence, "batch failed");
        self.report.failures += 1;
        if !class.smaller_batch_can_help() {
            self.put_back(attempt);
            match class {
                Class::DeviceLost => self.retire(lane, Stop::Failed, Some(fault)),
                _ => self.end(Stop::Failed, Some(fault)),
            }
            return false;
        }
        let state = &mut self.lanes[lane];
        match attempt.role {
            Role::Batch => {
                state.policy.observe(&shape, &outcome.with_failure(Some(class)));
                state.below_multiple |= shape.size <= self.options.least_batch();
                state.streak = (state.streak.0.saturating_add(1), shape.size);
                if shape.size <= self.options.min_size {
                    self.smallest_failed(attempt, fault);
                } else {
                    state.last_fault = Some(fault);
                    self.put_back(attempt);
                }
            }
            Role::Suspect => self.smallest_failed(attempt, fault),
            Role::Control | Role::Repeat => {
                self.put_back(attempt);
                self.nothing_fits(lane, fault);
            }
        }
        true
    }

    /// Takes an attempt back as if it had never run, for a failure that was no fault of the
    /// batch, such as a killed worker. The driver bounds how often it does so.
    pub fn put_back(&mut self, attempt: Attempt<T>) {
        let state = &mut self.lanes[attempt.lane];
        match (attempt.role, &mut state.trial) {
            (Role::Repeat, _) => state.witness = Some(attempt.group),
            (Role::Suspect, Some(trial)) => trial.suspect = Some(attempt.group),
            _ => self.queue.put_back(attempt.group),
        }
    }

    /// The results whose turn has come, each with its item's index. Take them after every
    /// attempt, since the job reads only so far past the first result that it still holds.
    pub fn ready(&mut self) -> impl Iterator<Item = (usize, R)> {
        std::iter::from_fn(|| self.results.pop())
    }

    /// The progress so far.
    pub fn report(&self) -> &Report {
        &self.report
    }

    fn plan(
        &mut self,
        lane: usize,
        room: Option<Headroom>,
        source: &mut impl Iterator<Item = (T, usize)>,
    ) -> Next<T> {
        self.refill(lane, source);
        if let Some((group, role)) = self.next_in_trial(lane) {
            return self.start(lane, group, role, "telling an oversized item from an outage");
        }
        if let Some(pause) = self.lanes[lane].outage.pause.take() {
            return self.wait(lane, pause, room, "nothing fits");
        }
        let (waiting, are_last) = (self.queue.len(), self.queue.exhausted);
        if waiting == 0 || (waiting < self.options.least_batch() && !are_last) {
            return Next::Idle;
        }
        let state = &mut self.lanes[lane];
        let decision = state.policy.next(&self.queue.ahead(self.report.total), room.as_ref());
        match decision.action {
            Action::Run(mut size) => {
                if let (FAILURES_BEFORE_OVERRULING.., failed) = state.streak {
                    size = size.min(failed / 2);
                }
                if !state.below_multiple {
                    size = size.max(self.options.least_batch());
                }
                let size = self.options.bound(size.min(self.look_ahead()), waiting, are_last);
                let group = self.queue.take(0, size);
                self.start(lane, group, Role::Batch, decision.reason)
            }
            Action::Wait(pause) => self.wait(lane, pause, room, decision.reason),
            _ => {
                let fault = state.last_fault.take();
                self.retire(lane, Stop::GaveUp { reason: decision.reason }, fault);
                Next::Idle
            }
        }
    }

    fn start(&mut self, lane: usize, group: Group<T>, role: Role, reason: &str) -> Next<T> {
        let size = group.items.len();
        tracing::debug!(lane, size, first = group.indices[0], reason, "next batch");
        self.report.size = size;
        self.report.sizes.insert(size);
        Next::Run(Attempt { group, lane, role })
    }

    fn look_ahead(&self) -> usize {
        let default = if self.report.total.is_some() { 1 << 20 } else { 1 << 16 };
        self.options.look_ahead.unwrap_or(default).max(self.options.least_batch())
    }

    fn refill(&mut self, lane: usize, source: &mut impl Iterator<Item = (T, usize)>) {
        if self.queue.exhausted {
            return;
        }
        if let (least, Some(most)) = source.size_hint() {
            self.report.total = self.queue.taken.checked_add(most).filter(|_| least == most);
        }
        let (limit, window) = (self.look_ahead(), self.options.window());
        let wanted = self.lanes[lane].policy.look_ahead().clamp(self.options.least_batch(), limit);
        let most_held = limit.saturating_add(window).saturating_mul(2);
        while !self.queue.exhausted && self.queue.len() < wanted {
            let allowed = most_held.saturating_sub(self.queue.taken - self.results.passed);
            if allowed < window {
                break;
            }
            match self.options.sort {
                Sort::Never => {
                    self.queue.pull(&mut *source, allowed.min(wanted - self.queue.len()), false);
                }
                _ => self.queue.pull(&mut *source, window, true),
            }
        }
        if self.queue.exhausted {
            self.report.total = Some(self.queue.taken);
        }
    }

    fn is_live(&self, lane: usize) -> bool {
        !self.report.lost.contains(&lane)
    }

    /// Takes a lane out of the job, which ends if it was the last.
    fn retire(&mut self, lane: usize, stop: Stop, fault: Option<Fault<E>>) {
        if self.report.lost.len() + 1 == self.lanes.len() {
            return self.end(stop, fault);
        }
        tracing::warn!(lane, %stop, ?fault, "the other devices take over");
        self.report.lost.push(lane);
        self.abandon_trial(lane);
        self.judge_misfits();
    }

    fn end(&mut self, stop: Stop, fault: Option<Fault<E>>) {
        self.ended.get_or_insert((stop, fault));
    }
}
