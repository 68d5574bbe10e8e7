//! One classifier for every backend in the program.

use std::sync::Arc;

pub use gpu_classify::{Classifier, Scanner, Significance};

/// Reads the failures of every backend in this program: [`Classifier::for_program`], ready to
/// share.
///
/// ```
/// use gpu_headroom::{Class, Failure};
///
/// let log = b"RuntimeError: XPU out of memory. Tried to allocate 2.00 GiB";
/// let verdict = gpu_headroom::classifier().verdict(&Failure::default().with_stderr(log));
/// assert_eq!(verdict.class, Class::DeviceOom);
/// assert_eq!(verdict.requested_bytes, Some(2 << 30));
/// ```
pub fn classifier() -> Arc<Classifier> {
    Arc::new(Classifier::for_program())
}
