//! The size past which batches get no faster, and the trials that find it and keep checking it.

use gpu_core::policy::{BatchShape, Outcome};

use super::timings::{Band, Cost, Timing, Timings};

/// Growth goes on while doubling raises the speed by this factor.
const LEAST_IMPROVEMENT: f64 = 1.003;
/// Speeds that differ by less than this factor do not show that one size is slower.
const SLOWER: f64 = 1.03;
/// The fastest size is not sought more finely than this, nor with more trials in a row.
const FINEST_STEP: f64 = 1.2;
const MOST_REFINEMENTS: u32 = 7;
/// The odds given to a size being fast after all when it was slow once, and to one in a gap.
const ODDS_OF_A_FLUKE: f64 = 0.08;
const ODDS_IN_A_GAP: f64 = 0.4;
/// Later trials come after at least this many calls, and waste at most this share of the time.
const FIRST_RETRY: u64 = 16;
const RETRY_SHARE: f64 = 0.01;
/// A call that makes the pool move this share of its peak is thrashing, if the last one did too.
const THRASHING: f64 = 0.25;
/// Thrashing also stalls other streams, so such a call counts as this much slower than it was.
const THRASHING_PENALTY: f64 = 2.0;

/// The time for which one band has been the fastest.
#[derive(Clone, Copy, Debug, Default)]
struct Reign {
    key: u32,
    calls: u64,
    refinements: u32,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Pace {
    timings: Timings,
    was_evicting: bool,
    calls: u64,
    reign: Reign,
    calls_since_trial: u64,
    cost: Option<Cost>,
    /// The padded size that the next batch should not exceed, and why.
    bound: Option<(f64, &'static str)>,
}

/// The fastest band, between the others.
struct Standings<'a> {
    smaller: &'a [Band],
    best: &'a Band,
    larger: &'a [Band],
}

impl<'a> Standings<'a> {
    /// Of bands that are as fast as makes no difference, the smallest is the best.
    fn of(bands: &'a [Band]) -> Option<Self> {
        let top = bands.iter().map(|band| band.speed).reduce(f64::max)?;
        let at = bands.iter().position(|band| band.speed * LEAST_IMPROVEMENT >= top)?;
        Some(Self { smaller: &bands[..at], best: &bands[at], larger: &bands[at + 1..] })
    }

    fn slower(&self) -> Option<&'a Band> {
        self.larger.iter().find(|band| band.speed * SLOWER < self.best.speed)
    }

    fn has_levelled(&self) -> bool {
        self.larger.last().is_some_and(|band| band.timing.padded > 1.9 * self.best.timing.padded)
    }

    /// How many calls at the best size one call in `band` wastes.
    fn waste(&self, band: &Band) -> f64 {
        (band.timing.seconds - band.timing.padded / self.best.speed) / self.best.timing.seconds
    }

    /// Whether the slowdown may begin below the best size.
    fn may_have_overshot(&self, has_settled: bool) -> bool {
        let Timing { padded, seconds } = self.best.timing;
        match Cost::through(self.smaller.iter().map(|band| band.timing)) {
            // The oldest timing may be a cold one, which tilts the line and errs towards a trial.
            Some(cost) => seconds > cost.of(padded) * SLOWER,
            None => has_settled || self.slower().is_some(),
        }
    }
}

impl Pace {
    /// Takes the time of a call that succeeded, which left `remaining` items.
    pub(super) fn observe(
        &mut self,
        batch: &BatchShape,
        outcome: &Outcome,
        remaining: Option<usize>,
    ) {
        if outcome.elapsed.is_zero() {
            return;
        }
        let evicting = outcome.evicted as f64 > THRASHING * outcome.peak.unwrap_or(0) as f64;
        let thrashing = std::mem::replace(&mut self.was_evicting, evicting) && evicting;
        let seconds =
            outcome.elapsed.as_secs_f64() * if thrashing { THRASHING_PENALTY } else { 1.0 };
        self.timings.add(Timing { padded: batch.padded().max(1) as f64, seconds });
        self.calls += 1;
        self.review(batch.longest as f64, remaining);
    }

    fn review(&mut self, length: f64, remaining: Option<usize>) {
        let Some(standings) = Standings::of(self.timings.bands()) else { return };
        let (best, slower) = (standings.best, standings.slower());
        let is_capped = slower.is_some() || standings.has_levelled();
        let uncapped = if is_capped { 0 } else { standings.larger.len() };
        self.cost = self.timings.cost(standings.smaller.len() + 1 + uncapped);
        if self.reign.key != best.key {
            self.reign = Reign { key: best.key, ..Reign::default() };
        }
        self.reign.calls += 1;
        self.calls_since_trial += 1;

        let padded = best.timing.padded;
        let calls_left =
            remaining.map_or(100.0 + self.calls as f64, |items| items as f64 * length / padded);
        let waste = slower.map_or(0.0, |band| standings.waste(band));
        let retry_after = (waste / RETRY_SHARE) as u64;
        let is_due =
            self.calls_since_trial >= retry_after.max(FIRST_RETRY.max(self.reign.calls / 2));
        self.bound = if let Some(trial) = self.refinement(&standings, length, calls_left) {
            self.reign.refinements += 1;
            self.calls_since_trial = 0;
            Some(trial)
        } else if is_capped && is_due && calls_left > retry_after as f64 / 4.0 {
            self.calls_since_trial = 0;
            let larger = slower.map_or(0.0, |band| band.timing.padded).max(2.0 * padded);
            Some((larger, "seeing whether larger batches are faster now"))
        } else {
            is_capped.then_some((padded, "larger batches are no faster"))
        };
    }

    /// A size near the best that is worth timing now.
    fn refinement(
        &self,
        standings: &Standings,
        length: f64,
        calls_left: f64,
    ) -> Option<(f64, &'static str)> {
        if self.reign.refinements >= MOST_REFINEMENTS {
            return None;
        }
        let Timing { padded, seconds } = standings.best.timing;
        // The calls saved by running the rest at `size`, if only the cost of a call changes.
        let overhead = self.cost.map_or(0.5, |cost| cost.per_call / seconds);
        let gain = |size: f64| calls_left * overhead * (1.0 - padded / size);
        let middle = |other: f64| {
            let size = ((other * padded).sqrt() / length).round() * length;
            // A trial in the best band would displace the timing that it is compared with.
            let is_apart = ![padded, other].map(Band::key_of).contains(&Band::key_of(size));
            (is_apart && other.max(padded) > FINEST_STEP * other.min(padded)).then_some(size)
        };
        let slower = standings.slower();
        // A new size often pays once for compiling or for fresh memory.
        if let Some(band) = slower.filter(|band| band.calls == 1)
            && gain(band.timing.padded) * ODDS_OF_A_FLUKE > standings.waste(band)
        {
            return Some((band.timing.padded, "timing a slow size again"));
        }
        let below = standings.smaller.last().map_or(padded / 4.0, |band| band.timing.padded);
        let may_have_overshot = standings.may_have_overshot(self.reign.calls >= FIRST_RETRY);
        let down = middle(below).filter(|&size| size >= 1.0 && may_have_overshot);
        let up = || {
            let (next, waste) = (standings.larger.first()?, standings.waste(slower?));
            middle(next.timing.padded).filter(|&size| gain(size) * ODDS_IN_A_GAP > waste / 4.0)
        };
        Some((down.or_else(up)?, "looking for the fastest size"))
    }

    /// The most items of `length` that are worth running at once.
    pub(super) fn bound(&self, length: usize) -> Option<(usize, &'static str)> {
        self.bound.map(|(padded, reason)| ((padded / length as f64).round() as usize, reason))
    }

    /// How time depends on size up to the fastest, once two sizes are timed.
    pub(super) fn cost(&self) -> Option<Cost> {
        self.cost
    }
}
