//! The items that wait to run.

use std::cmp::Reverse;
use std::collections::VecDeque;

use gpu_core::policy::{BatchShape, Items};

/// An item, with what a job needs to know of it.
#[derive(Debug)]
pub(super) struct Entry<T> {
    pub(super) item: T,
    pub(super) index: usize,
    pub(super) length: usize,
    pub(super) key: u64,
}

/// Items that share a key, as parallel columns so that each can be lent as a slice.
#[derive(Debug)]
pub(super) struct Group<T> {
    pub(super) items: Vec<T>,
    pub(super) indices: Vec<usize>,
    pub(super) lengths: Vec<usize>,
    key: u64,
}

impl<T> Group<T> {
    pub(super) fn shape(&self) -> BatchShape {
        BatchShape::new(self.items.len(), self.lengths.iter().copied().max().unwrap_or(1))
    }

    /// Leaves the first `count` items, and returns the others.
    pub(super) fn split_off(&mut self, count: usize) -> Self {
        Self {
            items: self.items.split_off(count),
            indices: self.indices.split_off(count),
            lengths: self.lengths.split_off(count),
            key: self.key,
        }
    }

    /// Drops all but the longest item.
    pub(super) fn into_longest(mut self) -> Self {
        let at = (0..self.lengths.len()).max_by_key(|&at| self.lengths[at]).unwrap_or(0);
        Self {
            items: vec![self.items.swap_remove(at)],
            indices: vec![self.indices[at]],
            lengths: vec![self.lengths[at]],
            key: self.key,
        }
    }
}

pub(super) struct Queue<T> {
    /// Those that have come since the last batch was cut, and are yet to be sorted.
    arrivals: Vec<Entry<T>>,
    entries: VecDeque<Entry<T>>,
    /// The lengths of the entries, which a policy reads as one slice.
    lengths: VecDeque<usize>,
    longest: usize,
    has_keys: bool,
    /// The last length to arrive, for as long as none has been greater than the one before.
    descending_to: Option<usize>,
}

impl<T> Queue<T> {
    pub(super) fn new() -> Self {
        Self {
            arrivals: Vec::new(),
            entries: VecDeque::new(),
            lengths: VecDeque::new(),
            longest: 1,
            has_keys: false,
            descending_to: Some(usize::MAX),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len() + self.arrivals.len()
    }

    pub(super) fn arrivals(&self) -> usize {
        self.arrivals.len()
    }

    pub(super) fn entries(&self) -> &VecDeque<Entry<T>> {
        &self.entries
    }

    pub(super) fn push(&mut self, entry: Entry<T>) {
        self.has_keys |= entry.key != 0;
        self.arrivals.push(entry);
    }

    /// Lines the arrivals up: by key, and within a key longest first if `sorted`.
    pub(super) fn admit(&mut self, sorted: bool) {
        if sorted || self.has_keys {
            let length = |entry: &Entry<T>| Reverse(if sorted { entry.length } else { 0 });
            self.arrivals.sort_by_key(|entry| (entry.key, length(entry)));
        }
        for entry in self.arrivals.drain(..) {
            let length = entry.length;
            self.longest = self.longest.max(length);
            self.descending_to = self.descending_to.filter(|&it| length <= it).and(Some(length));
            self.lengths.push_back(length);
            self.entries.push_back(entry);
        }
    }

    /// What a policy sees: at most `most` items that can share a batch. `unread` are still to come.
    pub(super) fn ahead(&mut self, most: usize, unread: Option<usize>) -> Items<'_> {
        if !self.lengths.as_slices().1.is_empty() {
            // With this much spare room the ring wraps rarely, so the cost per item is constant.
            self.lengths.reserve(self.lengths.len());
        }
        let mut count = most.min(self.entries.len());
        let mut remaining = unread.map(|unread| unread + self.entries.len());
        if self.has_keys {
            let is_other = |entry: &Entry<T>| entry.key != self.entries[0].key;
            if let Some(end) = self.entries.iter().take(count.saturating_add(1)).position(is_other)
            {
                (count, remaining) = (end, Some(end));
            }
        }
        let lengths = &self.lengths.make_contiguous()[..count];
        let first = lengths.first().filter(|_| self.descending_to.is_some());
        Items::new(lengths, first.copied().unwrap_or(self.longest), remaining)
    }

    /// Removes `count` items, starting at the position `from`.
    pub(super) fn take(&mut self, from: usize, count: usize) -> Group<T> {
        let key = self.entries[from].key;
        let taken = self.entries.drain(from..from + count);
        let (items, indices) = taken.map(|entry| (entry.item, entry.index)).unzip();
        Group { items, indices, lengths: self.lengths.drain(from..from + count).collect(), key }
    }

    /// Returns items to the head of the line.
    pub(super) fn put_back(&mut self, group: Group<T>) {
        if group.lengths.last().is_some_and(|last| Some(last) < self.lengths.front()) {
            self.descending_to = None;
        }
        let Group { items, indices, lengths, key } = group;
        for ((item, index), length) in items.into_iter().zip(indices).zip(lengths).rev() {
            self.entries.push_front(Entry { item, index, length, key });
            self.lengths.push_front(length);
        }
    }

    /// Drops the items that `keep` refuses.
    pub(super) fn retain(&mut self, mut keep: impl FnMut(&Entry<T>) -> bool) {
        self.arrivals.retain(&mut keep);
        self.entries.retain(keep);
        if self.entries.len() < self.lengths.len() {
            self.lengths = self.entries.iter().map(|entry| entry.length).collect();
        }
    }
}
