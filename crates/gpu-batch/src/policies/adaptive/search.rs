//! The search for the limit by outcomes: grow, bisect while it pays, back off, and try again later.

use std::mem;

use gpu_core::policy::BatchShape;

use super::bracket::{Bracket, Sizes};
use super::timings::Cost;

pub(super) const FASTEST_GROWTH: f64 = 8.0;
/// A stride that may overshoot takes no more than this share of the items left.
const LONGEST_STRIDE: f64 = 1.0 / 80.0;
/// The first step back from a size that used to work. Most such failures are noise.
const NUDGE: f64 = 0.95;
/// How far past a size that failed to look, to see whether the limit has risen.
const REACH: f64 = 1.15;
/// Whatever took memory is expected to keep it for at least this many calls.
const SHORTEST_STAY: f64 = 48.0;
/// Equal batches that have worked this many times running, with no noise, do not fail by chance.
const PROVEN: u64 = 16;
/// A probe must promise to save this share of the time, and this many times what it may cost.
const LEAST_GAIN: f64 = 0.004;
const LEAST_RETURN: f64 = 1.5;
/// After this many failures, a probe must promise twice the gain.
const DISCOURAGEMENT: f64 = 8.0;

/// What decides whether a probe is worth its risk.
pub(super) struct Prospects {
    pub(super) cost: Option<Cost>,
    pub(super) remaining: Option<usize>,
}

#[derive(Clone, Debug, Default)]
struct Knowledge {
    bracket: Bracket,
    /// The bracket from before the limit fell.
    former: Option<Bracket>,
    /// The bracket from before the last call, if that failed at a size which should have fitted.
    doubted: Option<Bracket>,
    /// Whether a failure may be fatal, so that none is risked.
    wary: bool,
    /// Successes and failures since the limit last moved.
    settled_for: u64,
    failures: u64,
    /// Successes since the last failure.
    calm_for: u64,
    /// The size of the last failure, and how many before it in a row had that size too.
    last_failed: (usize, u32),
}

impl Knowledge {
    /// Starts afresh because the limit has moved, and returns the old bracket.
    fn restart(&mut self) -> Bracket {
        (self.settled_for, self.failures) = (0, 0);
        mem::take(&mut self.bracket)
    }
}

/// A failed batch whose items have not all succeeded yet. One of them may be the cause.
#[derive(Clone, Debug)]
struct Episode {
    items: usize,
    failures: u32,
    /// How many times the limit seemed to fall. Again and again, it is one item and not the limit.
    falls: u32,
    before: Knowledge,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Search {
    known: Knowledge,
    episode: Option<Episode>,
}

impl Search {
    pub(super) fn succeeded(&mut self, batch: BatchShape) {
        let known = &mut self.known;
        known.settled_for += 1;
        known.calm_for += 1;
        known.doubted = None;
        let is_back =
            |former: &mut Bracket| former.sizes(batch.longest).fits < (batch.size + 1) as f64;
        if let Some(former) = known.former.take_if(is_back) {
            known.bracket = former;
        }
        known.bracket.add_success(batch);
        if known.bracket.is_contradictory() {
            known.restart();
            known.bracket.add_success(batch);
        }
        if let Some(episode) = &mut self.episode {
            episode.items = episode.items.saturating_sub(batch.size);
        }
        self.episode.take_if(|episode| episode.items == 0);
    }

    pub(super) fn failed(&mut self, batch: BatchShape, may_be_fatal: bool) {
        let known = &mut self.known;
        let episode = self.episode.get_or_insert_with(|| Episode {
            items: batch.size,
            failures: 0,
            falls: 0,
            before: known.clone(),
        });
        // Until the limit seems to fall, an earlier failure may have been a plain overshoot.
        episode.items = if episode.falls == 0 { batch.size } else { episode.items.min(batch.size) };
        episode.failures += 1;
        let fits = |bracket: &Bracket| bracket.sizes(batch.longest).fits;
        let (before, doubted) = (known.bracket.clone(), known.doubted.take());
        let is_surprise = batch.size as f64 <= fits(&before);
        let was_proven = known.calm_for >= PROVEN && !before.is_noisy() && batch.longest == 1;
        let may_be_noise = doubted.is_none() && episode.falls == 0 && !may_be_fatal && !was_proven;
        known.bracket.add_failure(batch);
        if known.bracket.is_contradictory() || (is_surprise && !may_be_noise) {
            let before = doubted.unwrap_or(before);
            let higher = known.former.take().filter(|former| fits(former) > fits(&before));
            known.former = higher.or(Some(before));
            known.restart();
            known.bracket.add_failure(batch);
            episode.falls += 1;
        } else if is_surprise {
            known.doubted = Some(before);
        }
        known.failures += 1;
        known.calm_for = 0;
        let (size, repeats) = known.last_failed;
        known.last_failed = (batch.size, if size == batch.size { repeats + 1 } else { 0 });
        known.wary = may_be_fatal;
    }

    /// The readings show more memory, so earlier failures no longer count.
    pub(super) fn limit_rose(&mut self) {
        if self.episode.is_none() {
            self.known.bracket.forget_failures();
        }
    }

    pub(super) fn item_removed(&mut self) {
        if let Some(episode) = self.episode.take() {
            self.known = episode.before;
        }
    }

    /// The most items of `length` to try, or `None` before any call.
    pub(super) fn bound(
        &self,
        length: usize,
        prospects: &Prospects,
    ) -> Option<(usize, &'static str)> {
        let sizes = self.known.bracket.sizes(length);
        let (size, reason) = match &self.episode {
            _ if sizes.fits == 0.0 && sizes.fails.is_infinite() => return None,
            _ if self.known.doubted.is_some() => {
                (sizes.may_fail * NUDGE, "a size that worked has failed")
            }
            Some(Episode { items, falls: 3.., .. }) => {
                ((*items as f64).min(sizes.may_fail) / 2.0, "closing in on an item that fails")
            }
            _ if sizes.fits == 0.0 => (sizes.may_fail / 2.0, "backing off"),
            Some(Episode { falls: 1.., .. } | Episode { failures: 3.., .. }) => {
                (sizes.fits, "finishing a batch that failed")
            }
            _ if sizes.fails.is_infinite() => self.grow(sizes.fits, length, prospects),
            _ if self.known.wary => (sizes.fits, "host memory ran out above this"),
            _ => self.probe(sizes, length, prospects).unwrap_or((sizes.fits, "known to fit")),
        };
        Some((size as usize, reason))
    }

    fn grow(&self, fits: f64, length: usize, prospects: &Prospects) -> (f64, &'static str) {
        if let Some(former) = self.former_size(length).filter(|&former| former > fits) {
            return (former, "growing back");
        }
        // Long strides save calls, but an overshoot wastes work in proportion. That is little
        // while the work is small beside the job, or beside the cost of a call.
        let by_job = prospects.remaining.map_or(4.0 * fits, |items| items as f64 * LONGEST_STRIDE);
        let by_call = prospects.cost.map_or(0.0, |cost| 2.0 * cost.break_even() / length as f64);
        (by_job.max(by_call).clamp(2.0 * fits, FASTEST_GROWTH * fits).max(1.0), "growing")
    }

    fn former_size(&self, length: usize) -> Option<f64> {
        Some(self.known.former.as_ref()?.sizes(length).fits)
    }

    /// A size above what is known to fit, if one is worth trying now.
    fn probe(
        &self,
        sizes: Sizes,
        length: usize,
        prospects: &Prospects,
    ) -> Option<(f64, &'static str)> {
        let fits = sizes.fits.floor().max(1.0);
        let calls_left = match prospects.remaining {
            Some(items) => items as f64 / fits,
            None => 100.0 + self.known.settled_for as f64,
        };
        let stakes =
            Stakes { cost: prospects.cost.unwrap_or(Cost::EVEN), fits, length, calls_left };
        let beyond = self.beyond(sizes, &stakes);
        beyond.map(|size| (size, "seeing whether the limit has risen")).or_else(|| {
            Some((self.between(sizes, &stakes)?, "between a size that fits and one that failed"))
        })
    }

    fn between(&self, sizes: Sizes, stakes: &Stakes) -> Option<f64> {
        let Knowledge { calm_for, failures, last_failed: (failed, repeats), .. } = self.known;
        let (fits, fails) = (stakes.fits, sizes.fails.ceil());
        let middle =
            if fails > 3.0 * fits { (fits * fails).sqrt() } else { (fits + fails) / 2.0 }.floor();
        // Each slightly shorter item gives new hope for a size that has just failed.
        let is_too_soon = middle as usize == failed && calm_for < 2 << repeats.min(4);
        // Under noise a success proves nothing, unless it rules out a curve.
        let is_futile = self.known.bracket.is_noisy() && middle <= sizes.may_fail;
        // Failures fade, since a long job whose lengths drift must go on learning.
        let setbacks = failures as f64 / (1.0 + calm_for as f64 / 32.0);
        let caution = 1.0 + (setbacks / DISCOURAGEMENT).powi(2);
        let pays = stakes.saving(middle) > stakes.least_saving() * caution
            && stakes.calls_left * stakes.saving(middle) > LEAST_RETURN * stakes.waste(middle);
        (pays && !is_too_soon && !is_futile).then_some(middle)
    }

    fn beyond(&self, sizes: Sizes, stakes: &Stakes) -> Option<f64> {
        let (settled, calm) = (self.known.settled_for as f64, self.known.calm_for as f64);
        let beyond = (sizes.fails.ceil() * REACH).ceil();
        let waste = stakes.waste(beyond);
        let former = self.former_size(stakes.length).filter(|&former| former > beyond);
        let (hope, interval) = match former {
            // This interval balances the probes' cost against that of noticing late.
            Some(former) => {
                let balanced = 2.0 * settled.max(SHORTEST_STAY) * waste / stakes.saving(former);
                (former, balanced.sqrt().max((settled - calm) / 4.0))
            }
            None => (2.0 * stakes.fits, 32f64.max(0.7 * settled)),
        };
        let saving = stakes.saving(hope);
        let pays = saving > stakes.least_saving() && stakes.calls_left * saving > 4.0 * waste;
        (pays && calm >= interval.max(4.0)).then_some(beyond)
    }
}

/// What there is to win or lose, in seconds, by trying more items of one length than `fits`.
struct Stakes {
    cost: Cost,
    fits: f64,
    length: usize,
    calls_left: f64,
}

impl Stakes {
    /// What each call would save at `size`.
    fn saving(&self, size: f64) -> f64 {
        self.cost.per_call * (1.0 - self.fits / size)
    }

    fn least_saving(&self) -> f64 {
        LEAST_GAIN * self.cost.of(self.fits * self.length as f64)
    }

    /// What failing at `size` would waste.
    fn waste(&self, size: f64) -> f64 {
        self.cost.of(size * self.length as f64 / 2.0)
    }
}
