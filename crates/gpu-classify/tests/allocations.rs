//! A process that has just run out of memory has little left to judge that with.

use std::error::Error;

use gpu_classify::Classifier;
use gpu_core::classify::{Class, Failure};

#[test]
fn a_compiled_classifier_judges_in_a_few_kilobytes() {
    let classifier = Classifier::new();
    classifier.compile();
    let error = Box::<dyn Error>::from(
        "torch.OutOfMemoryError: GPU out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total \
         capacity of 24.00 GiB of which 1.00 GiB is free.\nRuntimeError: the step failed",
    );
    let used = allocation_counter::measure(|| {
        let verdict = classifier.clone().verdict(&Failure::default().with_error(&*error));
        assert_eq!(verdict.class, Class::DeviceOom);
    });
    assert!(used.bytes_max < 16 << 10 && used.count_max < 48, "{used:?}");
}
