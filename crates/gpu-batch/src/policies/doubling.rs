//! The rule that most libraries use, as a baseline.

use gpu_core::BatchPolicy;
use gpu_core::policy::{BatchShape, Decision, Headroom, Items, Outcome};

/// Doubles after each full batch and halves after each failure, and never returns to a size that
/// failed. It chooses the sizes that DeePMD-kit's `AutoBatchSize` does on a GPU.
///
/// Its budget counts items times their greatest length. It finds the limit by failing, so it does
/// not suit host memory without a budget.
#[derive(Clone, Debug)]
pub struct Doubling {
    budget: usize,
    least_failed: usize,
    /// The length by which the last decision divided the budget.
    length: usize,
}

impl Doubling {
    /// Starts with a budget of 1024.
    pub fn new() -> Self {
        Self::starting_at(1024)
    }

    /// Starts with this budget.
    pub fn starting_at(budget: usize) -> Self {
        Self { budget: budget.max(1), least_failed: 1 << 31, length: 1 }
    }
}

impl Default for Doubling {
    fn default() -> Self {
        Self::new()
    }
}

impl BatchPolicy for Doubling {
    fn next(&mut self, ahead: &Items<'_>, _room: Option<&Headroom>) -> Decision {
        self.length = ahead.longest.max(1);
        Decision::run((self.budget / self.length).max(1), "as many as the budget holds")
    }

    fn observe(&mut self, batch: &BatchShape, outcome: &Outcome) {
        let was_full = (batch.size + 1).saturating_mul(self.length) > self.budget;
        if outcome.failure.is_some() {
            self.least_failed = self.least_failed.min(self.budget);
            self.budget = (self.budget / 2).max(1);
        } else if was_full && self.budget.saturating_mul(2) < self.least_failed {
            self.budget *= 2;
        }
    }

    fn item_removed(&mut self) {
        *self = Self::starting_at(self.budget);
    }
}
