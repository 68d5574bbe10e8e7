//! The readers, the recorder, replay and explanations, on files that the tests make.

mod causes;
mod leaks;
mod pickles;
mod recording;
mod replay;
mod rows;
mod snapshots;
mod torch;

use gpu_trace::{Explanation, Trace};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

fn trace(file: impl AsRef<[u8]>) -> Trace {
    Trace::choose(gpu_trace::read(file.as_ref()).unwrap(), None).unwrap()
}

fn explain(file: impl AsRef<[u8]>) -> Explanation {
    Explanation::new(&trace(file)).unwrap()
}

/// The terminal's answer, with its line breaks undone.
fn words(explanation: &Explanation) -> String {
    explanation.to_string().split_whitespace().collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn assert_says(text: impl ToString, phrase: &str) {
    let text = text.to_string();
    assert!(text.contains(phrase), "{phrase:?} is not in {text:?}");
}

#[track_caller]
fn assert_refused(file: impl AsRef<[u8]>, cause: &str) {
    assert_says(gpu_trace::read(file.as_ref()).map(drop).unwrap_err(), cause);
}
