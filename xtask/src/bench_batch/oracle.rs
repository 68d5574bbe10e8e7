//! The best that any policy could do, knowing everything but the noise.

use std::ops::Range;

use super::scenario::Workload;

/// A split of items into consecutive batches that all fit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Split {
    pub(super) time_us: u64,
    pub(super) calls: u64,
}

impl Split {
    fn plus(self, calls: usize, each_us: u64) -> Self {
        let time_us = self.time_us.saturating_add(each_us.saturating_mul(calls as u64));
        Self { time_us, calls: self.calls + calls as u64 }
    }
}

impl Workload {
    /// The quickest split. Items that never fit are left out for free.
    pub(super) fn oracle(&self) -> Split {
        let scenario = &self.scenario;
        match (scenario.lengths, scenario.time.spill) {
            (None, None) => self.fewest_calls(),
            (None, Some(_)) if scenario.cotenant.is_none() && scenario.poison_item.is_none() => {
                self.even_split()
            }
            _ => self.any_split(),
        }
    }

    fn fits(&self, items: Range<usize>, longest: usize) -> bool {
        self.scenario.poison_item.is_none_or(|item| !items.contains(&item))
            && self.memory(items.len(), longest) <= self.limit(items.start, items.end)
    }

    fn call_us(&self, size: usize, longest: usize) -> u64 {
        self.scenario.time.call_us.saturating_add(self.work_us(size, longest))
    }

    /// The largest batch that fits, from the item `from` on.
    pub(super) fn largest_batch(&self, from: usize) -> usize {
        if self.scenario.lengths.is_none() {
            let (mut fits, mut fails) = (0, self.scenario.items - from + 1);
            while fails - fits > 1 {
                let size = fits.midpoint(fails);
                *(if self.fits(from..from + size, 1) { &mut fits } else { &mut fails }) = size;
            }
            return fits;
        }
        let longest = self.lengths(from).scan(0, |longest, length| {
            *longest = length.max(*longest);
            Some(*longest)
        });
        longest.zip(from + 1..).take_while(|&(longest, to)| self.fits(from..to, longest)).count()
    }

    fn fewest_calls(&self) -> Split {
        let (mut split, mut from) = (Split::default(), 0);
        while from < self.scenario.items {
            let size = self.largest_batch(from);
            split = split.plus(size.min(1), self.call_us(size, 1));
            from += size.max(1);
        }
        split
    }

    /// Time is convex in size, so for each number of calls the most even split is the quickest.
    fn even_split(&self) -> Split {
        let (items, largest) = (self.scenario.items, self.largest_batch(0));
        let split = |calls: usize| {
            let (size, larger) = (items / calls, items % calls);
            Split::default()
                .plus(calls - larger, self.call_us(size, 1))
                .plus(larger, self.call_us(size + 1, 1))
        };
        let fewest = if largest == 0 { items + 1 } else { items.div_ceil(largest) };
        (fewest..=items).map(split).min().unwrap_or_default()
    }

    fn any_split(&self) -> Split {
        let items = self.scenario.items;
        let mut best = vec![Split::default(); items + 1];
        for from in (0..items).rev() {
            let (mut longest, mut quickest) = (0, None::<Split>);
            for (length, to) in self.lengths(from).zip(from + 1..) {
                longest = longest.max(length);
                if !self.fits(from..to, longest) {
                    break;
                }
                let split = best[to].plus(1, self.call_us(to - from, longest));
                let so_far = quickest.get_or_insert(split);
                *so_far = split.min(*so_far);
                // A longer first batch can save one call on this split, and no more.
                if split.time_us - so_far.time_us > self.scenario.time.call_us {
                    break;
                }
            }
            best[from] = quickest.unwrap_or(best[from + 1]);
        }
        best[0]
    }
}
