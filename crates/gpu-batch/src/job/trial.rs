//! What the job does when the smallest batch fails: telling an oversized item from an outage.
//!
//! An item that fails alone goes on trial. It is blamed only after the sequence *it fails, another
//! succeeds, it fails, another succeeds*. If the other item fails too, nothing fits: the trial is
//! off and the lane waits. So an outage would have to last exactly one call, twice, to drop an item.

use gpu_core::classify::Class;

use super::attempt::Role;
use super::queue::Group;
use super::{Fault, Job};
use crate::{Sizer, Stop};

const FAILURES_TO_BLAME: u32 = 2;
/// However short the patience, this many items are tried before concluding that nothing fits.
pub(super) const LEAST_ROUNDS: u32 = 4;
/// During a trial so many items are read ahead, since oversized ones may come in a row.
pub(super) const CONTROLS_AT_HAND: usize = 16;
/// A control is sought among so many of the waiting items, so that a trial's cost is bounded.
const CANDIDATES: usize = 4096;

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

impl<T, R, E> Job<T, R, E> {
    pub(super) fn smallest_failed(
        &mut self,
        lane: usize,
        sizer: &mut Sizer,
        group: Group<T>,
        fault: Fault<E>,
    ) {
        let (index, is_alone) = (group.indices[0], group.items.len() == 1);
        if fault.class() == Class::SuspectedOom {
            // It may be a bug, so it is not waited out, nor skipped as too large.
            self.lanes[lane].trial = None;
            sizer.item_removed();
            if is_alone {
                self.blame(Stop::StillSuspected { index }, fault);
            } else {
                self.end(Stop::StillSuspected { index }, Some(fault));
            }
        } else if is_alone && self.options.min_size == 1 {
            let trial = self.lanes[lane].trial.get_or_insert_with(|| Trial::new(None, Vec::new()));
            (trial.suspect, trial.unconfirmed) = (Some(group), Some(fault));
        } else {
            self.queue.put_back(group);
            self.lanes[lane].last_fault = Some(fault);
        }
    }

    /// The next call of the lane's trial, which it starts for an item that other lanes refused.
    pub(super) fn next_in_trial(&mut self, lane: usize, sizer: &Sizer) -> Option<(Group<T>, Role)> {
        let state = &mut self.lanes[lane];
        if state.trial.is_none() {
            let at = self.misfits.iter().position(|item| !item.too_large_for.contains(&lane))?;
            let Misfit { item, too_large_for, .. } = self.misfits.remove(at);
            state.trial = Some(Trial::new(Some(item), too_large_for));
        }
        let trial = state.trial.as_mut()?;
        if trial.unconfirmed.is_none() {
            return Some((trial.suspect.take()?, Role::Suspect));
        }
        let length = trial.suspect.as_ref()?.lengths[0];
        let control = self.control(lane, length, sizer.rounds());
        if control.is_none() {
            let state = &mut self.lanes[lane];
            state.last_fault = state.trial.as_mut()?.unconfirmed.take();
            self.abandon_trial(lane);
        }
        control
    }

    /// An item whose success would show that a healthy item of `length` can run now.
    fn control(&mut self, lane: usize, length: usize, rounds: u32) -> Option<(Group<T>, Role)> {
        let (state, waiting) = (&mut self.lanes[lane], self.queue.entries());
        let at = match &state.witness {
            // A shorter item could fit through an outage that the suspect cannot.
            Some(witness)
                if rounds == 0
                    && waiting
                        .front()
                        .is_some_and(|it| it.length >= length.min(witness.lengths[0])) =>
            {
                0
            }
            Some(_) => return Some((state.witness.take()?, Role::Witness)),
            // Nothing has run yet, and oversized items may come in a row: try the likeliest first.
            None if rounds == 0 => {
                (0..waiting.len()).rev().take(CANDIDATES).min_by_key(|&at| waiting[at].length)?
            }
            None => waiting.len().checked_sub(1)? / rounds as usize,
        };
        Some((self.queue.take(at, 1), Role::Control))
    }

    pub(super) fn control_succeeded(&mut self, lane: usize, sizer: &mut Sizer) {
        let state = &mut self.lanes[lane];
        let Some(trial) = &mut state.trial else { return };
        let fault = trial.unconfirmed.take();
        trial.confirmed += 1;
        if let Some(trial) = state.trial.take_if(|trial| trial.confirmed == FAILURES_TO_BLAME)
            && let (Some(item), Some(fault)) = (trial.suspect, fault)
        {
            sizer.item_removed();
            state.last_fault = None;
            let mut too_large_for = trial.too_large_for;
            too_large_for.push(lane);
            self.misfits.push(Misfit { item, fault, too_large_for });
            self.judge_misfits();
        }
    }

    /// Blames each item that every remaining lane has refused.
    pub(super) fn judge_misfits(&mut self) {
        let live: Vec<_> = (0..self.lanes.len()).filter(|&lane| self.is_live(lane)).collect();
        let hopeless = |item: &Misfit<T, E>| live.iter().all(|l| item.too_large_for.contains(l));
        while let Some(at) = self.misfits.iter().position(hopeless) {
            let Misfit { item, fault, .. } = self.misfits.remove(at);
            self.blame(Stop::ItemNeverFits { index: item.indices[0] }, fault);
        }
    }

    pub(super) fn abandon_trial(&mut self, lane: usize) {
        if let Some(suspect) = self.lanes[lane].trial.take().and_then(|trial| trial.suspect) {
            self.queue.put_back(suspect);
        }
    }
}
