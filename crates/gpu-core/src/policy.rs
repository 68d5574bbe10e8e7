//! How the size of the next batch is chosen.
//!
//! A policy only advises. The retry loop keeps sizes within the caller's bounds, decides which
//! failures are retried, deals with an item that fails alone, and ends whatever the policy says.

use std::time::Duration;

use crate::classify::{Class, Verdict};

/// Chooses batch sizes for one device.
pub trait BatchPolicy: Send {
    /// How many of the items `ahead` to run. There is at least one. `room` is the latest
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

/// How much memory a batch may use, in bytes. Two limits can hold at once: one that refuses a
/// request with an error, and one on host memory that kills the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Headroom {
    /// The greatest [`Outcome::peak`] that would not be refused. `u64::MAX` with no such limit.
    pub available: u64,
    /// Whether nobody else holds the memory, so that waiting is unlikely to bring more.
    pub uncontested: bool,
    /// The greatest [`Outcome::host_peak`] that the process would survive.
    pub fatal: Option<u64>,
    /// How much of the host's memory is worth using, or `None` for a step on a CPU under a limit
    /// that someone has set. `u64::MAX` for a step on an accelerator.
    pub ample: Option<u64>,
}

impl Headroom {
    /// Room for `available` bytes, which others may take or add to.
    pub const fn new(available: u64) -> Self {
        Self { available, uncontested: false, fatal: None, ample: None }
    }

    /// Sets [`uncontested`](Self::uncontested).
    #[must_use]
    pub const fn with_uncontested(self, uncontested: bool) -> Self {
        Self { uncontested, ..self }
    }

    /// Sets [`fatal`](Self::fatal).
    #[must_use]
    pub const fn with_fatal(self, fatal: Option<u64>) -> Self {
        Self { fatal, ..self }
    }

    /// Sets [`ample`](Self::ample).
    #[must_use]
    pub const fn with_ample(self, ample: Option<u64>) -> Self {
        Self { ample, ..self }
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
    /// The most bytes that it took of [`Headroom::available`].
    pub peak: Option<u64>,
    /// The most bytes that it took of [`Headroom::fatal`].
    pub host_peak: Option<u64>,
    /// How it failed, if it did.
    pub failure: Option<Class>,
    /// The size of the request that was refused, where the failure states it.
    pub refused: Option<u64>,
    /// How the process that ran it ended, if it did not survive.
    pub death: Option<Death>,
}

/// When a worker process was lost: it crashed, hung, was killed or lost its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Death {
    /// Before it had seen the batch.
    WhileStarting,
    /// With the batch in hand.
    WhileRunning,
}

impl Outcome {
    /// A call that took `elapsed`, with no readings.
    pub const fn new(elapsed: Duration) -> Self {
        Self { elapsed, peak: None, host_peak: None, failure: None, refused: None, death: None }
    }

    /// Sets [`peak`](Self::peak).
    #[must_use]
    pub const fn with_peak(self, peak: Option<u64>) -> Self {
        Self { peak, ..self }
    }

    /// Sets [`host_peak`](Self::host_peak).
    #[must_use]
    pub const fn with_host_peak(self, host_peak: Option<u64>) -> Self {
        Self { host_peak, ..self }
    }

    /// Sets [`failure`](Self::failure).
    #[must_use]
    pub const fn with_failure(self, failure: Option<Class>) -> Self {
        Self { failure, ..self }
    }

    /// Sets [`failure`](Self::failure) and [`refused`](Self::refused).
    #[must_use]
    pub const fn with_verdict(self, verdict: &Verdict) -> Self {
        Self { failure: Some(verdict.class), refused: verdict.requested_bytes, ..self }
    }

    /// Sets [`death`](Self::death).
    #[must_use]
    pub const fn with_death(self, death: Option<Death>) -> Self {
        Self { death, ..self }
    }
}

/// A policy's advice, with its grounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Decision {
    /// How many items to run.
    pub size: usize,
    /// How far that may be rounded up, where the caller allows only some sizes.
    pub most: usize,
    /// Why, in a few words for the log.
    pub reason: &'static str,
}

impl Decision {
    /// Run the next `size` items.
    pub const fn run(size: usize, reason: &'static str) -> Self {
        Self { size, most: size, reason }
    }

    /// Sets [`most`](Self::most).
    #[must_use]
    pub const fn up_to(self, most: usize) -> Self {
        Self { most, ..self }
    }
}
