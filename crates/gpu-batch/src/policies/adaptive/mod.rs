//! The default policy. Four small parts each bound the next batch, and the tightest wins:
//!
//! - [`memory`] predicts peaks from readings, where there are readings.
//! - [`search`] brackets the limit from successes and from failures that readings do not explain.
//! - [`pace`] times the calls, and stops growth that does not pay.
//! - [`cut`] ends a batch early where padding would cost more than another call.

mod bracket;
mod cut;
mod fit;
mod memory;
mod pace;
mod search;
mod timings;

use std::cell::Cell;

use gpu_core::BatchPolicy;
use gpu_core::classify::Class;
use gpu_core::policy::{BatchShape, Decision, Headroom, Items, Outcome};

use memory::Memory;
use pace::Pace;
use search::{Prospects, Search};

const FIRST_SIZE: usize = 4;
/// The share of memory that is left unused, and the same where running out may be fatal.
const MARGIN: f64 = 0.015;
const HOST_MARGIN: f64 = 0.25;
/// How far batches grow in host memory when nothing shows what they use.
const BLIND_HOST_SIZE: usize = 256;

/// Predicts the largest batch that fits and pays, and follows it as it changes.
///
/// It needs no starting guess. With readings it learns memory against size and length, and reaches
/// the limit in a few calls without failing. Without them it searches by outcomes alone.
///
/// ```
/// use gpu_batch::Adaptive;
/// use gpu_batch::policy::{Action, BatchPolicy, BatchShape, Headroom, Items, Outcome};
///
/// let (mut policy, room, mut size) = (Adaptive::new(), Headroom::new(1000 << 20), 0);
/// for _ in 0..8 {
///     let ahead = Items::new(&[1; 4096], 1, None);
///     let Action::Run(next) = policy.next(&ahead, Some(&room)).action else { unreachable!() };
///     size = next;
///     let peak = (size as u64) << 20; // each item takes 1 MiB
///     policy.observe(&BatchShape::new(size, 1), &Outcome::default().with_peak(Some(peak)));
/// }
/// assert!((950..=1000).contains(&size));
/// ```
#[derive(Clone, Debug)]
pub struct Adaptive {
    on_host: bool,
    memory: Memory,
    search: Search,
    pace: Pace,
    /// The last call, if it failed. Only the next reading can tell why.
    failure: Option<(BatchShape, Class)>,
    largest: usize,
    /// The items that were left at the last decision.
    remaining: Option<usize>,
}

impl Adaptive {
    /// A policy for memory where running out is an error that can be survived.
    pub fn new() -> Self {
        Self {
            on_host: false,
            memory: Memory::default(),
            search: Search::default(),
            pace: Pace::default(),
            failure: None,
            largest: 0,
            remaining: None,
        }
    }

    /// A policy for the host's memory, where running out may end in a kill. Unless the readings
    /// show a budget, it keeps a wide margin and never tries a size to see whether it fails.
    pub fn for_host() -> Self {
        Self { on_host: true, ..Self::new() }
    }

    /// Takes in a reading, and then the failure that it may explain.
    fn catch_up(&mut self, room: Option<&Headroom>) {
        let protected = room.is_some_and(|room| room.uncontested);
        let fatal = self.on_host && !protected;
        if self.memory.read(room.map(|room| room.available), fatal) == memory::Change::Rose {
            self.search.limit_rose();
        }
        let Some((batch, class)) = self.failure.take() else { return };
        if self.memory.capacity(batch.longest).is_some_and(|fits| batch.size > fits.max(1)) {
            self.memory.hold_for(batch.size);
        } else {
            let in_host_memory = class == Class::HostOom && !(self.on_host && protected);
            self.search.failed(batch, fatal || in_host_memory);
            self.memory.note_failure();
        }
    }

    /// The most items of `length` to run at once, and what sets that.
    fn bound(&self, length: usize, prospects: &Prospects) -> (usize, &'static str) {
        let first = if self.on_host { 1 } else { FIRST_SIZE };
        let by_memory = match self.memory.capacity(length) {
            Some(size) => (size, "what the readings say will fit"),
            None if self.on_host => (BLIND_HOST_SIZE, "host memory, with no readings"),
            None => (usize::MAX, ""),
        };
        let by_outcomes = self.search.bound(length, prospects).unwrap_or((first, "a first look"));
        let bounds = [by_memory, by_outcomes].into_iter().chain(self.pace.bound(length));
        let (size, reason) = bounds.min_by_key(|bound| bound.0).unwrap_or(by_memory);
        (size.max(1), reason)
    }
}

impl Default for Adaptive {
    fn default() -> Self {
        Self::new()
    }
}

impl BatchPolicy for Adaptive {
    fn next(&mut self, ahead: &Items<'_>, room: Option<&Headroom>) -> Decision {
        self.catch_up(room);
        let cost = self.pace.cost();
        self.remaining = ahead.remaining;
        let prospects = Prospects { cost, remaining: ahead.remaining };
        // Most questions are about the same length as the last.
        let latest = Cell::new(None);
        let bound = |length| {
            let known = latest.get().filter(|&(asked, _)| asked == length);
            let answer = known.unwrap_or_else(|| (length, self.bound(length, &prospects)));
            latest.set(Some(answer));
            answer.1
        };
        let capacity = |length| bound(length).0;
        let fitting = cut::longest_prefix(ahead.lengths, capacity);
        let size =
            cost.map_or(fitting.size, |cost| cut::cheapest(ahead, fitting.size, cost, capacity));
        if size < fitting.size {
            return Decision::run(size, "more items would cost more in padding than a call");
        }
        Decision::run(size, bound(fitting.longest).1)
    }

    fn observe(&mut self, batch: &BatchShape, outcome: &Outcome) {
        if let Some(class) = outcome.failure {
            self.failure = Some((*batch, class));
            return;
        }
        self.largest = self.largest.max(batch.size);
        self.search.succeeded(*batch);
        self.pace.observe(batch, outcome, self.remaining.map(|n| n.saturating_sub(batch.size)));
        if let Some(peak) = outcome.peak.filter(|&peak| peak > 0) {
            self.memory.observe(*batch, peak);
        }
    }

    fn item_removed(&mut self) {
        self.failure = None;
        self.search.item_removed();
    }

    fn look_ahead(&self) -> usize {
        self.largest.max(FIRST_SIZE).saturating_mul(search::FASTEST_GROWTH as usize)
    }
}
