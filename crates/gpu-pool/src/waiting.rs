//! The requests that wait for other owners to free memory.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use event_listener::{Event, EventListener};

use crate::sync::Mutex;

/// Only the oldest tries to allocate, so a large request is not starved by a run of small ones.
#[derive(Default)]
pub(crate) struct Waiters {
    /// Read by every free, so that one with nobody to wake touches nothing that others write.
    is_anyone: AtomicBool,
    /// What the oldest listens to.
    freed: Event,
    /// What tells each that it has become the oldest. Oldest first.
    turns: Mutex<VecDeque<Arc<Event>>>,
}

impl Waiters {
    #[inline]
    pub(crate) fn is_anyone(&self) -> bool {
        self.is_anyone.load(SeqCst)
    }

    /// Wakes the oldest request, because memory may have come free.
    pub(crate) fn wake_first(&self) {
        self.freed.notify(usize::MAX);
    }

    pub(crate) fn join(&self) -> Ticket<'_> {
        let (turn, mut turns) = (Arc::new(Event::new()), self.turns.lock());
        turns.push_back(Arc::clone(&turn));
        self.is_anyone.store(true, SeqCst);
        Ticket { waiters: self, turn }
    }
}

/// A place among the waiters, which is given up on drop.
pub(crate) struct Ticket<'a> {
    waiters: &'a Waiters,
    turn: Arc<Event>,
}

impl Ticket<'_> {
    /// Whether it is the oldest, and what resolves when it should look again. Call it before
    /// looking at the pool, so that no wake-up is missed.
    pub(crate) fn listen(&self) -> (bool, EventListener) {
        let turns = self.waiters.turns.lock();
        let is_first = turns.front().is_some_and(|first| Arc::ptr_eq(first, &self.turn));
        (is_first, if is_first { self.waiters.freed.listen() } else { self.turn.listen() })
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let mut turns = self.waiters.turns.lock();
        turns.retain(|turn| !Arc::ptr_eq(turn, &self.turn));
        self.waiters.is_anyone.store(!turns.is_empty(), SeqCst);
        let next = turns.front().cloned();
        drop(turns);
        next.inspect(|turn| _ = turn.notify(1));
    }
}
