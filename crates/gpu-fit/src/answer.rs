//! Whether a recording fits a card, and what fills it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use crate::replay::UNLIMITED;
use crate::{CARDS, Card, Event, LIBRARY_BYTES, Note, Recording, Replay, Role};

/// Within this share of the line, real runs have gone either way.
pub(crate) const TIGHT: f64 = 0.05;

/// The JSON of `gpu-headroom fit`. Sizes are bytes, and what needs a card is `None` without one.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Answer {
    /// Whether a replay completes under what the card has available.
    pub fits: Option<bool>,
    /// Whether the need is within 5% of that, on either side.
    pub tight: Option<bool>,
    /// The most that was requested and not yet freed.
    pub peak_live_bytes: u64,
    /// The most that PyTorch would hold: on the card if it fits, and else with no limit.
    pub peak_reserved_bytes: u64,
    /// The least limit on the allocator under which the run completes.
    pub needed_bytes: u64,
    /// What the card leaves to the allocator.
    pub available_bytes: Option<u64>,
    /// What the libraries hold outside the allocator.
    pub library_bytes: u64,
    /// The bare CUDA context.
    pub context_bytes: u64,
    /// The card that was asked about.
    pub card: Option<Card>,
    /// The smallest card that it fits, among those that would run the same kernels.
    pub smallest_card: Option<&'static str>,
    /// What is live at the peak.
    pub at_peak: Split,
    /// The same by the user's lines, largest first.
    pub lines: Vec<LineUse>,
    /// Whether the script reached its end. If not, the first of `unseen` says why.
    pub complete: bool,
    /// What had to be invented.
    pub guesses: Vec<Note>,
    /// The parts of the script that did not run.
    pub unseen: Vec<Note>,
}

/// Bytes for each role that has any.
pub type Split = BTreeMap<Role, u64>;

/// What one of the user's lines holds at the peak, in one role.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LineUse {
    /// As `file:line`.
    pub at: String,
    /// What the memory is for.
    pub role: Role,
    /// How much.
    pub bytes: u64,
}

impl Answer {
    /// Judges `recording` for `card`.
    pub fn new(recording: &Recording, card: Option<Card>) -> Self {
        let on = |card: &Card| Replay::under(recording, limit_on(recording, Some(*card)));
        let fitting = card.as_ref().map(on).filter(|replay| replay.completes);
        let unlimited = Replay::unlimited(recording);
        let needed_bytes = Replay::least_limit(recording);
        let available_bytes = card.map(|card| limit_on(recording, Some(card)));
        let is_near = |line: u64| line.abs_diff(needed_bytes) as f64 <= line as f64 * TIGHT;

        // Before Ampere there is no flash attention, and what replaces it can take far more.
        let oldest = card.map_or(8, |card| card.capability.0.min(8));
        let mut candidates = CARDS.iter().filter(|other| {
            other.capability.0 >= oldest && other.available_bytes() >= needed_bytes
        });
        let lines = lines_at(recording, unlimited.events_to_peak);
        let mut at_peak = Split::new();
        lines.iter().for_each(|line| *at_peak.entry(line.role).or_default() += line.bytes);
        Self {
            fits: card.map(|_| fitting.is_some()),
            tight: available_bytes.map(is_near),
            peak_live_bytes: unlimited.peak_live_bytes,
            peak_reserved_bytes: fitting.unwrap_or(unlimited).peak_reserved_bytes,
            needed_bytes,
            available_bytes,
            library_bytes: LIBRARY_BYTES,
            context_bytes: card.unwrap_or(Card::with_memory(needed_bytes)).context_bytes(),
            card,
            smallest_card: candidates.find(|other| on(other).completes).map(|other| other.name),
            at_peak,
            lines,
            complete: recording.is_complete,
            guesses: recording.guesses.clone(),
            unseen: recording.unseen.clone(),
        }
    }
}

/// What the script's allocator may take of `card`.
pub(crate) fn limit_on(recording: &Recording, card: Option<Card>) -> u64 {
    card.map_or(UNLIMITED, |card| {
        let share = recording.memory_fraction.unwrap_or(1.0) * card.memory_bytes as f64;
        card.available_bytes().min(share as u64)
    })
}

fn lines_at(recording: &Recording, events: usize) -> Vec<LineUse> {
    let mut is_live = vec![false; recording.blocks.len()];
    for event in &recording.events[..events] {
        if let Event::Alloc(block) | Event::Free(block) = *event {
            is_live[block] = matches!(event, Event::Alloc(_));
        }
    }
    let mut sums = BTreeMap::new();
    for (block, _) in recording.blocks.iter().zip(is_live).filter(|&(_, is_live)| is_live) {
        *sums.entry((block.site, block.role)).or_default() += block.bytes;
    }
    let line = |((site, role), bytes): ((usize, Role), u64)| {
        let at = recording.sites.get(site).map(ToString::to_string).unwrap_or_default();
        LineUse { at, role, bytes }
    };
    let mut lines: Vec<_> = sums.into_iter().map(line).collect();
    lines.sort_by_key(|line| Reverse(line.bytes));
    lines
}
