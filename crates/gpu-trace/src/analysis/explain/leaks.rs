//! Finds the source lines whose memory grows from step to step.
//!
//! A line's floor is the least that it holds during a step. Whatever a step needs only for itself
//! is above the floor, however its size varies, and warming up raises the floor once.

use std::cmp::Reverse;

use foldhash::HashMap;
use serde::Serialize;

use super::steps;
use crate::analysis::stacks::{LineId, SourceLine};
use crate::analysis::trace::{Event, Origin, Trace};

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

/// The leaks, or `None` if the trace has too few steps to tell.
pub(super) fn find(trace: &Trace, peak_live: u64) -> Option<Vec<Leak>> {
    let notable = NOTABLE_BYTES.min(peak_live / 100).max(1);
    let before = |end| find_in(trace, &trace.events[..end], notable);
    // A failure may have made the program let go of what had piled up.
    let first_failure = trace.events.iter().position(|event| matches!(event, Event::Fail(_)));
    match first_failure.and_then(before) {
        Some(leaks) if !leaks.is_empty() => Some(leaks),
        early => before(trace.events.len()).or(early),
    }
}

/// What each line holds after `events`.
fn held_after(trace: &Trace, events: usize) -> HashMap<LineId, u64> {
    let mut held = HashMap::default();
    trace.live_after(events).for_each(|b| *held.entry(trace.line_of(b)).or_default() += b.bytes);
    held
}

fn find_in(trace: &Trace, events: &[Event], notable: u64) -> Option<Vec<Leak>> {
    let starts = steps::find(trace, events);
    // Each size is also watched apart, since the rest of a line's blocks may drown it out.
    let mut watches = HashMap::<(LineId, Option<u64>), Watch>::default();
    // Step 0 is whatever came before the first, and the last is cut off as it begins.
    let mut step = 0;
    for (position, &event) in events[..*starts.last()?].iter().enumerate() {
        step += u64::from(position == starts[step as usize]);
        let (Event::Alloc(id) | Event::Free(id)) = event else { continue };
        let block = trace.block(id);
        for size in [None, Some(block.bytes)] {
            let watch = watches.entry((trace.line_of(block), size)).or_default();
            watch.advance_to(step);
            watch.change(matches!(event, Event::Alloc(_)), block.bytes);
        }
    }

    // Growth that was all freed again may have been one pass through layers, unless the steps are
    // seen to lie outside a model. A recording ends when the program has dropped everything.
    let are_steps_sure = trace.origin == Origin::Recording || trace.stacks.show_a_model();
    let held = (!are_steps_sure).then(|| held_after(trace, events.len()));
    let leak = |((line, size), watch): ((LineId, Option<u64>), Watch)| {
        // One size among many rises for a while by chance, so it must never fall.
        if size.is_some() && watch.has_fallen {
            return None;
        }
        let climb = watch.lasting_climb(step + 1)?;
        let (steps, bytes) = climb.extent();
        // Blocks that are replaced by larger ones are a growing cache or ever longer inputs,
        // which are worth a word only if memory did run out.
        let is_suspect = climb.piles_up() || !trace.failures.is_empty();
        let is_kept = |held: &HashMap<_, _>| held.get(&line).is_some_and(|&left| left >= bytes / 2);
        (bytes >= notable && is_suspect && held.as_ref().is_none_or(is_kept)).then_some((
            line,
            size.is_some(),
            Reverse(bytes),
            steps,
        ))
    };
    let mut found: Vec<_> = watches.into_iter().filter_map(leak).collect();
    found.sort_unstable();
    found.dedup_by_key(|&mut (line, ..)| line);
    found.sort_by_key(|&(_, _, largest_first, _)| largest_first);
    let leaks = found.into_iter().map(|(line, _, Reverse(grown_bytes), steps)| {
        let source = trace.stacks.line(line).clone();
        Leak { source, bytes_per_step: grown_bytes / steps, steps, grown_bytes }
    });
    Some(leaks.collect())
}

#[derive(Clone, Copy, Default)]
struct Held {
    bytes: u64,
    blocks: u64,
}

/// Follows one line's floor. It is brought up to date only when the line is used.
#[derive(Default)]
struct Watch {
    step: u64,
    now: Held,
    floor: Held,
    last_floor: Option<Held>,
    /// The latest step in which it held less than it began with.
    last_dip: u64,
    has_fallen: bool,
    climb: Option<Climb>,
}

impl Watch {
    fn change(&mut self, is_alloc: bool, bytes: u64) {
        let Self { step, now, floor, last_dip, .. } = self;
        if is_alloc {
            *now = Held { bytes: now.bytes + bytes, blocks: now.blocks + 1 };
        } else {
            *now = Held { bytes: now.bytes - bytes, blocks: now.blocks - 1 };
            if now.bytes < floor.bytes {
                *last_dip = *step;
            }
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

    fn lasting_climb(mut self, last_step: u64) -> Option<Climb> {
        self.advance_to(last_step);
        // A line that does not dip is at its floor when a step begins, so the last one counts too.
        let steps = last_step - u64::from(self.last_dip + 1 == last_step);
        self.advance_to(steps + 1);
        self.climb.filter(|climb| climb.lasts(steps))
    }

    fn finish(&mut self, step: u64) {
        let floor = self.floor;
        let Some(last) = self.last_floor.replace(floor) else { return };
        self.has_fallen |= floor.bytes < last.bytes;
        match &mut self.climb {
            None if floor.bytes > last.bytes => self.climb = Some(Climb::new(step, last, floor)),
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

/// A run of rising floors. Its first rise is kept apart, since it may be warming up.
#[derive(Clone, Copy)]
struct Climb {
    first_rise: u64,
    first_step: u64,
    last_step: u64,
    /// The floor after the first rise.
    base: Held,
    top: Held,
    rises: u64,
    falls: u64,
}

impl Climb {
    fn new(step: u64, from: Held, to: Held) -> Self {
        let first_rise = to.bytes - from.bytes;
        Self {
            first_rise,
            first_step: step,
            last_step: step,
            base: to,
            top: to,
            rises: 1,
            falls: 0,
        }
    }

    fn grown(&self) -> u64 {
        self.top.bytes.saturating_sub(self.base.bytes)
    }

    /// Whether the first rise is like the later ones.
    fn is_even(&self) -> bool {
        let usual = self.grown().checked_div(self.rises - 1);
        usual.is_some_and(|usual| usual.abs_diff(self.first_rise) <= usual / 16)
    }

    /// Its steps and its bytes, without warming up.
    fn extent(&self) -> (u64, u64) {
        let span = self.last_step - self.first_step;
        match self.is_even() {
            true => (span + span / (self.rises - 1), self.grown() + self.first_rise),
            false => (span, self.grown()),
        }
    }

    /// Whether it is steady, takes up about half of the `steps` or more, and has not levelled off.
    fn lasts(&self, steps: u64) -> bool {
        let span = self.last_step - self.first_step;
        (self.rises > 3 || self.is_even())
            && self.rises > self.falls * 2
            && (span + 2) * 2 >= steps
            && (steps - self.last_step) * (self.rises - 1) < span * 2
    }

    fn piles_up(&self) -> bool {
        self.top.blocks.saturating_sub(self.base.blocks) * 2 >= self.rises
    }
}
