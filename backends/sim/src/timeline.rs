//! The order of queued work.
//!
//! A stream's recordings are numbered from 1, and each step carries the number of the next one. An
//! event is then only a number, so recording, polling and completing take no queue entry.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use crate::memory::Memory;
use crate::work::{Span, Work};

/// A recording, which stands for the work queued on its lane before it.
#[derive(Clone, Copy)]
pub(crate) struct Point {
    pub(crate) lane: usize,
    pub(crate) number: u64,
}

/// For each lane, the last of its recordings that is known to come first: a vector clock.
type VectorClock = Option<Arc<Vec<u64>>>;

/// What an event holds.
#[derive(Clone)]
pub(crate) struct Recording {
    pub(crate) point: Point,
    clock: VectorClock,
}

#[derive(Clone, Copy)]
enum Step {
    Run(Work),
    Await(Point),
}

/// A stream's timeline, which outlives its handle. A later stream may take it over once it is
/// idle, and the numbers go on rising.
#[derive(Default)]
pub(crate) struct Lane {
    pub(crate) handle: u64,
    pub(crate) is_owned: bool,
    pub(crate) is_held: bool,
    recorded: u64,
    completed: u64,
    steps: VecDeque<(u64, Step)>,
    clock: VectorClock,
}

impl Lane {
    pub(crate) fn is_idle(&self) -> bool {
        self.steps.is_empty() && self.completed == self.recorded
    }

    /// The unfinished work that the recording `number` does not stand for.
    fn work_after(&self, number: u64) -> impl Iterator<Item = Work> {
        let first = self.steps.partition_point(|&(next, _)| next <= number);
        self.steps.range(first..).filter_map(|&(_, step)| match step {
            Step::Run(work) => Some(work),
            Step::Await(_) => None,
        })
    }
}

/// Whether held streams run too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holds {
    Respect,
    Override,
}

#[derive(Default)]
pub(crate) struct Timeline(Vec<Lane>);

impl Timeline {
    pub(crate) fn open_lane(&mut self) -> usize {
        let spare = self.0.iter().position(|lane| !lane.is_owned && lane.is_idle());
        let index = spare.unwrap_or_else(|| {
            self.0.push(Lane::default());
            self.0.len() - 1
        });
        self[index].is_owned = true;
        index
    }

    #[inline]
    pub(crate) fn record(&mut self, lane: usize) -> Recording {
        self[lane].recorded += 1;
        let point = Point { lane, number: self[lane].recorded };
        Recording { point, clock: self[lane].clock.clone() }
    }

    #[inline]
    pub(crate) fn has_reached(&self, point: Point) -> bool {
        self[point.lane].completed >= point.number
    }

    /// The point behind all of a lane's work, or, if `pending` is not 0, before that many of its
    /// newest recordings.
    pub(crate) fn end_of(&self, lane: usize, pending: u64) -> Point {
        let recorded = self[lane].recorded;
        let number = if pending == 0 { recorded + 1 } else { recorded.saturating_sub(pending) };
        Point { lane, number }
    }

    pub(crate) fn push(&mut self, lane: usize, work: Work) {
        self.push_step(lane, Step::Run(work));
    }

    fn push_step(&mut self, lane: usize, step: Step) {
        let lane = &mut self[lane];
        lane.steps.push_back((lane.recorded + 1, step));
    }

    pub(crate) fn push_wait(&mut self, lane: usize, Recording { point, clock }: &Recording) {
        if point.lane == lane || self.has_reached(*point) {
            return;
        }
        self.push_step(lane, Step::Await(*point));
        let lanes = self.0.len();
        let ours = Arc::make_mut(self[lane].clock.get_or_insert_default());
        ours.resize(lanes, 0);
        for (ours, &theirs) in ours.iter_mut().zip(clock.as_deref().into_iter().flatten()) {
            *ours = theirs.max(*ours);
        }
        ours[point.lane] = point.number.max(ours[point.lane]);
    }

    /// Runs a lane up to `goal`, and the lanes that it waits for as far as needed. Says whether it
    /// got there.
    pub(crate) fn run_to(&mut self, goal: Point, holds: Holds, memory: &mut Memory) -> bool {
        self.run_steps(goal, usize::MAX, holds, memory)
    }

    fn run_steps(&mut self, goal: Point, steps: usize, holds: Holds, memory: &mut Memory) -> bool {
        if self[goal.lane].is_held && holds == Holds::Respect {
            return self.has_reached(goal);
        }
        for taken in 0.. {
            let lane = &mut self[goal.lane];
            let Some(&(next, step)) = lane.steps.front().filter(|step| step.0 <= goal.number)
            else {
                break;
            };
            lane.completed = lane.completed.max(next - 1);
            match step {
                _ if taken == steps => return false,
                Step::Run(work) => memory.run(work),
                Step::Await(point) if self.run_to(point, holds, memory) => {}
                Step::Await(_) => return false,
            }
            self[goal.lane].steps.pop_front();
        }
        let lane = &mut self[goal.lane];
        lane.completed = lane.completed.max(goal.number.min(lane.recorded));
        true
    }

    pub(crate) fn run_all(&mut self, holds: Holds, memory: &mut Memory) {
        for lane in 0..self.0.len() {
            self.run_to(self.end_of(lane, 0), holds, memory);
        }
    }

    /// Runs a random part of a random lane's work. The part grows with the backlog, which
    /// therefore stays short.
    pub(crate) fn run_some(&mut self, rng: &mut fastrand::Rng, memory: &mut Memory) {
        let Some(lane) = rng.choice(0..self.0.len()) else { return };
        let number = rng.u64(self[lane].completed + 1..=self[lane].recorded + 1);
        let steps = rng.usize(..=self[lane].steps.len());
        self.run_steps(Point { lane, number }, steps, Holds::Respect, memory);
    }

    /// Unfinished work that conflicts with `work`, if that is queued on `lane` now, and its stream.
    pub(crate) fn racing_with(&self, lane: usize, work: Work) -> Option<(u64, Work)> {
        let clock = self[lane].clock.as_deref();
        self.0.iter().enumerate().filter(|&(index, _)| index != lane).find_map(|(index, other)| {
            let known = clock.and_then(|clock| clock.get(index)).copied().unwrap_or(0);
            let rival = other.work_after(known).find(|rival| rival.conflicts_with(work))?;
            Some((other.handle, rival))
        })
    }

    /// Unfinished work that touches `span`, and its stream.
    pub(crate) fn touching(&self, span: Span) -> Option<(u64, Work)> {
        let touches = |work: &Work| work.uses().any(|(used, _)| used.overlaps(span));
        self.0.iter().find_map(|lane| Some((lane.handle, lane.work_after(0).find(touches)?)))
    }

    /// Drops all queued work, which will never run.
    pub(crate) fn abandon(&mut self) {
        self.0.iter_mut().for_each(|lane| lane.steps.clear());
    }
}

impl Index<usize> for Timeline {
    type Output = Lane;

    fn index(&self, lane: usize) -> &Lane {
        &self.0[lane]
    }
}

impl IndexMut<usize> for Timeline {
    fn index_mut(&mut self, lane: usize) -> &mut Lane {
        &mut self.0[lane]
    }
}
