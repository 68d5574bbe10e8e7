//! How the size of the next batch is chosen.
//!
//! A policy only advises. The retry loop keeps sizes within the caller's bounds, decides which
//! failures are retried, deals with an item that fails alone, and ends whatever the policy says.

use std::time::Duration;

use crate::classify::Class;

/// Chooses batch sizes for one device.
pub trait BatchPolicy: Send {
    /// What to do with the items `ahead`, of which there is at least one. `room` is the latest
    /// reading of memory, where there are readings.
    fn next(&mut self, ahead: &Items<'_>, room: Option<&Headroom>) -> Decision;

    /// Learns how the batch of the last decision went. It may differ in size from what was asked
    /// for. Failures that a smaller batch cannot help are not shown.
    fn observe(&mut self, batch: &BatchShape, outcome: &Outcome);

    /// Learns that the item which last failed alone was at fault, and has been taken out. The
    /// failures of the batches that held it say nothing about their size.
    fn item_removed(&mut self) {}

    /// How many items the next decision can make use of. By default, as many as the job allows.
    fn look_ahead(&self) -> usize {
        usize::MAX
    }
}

/// The items that are next in line. A batch is always a prefix of them.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Items<'a> {
    /// The length of each, at least 1. Items that have no length have length 1.
    pub lengths: &'a [usize],
    /// No length above exceeds this. It is the first item's in a job that runs longest first, and
    /// otherwise the greatest that the job has met.
    pub longest: usize,
    /// How many items the job has left, these included, if that is known.
    pub remaining: Option<usize>,
}

impl<'a> Items<'a> {
    /// Items of these `lengths`, none above `longest`.
    pub const fn new(lengths: &'a [usize], longest: usize, remaining: Option<usize>) -> Self {
        Self { lengths, longest, remaining }
    }
}

/// How much memory a batch may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Headroom {
    /// The greatest [`Outcome::peak`] that would fit, in bytes.
    pub available: u64,
    /// Whether that is set by a budget or by the device's size, and not by what others hold.
    /// Passing such a limit is an ordinary error, and waiting is unlikely to raise it.
    pub uncontested: bool,
}

impl Headroom {
    /// Room for `available` bytes, which others may take or add to.
    pub const fn new(available: u64) -> Self {
        Self { available, uncontested: false }
    }

    /// Sets [`uncontested`](Self::uncontested).
    #[must_use]
    pub const fn with_uncontested(self, uncontested: bool) -> Self {
        Self { uncontested, ..self }
    }
}

/// The dimensions of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BatchShape {
    /// The number of items.
    pub size: usize,
    /// The greatest length among them.
    pub longest: usize,
}

impl BatchShape {
    /// `size` items, padded to the length `longest`.
    pub const fn new(size: usize, longest: usize) -> Self {
        Self { size, longest }
    }

    /// The size once every item is padded to the longest.
    pub const fn padded(&self) -> u64 {
        (self.size as u64).saturating_mul(self.longest as u64)
    }
}

/// How one call went.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// How long it took, its queued device work included.
    pub elapsed: Duration,
    /// The most bytes that it used, counted from the same base as [`Headroom::available`].
    pub peak: Option<u64>,
    /// The bytes that the pool gave up in one place to serve the call in another.
    pub evicted: u64,
    /// How it failed, if it did. The retry loop fills this in.
    pub failure: Option<Class>,
}

impl Outcome {
    /// A call that took `elapsed`, with no readings.
    pub const fn new(elapsed: Duration) -> Self {
        Self { elapsed, peak: None, evicted: 0, failure: None }
    }

    /// Sets [`peak`](Self::peak).
    #[must_use]
    pub const fn with_peak(self, peak: Option<u64>) -> Self {
        Self { peak, ..self }
    }

    /// Sets [`evicted`](Self::evicted).
    #[must_use]
    pub const fn with_evicted(self, evicted: u64) -> Self {
        Self { evicted, ..self }
    }

    /// Sets [`failure`](Self::failure).
    #[must_use]
    pub const fn with_failure(self, failure: Option<Class>) -> Self {
        Self { failure, ..self }
    }
}

/// What a policy advises.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// Run this many items.
    Run(usize),
    /// Ask again after this long.
    Wait(Duration),
    /// End the job with its last error.
    GiveUp,
}

/// A policy's advice, with its grounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Decision {
    /// What to do.
    pub action: Action,
    /// Why, in a few words for the log.
    pub reason: &'static str,
}

impl Decision {
    /// Run the next `size` items.
    pub const fn run(size: usize, reason: &'static str) -> Self {
        Self { action: Action::Run(size), reason }
    }

    /// Ask again after `pause`.
    pub const fn wait(pause: Duration, reason: &'static str) -> Self {
        Self { action: Action::Wait(pause), reason }
    }

    /// End the job.
    pub const fn give_up(reason: &'static str) -> Self {
        Self { action: Action::GiveUp, reason }
    }
}
