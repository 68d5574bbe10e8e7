//! The memory model: a call needs a fixed amount, and so much for each token.

use std::collections::VecDeque;

/// Of a limit that kills it takes a fifth, so that items may turn five times heavier unseen.
pub(crate) const SHARE_OF_FATAL: f64 = 0.2;
/// Items as heavy as any that are remembered must still fit in this much of a limit that kills.
const SHARE_AT_WORST: f64 = 0.75;
/// Until it has seen this many items, the heaviest may be far off, and it takes less still.
const FAIR_SAMPLE: f64 = 64.0;
/// A reading is this uncertain, which in a small batch could pass for a heavy item.
const WOBBLE: f64 = 0.03;
/// So many calls say what items cost now. Fewer would follow each light batch upwards.
const RECENT: usize = 4;
/// One heavy call is feared for so many more, since it may have held a freak.
const FEARED: usize = 16;
/// Two heavy calls among so many are a pattern.
const REMEMBERED: usize = 128;

#[derive(Clone, Copy, Debug)]
pub(super) struct Reading {
    pub(super) tokens: f64,
    pub(super) longest: f64,
    pub(super) peak: f64,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Memory {
    /// The latest first.
    readings: VecDeque<Reading>,
    /// The call that used least. It is taken to show the fixed cost.
    lightest: Option<Reading>,
}

impl Memory {
    pub(super) fn add(&mut self, reading: Reading) {
        // A first call also loads and compiles, which a lighter second one shows.
        let was_warming_up = self.readings.len() == 1 && reading.peak < self.readings[0].peak;
        self.readings.truncate(if was_warming_up { 0 } else { REMEMBERED - 1 });
        self.readings.push_front(reading);
        if self.lightest.is_none_or(|lightest| reading.peak < lightest.peak) {
            self.lightest = Some(reading);
        }
    }

    /// The tokens that fit in `room`, where running out is an error.
    pub(super) fn refusing_bound(&self, room: f64, longest: f64) -> f64 {
        let bound = |reading: &Reading| {
            let (fixed, each) = self.line(reading, longest);
            let by_line = (room - fixed) / each;
            // One reading cannot tell a fixed cost from a token's. Doubling finds out.
            let alone = reading.tokens * (room / reading.peak).max(2.0);
            if self.readings.len() == 1 { by_line.min(alone) } else { by_line }
        };
        self.recent().map(bound).fold(f64::INFINITY, f64::min)
    }

    /// The tokens that take `share` of `room`, and are safe where running out kills.
    pub(super) fn fatal_bound(&self, room: f64, share: f64, longest: f64) -> f64 {
        let within = |share: f64, reading: &Reading| {
            let (fixed, each) = self.line(reading, longest);
            share * (room - fixed) / each
        };
        let items_seen: f64 = self.readings.iter().map(|it| it.tokens / it.longest).sum();
        let is_sample_small = self.readings.len() <= RECENT + 1 && items_seen < FAIR_SAMPLE;
        let usual_share = if is_sample_small { share / 2.5 } else { share };
        let usual = self.recent().map(|reading| within(usual_share, reading));
        let surely = |it: &Reading| Reading { peak: it.peak * (1.0 - WOBBLE), ..*it };
        let mut worst =
            Vec::from_iter(self.readings.iter().map(|it| within(SHARE_AT_WORST, &surely(it))));
        let feared = worst.iter().take(FEARED).copied().fold(f64::INFINITY, f64::min);
        worst.sort_by(f64::total_cmp);
        let pattern = worst.get(1).copied().unwrap_or(f64::INFINITY);
        usual.fold(feared.min(pattern).min(self.longest_stride(room, share, longest)), f64::min)
    }

    /// The tokens that cost `bytes` beyond the fixed cost.
    pub(super) fn tokens_in(&self, bytes: f64, longest: f64) -> f64 {
        self.recent().map(|reading| bytes / self.line(reading, longest).1).fold(f64::MAX, f64::min)
    }

    /// What looks fixed may come in steps, so growth must be survivable even if none of it is.
    fn longest_stride(&self, room: f64, share: f64, longest: f64) -> f64 {
        let share = if self.readings.len() == 1 { share } else { 0.5 };
        let stride = |reading: &Reading| {
            let times = room / reading.peak / (longest / reading.longest).max(1.0);
            // Several items cost about as much as one did, so twice as many will hardly cost double.
            let least = if reading.tokens > reading.longest * 1.5 { 2.0 } else { times.min(2.0) };
            reading.tokens * (share * times).max(least)
        };
        self.recent().map(stride).reduce(f64::max).unwrap_or(f64::INFINITY)
    }

    /// The latest readings, but for those of much smaller batches, which are mostly noise.
    fn recent(&self) -> impl Iterator<Item = &Reading> {
        let recent = self.readings.iter().take(RECENT);
        let largest = recent.clone().map(|reading| reading.tokens).fold(0.0, f64::max);
        recent.filter(move |reading| reading.tokens * 4.0 > largest)
    }

    /// The fixed bytes and the bytes a token, on the line from the lightest call to `reading`.
    fn line(&self, reading: &Reading, longest: f64) -> (f64, f64) {
        let lightest = self.lightest.unwrap_or(*reading);
        let run = (reading.tokens - lightest.tokens).max(reading.tokens / 2.0);
        let each = (reading.peak - lightest.peak).max(1.0) / run;
        let each = each.min(reading.peak.max(1.0) / reading.tokens);
        // At worst, as in attention, a token costs in proportion to its item's length.
        (reading.peak - each * reading.tokens, each * (longest / reading.longest).max(1.0))
    }
}
