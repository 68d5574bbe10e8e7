//! The queue of requests that wait for other owners to free memory.

use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::Arc;

use event_listener::{Event, EventListener};

use crate::pool::Books;
use crate::sync::BriefLock;

/// Waiting requests, oldest first. Only the oldest tries to allocate, so a large request is not
/// starved by a run of small ones.
#[derive(Default)]
pub(crate) struct Queue(VecDeque<Arc<Event>>);

impl Queue {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Releases the lock and wakes the oldest request, because memory may have come free.
pub(crate) fn wake_first(books: impl Deref<Target = Books>) {
    let first = books.queue.0.front().cloned();
    drop(books);
    if let Some(request) = first {
        request.notify(1);
    }
}

/// A place in the queue, which is given up on drop.
pub(crate) struct Ticket<'a> {
    books: &'a BriefLock<Books>,
    wakes: Arc<Event>,
}

impl<'a> Ticket<'a> {
    pub(crate) fn take(books: &'a BriefLock<Books>) -> Self {
        let wakes = Arc::new(Event::new());
        books.lock().queue.0.push_back(Arc::clone(&wakes));
        Self { books, wakes }
    }

    pub(crate) fn is_first(&self) -> bool {
        self.books.lock().queue.0.front().is_some_and(|first| Arc::ptr_eq(first, &self.wakes))
    }

    /// Resolves at the next wake-up. Call it before looking at the pool, so that none is missed.
    pub(crate) fn listen(&self) -> EventListener {
        self.wakes.listen()
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let mut books = self.books.lock();
        books.queue.0.retain(|request| !Arc::ptr_eq(request, &self.wakes));
        wake_first(books);
    }
}
