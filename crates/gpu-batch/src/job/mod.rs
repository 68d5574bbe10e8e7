//! The retry loop, as a state machine with no device, clock or thread of its own.
//!
//! A driver pushes items, asks [`Job::next`] what to do, runs the step, and says how it went:
//!
//! ```
//! use std::time::Instant;
//!
//! use gpu_batch::job::{Fault, Job, Next, Settled};
//! use gpu_batch::policy::Outcome;
//! use gpu_batch::{Options, Sizer};
//!
//! # fn step(items: &[u32]) -> std::io::Result<Vec<u32>> { Ok(items.to_vec()) }
//! let mut sizer = Sizer::default();
//! let mut job = Job::new(Options::default(), [&mut sizer])?;
//! (0..1000).for_each(|item| _ = job.push(item, 1)); // or only as many as `wants` says
//! job.close();
//! loop {
//!     match job.next(0, &mut sizer, None)? {
//!         Next::Run(attempt) => {
//!             let start = Instant::now();
//!             let verdict = None; // from an `ErrorClassifier`
//!             let results = step(attempt.items()).map_err(|error| Fault::step(error, verdict));
//!             let settled = Settled { results, outcome: Outcome::new(start.elapsed()) };
//!             if job.finish(attempt, &mut sizer, settled) {
//!                 // Release cached memory here.
//!             }
//!         }
//!         Next::Wait(pause) => std::thread::sleep(pause),
//!         Next::Idle | Next::Done => break,
//!     }
//! }
//! assert_eq!(std::iter::from_fn(|| job.pop()).count(), 1000);
//! # Ok::<_, Box<dyn std::error::Error>>(())
//! ```

mod attempt;
mod finish;
mod hunt;
mod order;
mod queue;
mod trial;

use std::collections::VecDeque;
use std::time::Duration;

use gpu_core::policy::Headroom;

pub use crate::error::Fault;
use crate::{Advice, Cut, JobError, Options, Report, Sizer, Sort, Stop};
use attempt::Role;
pub use attempt::{Attempt, Settled};
use hunt::Hunt;
use order::Order;
use queue::{Entry, Group, Queue};
use trial::{CONTROLS_AT_HAND, LEAST_ROUNDS, Misfit, Trial};

/// What a driver does next on one device. A driver must act on every case, so none will be added.
#[derive(Debug)]
pub enum Next<T> {
    /// Run the step, and hand the attempt back.
    Run(Attempt<T>),
    /// Ask again after this long. The job counts the time as spent.
    Wait(Duration),
    /// Nothing for now. Ask again after pushing an item, or once another attempt has finished.
    Idle,
    /// The job is closed, and every item has its result or was skipped.
    Done,
}

/// An item's result, or the fault for which it was skipped.
pub type Fate<R, E> = Result<R, Fault<E>>;

/// What the job knows about one device.
struct LaneState<T, E> {
    last_fault: Option<Fault<E>>,
    /// The longest item that has succeeded here.
    witness: Option<Group<T>>,
    trial: Option<Trial<T, E>>,
    hunt: Option<Hunt<T, E>>,
    /// The size that [`Job::foresee`] has announced.
    foreseen: Option<usize>,
}

/// The items `T` of one call, on their way to results `R`, by a step that may fail with `E`.
///
/// It runs on one device or several, called lanes. Each has a [`Sizer`], which the job borrows.
pub struct Job<T, R, E> {
    options: Options,
    lanes: Vec<LaneState<T, E>>,
    queue: Queue<T>,
    pushed: usize,
    is_closed: bool,
    /// 2 once the driver has asked which batch follows the running one.
    batches_in_sight: usize,
    replay: VecDeque<Cut>,
    misfits: Vec<Misfit<T, E>>,
    results: Order<Fate<R, E>>,
    report: Report,
    /// Why the job ends. Where an item is to blame, those before it finish first.
    ending: Option<(Stop, Option<Fault<E>>)>,
}

impl<T, R, E> Job<T, R, E> {
    /// A job with one lane for each of the `sizers`. Fails if the options contradict each other.
    pub fn new<'a>(
        mut options: Options,
        sizers: impl IntoIterator<Item = &'a mut Sizer>,
    ) -> gpu_core::Result<Self> {
        let replay = std::mem::take(&mut options.replay).into();
        let lane = |sizer: &mut Sizer| {
            let (last_fault, witness, trial, hunt, foreseen) = Default::default();
            sizer.begin(&options).map(|()| LaneState { last_fault, witness, trial, hunt, foreseen })
        };
        Ok(Self {
            lanes: sizers.into_iter().map(lane).collect::<Result<_, _>>()?,
            options,
            queue: Queue::new(),
            pushed: 0,
            is_closed: false,
            batches_in_sight: 1,
            replay,
            misfits: Vec::new(),
            results: Order::new(),
            report: Report::default(),
            ending: None,
        })
    }

    /// Says that `count` more items are to come. It helps to judge whether a search will pay.
    pub fn expect(&mut self, count: usize) {
        self.report.total = self.pushed.checked_add(count);
    }

    /// How many more items the next call of [`next`](Self::next) with this `sizer` can use.
    pub fn wants(&self, sizer: &Sizer) -> usize {
        if self.is_closed || self.ending.is_some() {
            return 0;
        }
        let (limit, window) = (self.look_ahead(), self.options.window());
        let (waiting, arrivals) = (self.queue.len(), self.queue.arrivals());
        let wanted = match self.replay.front() {
            Some(&(first, size)) => size.max(waiting + (first + 1).saturating_sub(self.pushed)),
            None => {
                let ahead = sizer.look_ahead().saturating_mul(self.batches_in_sight);
                let is_on_trial = self.lanes.iter().any(|lane| lane.trial.is_some());
                let controls = if is_on_trial { CONTROLS_AT_HAND } else { 0 };
                ahead.max(controls).min(limit).max(self.options.min_size)
            }
        };
        let most_held = limit.saturating_add(window).saturating_mul(2);
        let allowed = most_held.saturating_sub(self.pushed - self.results.passed);
        match self.options.sort {
            Sort::All => usize::MAX,
            Sort::Never => wanted.saturating_sub(waiting).min(allowed),
            _ if arrivals > 0 => window - arrivals,
            _ if waiting < wanted && allowed >= window => window,
            _ => 0,
        }
    }

    /// How many items wait to run.
    pub fn waiting(&self) -> usize {
        self.queue.len()
    }

    /// The fewest waiting items with which it can go on.
    pub(crate) fn needs(&self) -> usize {
        self.replay.front().map_or(self.options.min_size, |_| usize::MAX)
    }

    /// Adds an item, and returns its index. Its `length` is 1 if it has none.
    pub fn push(&mut self, item: T, length: usize) -> usize {
        self.push_keyed(item, length, 0)
    }

    /// Adds an item that shares a batch only with items of the same `key`.
    pub fn push_keyed(&mut self, item: T, length: usize, key: u64) -> usize {
        self.queue.push(Entry { item, index: self.pushed, length: length.max(1), key });
        self.pushed += 1;
        if self.options.sort != Sort::Never && self.queue.arrivals() == self.options.window() {
            self.queue.admit(true);
        }
        self.pushed - 1
    }

    /// Adds an item whose `result` is already known.
    pub fn push_done(&mut self, result: R) {
        self.results.settle(self.pushed, Some(Ok(result)));
        self.pushed += 1;
        self.report.done += 1;
    }

    /// Drops the waiting items whose indices are no longer wanted. They get no result.
    pub fn withdraw(&mut self, mut is_unwanted: impl FnMut(usize) -> bool) {
        self.queue.retain(|entry| {
            let is_unwanted = is_unwanted(entry.index);
            if is_unwanted {
                self.results.settle(entry.index, None);
            }
            !is_unwanted
        });
    }

    /// Says that no more items will come.
    pub fn close(&mut self) {
        (self.is_closed, self.report.total) = (true, Some(self.pushed));
    }

    /// What `lane` should do, given a reading of its memory taken just now. An error ends the job.
    pub fn next(
        &mut self,
        lane: usize,
        sizer: &mut Sizer,
        room: Option<Headroom>,
    ) -> Result<Next<T>, JobError<E>> {
        if lane >= self.lanes.len() {
            let error = gpu_core::Error::invalid_input(format!("the job has no lane {lane}"));
            return Err(JobError::setup(error));
        }
        self.queue.admit(self.options.sort != Sort::Never);
        let goes_on = self.is_live(lane) && !self.has_ended();
        let next = if goes_on { self.plan(lane, sizer, room) } else { Next::Idle };
        if !matches!(next, Next::Run(_))
            && self.has_ended()
            && let Some((stop, fault)) = &mut self.ending
        {
            return Err(JobError::new(*stop, fault.take(), self.report.clone()));
        }
        let is_done = self.is_closed && self.results.settled == self.pushed;
        Ok(if is_done && matches!(next, Next::Idle) { Next::Done } else { next })
    }

    /// The items that are likely to follow `running` on its lane, for a driver that prepares them
    /// meanwhile. The job then keeps to that batch if it is nearly what the sizer says.
    pub fn foresee(&mut self, running: &Attempt<T>, sizer: &Sizer) -> Vec<(usize, &T)> {
        self.batches_in_sight = 2;
        let (tokens, unread) = (running.group.shape().padded(), self.unread());
        let ahead = self.queue.ahead(sizer.look_ahead(), unread);
        let mut longest = 0;
        let fitting = (1..).zip(ahead.lengths).take_while(|&(count, &length)| {
            longest = length.max(longest);
            longest as u64 <= tokens / count
        });
        let size = if running.is_routine { fitting.count() } else { 0 };
        self.lanes[running.lane].foreseen = Some(size).filter(|&size| size > 0);
        self.queue.entries().iter().take(size).map(|entry| (entry.index, &entry.item)).collect()
    }

    /// The next result whose turn has come, with its item's index. Take them after every attempt,
    /// since the job wants items only so far past the first result that it still holds.
    pub fn pop(&mut self) -> Option<(usize, Fate<R, E>)> {
        self.results.pop()
    }

    /// What is left of a job that ended early: the results that were still waiting for their turn.
    pub fn into_finished(self) -> impl Iterator<Item = (usize, R)> {
        self.results.into_values().filter_map(|(index, fate)| Some((index, fate.ok()?)))
    }

    /// The progress so far.
    pub fn report(&self) -> &Report {
        &self.report
    }

    fn plan(&mut self, lane: usize, sizer: &mut Sizer, room: Option<Headroom>) -> Next<T> {
        let foreseen = self.lanes[lane].foreseen.take();
        if let Some(pause) = sizer.take_pause() {
            return Next::Wait(pause);
        }
        if let Some((group, role)) = self.next_in_hunt(lane) {
            return self.start(lane, sizer, group, role, "finding the item that fails");
        }
        if let Some((group, role)) = self.next_in_trial(lane, sizer) {
            return self.start(lane, sizer, group, role, "an oversized item, or an outage?");
        }
        if self.queue.len() == 0 {
            return Next::Idle;
        }
        if let Some(cut) = self.replay.pop_front() {
            return self.replayed(lane, sizer, cut);
        }
        let (most, unread) = (sizer.look_ahead().min(self.look_ahead()), self.unread());
        let ahead = self.queue.ahead(most.max(self.options.min_size), unread);
        let is_last = ahead.remaining == Some(ahead.lengths.len()) || self.ending.is_some();
        if ahead.lengths.len() < self.options.min_size && !is_last {
            return Next::Idle;
        }
        match sizer.advise(&ahead, room.as_ref(), LEAST_ROUNDS) {
            Advice::Run(decision) => {
                let is_near = |&size: &usize| {
                    let is_free = self.options.sizes.is_empty() && self.options.multiple_of == 1;
                    let least = (decision.size - decision.size / 4).max(self.options.min_size);
                    is_free && (least..decision.size).contains(&size)
                };
                let group = self.queue.take(0, foreseen.filter(is_near).unwrap_or(decision.size));
                self.start(lane, sizer, group, Role::Batch, decision.reason)
            }
            Advice::Wait(pause) => Next::Wait(pause),
            Advice::Stop(stop) => {
                let fault = self.lanes[lane].last_fault.take();
                self.retire(lane, stop, fault);
                Next::Idle
            }
        }
    }

    fn replayed(&mut self, lane: usize, sizer: &Sizer, (first, size): Cut) -> Next<T> {
        let entries = self.queue.entries();
        match entries.iter().position(|entry| entry.index == first) {
            Some(at) if (1..=entries.len() - at).contains(&size) => {
                let group = self.queue.take(at, size);
                self.start(lane, sizer, group, Role::Replay, "as recorded")
            }
            _ => {
                self.end(Stop::GaveUp { reason: "the record is of other items or options" }, None);
                Next::Idle
            }
        }
    }

    fn start(
        &mut self,
        lane: usize,
        sizer: &Sizer,
        group: Group<T>,
        role: Role,
        reason: &str,
    ) -> Next<T> {
        let (shape, size) = (group.shape(), group.items.len());
        tracing::debug!(lane, size, first = group.indices[0], reason, "next batch");
        self.report.size = size;
        self.report.sizes.insert(size);
        let (is_chosen, is_proven) = (role == Role::Batch, sizer.has_proven(&shape));
        Next::Run(Attempt {
            group,
            lane,
            role,
            padded_size: sizer.padded(size),
            is_news: is_chosen && sizer.can_learn_from(&shape),
            is_routine: is_chosen && is_proven && self.lanes[lane].last_fault.is_none(),
            is_recorded: false,
        })
    }

    fn unread(&self) -> Option<usize> {
        self.report.total.map(|total| total.saturating_sub(self.pushed))
    }

    fn look_ahead(&self) -> usize {
        let default = if self.report.total.is_some() { 1 << 20 } else { 1 << 16 };
        self.options.look_ahead.unwrap_or(default)
    }

    fn is_live(&self, lane: usize) -> bool {
        !self.report.lost.contains(&lane)
    }

    fn has_ended(&self) -> bool {
        self.ending.as_ref().is_some_and(|(stop, _)| match stop.item() {
            // Sorted as a whole, the items before it would be much of the job.
            Some(index) if self.options.sort != Sort::All && self.options.min_size == 1 => {
                self.results.is_settled_before(index)
            }
            _ => true,
        })
    }
}
