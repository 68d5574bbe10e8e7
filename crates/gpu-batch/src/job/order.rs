//! The results that wait for their turn.

use std::collections::VecDeque;

enum Slot<V> {
    Open,
    Settled(V),
    Withdrawn,
}

/// Puts values back in the order of their items.
pub(super) struct Order<V> {
    slots: VecDeque<Slot<V>>,
    /// The index of the first slot. Every earlier item has been delivered or withdrawn.
    pub(super) passed: usize,
    /// How many items are no longer open.
    pub(super) settled: usize,
}

impl<V> Order<V> {
    pub(super) fn new() -> Self {
        Self { slots: VecDeque::new(), passed: 0, settled: 0 }
    }

    /// Settles an item: with its value, or with none if nobody waits for it.
    pub(super) fn settle(&mut self, index: usize, value: Option<V>) {
        let at = index - self.passed;
        if at >= self.slots.len() {
            self.slots.resize_with(at + 1, || Slot::Open);
        }
        self.slots[at] = value.map_or(Slot::Withdrawn, Slot::Settled);
        self.settled += 1;
    }

    pub(super) fn pop(&mut self) -> Option<(usize, V)> {
        loop {
            let slot = self.slots.pop_front_if(|slot| !matches!(slot, Slot::Open))?;
            self.passed += 1;
            if let Slot::Settled(value) = slot {
                return Some((self.passed - 1, value));
            }
        }
    }

    /// Whether every item before `index` is settled.
    pub(super) fn is_settled_before(&self, index: usize) -> bool {
        let count = index.saturating_sub(self.passed);
        count <= self.slots.len() && !self.slots.range(..count).any(|it| matches!(it, Slot::Open))
    }

    /// All the values, whether or not their turn has come.
    pub(super) fn into_values(self) -> impl Iterator<Item = (usize, V)> {
        (self.passed..).zip(self.slots).filter_map(|(index, slot)| match slot {
            Slot::Settled(value) => Some((index, value)),
            _ => None,
        })
    }
}
