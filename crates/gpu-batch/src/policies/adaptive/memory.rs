//! What fits, going by readings of peaks and of free memory.

use std::collections::VecDeque;

use gpu_core::policy::BatchShape;

use super::fit::{self, Formula, Sample};
use super::{HOST_MARGIN, MARGIN};

const SAMPLES: usize = 24;
/// In a batch of fewer items than this, one item is too much to give up for a margin.
const SMALL: usize = 16;
const READINGS: usize = 24;
/// A change in usable memory by more than this factor is a new level, and not noise.
const STEP: f64 = 1.12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Change {
    Rose,
    None,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Memory {
    /// The latest of each rough shape, oldest first.
    samples: Vec<Sample>,
    formulas: Vec<Formula>,
    /// The recent readings at the present level.
    readings: VecDeque<f64>,
    /// What the next call can count on.
    available: Option<f64>,
    fatal: bool,
    has_failed: bool,
    /// The items that must succeed before a rise is believed.
    held_for: usize,
}

impl Memory {
    pub(super) fn observe(&mut self, batch: BatchShape, peak: u64) {
        self.held_for = self.held_for.saturating_sub(batch.size);
        let new = Sample { batch, peak: peak as f64 };
        let rough = |batch: BatchShape| {
            [batch.size, batch.longest].map(|n| n.saturating_pow(2).max(1).ilog2())
        };
        // A smaller batch that took more was paying for something else, such as warming up.
        let outdated = |old: &Sample| {
            old.batch.size <= batch.size
                && old.batch.longest <= batch.longest
                && old.peak > new.peak * STEP
        };
        // With fewer samples than a formula has terms, even a slightly different shape is news.
        let are_scarce = self.samples.len() < fit::TERMS;
        let is_alike = |old| if are_scarce { old == batch } else { rough(old) == rough(batch) };
        self.samples.retain(|old| !is_alike(old.batch) && !outdated(old));
        if self.samples.len() == SAMPLES {
            self.samples.remove(0);
        }
        self.samples.push(new);
        if self.formulas.is_empty() || !self.formulas.iter().all(|formula| formula.expects(&new)) {
            self.formulas = fit::formulas(&self.samples);
        }
    }

    pub(super) fn note_failure(&mut self) {
        self.has_failed = true;
    }

    /// Memory has just fallen under a batch of `items`. What comes and goes may do so again.
    pub(super) fn hold_for(&mut self, items: usize) {
        self.held_for = items;
    }

    /// Takes a reading of the bytes `available`, and whether passing them may be `fatal`.
    pub(super) fn read(&mut self, available: Option<u64>, fatal: bool) -> Change {
        self.fatal = fatal;
        let Some(now) = available.map(|bytes| bytes as f64) else { return Change::None };
        let fixed = self.formulas.iter().map(Formula::fixed).reduce(f64::min).unwrap_or(0.0);
        let is_step = |low: f64, high: f64| high > low && high - fixed > (low - fixed) * STEP;
        let rose = self.readings.iter().any(|&before| is_step(before, now));
        if rose && self.held_for > 0 {
            return Change::None;
        }
        if rose || self.readings.iter().any(|&before| is_step(now, before)) {
            self.readings.clear();
        } else if self.readings.len() == READINGS {
            self.readings.pop_front();
        }
        self.readings.push_back(now);
        let (low, high) = self.readings.iter().fold((now, now), |(l, h), &r| (r.min(l), r.max(h)));
        // The fewer the readings, the further the next one may fall below them all.
        self.available = Some(low - (high - low) / self.readings.len() as f64);
        if rose { Change::Rose } else { Change::None }
    }

    /// How many items of `length` fit, if there are readings to tell.
    pub(super) fn capacity(&self, length: usize) -> Option<usize> {
        let (available, latest) = (self.available?, self.samples.last()?);
        let sizes = |margin| {
            self.formulas.iter().map(move |formula| formula.capacity(length, available, margin))
        };
        let safest = |margin| sizes(margin).reduce(f64::min).map(|size| size as usize);
        let mut size = safest(if self.fatal { HOST_MARGIN } else { MARGIN })?;
        if !self.fatal && size < SMALL {
            size = safest(0.0)?.min(size + 1);
            // Two samples cannot tell a line from a curve, and only a new size brings a third.
            let is_stuck = self.samples.len() == 2
                && self.samples.iter().any(|old| old.batch == BatchShape::new(size, length));
            size += usize::from(is_stuck && sizes(0.0).any(|hope| hope as usize > size));
        }
        // One size cannot tell fixed cost from growth, and the worst case may allow no other.
        let needs_second_size = self.samples.iter().all(|old| old.batch.size == latest.batch.size)
            && length <= latest.batch.longest
            && latest.peak * if self.fatal { 2.0 } else { 1.0 } < available * (1.0 - MARGIN);
        Some(match latest.batch.size {
            _ if !needs_second_size => size,
            only @ 2.. if self.has_failed && size <= only => only / 2,
            only => size.max(only.saturating_mul(2)),
        })
    }
}
