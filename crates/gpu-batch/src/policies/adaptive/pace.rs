//! Noticing a size that fits but thrashes.
//!
//! This is the only use of timings, and it takes far more than noise to act on them: call after
//! call far slower a token than a smaller batch was, until a second has been lost.

use std::collections::BTreeMap;

/// Busy machines and caches account for less than this.
const SLOWER: f64 = 1.5;
/// The least such ratio, to the power of the calls: eight that are just so slow, or five at twice.
const PROOF: f64 = 25.0;
/// The first call of a size may be compiling, and the second may be unlucky.
const SLOW_CALLS: u32 = 3;
const SECONDS_LOST: f64 = 1.0;
/// A slow size is tried again after this many times what it lost: soon at first, since a busy spell
/// looks the same, and in the end so that trying costs 2%.
const FORGIVEN_AFTER: [f64; 3] = [1.0, 10.0, 50.0];

/// What calls of about one size have taken.
#[derive(Clone, Copy, Debug, Default)]
struct Timing {
    tokens: f64,
    /// The seconds a token of the last two calls.
    rates: [f64; 2],
    slow_calls: u32,
    least_ratio: f64,
    lost: f64,
    last_run: f64,
}

impl Timing {
    /// Noise only ever slows a call.
    fn rate(&self) -> f64 {
        self.rates[0].min(self.rates[1])
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Pace {
    by_size: BTreeMap<i32, Timing>,
    /// The seconds that all calls have taken.
    clock: f64,
    pardons: usize,
}

impl Pace {
    pub(super) fn add(&mut self, tokens: f64, seconds: f64) {
        self.clock += seconds;
        let (class, rate) = (class_of(tokens), seconds / tokens);
        let par = self.fastest_below(class).map_or(f64::INFINITY, Timing::rate);
        let first = Timing { rates: [rate; 2], least_ratio: f64::INFINITY, ..Timing::default() };
        let timing = self.by_size.entry(class).or_insert(first);
        let (slow_calls, least_ratio, lost) = if rate > SLOWER * par {
            (
                timing.slow_calls + 1,
                timing.least_ratio.min(rate / par),
                timing.lost + seconds - par * tokens,
            )
        } else {
            (0, f64::INFINITY, 0.0)
        };
        let rates = [rate, timing.rates[0]];
        *timing = Timing { tokens, rates, slow_calls, least_ratio, lost, last_run: self.clock };
        let (known, wait) = (self.by_size.len(), FORGIVEN_AFTER[self.pardons.min(2)]);
        self.by_size.retain(|_, it| !thrashes(it) || self.clock - it.last_run < wait * it.lost);
        self.pardons += known - self.by_size.len();
    }

    /// The fastest size below one that thrashes, or twice that if it has yet to be timed.
    pub(super) fn bound(&self) -> f64 {
        let bounds = self.by_size.iter().filter(|(_, timing)| thrashes(timing));
        let mut bounds = bounds.filter_map(|(&class, slow)| {
            // If the smaller size has turned slow as well, the size was not the cause.
            let fastest =
                self.fastest_below(class).filter(|it| it.rate() * SLOWER < slow.rate())?;
            let double = fastest.tokens * 2.0;
            let is_new = double < slow.tokens && !self.by_size.contains_key(&class_of(double));
            Some(if is_new { double } else { fastest.tokens })
        });
        bounds.next().unwrap_or(f64::INFINITY)
    }

    /// Whether a size from an eighth to a half of `tokens` has run.
    pub(super) fn has_timed_below(&self, tokens: f64) -> bool {
        self.by_size.range(class_of(tokens) - 7..class_of(tokens) - 1).next().is_some()
    }

    fn fastest_below(&self, class: i32) -> Option<&Timing> {
        let smaller = self.by_size.range(..class).map(|(_, timing)| timing);
        smaller.min_by(|a, b| a.rate().total_cmp(&b.rate()))
    }
}

fn thrashes(timing: &Timing) -> bool {
    timing.slow_calls >= SLOW_CALLS
        && timing.least_ratio.powf(timing.slow_calls.into()) >= PROOF
        && timing.lost >= SECONDS_LOST
}

/// Sizes within half an octave are timed together.
fn class_of(tokens: f64) -> i32 {
    (tokens.log2() * 2.0).floor() as i32
}
