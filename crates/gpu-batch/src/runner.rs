//! Where a step runs.

use gpu_core::policy::Headroom;

use crate::job::{Attempt, Settled};

/// Runs a step from items `T` to results `R`. It knows nothing of sizes or retries.
pub trait Runner<T, R, E> {
    /// The room for a call, now.
    fn room(&mut self) -> Option<Headroom>;

    /// Calls the step. Work that it has queued may still be running if the attempt
    /// [is routine](Attempt::is_routine), and is then waited for by [`complete`](Self::complete).
    fn call(&mut self, attempt: Attempt<T>) -> Called<T, R, E>;

    /// Waits for the queued work of the earliest call that left any, and notes how it went.
    fn complete(&mut self, _call: &mut Settled<R, E>) {}

    /// Whether that work has already completed.
    fn is_complete(&mut self) -> bool {
        true
    }

    /// Gives back cached memory, after a call has run out.
    fn release(&mut self) {}
}

/// An attempt whose step has returned.
pub struct Called<T, R, E> {
    /// As it was given.
    pub attempt: Attempt<T>,
    /// How it has gone so far.
    pub settled: Settled<R, E>,
    /// Whether it has queued work that may yet fail.
    pub is_running: bool,
}
