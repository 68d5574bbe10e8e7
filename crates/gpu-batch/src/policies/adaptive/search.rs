//! Finding the limit from outcomes alone, and noticing that it has moved.
//!
//! All sizes are in tokens. The limit lies between the most that fitted and the least that failed.
//! A failure is believed for a while and then tried again.

/// Growth before any failure: six strides pass any useful size, so there are few shapes.
const FIRST_STRIDE: f64 = 8.0;
/// From this many items a call's own cost matters little and an overshoot much, so the stride halves.
const LARGE: f64 = 512.0;
/// A smaller gain is not worth a new size. Past a limit that has given way, each success squares it.
const LEAST_STRIDE: f64 = 1.05;
/// A success is useful work and a failure is waste, so a probe goes only this far across the gap.
const ACROSS_THE_GAP: f64 = 0.25;
/// A failure wastes a call, half its work and the caches, which is worth about this many calls.
const FAILURE_IN_CALLS: f64 = 5.0;
/// A death also costs a new process, which loads the model again.
const DEATH_IN_FAILURES: f64 = 16.0;
/// A size that has worked is seldom far too large, so its failure takes off only this much.
const STEP_BACK: f64 = 0.7;
/// Any other failure may be far off. Thirds get down in fewer failures than halves.
const FALL: f64 = 1.0 / 3.0;
/// The calls for which a failure is believed: where the limit has moved, and at first where it has
/// not. So watching a moving limit costs a call in twenty, and a still one ever less.
const HOLD_MOVING: f64 = 20.0;
const HOLD_STILL: f64 = 80.0;
/// After so many successes in a row, a search has settled.
const SETTLED: f64 = 6.0;

#[derive(Clone, Debug)]
pub(super) struct Search {
    /// The most that has fitted since anything as small failed, or 0, and the items' length then.
    fits: f64,
    length: f64,
    /// What to try while nothing fits.
    guess: f64,
    /// The least that has failed and is still believed. Infinite if nothing has.
    ceiling: f64,
    /// The most that ever fitted, which is where a limit that gives way is likely to return.
    best: f64,
    stride: f64,
    /// The successes since the last failure, and how many it takes to doubt it.
    calm: f64,
    hold: f64,
    /// What a failure costs, in failures that are mere errors.
    price: f64,
    /// A size that had worked and failed, and the items of the last failure that have yet to pass.
    /// They may be to blame, so after a deep fall nearly that size gets another chance.
    setback: Option<(f64, usize)>,
    /// The search as it was before the failures that one item may turn out to have caused.
    before: Option<Box<Self>>,
}

impl Search {
    /// It starts from one item, or else from all.
    pub(super) fn new(from_all: bool) -> Self {
        let (guess, stride) = if from_all { (f64::MAX, f64::MAX) } else { (1.0, FIRST_STRIDE) };
        let (fits, length, best, calm, setback, before) = Default::default();
        let (ceiling, hold, price) = (f64::INFINITY, HOLD_STILL, 1.0);
        Self { fits, length, guess, ceiling, best, stride, calm, hold, price, setback, before }
    }

    /// Goes on with items of another length, for which the limit in tokens may be another.
    pub(super) fn adapt_to(&mut self, length: f64, is_new_band: bool) {
        if self.has_failed() && length > self.length {
            // At worst, as in attention, a token costs in proportion to its item's length.
            (self.fits, self.length) = (self.fits * self.length / length, length);
        } else if self.has_failed() && is_new_band {
            (self.hold, self.setback, self.before) = (HOLD_MOVING, None, None);
        }
    }

    /// Whether nothing is known against any larger size.
    pub(super) fn is_open(&self) -> bool {
        self.ceiling.is_infinite()
    }

    pub(super) fn has_failed(&self) -> bool {
        self.stride < FIRST_STRIDE
    }

    /// Whether the limit was found by failing a few calls ago.
    pub(super) fn has_just_settled(&self) -> bool {
        self.ceiling.is_finite() && self.calm == SETTLED
    }

    /// The tokens to run next, of items with `length`, when about `horizon` tokens are to come.
    pub(super) fn bound(&self, length: f64, horizon: f64) -> (f64, &'static str) {
        let Self { fits, ceiling, .. } = *self;
        let above_fits = |tokens: f64| tokens.max(fits + length);
        match self.setback {
            _ if fits == 0.0 && ceiling.is_infinite() => (self.guess, "a first look"),
            _ if fits == 0.0 => (self.guess, "the last batch failed"),
            Some((_, 1..)) => (fits, "these items failed"),
            Some((from, 0)) => (from * STEP_BACK, "the items that failed have passed"),
            None if ceiling.is_infinite() => {
                let is_large = self.stride == FIRST_STRIDE && fits >= LARGE * length;
                let grown = above_fits(fits * self.stride / if is_large { 2.0 } else { 1.0 });
                (grown.max(self.best / LEAST_STRIDE.powi(2)), "nothing says that it fails")
            }
            None if self.is_doubted() => (above_fits(ceiling), "the limit may have risen"),
            None => {
                let step =
                    above_fits(fits * (ceiling / fits).powf(ACROSS_THE_GAP).max(LEAST_STRIDE));
                let calls_to_gain = horizon / fits - horizon / (fits * ceiling).sqrt().max(step);
                if step < ceiling && calls_to_gain > FAILURE_IN_CALLS * self.price {
                    (step, "between what fitted and what failed")
                } else {
                    (fits, "the most that has fitted")
                }
            }
        }
    }

    pub(super) fn succeeded(&mut self, items: usize, length: f64) {
        let tokens = items as f64 * length;
        let is_larger = tokens > self.fits;
        match self.setback {
            Some((from, left @ 1..)) => {
                let is_deep = tokens < from * STEP_BACK * STEP_BACK;
                self.setback = is_deep.then_some((from, left.saturating_sub(items)));
            }
            Some((from, 0)) => (self.setback, self.ceiling) = (None, from),
            None if is_larger && self.ceiling.is_infinite() && self.has_failed() => {
                self.stride = self.stride.powi(2).min(2.0);
            }
            None if tokens >= self.ceiling
                || (is_larger && self.is_doubted() && self.has_failed()) =>
            {
                (self.ceiling, self.hold, self.price) = (f64::INFINITY, HOLD_MOVING, 1.0);
            }
            None => {}
        }
        if self.setback.is_none() && self.calm >= 1.0 {
            self.before = None;
        }
        if is_larger {
            (self.fits, self.length, self.best) = (tokens, length, self.best.max(tokens));
        }
        self.calm += 1.0;
    }

    /// `share` is the most of this batch that can fit, as a fraction, for all that is known.
    pub(super) fn failed(&mut self, items: usize, length: f64, share: f64, has_died: bool) {
        self.before = self.before.take().or_else(|| Some(Box::new(self.clone())));
        let tokens = items as f64 * length;
        let had_worked = tokens <= self.fits && self.setback.is_none();
        match self.setback {
            // Other items fail too, so the limit has moved.
            Some((_, 0)) if tokens > self.fits => self.setback = None,
            Some((from, _)) => self.setback = Some((from, items)),
            None if had_worked => (self.setback, self.hold) = (Some((tokens, items)), HOLD_MOVING),
            None if self.is_doubted() && self.fits > self.best * STEP_BACK => {
                self.hold = (self.hold * 3.0).max(HOLD_MOVING)
            }
            None => self.hold = self.hold.max(HOLD_MOVING),
        }
        if tokens <= self.fits || self.fits == 0.0 {
            let shrink = if had_worked && !has_died { STEP_BACK } else { FALL };
            (self.fits, self.guess) = (0.0, tokens * share.min(shrink));
        }
        if has_died {
            (self.price, self.best, self.setback) = (DEATH_IN_FAILURES, 0.0, None);
        }
        // A size that both works and fails lies on a blurred edge, which is best kept clear of.
        let edge = if had_worked { tokens / LEAST_STRIDE } else { tokens };
        (self.ceiling, self.stride, self.calm) = (self.ceiling.min(edge), LEAST_STRIDE, 0.0);
    }

    /// Forgets the failures that one oversized item has caused.
    pub(super) fn acquit(&mut self) {
        if let Some(before) = self.before.take() {
            // The item may have been in the batch that set the ceiling, too.
            let hold = if before.calm < SETTLED { before.calm } else { before.hold };
            *self = Self { hold, ..*before };
        }
    }

    fn is_doubted(&self) -> bool {
        self.calm >= self.hold * self.price
    }
}
