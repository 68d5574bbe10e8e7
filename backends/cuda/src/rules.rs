//! NVIDIA's failure messages, which are read with or without its driver.

use std::sync::Arc;

use gpu_classify::Classifier;
use gpu_core::ErrorClassifier;

const RULES: &str = include_str!("rules.toml");

pub(crate) fn classifier() -> Option<Arc<dyn ErrorClassifier>> {
    Some(Arc::new(Classifier::for_backend(crate::NAME, RULES, crate::status::kind_of)))
}
