//! The classifier with the vendor-neutral rules. The program's tests cover the vendors' own.

mod advice;
mod errors;
mod evidence;
mod noise;
mod root_cause;
mod rules;
mod structure;

use std::sync::LazyLock;

use gpu_classify::Classifier;
use gpu_core::classify::{Failure, Verdict};

const OOM: &str = "torch.OutOfMemoryError: GPU out of memory. Tried to allocate 2.00 GiB";
const BUG: &str = "RuntimeError: mat1 and mat2 shapes cannot be multiplied (8x64 and 32x4)";

static NEUTRAL: LazyLock<Classifier> = LazyLock::new(Classifier::new);

fn verdict(log: impl AsRef<[u8]>) -> Verdict {
    NEUTRAL.verdict(&Failure::default().with_stderr(log.as_ref()))
}

fn progress(lines: usize) -> String {
    (0..lines).map(|step| format!("step {step} loss 0.25")).collect::<Vec<_>>().join("\n")
}
