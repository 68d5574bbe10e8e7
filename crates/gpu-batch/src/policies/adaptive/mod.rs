//! The standard policy. `docs/sizing.md` explains all of it.

mod memory;
mod pace;
mod padding;
mod search;

use std::collections::{BTreeMap, BTreeSet};

use gpu_core::BatchPolicy;
use gpu_core::policy::{BatchShape, Decision, Headroom, Items, Outcome};

pub(crate) use memory::SHARE_OF_FATAL;
use memory::{Memory, Reading};
use pace::Pace;
use search::Search;

/// Six strides from one item. A call's own cost has long vanished among so many.
const LARGEST: usize = 1 << 15;
/// However heavy its items, a batch may be this large on a machine that has the room.
const AMPLE_ITEMS: f64 = 8.0;
/// `torch.compile` allows eight shapes, and a job's last batch takes one.
const MOST_SHAPES: usize = 7;
/// Rows of one tensor hold no surprises, so only half of a fatal limit is held back for them.
const SHARE_FOR_ROWS: f64 = 0.5;
/// What one more call is taken to cost, in full batches, when it would save padding. Among sorted
/// items there are few such cuts, so they can be made freely.
const CALL_AMONG_SORTED: f64 = 0.04;
const CALL_AMONG_MIXED: f64 = 0.3;

/// Sizes batches by what memory readings predict, by what has failed, and by what has thrashed.
///
/// It counts *tokens*: items times their greatest length. It needs no starting size.
#[derive(Clone, Debug, Default)]
pub struct Adaptive {
    aim: Aim,
    /// What is known, for each half octave of length.
    bands: BTreeMap<u32, Band>,
    /// The sizes that have filled a bound. One of them is reused where it will nearly do.
    shapes: BTreeSet<usize>,
    tokens_done: f64,
    /// As they were at the last decision.
    last_bound: usize,
    last_longest: usize,
    last_room: Option<Headroom>,
    remaining: Option<usize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Aim {
    #[default]
    Largest,
    Whole,
    Fixed(usize),
}

#[derive(Clone, Debug)]
struct Band {
    search: Search,
    refusing: Memory,
    fatal: Memory,
    pace: Pace,
}

impl Adaptive {
    /// Starts from one item.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs all the items that it is shown, as a training step wants, until that fails. On a CPU
    /// under a limit that kills, it starts from one item.
    pub fn whole() -> Self {
        Self { aim: Aim::Whole, ..Self::default() }
    }

    /// Runs `size` items, and fewer only where that fails.
    pub(crate) fn fixed(size: usize) -> Self {
        Self { aim: Aim::Fixed(size), ..Self::default() }
    }

    fn largest(&self) -> usize {
        match self.aim {
            Aim::Largest => LARGEST,
            Aim::Whole => usize::MAX,
            Aim::Fixed(size) => size,
        }
    }

    /// What is known of items of `length`, or else of those nearest to it.
    fn band(&self, length: usize) -> Band {
        let (own, fresh) = (band_of(length), Search::new(self.aim != Aim::Largest));
        let nearest = self.bands.iter().min_by_key(|&(&known, _)| (known.abs_diff(own), !known));
        let Some((&known, band)) = nearest else {
            let (refusing, fatal, pace) = Default::default();
            return Band { search: fresh, refusing, fatal, pace };
        };
        let mut band = band.clone();
        band.search.adapt_to(length as f64, known != own);
        if known != own {
            band.pace = Pace::default();
        }
        // One long batch must not shrink the short ones.
        if known > own && self.aim == Aim::Whole {
            band.search = fresh;
        }
        band
    }

    /// The most items that may run if the longest has `length`, and why.
    fn bound(&self, length: usize, remaining: Option<usize>, room: Option<&Headroom>) -> Decision {
        let (band, length) = (self.band(length), length as f64);
        let items = |tokens: f64| ((tokens / length + 1e-6) as usize).min(self.largest());
        // A job of unknown length is taken to be half over.
        let horizon = self.tokens_done.max(remaining.unwrap_or(0) as f64 * length);
        let searched = match band.search.bound(length, horizon) {
            (tokens, why) if matches!(self.aim, Aim::Fixed(_)) => {
                return Decision::run(items(tokens), why);
            }
            (tokens, _) if band.search.has_just_settled() && !band.pace.has_timed_below(tokens) => {
                Decision::run(
                    items(tokens / 2.0),
                    "allocators thrash at the limit, so half is timed",
                )
            }
            (tokens, why) => Decision::run(items(tokens), why),
        };
        let measured = room.map_or(f64::INFINITY, |room| self.measured(&band, length, room));
        let measured =
            Decision::run(self.steadied(&band, measured / length), "the readings allow no more");
        let paced = Decision::run(items(band.pace.bound()), "larger batches thrash");
        let safe = if measured.size < paced.size { measured } else { paced };
        match searched {
            _ if safe.size < searched.size => safe,
            _ if band.search.is_open() => searched.up_to(safe.size),
            _ => searched,
        }
    }

    /// The tokens that the readings allow.
    fn measured(&self, band: &Band, length: f64, room: &Headroom) -> f64 {
        let is_whole = self.aim == Aim::Whole;
        let refusing = match room.available {
            _ if is_whole && !band.search.has_failed() => f64::INFINITY,
            available => band.refusing.refusing_bound(available as f64, length),
        };
        let Some(fatal) = room.fatal.map(|bytes| bytes as f64) else { return refusing };
        let survivable = |share| band.fatal.fatal_bound(fatal, share, length);
        refusing.min(match room.ample {
            Some(_) if is_whole => f64::INFINITY,
            None if is_whole && self.tokens_done == 0.0 => length,
            None => survivable(if is_whole { SHARE_FOR_ROWS } else { SHARE_OF_FATAL }),
            Some(ample) => {
                let useful = band.fatal.tokens_in(ample as f64, length).max(AMPLE_ITEMS * length);
                survivable(SHARE_OF_FATAL).min(useful)
            }
        })
    }

    /// Readings wobble, and sizes should not. So this is an earlier size that is near, or else
    /// `items` less 2% for rounding and fragments, cut to four significant bits.
    fn steadied(&self, band: &Band, items: f64) -> usize {
        let most = (items + 1e-6) as usize;
        let is_steady = self.bands.len() == 1 && !band.search.has_failed();
        let shapes_left = MOST_SHAPES.checked_sub(self.shapes.len()).filter(|_| is_steady);
        // The last new size keeps clear of the wobble, and then only a real change ends it.
        let (margin, near) = match shapes_left {
            Some(1) => (most / 6, most / 4),
            Some(0) => (most / 50, most / 3),
            _ => (most / 50, most / 7),
        };
        let size = most - margin;
        let dropped_bits = (size | 15).ilog2() - 3;
        let near = self.shapes.range(most - near..=most).next_back();
        near.copied().unwrap_or(size >> dropped_bits << dropped_bits)
    }
}

impl BatchPolicy for Adaptive {
    fn next(&mut self, ahead: &Items<'_>, room: Option<&Headroom>) -> Decision {
        let bound = |length| self.bound(length, ahead.remaining, room);
        let mut longest = ahead.lengths.first().copied().unwrap_or(1).max(1);
        let (mut most, mut size) = (bound(longest), 1);
        while let Some(&length) = ahead.lengths.get(size).filter(|_| size < most.size) {
            if length > longest {
                (longest, most) = (length, bound(length));
            }
            size += usize::from(size < most.size);
        }
        let mut decision = if size <= most.size { most } else { Decision::run(size, most.reason) };

        // The next few batches show where this one is best ended.
        let in_sight = &ahead.lengths[..ahead.lengths.len().min(size * 4)];
        if self.aim == Aim::Largest && in_sight.iter().any(|&length| length != longest) {
            let mut by_length = in_sight.to_vec();
            by_length.sort_unstable_by(|a, b| b.cmp(a));
            let share = if by_length == in_sight { CALL_AMONG_SORTED } else { CALL_AMONG_MIXED };
            by_length.dedup_by_key(|length| band_of(*length));
            let tokens = |length| (band_of(length), bound(length).size.saturating_mul(length));
            let tokens: BTreeMap<_, _> = by_length.into_iter().map(tokens).collect();
            // While sizes are still small, so is no call's cost.
            let call = share * most.size.max(32) as f64 * longest as f64;
            let cut = padding::first_cut(in_sight, call, |it| tokens[&band_of(it)] / it);
            if cut < size - size / 16 {
                decision = Decision::run(cut, "more would be mostly padding");
            }
        }

        (self.last_bound, self.last_longest) = (most.size, longest);
        (self.last_room, self.remaining) = (room.copied(), ahead.remaining);
        decision
    }

    fn observe(&mut self, batch: &BatchShape, outcome: &Outcome) {
        let (size, length) = (batch.size.max(1), batch.longest.max(1));
        let (mut band, longest) = (self.band(length), length as f64);
        let tokens = size as f64 * longest;
        if outcome.failure.is_some() {
            let room = self.last_room.map(|room| room.available as f64);
            let share = room.zip(outcome.refused).map(|(room, refused)| room / refused as f64);
            band.search.failed(size, longest, share.unwrap_or(1.0), outcome.death.is_some());
        } else {
            band.search.succeeded(size, longest);
            band.pace.add(tokens, outcome.elapsed.as_secs_f64());
            for (memory, peak) in
                [(&mut band.refusing, outcome.peak), (&mut band.fatal, outcome.host_peak)]
            {
                peak.inspect(|&peak| memory.add(Reading { tokens, longest, peak: peak as f64 }));
            }
            self.tokens_done += tokens;
            self.shapes.extend(Some(size).filter(|&size| size == self.last_bound));
        }
        self.bands.insert(band_of(length), band);
    }

    fn item_removed(&mut self) {
        self.bands.values_mut().for_each(|band| band.search.acquit());
    }

    fn look_ahead(&self) -> usize {
        let next = self.bound(self.last_longest.max(1), self.remaining, self.last_room.as_ref());
        match self.aim {
            // Other lengths may allow more, and the batches after the next bear on its end.
            Aim::Largest if self.last_longest > 1 => (next.size.max(1) * 8).min(LARGEST),
            Aim::Largest => next.size.max(1),
            _ => self.largest(),
        }
    }
}

fn band_of(length: usize) -> u32 {
    ((length as f64).log2() * 2.0) as u32
}
