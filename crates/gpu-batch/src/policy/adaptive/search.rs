//! The search for the limit by outcomes: grow, bisect while it pays, back off, and try again later.

use gpu_core::policy::BatchShape;

use super::bracket::{Bracket, Sizes};
use super::pace::Cost;

pub(super) const FASTEST_GROWTH: f64 = 8.0;
/// The first step back from a size that used to work. Most such failures are noise.
const NUDGE: f64 = 0.95;
/// How far past a size that failed to look, to see whether the limit has risen.
const REACH: f64 = 1.15;
/// A probe must promise to save this share of the time, and this many times what it may cost.
const LEAST_GAIN: f64 = 0.004;
const LEAST_RETURN: f64 = 1.5;

/// What decides whether a probe is worth its risk.
pub(super) struct Prospects {
    pub(super) cost: Option<Cost>,
    pub(super) remaining: Option<usize>,
    /// Whether readings will stop growth before it fails.
    pub(super) guided: bool,
}

#[derive(Clone, Debug, Default)]
struct Knowledge {
    bracket: Bracket,
    /// The bracket from before the limit fell.
    former: Option<Bracket>,
    /// Whether a failure may be fatal, so that none is risked.
    wary: bool,
    /// Successes since the limit last moved, and since the last failure.
    settled_for: u64,
    calm_for: u64,
}

/// A failed batch whose items have not all succeeded yet. One of them may be the cause.
#[derive(Clone, Debug)]
struct Episode {
    items: usize,
    /// How many times the size had to fall below all that was known to fit.
    retreats: u32,
    /// How many of those came straight after a success, as when closing in on one item.
    relapses: u32,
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
        if known.bracket.add(batch, true).is_some() {
            known.settled_for = 0;
        }
        let is_back =
            |former: &mut Bracket| former.sizes(batch.longest).fits < (batch.size + 1) as f64;
        if let Some(former) = known.former.take_if(is_back) {
            known.bracket = former;
            known.bracket.add(batch, true);
        }
        if let Some(episode) = &mut self.episode {
            episode.items = episode.items.saturating_sub(batch.size);
            if episode.retreats == 1 {
                episode.retreats = 0;
            }
        }
        self.episode.take_if(|episode| episode.items == 0);
    }

    pub(super) fn failed(&mut self, batch: BatchShape, may_be_fatal: bool) {
        let known = &mut self.known;
        let episode = self.episode.get_or_insert_with(|| Episode {
            items: batch.size,
            retreats: 0,
            relapses: 0,
            before: known.clone(),
        });
        episode.items = episode.items.min(batch.size);
        if let Some(before) = known.bracket.add(batch, false) {
            let fits = |bracket: &Bracket| bracket.sizes(batch.longest).fits;
            let higher = known.former.take().filter(|former| fits(former) > fits(&before));
            known.former = higher.or(Some(before));
            known.settled_for = 0;
            episode.relapses += 1;
        }
        if known.bracket.sizes(batch.longest).fits == 0.0 {
            episode.retreats += 1;
        }
        known.calm_for = 0;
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
            Some(Episode { retreats: 1, relapses: 1.., .. }) if !self.known.wary => {
                (sizes.may_fail * NUDGE, "a size that worked has failed")
            }
            Some(Episode { items, relapses: 3.., .. }) => (
                (*items as f64 / 2.0).min(sizes.may_fail / 2.0),
                "closing in on an item that fails",
            ),
            _ if sizes.fits == 0.0 => (sizes.may_fail / 2.0, "backing off"),
            Some(Episode { retreats: 2.., .. }) => (sizes.fits, "finishing a batch that failed"),
            _ if sizes.fails.is_infinite() => self.grow(sizes, length, prospects),
            _ if self.known.wary => (sizes.fits, "host memory ran out above this"),
            _ => self.probe(sizes, length, prospects).unwrap_or((sizes.fits, "known to fit")),
        };
        Some((size as usize, reason))
    }

    fn grow(&self, sizes: Sizes, length: usize, prospects: &Prospects) -> (f64, &'static str) {
        // Long strides save calls, but an overshoot wastes work in proportion.
        let overhead = prospects.cost.map_or(1.0, |cost| cost.overhead(sizes.fits * length as f64));
        let factor = match overhead {
            0.8.. => FASTEST_GROWTH,
            0.4.. if prospects.guided => FASTEST_GROWTH,
            0.4.. => 4.0,
            _ if prospects.guided => 4.0,
            _ => 2.0,
        };
        match self.former_size(length) {
            Some(former) if former > sizes.fits => (former, "growing back"),
            _ => ((sizes.fits * factor).max(1.0), "growing"),
        }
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
        let (fits, fails) = (sizes.fits.floor().max(1.0), sizes.fails.ceil());
        let cost = prospects.cost.unwrap_or(Cost::EVEN);
        let Knowledge { settled_for, calm_for, .. } = self.known;
        let calls_left = match prospects.remaining {
            Some(items) => items as f64 / fits,
            None => 100.0 + settled_for as f64,
        };
        // What each call would save at `size`, and what failing at it would waste.
        let saving = |size: f64| cost.per_call * (1.0 - fits / size);
        let waste = |size: f64| cost.of(size * length as f64 / 2.0);
        let matters = |size| saving(size) > LEAST_GAIN * cost.of(fits * length as f64);

        let middle =
            if fails > 3.0 * fits { (fits * fails).sqrt() } else { (fits + fails) / 2.0 }.floor();
        if matters(middle) && calls_left * saving(middle) > LEAST_RETURN * waste(middle) {
            return Some((middle, "between a size that fits and one that failed"));
        }
        let beyond = (fails * REACH).floor();
        let (hope, interval) = match self.former_size(length).filter(|&former| former > beyond) {
            // This interval balances the probes' cost against that of noticing late.
            Some(former) => {
                let balanced = (2.0 * settled_for as f64 * waste(beyond) / saving(former)).sqrt();
                (former, balanced.max((settled_for - calm_for.min(settled_for)) as f64 / 4.0))
            }
            None => (2.0 * fits, 32f64.max(0.7 * settled_for as f64)),
        };
        let is_due = calm_for as f64 >= interval.max(4.0);
        (is_due && matters(hope) && calls_left * saving(hope) > 4.0 * waste(beyond))
            .then_some((beyond, "seeing whether the limit has risen"))
    }
}
