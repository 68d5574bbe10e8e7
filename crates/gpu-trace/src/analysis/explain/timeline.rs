//! Live and reserved memory over time.

use crate::analysis::trace::{Event, Trace};

/// About a laptop screen's width in pixels.
const MOST_SAMPLES: usize = 1200;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Totals {
    pub(super) live: u64,
    pub(super) reserved: u64,
}

impl Totals {
    pub(super) fn apply(&mut self, trace: &Trace, event: Event) {
        match event {
            Event::Alloc(id) => self.live += trace.block(id).bytes,
            Event::Free(id) => self.live -= trace.block(id).bytes,
            Event::Reserve(index) => self.reserved += trace.range(index).bytes,
            Event::Unreserve(index) => self.reserved -= self.reserved.min(trace.range(index).bytes),
            _ => {}
        }
    }

    fn max(self, other: Self) -> Self {
        Self { live: self.live.max(other.live), reserved: self.reserved.max(other.reserved) }
    }
}

/// The extremes over a run of events, so that no spike is lost however long the trace is.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sample {
    /// How many events after the prologue are done when the run ends.
    pub(super) event: usize,
    pub(super) highest: Totals,
    pub(super) lowest_live: u64,
    pub(super) has_failure: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Timeline {
    pub(super) start: Totals,
    pub(super) end: Totals,
    /// The two need not fall at the same moment.
    pub(super) peak: Totals,
    /// How many events, with the prologue, lead to the first peak of live memory.
    pub(super) events_to_peak: usize,
    /// The same without the prologue.
    pub(super) peak_event: usize,
    /// The first is the start.
    pub(super) samples: Vec<Sample>,
}

impl Timeline {
    pub(super) fn of(trace: &Trace) -> Self {
        let (prologue, history) = trace.events.split_at(trace.prologue);
        let mut now = Totals::default();
        prologue.iter().for_each(|&event| now.apply(trace, event));
        let (start, mut peak, mut peak_event, mut done) = (now, now, 0, 0);
        let mut samples =
            vec![Sample { event: 0, highest: now, lowest_live: now.live, has_failure: false }];
        for events in history.chunks(history.len().div_ceil(MOST_SAMPLES).max(1)) {
            let (mut highest, mut lowest_live) = (Totals::default(), u64::MAX);
            for &event in events {
                now.apply(trace, event);
                done += 1;
                if now.live > peak.live {
                    peak_event = done;
                }
                (peak, highest) = (peak.max(now), highest.max(now));
                lowest_live = lowest_live.min(now.live);
            }
            let has_failure = events.iter().any(|event| matches!(event, Event::Fail(_)));
            samples.push(Sample { event: done, highest, lowest_live, has_failure });
        }
        let events_to_peak = trace.prologue + peak_event;
        Self { start, end: now, peak, events_to_peak, peak_event, samples }
    }
}
