//! How long calls take, and the size past which they get no faster.

use std::collections::BTreeMap;

use gpu_core::policy::{BatchShape, Outcome};

/// Throughput must improve by this factor over a large step for growth to go on.
const LEAST_IMPROVEMENT: f64 = 1.01;
/// A call that makes the pool move this share of its peak is thrashing, if the last one did too.
const THRASHING: f64 = 0.25;
/// Thrashing also stalls other streams, so such a call counts as this much slower than it was.
const THRASHING_PENALTY: f64 = 2.0;
const FIRST_RETRY: u32 = 2;

/// A call's time in seconds, as a straight line in its padded size.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cost {
    pub(super) per_call: f64,
    pub(super) per_unit: f64,
}

impl Cost {
    /// For want of timings: only the number of calls counts.
    pub(super) const EVEN: Self = Self { per_call: 1.0, per_unit: 0.0 };

    pub(super) fn of(&self, padded: f64) -> f64 {
        self.per_call + self.per_unit * padded
    }

    /// The share of a call that a larger batch could save.
    pub(super) fn overhead(&self, padded: f64) -> f64 {
        self.per_call / self.of(padded)
    }
}

/// The recent calls whose padded sizes lie in one octave.
#[derive(Clone, Copy, Debug)]
struct Octave {
    padded: f64,
    seconds: f64,
    largest: f64,
}

impl Octave {
    fn throughput(&self) -> f64 {
        self.padded / self.seconds
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Pace {
    warmed_up: bool,
    octaves: BTreeMap<u32, Octave>,
    evicting_calls: u32,
    /// The padded size that is not worth exceeding.
    ceiling: Option<f64>,
    /// A padded size to time once, in place of the ceiling.
    trial: Option<f64>,
    /// The fastest octave, and the number of calls for which it has been that.
    reign: (u32, u32),
}

impl Pace {
    pub(super) fn observe(&mut self, batch: &BatchShape, outcome: &Outcome) {
        // The first call also pays for loading and compiling.
        if !std::mem::replace(&mut self.warmed_up, true) || outcome.elapsed.is_zero() {
            return;
        }
        let evicting = outcome.evicted as f64 > THRASHING * outcome.peak.unwrap_or(0) as f64;
        self.evicting_calls = if evicting { self.evicting_calls.saturating_add(1) } else { 0 };
        let penalty = if self.evicting_calls > 1 { THRASHING_PENALTY } else { 1.0 };
        let (padded, seconds) = (batch.padded() as f64, outcome.elapsed.as_secs_f64() * penalty);
        let first = Octave { padded, seconds, largest: padded };
        let octave = self.octaves.entry(batch.padded().max(1).ilog2()).or_insert(first);
        // Interruptions only ever add time, so a fast call is believed sooner than a slow one.
        let weight = if first.throughput() > octave.throughput() { 0.75 } else { 0.25 };
        octave.padded += (padded - octave.padded) * weight;
        octave.seconds += (seconds - octave.seconds) * weight;
        octave.largest = octave.largest.max(padded);
        self.review();
    }

    /// Sets the ceiling at the fastest size, and times its neighbours ever more rarely.
    fn review(&mut self) {
        let by_speed = |a: &(&u32, &Octave), b: &(&u32, &Octave)| {
            a.1.throughput().total_cmp(&b.1.throughput())
        };
        let Some((&key, best)) = self.octaves.iter().max_by(by_speed) else { return };
        let at = |ratios: std::ops::Range<f64>| {
            self.octaves
                .values()
                .filter(move |other| ratios.contains(&(other.padded / best.padded)))
        };
        let larger_is_slower = at(1.5..f64::INFINITY).next().is_some();
        let has_levelled = at(0.0..0.3)
            .any(|smaller| smaller.throughput() * LEAST_IMPROVEMENT > best.throughput());
        self.ceiling = (larger_is_slower || has_levelled).then_some(best.largest);

        let calls = if self.reign.0 == key { self.reign.1.saturating_add(1) } else { 1 };
        self.reign = (key, calls);
        let is_due = calls >= FIRST_RETRY && calls.is_power_of_two();
        let half_is_unknown = at(0.3..0.75).next().is_none() || self.evicting_calls > 1;
        self.trial = match self.ceiling {
            _ if !is_due => None,
            _ if calls > FIRST_RETRY && half_is_unknown => Some(best.largest / 2.0),
            Some(ceiling) if calls.ilog2() % 3 == 0 => Some(ceiling / 2.0),
            Some(ceiling) => Some(ceiling * 2.0),
            None => None,
        };
    }

    /// The most items of `length` that are worth running at once.
    pub(super) fn bound(&self, length: usize) -> (usize, &'static str) {
        let items = |padded: f64| (padded / length as f64).ceil() as usize;
        match (self.trial, self.ceiling) {
            (Some(trial), _) => (items(trial), "timing another size"),
            (None, Some(ceiling)) => (items(ceiling), "larger batches are no faster"),
            (None, None) => (usize::MAX, ""),
        }
    }

    /// The line through the timings with the least relative error, once two sizes are timed.
    pub(super) fn cost(&self) -> Option<Cost> {
        let ceiling = self.ceiling.unwrap_or(f64::INFINITY);
        let timed = || self.octaves.values().filter(|octave| octave.padded <= ceiling);
        timed().nth(1)?;
        let mean = |value: &dyn Fn(&Octave) -> f64| {
            let weighted = timed().map(|octave| (value(octave), octave.seconds.powi(-2)));
            let (sum, weight) = weighted.fold((0.0, 0.0), |(s, t), (v, w)| (s + v * w, t + w));
            sum / weight
        };
        let (padded, seconds) = (mean(&|octave| octave.padded), mean(&|octave| octave.seconds));
        let covariance = mean(&|octave| (octave.padded - padded) * (octave.seconds - seconds));
        let per_unit = (covariance / mean(&|octave| (octave.padded - padded).powi(2))).max(0.0);
        Some(Cost { per_call: (seconds - per_unit * padded).max(seconds * 1e-3), per_unit })
    }
}
