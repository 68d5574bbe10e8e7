//! Where a stream's timeline stands, readable with no lock and no driver.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

/// A place on one stream's timeline. Points rise from 1, so 0 is always reached.
pub type Point = u64;

/// What is finished once the device has passed some place in a stream.
#[derive(Clone, Copy, Debug)]
pub(super) struct Coverage {
    /// Work that was already queued when the clock showed this.
    pub(super) point: Point,
    /// The submissions up to this one. It lags `point` where one had yet to queue its work.
    pub(super) submission: Point,
}

/// How far a stream's work is queued, and how far it is known to have finished.
// On a cache line of its own, since each stream's thread writes its clock.
#[derive(Debug)]
#[repr(align(128))]
pub struct Clock {
    now: AtomicU64,
    reached: AtomicU64,
    finished_submission: AtomicU64,
}

impl Default for Clock {
    fn default() -> Self {
        Self { now: 1.into(), reached: 0.into(), finished_submission: 0.into() }
    }
}

impl Clock {
    /// A point that is reached only after all the work that is queued so far.
    #[inline]
    pub fn now(&self) -> Point {
        self.now.load(Acquire)
    }

    /// The latest point that the device is known to have passed.
    #[inline]
    pub fn reached(&self) -> Point {
        self.reached.load(Acquire)
    }

    pub(super) fn has_finished(&self, submission: Point) -> bool {
        submission <= self.finished_submission.load(Acquire)
    }

    /// Moves on, and returns the point that is left behind.
    pub(super) fn tick(&self) -> Point {
        self.now.fetch_add(1, AcqRel)
    }

    pub(super) fn reach(&self, coverage: Coverage) {
        self.finished_submission.fetch_max(coverage.submission, Release);
        self.reached.fetch_max(coverage.point, Release);
    }
}
