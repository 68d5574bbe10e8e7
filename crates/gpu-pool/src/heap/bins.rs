//! Free spans by size class, with a two-level bitmap to find the next class in use (TLSF).

use super::spans::{Slot, Spans};

/// Each doubling of size has `1 << CLASS_BITS` classes.
const CLASS_BITS: u32 = 5;
/// Sizes are multiples of this.
pub(crate) const GRANULE: u64 = 256;
const WORDS: usize = 32;
const BINS: usize = WORDS * 64;

/// The last bin holds a span that borders on its region's unused end. Such a span is taken last,
/// whatever its size. Placement is then the same however much of that end is mapped, so work that
/// repeats needs no new memory.
pub(super) const FRONTIER: u16 = BINS as u16 - 1;

/// How many spans of a class the warm path compares.
const LOOKS: usize = 4;

#[inline]
pub(super) fn class_of(size: u64) -> u16 {
    let granules = size / GRANULE;
    let shift = (granules | 1 << CLASS_BITS).ilog2() - CLASS_BITS;
    ((u64::from(shift) << CLASS_BITS) + (granules >> shift)) as u16
}

pub(super) struct Bins {
    words_in_use: u64,
    bins_in_use: [u64; WORDS],
    heads: [Slot; BINS],
}

impl Bins {
    pub(super) fn new() -> Self {
        Self { words_in_use: 0, bins_in_use: [0; WORDS], heads: [Slot::NONE; BINS] }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.words_in_use == 0
    }

    #[inline]
    pub(super) fn insert(&mut self, spans: &mut Spans, id: Slot, bin: u16) {
        let at = usize::from(bin) % BINS;
        let next = std::mem::replace(&mut self.heads[at], id);
        let span = &mut spans[id];
        (span.bin, span.bin_previous, span.bin_next) = (bin, Slot::NONE, next);
        if next != Slot::NONE {
            spans[next].bin_previous = id;
            return;
        }
        self.bins_in_use[at / 64] |= 1 << (at % 64);
        self.words_in_use |= 1 << (at / 64);
    }

    #[inline]
    pub(super) fn remove(&mut self, spans: &mut Spans, id: Slot) {
        let span = &spans[id];
        let (at, previous, next) = (usize::from(span.bin) % BINS, span.bin_previous, span.bin_next);
        if next != Slot::NONE {
            spans[next].bin_previous = previous;
        }
        if previous != Slot::NONE {
            spans[previous].bin_next = next;
            return;
        }
        self.heads[at] = next;
        if next == Slot::NONE {
            let word = &mut self.bins_in_use[at / 64];
            *word &= !(1 << (at % 64));
            self.words_in_use &= !(u64::from(*word == 0) << (at / 64));
        }
    }

    /// A span of at least `size` bytes that is nearly the smallest such, in constant time.
    #[inline(always)]
    pub(super) fn find(&self, spans: &Spans, size: u64) -> Option<Slot> {
        // Rounding up to the next class, as the textbook does, would miss the block just freed.
        let mut bin = usize::from(class_of(size));
        loop {
            match self.best_in(spans, bin, size) {
                Slot::NONE => bin = self.first_in_use(bin + 1)?,
                best => return Some(best),
            }
        }
    }

    #[inline(always)]
    fn best_in(&self, spans: &Spans, bin: usize, size: u64) -> Slot {
        let (mut best, mut least) = (Slot::NONE, (u64::MAX, 0));
        for id in self.list(spans, bin).take(LOOKS) {
            let rank = (spans[id].size, spans[id].address);
            if rank.0 >= size && rank < least {
                (best, least) = (id, rank);
            }
        }
        best
    }

    #[inline]
    fn first_in_use(&self, from: usize) -> Option<usize> {
        let word = from / 64;
        let here = self.bins_in_use.get(word)? & (u64::MAX << (from % 64));
        if here != 0 {
            return Some(word * 64 + here.trailing_zeros() as usize);
        }
        let word = (self.words_in_use & (u64::MAX << 1 << word)).trailing_zeros() as usize;
        Some(word * 64 + self.bins_in_use.get(word)?.trailing_zeros() as usize)
    }

    #[inline]
    fn list(&self, spans: &Spans, bin: usize) -> impl Iterator<Item = Slot> {
        let mut next = self.heads[bin % BINS];
        std::iter::from_fn(move || {
            let id = next;
            (id != Slot::NONE).then(|| {
                next = spans[id].bin_next;
                id
            })
        })
    }

    /// The spans in the class of `size` and above, by rising class and with the frontier last.
    pub(super) fn upward_from(&self, spans: &Spans, size: u64) -> impl Iterator<Item = Slot> {
        let first = self.first_in_use(class_of(size).into());
        let bins = std::iter::successors(first, |bin| self.first_in_use(bin + 1));
        bins.flat_map(|bin| self.list(spans, bin))
    }

    pub(super) fn all(&self, spans: &Spans) -> impl Iterator<Item = Slot> {
        self.upward_from(spans, 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_rise_with_size_and_stay_below_the_frontier() {
        let classes: Vec<_> = (1..100_000).map(|granules| class_of(granules * GRANULE)).collect();
        assert!(classes.windows(2).all(|pair| pair[1] == pair[0] || pair[1] == pair[0] + 1));
        assert!(class_of(u64::MAX) < FRONTIER);
    }
}
