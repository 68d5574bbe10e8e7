//! The zones of the heap, and the pages in which memory comes from the driver and goes back.

use std::ops::Range;

pub(crate) const MIB: u64 = 1 << 20;

/// Pages below this cost more in driver calls than they save, unless the budget is tiny.
const USUAL_PAGE: u64 = 2 * MIB;
const LARGEST_PAGE: u64 = 64 * MIB;
/// Each hole in the heap strands about a page, and filling the budget takes a call for each page.
/// The largest page balances the two: it is the geometric mean of the budget and this, rounded down.
const PAGE_BALANCE: u64 = 12 << 10;
/// How many pages of one size a region has before the size doubles.
const PAGES_PER_DOUBLING: u64 = 96;
/// With fewer pages than this, plain segments use a budget better.
const FEWEST_PAGES: u64 = 8;

/// Small blocks live apart, so that a few bytes do not pin a page among large blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Zone {
    Small,
    Large,
}

impl Zone {
    #[inline]
    pub(crate) fn of(size: u64) -> Self {
        if size <= MIB { Self::Small } else { Self::Large }
    }

    pub(crate) fn other(self) -> Self {
        if self == Self::Small { Self::Large } else { Self::Small }
    }
}

/// Where the pages of a region begin and end.
///
/// Pages double in size along a region, up to a limit set by the budget. So a small heap wastes
/// little and a large one needs few calls, and since the grid is fixed, a hole can always be
/// refilled exactly.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    smallest: u64,
    pub(crate) largest: u64,
}

impl Grid {
    /// The grid for a budget, or `None` if the budget is too small to be worth paging.
    pub(crate) fn new(budget: u64, granularity: u64) -> Option<Self> {
        let smallest = (budget / 64).next_power_of_two().min(USUAL_PAGE).max(granularity);
        let balanced = power_of_two_below(budget.saturating_mul(PAGE_BALANCE).isqrt());
        let largest = balanced.min(LARGEST_PAGE).max(smallest);
        (budget / smallest >= FEWEST_PAGES).then_some(Self { smallest, largest })
    }

    /// The size of the page that holds `offset`. Every page is aligned to its size.
    pub(crate) fn page_at(self, offset: u64) -> u64 {
        power_of_two_below(offset / PAGES_PER_DOUBLING).clamp(self.smallest, self.largest)
    }

    pub(crate) fn round_down(self, offset: u64) -> u64 {
        offset & !(self.page_at(offset) - 1)
    }

    pub(crate) fn round_up(self, offset: u64) -> u64 {
        offset.next_multiple_of(self.page_at(offset))
    }

    /// The pages that make up `offsets`, which begins and ends on the grid.
    pub(crate) fn pages(self, offsets: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let page = move |start| (start < offsets.end).then(|| start..start + self.page_at(start));
        std::iter::successors(page(offsets.start), move |previous| page(previous.end))
    }

    /// How many addresses to reserve at a time. They cost nothing, and with plenty of them a hole
    /// that is too small never has to be used.
    pub(crate) fn region_size(self, zone: Zone, budget: u64) -> u64 {
        let wanted = if zone == Zone::Small { budget } else { budget.saturating_mul(4) };
        self.round_up(wanted.min(1 << 40))
    }
}

fn power_of_two_below(n: u64) -> u64 {
    1 << n.max(1).ilog2()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_tile_a_region_and_grow_to_the_limit() {
        let grid = Grid::new(80 << 30, 2 * MIB).unwrap();
        let pages: Vec<_> = grid.pages(0..8 << 30).collect();
        assert_eq!(pages[0], 0..2 * MIB);
        assert_eq!(pages.last().unwrap(), &((8 << 30) - grid.largest..8 << 30));
        for page in pages {
            assert_eq!(grid.round_down(page.end - 1), page.start);
            assert_eq!(grid.round_up(page.start + 1), page.end);
        }
    }
}
