//! One run of one case, and the comparisons made in it.

use std::fmt::{Debug, Display};

use gpu_core::Stream;

use super::{Finding, Status};

/// How far a number may be from its reference: `absolute + relative * |reference|`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tolerance {
    absolute: f64,
    relative: f64,
}

impl Tolerance {
    /// Allows an error of `absolute`, plus `relative` times the size of the reference.
    pub const fn new(absolute: f64, relative: f64) -> Self {
        Self { absolute, relative }
    }

    fn allows(self, actual: f64, expected: f64) -> bool {
        if !expected.is_finite() {
            return actual == expected || (actual.is_nan() && expected.is_nan());
        }
        (actual - expected).abs() <= self.absolute + self.relative * expected.abs()
    }
}

/// What a step is given: a stream, and the means to compare.
///
/// Comparisons return nothing that could be ignored. The trial keeps their results, one mismatch
/// makes the case [`Status::Wrong`], and comparing nothing makes it [`Status::Unchecked`].
#[derive(Debug)]
pub struct Trial {
    stream: Stream,
    has_compared: bool,
    first_mismatch: Option<String>,
}

impl Trial {
    pub(super) fn new(stream: Stream) -> Self {
        Self { stream, has_compared: false, first_mismatch: None }
    }

    /// The stream to queue work on. The case ends only once that work has completed.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Requires `holds`. `what` says what was expected.
    pub fn expect(&mut self, what: impl Display, holds: bool) {
        self.has_compared = true;
        if !holds {
            self.first_mismatch.get_or_insert_with(|| format!("expected {what}"));
        }
    }

    /// Requires equal lengths and equal elements.
    pub fn expect_equal<T: PartialEq + Debug>(
        &mut self,
        what: impl Display,
        actual: &[T],
        expected: &[T],
    ) {
        self.compare(what, actual, expected, T::eq);
    }

    /// Requires equal lengths and close elements. NaN and infinities match only their like.
    pub fn expect_close<T: Copy + Into<f64> + Debug>(
        &mut self,
        what: impl Display,
        actual: &[T],
        expected: &[T],
        tolerance: Tolerance,
    ) {
        self.compare(what, actual, expected, |&a, &b| tolerance.allows(a.into(), b.into()));
    }

    fn compare<T: Debug>(
        &mut self,
        what: impl Display,
        actual: &[T],
        expected: &[T],
        agree: impl Fn(&T, &T) -> bool,
    ) {
        let len = expected.len();
        self.has_compared |= len > 0;
        let mut wrong = (0..len).filter(|&at| !agree(&actual[at], &expected[at]));
        let mismatch = if actual.len() != len {
            format!("{what}: {} values where {len} were expected", actual.len())
        } else if let Some(at) = wrong.next() {
            let (count, actual, expected) = (1 + wrong.count(), &actual[at], &expected[at]);
            format!("{what}: {count} of {len} differ; number {at} is {actual:?}, not {expected:?}")
        } else {
            return;
        };
        self.first_mismatch.get_or_insert(mismatch);
    }

    pub(super) fn finding(self) -> Finding {
        match self.first_mismatch {
            Some(mismatch) => (Status::Wrong, mismatch),
            None if self.has_compared => (Status::Passed, String::new()),
            None => (Status::Unchecked, "the case compared nothing".into()),
        }
    }
}
