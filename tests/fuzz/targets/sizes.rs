//! Whatever follows a lack of memory, reading its sizes and advising on them does not panic.
#![no_main]

use std::sync::LazyLock;

use gpu_classify::Classifier;

static CLASSIFIER: LazyLock<Classifier> = LazyLock::new(Classifier::new);

libfuzzer_sys::fuzz_target!(|rest: &[u8]| {
    let mut scanner = CLASSIFIER.scanner();
    scanner.feed(b"GPU out of memory. Tried to allocate ");
    scanner.feed(rest);
    assert!(!scanner.verdict(None).advice.is_empty());
});
