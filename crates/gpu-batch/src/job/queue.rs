//! The items that wait to run, and the results that wait for their turn.

use std::cmp::Reverse;
use std::collections::VecDeque;

use gpu_core::policy::{BatchShape, Items};

/// Items that travel together, as parallel columns so that each can be lent as a slice.
#[derive(Debug)]
pub(super) struct Group<T> {
    pub(super) items: Vec<T>,
    pub(super) indices: Vec<usize>,
    pub(super) lengths: Vec<usize>,
}

impl<T> Group<T> {
    pub(super) fn shape(&self) -> BatchShape {
        BatchShape::new(self.items.len(), self.lengths.iter().copied().max().unwrap_or(1))
    }

    /// Drops all but the longest item.
    pub(super) fn into_longest(mut self) -> Self {
        let at = (0..self.lengths.len()).max_by_key(|&at| self.lengths[at]).unwrap_or(0);
        Self {
            items: vec![self.items.swap_remove(at)],
            indices: vec![self.indices[at]],
            lengths: vec![self.lengths[at]],
        }
    }
}

/// The items that were taken from the source and have yet to run.
pub(super) struct Queue<T> {
    items: VecDeque<T>,
    indices: VecDeque<usize>,
    lengths: VecDeque<usize>,
    /// How many items the source has given.
    pub(super) taken: usize,
    pub(super) exhausted: bool,
    longest: usize,
    /// The last length to arrive, for as long as none has been greater than the one before.
    descending_to: Option<usize>,
}

impl<T> Queue<T> {
    pub(super) fn new() -> Self {
        Self {
            items: VecDeque::new(),
            indices: VecDeque::new(),
            lengths: VecDeque::new(),
            taken: 0,
            exhausted: false,
            longest: 1,
            descending_to: Some(usize::MAX),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.items.len()
    }

    pub(super) fn lengths(&self) -> &VecDeque<usize> {
        &self.lengths
    }

    /// Takes up to `count` items from the source, and queues them longest first if `sorted`.
    pub(super) fn pull(
        &mut self,
        source: impl Iterator<Item = (T, usize)>,
        count: usize,
        sorted: bool,
    ) {
        let before = self.len();
        let arrivals = source.take(count).zip(self.taken..);
        if sorted {
            let mut arrivals: Vec<_> = arrivals.collect();
            arrivals.sort_by_key(|&((_, length), _)| Reverse(length));
            arrivals.into_iter().for_each(|arrival| self.push(arrival));
        } else {
            arrivals.for_each(|arrival| self.push(arrival));
        }
        let arrived = self.len() - before;
        self.taken += arrived;
        self.exhausted = arrived < count;
    }

    fn push(&mut self, ((item, length), index): ((T, usize), usize)) {
        let length = length.max(1);
        self.longest = self.longest.max(length);
        self.descending_to = self.descending_to.filter(|&last| length <= last).and(Some(length));
        self.items.push_back(item);
        self.indices.push_back(index);
        self.lengths.push_back(length);
    }

    /// What a policy sees. The queue is not empty.
    pub(super) fn ahead(&mut self, total: Option<usize>) -> Items<'_> {
        if !self.lengths.as_slices().1.is_empty() {
            // With this much spare room the ring wraps rarely, so the cost per item is constant.
            self.lengths.reserve(self.lengths.len());
        }
        let remaining = total.map(|total| total.saturating_sub(self.taken) + self.items.len());
        let lengths = &*self.lengths.make_contiguous();
        let longest = if self.descending_to.is_some() { lengths[0] } else { self.longest };
        Items::new(lengths, longest, remaining)
    }

    /// Removes `count` items, starting at the position `from`.
    pub(super) fn take(&mut self, from: usize, count: usize) -> Group<T> {
        Group {
            items: self.items.drain(from..from + count).collect(),
            indices: self.indices.drain(from..from + count).collect(),
            lengths: self.lengths.drain(from..from + count).collect(),
        }
    }

    /// Returns items to the head of the line.
    pub(super) fn put_back(&mut self, group: Group<T>) {
        if group.lengths.last() < self.lengths.front() {
            self.descending_to = None;
        }
        group.items.into_iter().rev().for_each(|item| self.items.push_front(item));
        group.indices.into_iter().rev().for_each(|index| self.indices.push_front(index));
        group.lengths.into_iter().rev().for_each(|length| self.lengths.push_front(length));
    }
}

enum Slot<R> {
    Open,
    Done(R),
    Skipped,
}

/// Puts results back in the order of their items.
pub(super) struct Reorder<R> {
    slots: VecDeque<Slot<R>>,
    /// The index of the first slot. Every earlier item has been delivered or skipped.
    pub(super) passed: usize,
}

impl<R> Reorder<R> {
    pub(super) fn new() -> Self {
        Self { slots: VecDeque::new(), passed: 0 }
    }

    /// Settles an item: with its result, or with none if it is skipped.
    pub(super) fn settle(&mut self, index: usize, result: Option<R>) {
        let at = index - self.passed;
        if at >= self.slots.len() {
            self.slots.resize_with(at + 1, || Slot::Open);
        }
        self.slots[at] = result.map_or(Slot::Skipped, Slot::Done);
    }

    pub(super) fn pop(&mut self) -> Option<(usize, R)> {
        loop {
            let slot = self.slots.pop_front_if(|slot| !matches!(slot, Slot::Open))?;
            self.passed += 1;
            if let Slot::Done(result) = slot {
                return Some((self.passed - 1, result));
            }
        }
    }
}
