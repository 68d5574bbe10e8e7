//! Free spans by size class, with a two-level bitmap to find the next class in use (TLSF).

use std::num::NonZero;

use super::spans::{Slot, Span};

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

/// A float begins with its exponent and its leading digits, which is just what a class is.
#[inline]
pub(super) fn class_of(size: u64) -> u16 {
    let leading = |number: f64| number.to_bits() >> (f64::MANTISSA_DIGITS - 1 - CLASS_BITS);
    // Only a signed number converts in one instruction.
    leading((size / GRANULE) as i64 as f64).wrapping_sub(leading(1.0)) as u16 % BINS as u16
}

pub(super) struct Bins {
    words_in_use: u32,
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
    pub(super) fn insert(&mut self, spans: &mut [Span], id: Slot, bin: u16) {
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
    pub(super) fn remove(&mut self, spans: &mut [Span], id: Slot) {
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
            self.words_in_use &= !(u32::from(*word == 0) << (at / 64));
        }
    }

    /// A span of at least `size` bytes that is nearly the smallest such, in constant time.
    #[inline(always)]
    pub(super) fn find(&self, spans: &[Span], size: u64) -> Option<Slot> {
        // Rounding up to the next class, as the textbook does, would miss the block just freed.
        let mut bin = usize::from(class_of(size));
        loop {
            let first = self.heads[bin % BINS];
            if first != Slot::NONE {
                let best = match &spans[first] {
                    only if only.bin_next == Slot::NONE => (only.size >= size).then_some(first),
                    _ => self.best_in(spans, bin, size),
                };
                if best.is_some() {
                    return best;
                }
            }
            bin = self.next_in_use(bin)?;
        }
    }

    #[inline(always)]
    fn best_in(&self, spans: &[Span], bin: usize, size: u64) -> Option<Slot> {
        let (mut best, mut least) = (None, (u64::MAX, 0));
        for id in self.list(spans, bin).take(LOOKS) {
            let rank = (spans[id].size, spans[id].address);
            if rank.0 >= size && rank < least {
                (best, least) = (Some(id), rank);
            }
        }
        best
    }

    #[inline(always)]
    fn next_in_use(&self, after: usize) -> Option<usize> {
        let mut word = after % BINS / 64;
        let mut bins = self.bins_in_use[word] & (!1 << (after % 64));
        if bins == 0 {
            word = NonZero::new(self.words_in_use & (!1 << word))?.trailing_zeros() as usize;
            bins = self.bins_in_use[word];
        }
        Some(word * 64 + NonZero::new(bins)?.trailing_zeros() as usize)
    }

    #[inline]
    fn list(&self, spans: &[Span], bin: usize) -> impl Iterator<Item = Slot> {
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
    pub(super) fn upward_from(&self, spans: &[Span], size: u64) -> impl Iterator<Item = Slot> {
        let bins = std::iter::successors(Some(class_of(size).into()), |&bin| self.next_in_use(bin));
        bins.flat_map(|bin| self.list(spans, bin))
    }

    pub(super) fn all(&self, spans: &[Span]) -> impl Iterator<Item = Slot> {
        self.upward_from(spans, GRANULE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_rise_with_size_and_stay_below_the_frontier() {
        let classes: Vec<_> = (1..100_000).map(|granules| class_of(granules * GRANULE)).collect();
        assert!(classes[0] == 0 && classes.is_sorted());
        assert_eq!(classes[2047] - classes[1023], 1 << CLASS_BITS);
        assert!(class_of(u64::MAX) < FRONTIER);
    }
}
