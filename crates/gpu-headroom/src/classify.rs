//! One classifier for every backend in the program.

use std::sync::Arc;

use gpu_core::ErrorClassifier;
use gpu_core::classify::{Failure, Verdict};

struct Backends;

impl ErrorClassifier for Backends {
    fn classify(&self, failure: &Failure<'_>) -> Option<Verdict> {
        crate::backends().ok()?.iter().find_map(|backend| backend.classifier()?.classify(failure))
    }
}

/// Reads the failures of every backend in this program.
pub fn classifier() -> Arc<dyn ErrorClassifier> {
    Arc::new(Backends)
}
