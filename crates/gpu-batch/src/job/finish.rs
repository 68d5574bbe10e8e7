//! What the job makes of a call that has come back.

use gpu_core::classify::Class;
use gpu_core::policy::{Death, Outcome};

use super::attempt::Role;
use super::{Attempt, Fault, Job, Settled};
use crate::{OnError, Remedy, Sizer, Skipped, Stop};

impl<T, R, E> Job<T, R, E> {
    /// Takes an attempt back once its device work has completed or failed. Returns whether the
    /// driver should now release cached memory, which is so only where memory ran out.
    #[must_use = "cached memory should be released before a retry"]
    pub fn finish(&mut self, attempt: Attempt<T>, sizer: &mut Sizer, call: Settled<R, E>) -> bool {
        match call.results {
            Ok(results) => {
                self.succeeded(attempt, sizer, results, &call.outcome);
                false
            }
            Err(fault) => self.failed(attempt, sizer, fault, &call.outcome),
        }
    }

    /// Tells the sizer of a routine attempt whose work is queued but not complete, so that the
    /// next batch is the same whether or not the driver waits for this one first.
    pub fn launched(&mut self, attempt: &mut Attempt<T>, sizer: &mut Sizer, outcome: &Outcome) {
        sizer.record(&attempt.group.shape(), outcome);
        attempt.is_recorded = true;
    }

    /// Takes an attempt back as if it had never run.
    pub fn put_back(&mut self, attempt: Attempt<T>) {
        let state = &mut self.lanes[attempt.lane];
        match (attempt.role, &mut state.trial) {
            (Role::Witness, _) => state.witness = Some(attempt.group),
            (Role::Suspect, Some(trial)) => trial.suspect = Some(attempt.group),
            (role, _) => {
                self.abandon_hunt(attempt.lane);
                if role == Role::Replay {
                    self.replay.push_front((attempt.indices()[0], attempt.items().len()));
                }
                self.queue.put_back(attempt.group);
            }
        }
    }

    fn succeeded(&mut self, attempt: Attempt<T>, sizer: &mut Sizer, results: Vec<R>, at: &Outcome) {
        let Attempt { group, lane, role, is_recorded, .. } = attempt;
        let shape = group.shape();
        if results.len() != shape.size {
            return self.end(Stop::WrongCount { items: shape.size, results: results.len() }, None);
        }
        self.report.batches += 1;
        self.report.peak = self.report.peak.max(at.peak.or(at.host_peak));
        let state = &mut self.lanes[lane];
        if role != Role::Witness {
            for (&index, result) in group.indices.iter().zip(results) {
                self.results.settle(index, Some(Ok(result)));
            }
            self.report.done += shape.size;
            self.report.cuts.extend(self.options.record.then_some((group.indices[0], shape.size)));
            state.last_fault = None;
        }
        if state.witness.as_ref().is_none_or(|witness| witness.lengths[0] <= shape.longest) {
            state.witness = Some(group.into_longest());
        }
        match role {
            Role::Batch if is_recorded => {}
            Role::Batch | Role::Replay => _ = sizer.record(&shape, at),
            Role::Half => self.half_succeeded(lane, sizer),
            Role::Suspect => {
                state.trial = None;
                sizer.progressed();
            }
            Role::Control => {
                sizer.progressed();
                self.control_succeeded(lane, sizer);
            }
            Role::Witness => self.control_succeeded(lane, sizer),
        }
    }

    fn failed(
        &mut self,
        attempt: Attempt<T>,
        sizer: &mut Sizer,
        fault: Fault<E>,
        at: &Outcome,
    ) -> bool {
        let (class, lane, shape) = (fault.class(), attempt.lane, attempt.group.shape());
        tracing::info!(lane, size = shape.size, %class, fault.verdict.evidence, "batch failed");
        self.report.failures += 1;
        let outcome = at.with_verdict(&fault.verdict);
        let remedy = match attempt.role {
            Role::Batch => sizer.record(&shape, &outcome),
            _ => sizer.record_aside(&shape, &outcome),
        };
        let remedy = remedy.unwrap_or(Remedy::None);
        let ran_out = matches!(remedy, Remedy::Shrink | Remedy::Smallest);
        let is_control = matches!(attempt.role, Role::Control | Role::Witness);
        let may_be_item = outcome.death != Some(Death::WhileStarting);
        match remedy {
            _ if ran_out && attempt.role == Role::Replay => {
                self.end(Stop::GaveUp { reason: "a recorded batch does not fit" }, Some(fault));
            }
            Remedy::Smallest if !is_control => {
                self.abandon_hunt(lane);
                self.smallest_failed(lane, sizer, attempt.group, fault);
            }
            Remedy::Shrink | Remedy::Smallest => {
                self.put_back(attempt);
                self.abandon_trial(lane);
                self.lanes[lane].last_fault = Some(fault);
            }
            Remedy::Repeat => {
                tracing::warn!(?fault, "restarting the worker");
                self.put_back(attempt);
            }
            Remedy::GiveUp
                if may_be_item && shape.size == 1 && self.options.on_error == OnError::Skip =>
            {
                sizer.item_removed();
                self.item_raised(attempt, fault);
            }
            Remedy::GiveUp => {
                let reason = "restarting the worker brought no progress";
                self.end(Stop::GaveUp { reason }, Some(fault));
            }
            Remedy::None if may_be_item && class == Class::Other => {
                self.item_raised(attempt, fault)
            }
            Remedy::None => {
                self.put_back(attempt);
                match class {
                    Class::DeviceLost => self.retire(lane, Stop::Failed, Some(fault)),
                    _ => self.end(Stop::Failed, Some(fault)),
                }
            }
        }
        ran_out
    }

    fn item_raised(&mut self, attempt: Attempt<T>, fault: Fault<E>) {
        match attempt.role {
            Role::Witness => return self.end(Stop::Failed, Some(fault)),
            Role::Suspect => self.lanes[attempt.lane].trial = None,
            _ => {}
        }
        self.raised(attempt.lane, attempt.group, fault);
    }

    /// Skips the item that `stop` names, or has the job end at it.
    pub(super) fn blame(&mut self, stop: Stop, fault: Fault<E>) {
        let Some(index) = stop.item() else { return self.end(stop, Some(fault)) };
        let may_skip =
            matches!(stop, Stop::ItemNeverFits { .. }) || self.options.on_error == OnError::Skip;
        let skipped = &mut self.report.skipped;
        if may_skip && skipped.len() < self.options.max_skipped {
            tracing::warn!(%stop, ?fault, "skipping an item");
            let at = skipped.partition_point(|earlier| earlier.index < index);
            skipped.insert(at, Skipped { index, verdict: fault.verdict().clone() });
            self.results.settle(index, Some(Err(fault)));
        } else if self.ending.as_ref().is_none_or(|(earlier, _)| earlier.item() > Some(index)) {
            self.queue.retain(|entry| entry.index < index);
            self.replay.clear();
            self.ending = Some((stop, Some(fault)));
        }
    }

    /// Takes a lane out of the job, which ends if it was the last.
    pub(super) fn retire(&mut self, lane: usize, stop: Stop, fault: Option<Fault<E>>) {
        if self.report.lost.len() + 1 == self.lanes.len() {
            return self.end(stop, fault);
        }
        tracing::warn!(lane, %stop, ?fault, "the other devices take over");
        self.report.lost.push(lane);
        self.abandon_trial(lane);
        self.abandon_hunt(lane);
        self.judge_misfits();
    }

    pub(super) fn end(&mut self, stop: Stop, fault: Option<Fault<E>>) {
        if !self.has_ended() {
            self.ending = Some((stop, fault));
        }
    }
}
