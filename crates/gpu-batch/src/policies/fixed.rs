//! The size that the caller asked for, as far as it fits.

use gpu_core::BatchPolicy;
use gpu_core::policy::{BatchShape, Decision, Headroom, Items, Outcome};

const FIRST_RETRY: u32 = 16;

/// Runs one size. It halves on failure, and tries doubling again ever more rarely.
#[derive(Clone, Debug)]
pub struct Fixed {
    wanted: usize,
    size: usize,
    successes: u32,
    retry_after: u32,
}

impl Fixed {
    /// Starts at `size`. With `usize::MAX`, a batch holds every item that waits until one fails.
    pub fn new(size: usize) -> Self {
        Self { wanted: size, size, successes: 0, retry_after: FIRST_RETRY }
    }
}

impl BatchPolicy for Fixed {
    fn next(&mut self, _ahead: &Items<'_>, _room: Option<&Headroom>) -> Decision {
        let shrunk = self.size < self.wanted;
        Decision::run(self.size, if shrunk { "the fixed size failed" } else { "the fixed size" })
    }

    fn observe(&mut self, batch: &BatchShape, outcome: &Outcome) {
        if outcome.failure.is_some() {
            if self.successes >= self.retry_after {
                self.retry_after = self.retry_after.saturating_mul(2);
            }
            (self.size, self.successes) = ((batch.size / 2).max(1), 0);
        } else {
            self.successes = self.successes.saturating_add(1);
            if self.successes >= self.retry_after {
                self.size = self.size.saturating_mul(2).min(self.wanted);
            }
        }
    }

    fn item_removed(&mut self) {
        *self = Self::new(self.wanted);
    }

    fn look_ahead(&self) -> usize {
        self.size
    }
}
