//! Finds the source lines whose memory grows from step to step.
//!
//! A line's floor is the least that it holds during a step. Whatever a step needs only for itself
//! is above the floor, however its size varies, and warming up raises the floor once.

use std::cmp::Reverse;

use serde::Serialize;

use super::steps;
use crate::analysis::stacks::SourceLine;
use crate::analysis::trace::{Event, Trace};

const FEWEST_RISES: u64 = 3;
/// Growth below both this and a hundredth of the peak is harmless, as a list of losses is.
const NOTABLE_BYTES: u64 = 1 << 20;

/// A source line that holds more after each step.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Leak {
    /// Where it is.
    #[serde(flatten)]
    pub source: SourceLine,
    /// How fast it grows, on average.
    pub bytes_per_step: u64,
    /// For how many steps it was seen to grow.
    pub steps: u64,
    /// How much it grew by in those.
    pub grown_bytes: u64,
}

pub(super) fn find(trace: &Trace, peak_live: u64) -> Vec<Leak> {
    let notable = NOTABLE_BYTES.min(peak_live / 100).max(1);
    // A failure may have made the program let go of what had piled up.
    let first_failure = trace.events.iter().position(|event| matches!(event, Event::Fail(_)));
    let ends = first_failure.into_iter().chain([trace.events.len()]);
    let mut found = ends.map(|end| find_in(trace, &trace.events[..end], notable));
    found.find(|leaks| !leaks.is_empty()).unwrap_or_default()
}

fn find_in(trace: &Trace, events: &[Event], notable: u64) -> Vec<Leak> {
    let starts = steps::find(trace, events);
    let Some(&end) = starts.last() else { return Vec::new() };
    let mut lines = vec![Watch::default(); trace.stacks.line_count()];
    // Step 0 is whatever came before the first.
    let mut step = 0;
    for (position, &event) in events[..end].iter().enumerate() {
        step += u64::from(position == starts[step as usize]);
        let (Event::Alloc(id) | Event::Free(id)) = event else { continue };
        let block = trace.block(id);
        let line = &mut lines[trace.line_of(block) as usize];
        line.advance_to(step);
        line.change(matches!(event, Event::Alloc(_)), block.bytes);
    }

    let mut leaks = Vec::new();
    for (id, mut line) in (0..).zip(lines) {
        line.advance_to(step + 1);
        // Blocks that are replaced by larger ones are a growing cache or ever longer inputs,
        // which are worth a word only if memory did run out.
        let is_suspect = |climb: &Climb| climb.piles_up() || !trace.failures.is_empty();
        let Some(climb) = line.climb.filter(|c| c.lasts(step) && is_suspect(c)) else { continue };
        let (steps, grown_bytes) = (climb.last_step - climb.first_step, climb.grown());
        if grown_bytes >= notable {
            let source = trace.stacks.line(id).clone();
            leaks.push(Leak { source, bytes_per_step: grown_bytes / steps, steps, grown_bytes });
        }
    }
    leaks.sort_by_key(|leak| Reverse(leak.grown_bytes));
    leaks
}

#[derive(Clone, Copy, Default)]
struct Held {
    bytes: u64,
    blocks: u64,
}

/// Follows one line's floor. It is brought up to date only when the line is used.
#[derive(Clone, Default)]
struct Watch {
    step: u64,
    now: Held,
    floor: Held,
    last_floor: Option<Held>,
    climb: Option<Climb>,
}

impl Watch {
    fn change(&mut self, is_alloc: bool, bytes: u64) {
        let Self { now, floor, .. } = self;
        if is_alloc {
            *now = Held { bytes: now.bytes + bytes, blocks: now.blocks + 1 };
        } else {
            *now = Held { bytes: now.bytes - bytes, blocks: now.blocks - 1 };
            *floor =
                Held { bytes: floor.bytes.min(now.bytes), blocks: floor.blocks.min(now.blocks) };
        }
    }

    fn advance_to(&mut self, step: u64) {
        // After one step in which the line was not used, further ones change nothing.
        for finished in (self.step..step).take(2) {
            if finished > 0 {
                self.finish(finished);
            }
            self.floor = self.now;
        }
        self.step = step;
    }

    fn finish(&mut self, step: u64) {
        let floor = self.floor;
        let Some(last) = self.last_floor.replace(floor) else { return };
        match &mut self.climb {
            None if floor.bytes > last.bytes => self.climb = Some(Climb::new(step, floor)),
            Some(climb) if floor.bytes > last.bytes => {
                (climb.last_step, climb.top) = (step, floor);
                climb.rises += 1;
            }
            Some(climb) if floor.bytes < last.bytes => {
                climb.falls += 1;
                if floor.bytes <= climb.base.bytes + climb.grown() / 2 {
                    self.climb = None;
                }
            }
            _ => {}
        }
    }
}

/// A run of rising floors. It is measured from after its first rise, which may be warming up.
#[derive(Clone, Copy)]
struct Climb {
    first_step: u64,
    last_step: u64,
    base: Held,
    top: Held,
    rises: u64,
    falls: u64,
}

impl Climb {
    fn new(step: u64, floor: Held) -> Self {
        Self { first_step: step, last_step: step, base: floor, top: floor, rises: 1, falls: 0 }
    }

    fn grown(&self) -> u64 {
        self.top.bytes.saturating_sub(self.base.bytes)
    }

    /// Whether it is steady, takes up about half of the `steps` or more, and has not levelled off.
    fn lasts(&self, steps: u64) -> bool {
        let span = self.last_step - self.first_step;
        self.rises >= FEWEST_RISES.max(self.falls * 2 + 1)
            && (span + 2) * 2 >= steps
            && (steps - self.last_step) * (self.rises - 1) < span * 2
    }

    fn piles_up(&self) -> bool {
        self.top.blocks.saturating_sub(self.base.blocks) * 2 >= self.rises
    }
}
