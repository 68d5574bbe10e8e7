//! NVIDIA's failure messages.

use std::sync::Arc;

use gpu_core::ErrorClassifier;

pub(crate) fn classifier() -> Option<Arc<dyn ErrorClassifier>> {
    None
}
