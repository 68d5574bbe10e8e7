//! A user's rules are refused or work. Their own text is the log, since it holds their phrases.
#![no_main]

use gpu_classify::Classifier;
use gpu_core::classify::Failure;

libfuzzer_sys::fuzz_target!(|rules: &str| {
    if let Ok(classifier) = Classifier::new().with_rules(rules) {
        classifier.verdict(&Failure::default().with_stderr(rules.as_bytes()));
    }
});
