//! What the job does when the smallest batch fails: telling an oversized item from an outage.
//!
//! An item that fails alone goes on trial. It is blamed only after the sequence *it fails, another
//! succeeds, it fails, another succeeds*. If the other item fails too, nothing fits: the trial is
//! off and the lane waits. So an outage would have to last exactly one call, twice, to drop an item.

use std::time::Duration;

use gpu_core::classify::Class;
use gpu_core::policy::Headroom;

use super::queue::Group;
use super::{Attempt, Fault, Job, Next, Role};
use crate::{Skipped, Stop};

const FAILURES_TO_BLAME: u32 = 2;
/// However short the patience, this many items are tried before concluding that nothing fits.
const LEAST_ROUNDS: u32 = 4;
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(60);
const PATIENCE_WHEN_UNCONTESTED: Duration = Duration::from_secs(1);

/// The test of one item on one lane.
pub(super) struct Trial<T, E> {
    /// Absent while it runs.
    pub(super) suspect: Option<Group<T>>,
    /// Its latest failure, until a control has succeeded after it.
    unconfirmed: Option<Fault<E>>,
    confirmed: u32,
    too_large_for: Vec<usize>,
}

impl<T, E> Trial<T, E> {
    fn new(suspect: Option<Group<T>>, too_large_for: Vec<usize>) -> Self {
        Self { suspect, unconfirmed: None, confirmed: 0, too_large_for }
    }
}

/// An item that was blamed on some lanes, and may still fit on another.
pub(super) struct Misfit<T, E> {
    item: Group<T>,
    fault: Fault<E>,
    too_large_for: Vec<usize>,
}

/// A lane's waiting since it last made progress.
#[derive(Default)]
pub(super) struct Outage {
    /// A pause that is due before the next call.
    pub(super) pause: Option<Duration>,
    rounds: u32,
    waited: Duration,
}

impl<T, R, E> Job<T, R, E> {
    pub(super) fn smallest_failed(&mut self, attempt: Attempt<T>, fault: Fault<E>) {
        let (lane, index) = (attempt.lane, attempt.group.indices[0]);
        if fault.class() == Class::SuspectedOom {
            // It may be a bug, so it is neither waited out nor skipped.
            self.end(Stop::StillSuspected { index }, Some(fault));
        } else if self.options.min_size > 1 {
            self.put_back(attempt);
            self.nothing_fits(lane, fault);
        } else {
            let trial = self.lanes[lane].trial.get_or_insert_with(|| Trial::new(None, Vec::new()));
            trial.suspect = Some(attempt.group);
            trial.unconfirmed = Some(fault);
        }
    }

    /// The next call of the lane's trial, which it starts for an item that other lanes refused.
    pub(super) fn next_in_trial(&mut self, lane: usize) -> Option<(Group<T>, Role)> {
        let state = &mut self.lanes[lane];
        if state.trial.is_none() && state.outage.pause.is_none() {
            let at = self.misfits.iter().position(|item| !item.too_large_for.contains(&lane))?;
            let Misfit { item, too_large_for, .. } = self.misfits.remove(at);
            state.trial = Some(Trial::new(Some(item), too_large_for));
        }
        let trial = state.trial.as_mut()?;
        if trial.unconfirmed.is_none() {
            return Some((trial.suspect.take()?, Role::Suspect));
        }
        let length = trial.suspect.as_ref()?.lengths[0];
        let control = self.control(lane, length);
        if control.is_none() {
            let fault = self.lanes[lane].trial.as_mut()?.unconfirmed.take()?;
            self.nothing_fits(lane, fault);
        }
        control
    }

    /// An item whose success would show that a healthy item of `length` can run now.
    fn control(&mut self, lane: usize, length: usize) -> Option<(Group<T>, Role)> {
        let (state, waiting) = (&mut self.lanes[lane], self.queue.lengths());
        let rounds = state.outage.rounds;
        let at = match &state.witness {
            // A shorter item could fit through an outage that the suspect cannot.
            Some(witness)
                if rounds == 0 && waiting.front() >= Some(&length.min(witness.lengths[0])) =>
            {
                0
            }
            Some(_) => return Some((state.witness.take()?, Role::Repeat)),
            // Nothing has run yet, and oversized items may come in a row: try the likeliest first.
            None if rounds == 0 => (0..waiting.len()).rev().min_by_key(|&at| waiting[at])?,
            None => waiting.len().checked_sub(1)? / rounds as usize,
        };
        Some((self.queue.take(at, 1), Role::Control))
    }

    pub(super) fn control_succeeded(&mut self, lane: usize) {
        let state = &mut self.lanes[lane];
        let Some(trial) = &mut state.trial else { return };
        let fault = trial.unconfirmed.take();
        trial.confirmed += 1;
        if let Some(trial) = state.trial.take_if(|trial| trial.confirmed == FAILURES_TO_BLAME)
            && let (Some(item), Some(fault)) = (trial.suspect, fault)
        {
            state.policy.item_removed();
            (state.streak, state.outage) = Default::default();
            let mut too_large_for = trial.too_large_for;
            too_large_for.push(lane);
            self.misfits.push(Misfit { item, fault, too_large_for });
            self.judge_misfits();
        }
    }

    /// Skips, or stops at, each item that every remaining lane has refused.
    pub(super) fn judge_misfits(&mut self) {
        let live: Vec<_> = (0..self.lanes.len()).filter(|&lane| self.is_live(lane)).collect();
        let hopeless = |item: &Misfit<T, E>| live.iter().all(|l| item.too_large_for.contains(l));
        while let Some(at) = self.misfits.iter().position(hopeless) {
            let Misfit { item, fault, .. } = self.misfits.remove(at);
            let (index, skipped) = (item.indices[0], &mut self.report.skipped);
            if skipped.len() >= self.options.max_skipped {
                return self.end(Stop::ItemNeverFits { index }, Some(fault));
            }
            tracing::warn!(index, ?fault, "skipping an item that does not fit even alone");
            let at = skipped.partition_point(|earlier| earlier.index < index);
            skipped.insert(at, Skipped { index, verdict: fault.verdict });
            self.results.settle(index, None);
        }
    }

    pub(super) fn abandon_trial(&mut self, lane: usize) {
        if let Some(suspect) = self.lanes[lane].trial.take().and_then(|trial| trial.suspect) {
            self.queue.put_back(suspect);
        }
    }

    pub(super) fn nothing_fits(&mut self, lane: usize, fault: Fault<E>) {
        self.abandon_trial(lane);
        let state = &mut self.lanes[lane];
        state.last_fault = Some(fault);
        state.outage.pause = Some(state.outage.waited.clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
    }

    /// Has the lane wait, unless it has waited long enough.
    pub(super) fn wait(
        &mut self,
        lane: usize,
        pause: Duration,
        room: Option<Headroom>,
        reason: &str,
    ) -> Next<T> {
        let state = &mut self.lanes[lane];
        let patience = match (state.last_fault.as_ref().map(Fault::class), self.options.patience) {
            (Some(Class::TooLarge), _) => Duration::ZERO,
            (_, Some(patience)) => patience,
            _ if room.is_some_and(|room| room.uncontested) => PATIENCE_WHEN_UNCONTESTED,
            _ => PATIENCE,
        };
        let Outage { rounds, waited, .. } = &mut state.outage;
        *rounds = rounds.saturating_add(1);
        if *waited >= patience && *rounds >= LEAST_ROUNDS {
            let (stop, fault) = (Stop::NothingFits { waited: *waited }, state.last_fault.take());
            self.retire(lane, stop, fault);
            return Next::Idle;
        }
        let pause = pause.max(SHORTEST_PAUSE).min(patience.saturating_sub(*waited));
        *waited += pause;
        tracing::info!(lane, ?pause, reason, "waiting for memory");
        Next::Wait(pause)
    }
}
