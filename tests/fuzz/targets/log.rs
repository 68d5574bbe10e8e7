//! Any log gets a verdict, and the same one wherever it is cut.
#![no_main]

use std::sync::{Arc, LazyLock};

use gpu_classify::Classifier;
use gpu_core::ErrorKind;

static CLASSIFIER: LazyLock<Classifier> = LazyLock::new(|| {
    let vendors = [
        include_str!("../../../backends/ascend/src/rules.toml"),
        include_str!("../../../backends/cuda/src/rules.toml"),
        include_str!("../../../backends/rocm/src/rules.toml"),
    ];
    vendors
        .map(|rules| Arc::new(Classifier::for_backend("vendor", rules, |_| ErrorKind::Other)) as _)
        .into_iter()
        .fold(Classifier::new(), Classifier::with_classifier)
});

libfuzzer_sys::fuzz_target!(|log: &[u8]| {
    let read_in = |piece: usize| {
        let mut scanner = CLASSIFIER.scanner();
        log.chunks(piece).for_each(|bytes| scanner.feed(bytes));
        scanner.verdict(None)
    };
    let whole = read_in(usize::MAX);
    assert_eq!(whole, read_in(1 + log.len() % 61));
    assert!(!whole.evidence.contains(char::is_control));
    assert!(whole.requested_bytes.is_none() || whole.class.smaller_batch_can_help());
});
