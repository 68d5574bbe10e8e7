//! Finds a program's steps, which no trace marks.
//!
//! Some call stack in the outermost loop allocates and frees once a step, and serves as a clock.
//! Time is counted in turns from freeing to allocating, so that loading a model and tearing it
//! down take none.

use foldhash::HashMap;

use crate::analysis::stacks::{Depth, StackId, UNKNOWN};
use crate::analysis::trace::{Event, Trace};

/// With fewer steps, a leak cannot be told from warming up.
const FEWEST_TICKS: usize = 3;
/// Fewer ticks than this can be regular by chance, or be epochs.
const AMPLE_TICKS: usize = 5;
const AMPLE_VOTES: usize = 4;
/// A stack inside a model may come round for each layer, but no model has this many.
const MOST_LAYERS: usize = 200;

#[derive(Clone, Copy)]
struct Tick {
    turn: usize,
    position: usize,
}

#[derive(Default)]
struct Clock {
    ticks: Vec<Tick>,
    /// Only a free that follows an allocation ticks, or draining a list would look like a loop.
    is_wound: bool,
}

/// The positions in `events` at which steps begin, or none if the program shows no loop.
pub(super) fn find(trace: &Trace, events: &[Event]) -> Vec<usize> {
    let mut clocks = HashMap::<(StackId, u64), Clock>::default();
    let (mut turn, mut is_freeing) = (0, false);
    for (position, &event) in events.iter().enumerate() {
        let (Event::Alloc(id) | Event::Free(id)) = event else { continue };
        let block = trace.block(id);
        // Without stacks, a size is the best sign of a place in the program.
        let size = if block.stack == UNKNOWN { block.bytes } else { 0 };
        let clock = clocks.entry((block.stack, size)).or_default();
        let is_free = matches!(event, Event::Free(_));
        if is_free && clock.is_wound {
            clock.ticks.push(Tick { turn, position });
        }
        turn += usize::from(is_freeing && !is_free);
        (clock.is_wound, is_freeing) = (!is_free, is_free);
    }

    // Where events have stacks, those without come from the backward pass.
    let has_stacks = clocks.iter().any(|(key, clock)| key.0 != UNKNOWN && clock.ticks.len() > 1);
    let candidates = clocks.into_iter().filter_map(|((stack, _), clock)| {
        let ticks = without_bursts(clock.ticks);
        let span = ticks.last()?.turn - ticks.first()?.turn;
        let is_inner = match stack {
            UNKNOWN => has_stacks,
            _ => trace.stacks.get(stack).depth == Depth::Inner,
        };
        // A size has to recur nearly throughout, or one backward pass would do for a loop.
        let is_lasting = match stack {
            UNKNOWN => (span + usual_gap(&ticks)) * 5 >= turn * 4,
            _ => span * 2 >= turn,
        };
        (ticks.len() >= FEWEST_TICKS && is_lasting).then_some((is_inner, ticks))
    });
    let candidates: Vec<_> = candidates.collect();
    // A size may recur twice a step, so a few ticks are believed if other sizes agree on them.
    let mut votes = [0; AMPLE_TICKS];
    for (_, ticks) in candidates.iter().filter(|(_, ticks)| !has_stacks && is_regular(ticks)) {
        votes.get_mut(ticks.len()).into_iter().for_each(|votes| *votes += 1);
    }
    let slowest = candidates.into_iter().min_by_key(|(is_inner, ticks)| {
        let is_doubtful = votes.get(ticks.len()).is_some_and(|&votes| votes < AMPLE_VOTES);
        (*is_inner, !is_regular(ticks), is_doubtful, ticks.len(), ticks[0].position)
    });
    match slowest {
        Some((is_inner, ticks)) if !is_inner || ticks.len() > MOST_LAYERS => {
            ticks.iter().map(|tick| tick.position).collect()
        }
        _ => Vec::new(),
    }
}

/// Keeps the first of each group of ticks that are close together, as those of an inner loop are.
fn without_bursts(mut ticks: Vec<Tick>) -> Vec<Tick> {
    let usual = usual_gap(&ticks);
    let mut last = None;
    ticks.retain(|tick| last.replace(tick.turn).is_none_or(|last| (tick.turn - last) * 4 > usual));
    ticks
}

fn is_regular(ticks: &[Tick]) -> bool {
    let usual = usual_gap(ticks);
    gaps(ticks).filter(|gap| gap.abs_diff(usual) * 8 <= usual).count() * 4 >= (ticks.len() - 1) * 3
}

/// The length of the gap that a moment taken at random is likely to fall in: a weighted median.
fn usual_gap(ticks: &[Tick]) -> usize {
    let mut gaps: Vec<_> = gaps(ticks).collect();
    gaps.sort_unstable();
    let (total, mut sum) = (gaps.iter().sum(), 0);
    let median = gaps.into_iter().find(|gap| {
        sum += gap;
        sum * 2 >= total
    });
    median.unwrap_or(0)
}

fn gaps(ticks: &[Tick]) -> impl Iterator<Item = usize> {
    ticks.windows(2).map(|pair| pair[1].turn - pair[0].turn)
}
