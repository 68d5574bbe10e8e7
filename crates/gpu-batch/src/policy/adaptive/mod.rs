//! The default policy.

use gpu_core::BatchPolicy;
use gpu_core::policy::{BatchShape, Decision, Headroom, Items, Outcome};

use super::Doubling;

/// The default policy. So far it doubles from a small start.
#[derive(Clone, Debug)]
pub struct Adaptive(Doubling);

impl Adaptive {
    /// A policy for memory where running out is an error that can be survived.
    pub fn new() -> Self {
        Self(Doubling::starting_at(16))
    }

    /// A policy for the host's memory, where running out may end in a kill.
    pub fn for_host() -> Self {
        Self::new()
    }
}

impl Default for Adaptive {
    fn default() -> Self {
        Self::new()
    }
}

impl BatchPolicy for Adaptive {
    fn next(&mut self, ahead: &Items<'_>, room: Option<&Headroom>) -> Decision {
        self.0.next(ahead, room)
    }

    fn observe(&mut self, batch: &BatchShape, outcome: &Outcome) {
        self.0.observe(batch, outcome);
    }

    fn item_removed(&mut self) {
        self.0.item_removed();
    }
}
