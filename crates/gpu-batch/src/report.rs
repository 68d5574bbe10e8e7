//! What a job did.

use std::collections::BTreeSet;
use std::ops::Deref;

use gpu_core::classify::Verdict;

use crate::Cut;

/// A job's progress so far, or its whole story once it has ended.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Items that have a result.
    pub done: usize,
    /// All items, once that is known.
    pub total: Option<usize>,
    /// Calls that succeeded.
    pub batches: u64,
    /// Calls that failed.
    pub failures: u64,
    /// The size of the latest call.
    pub size: usize,
    /// Every size that was tried.
    pub sizes: BTreeSet<usize>,
    /// The successful calls in order, if [`Options::record`](crate::Options::record) is set.
    pub cuts: Vec<Cut>,
    /// The most bytes that a successful call used, where there are readings.
    pub peak: Option<u64>,
    /// The items that were left out, by rising index.
    pub skipped: Vec<Skipped>,
    /// The devices that dropped out, by their position in the job.
    pub lost: Vec<usize>,
}

/// An item that was left out because it fails even alone.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Skipped {
    /// Its position among the job's items.
    pub index: usize,
    /// How it failed.
    pub verdict: Verdict,
}

/// One result for each item that was not skipped, in the items' order. Derefs to a slice.
#[derive(Clone, Debug)]
pub struct Results<R> {
    values: Vec<R>,
    report: Report,
}

impl<R> Results<R> {
    /// The `values` that the job of `report` delivered.
    pub(crate) fn new(values: Vec<R>, report: Report) -> Self {
        Self { values, report }
    }

    /// What the job did, the items that it skipped included.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// The results alone.
    pub fn into_vec(self) -> Vec<R> {
        self.values
    }

    /// Each result with the index of its item, which differs from its position after a skip.
    pub fn indexed(&self) -> impl Iterator<Item = (usize, &R)> {
        let skipped = &self.report.skipped;
        (0..)
            .filter(|index| skipped.binary_search_by_key(index, |item| item.index).is_err())
            .zip(&self.values)
    }
}

impl<R> Deref for Results<R> {
    type Target = [R];

    fn deref(&self) -> &[R] {
        &self.values
    }
}

impl<R> IntoIterator for Results<R> {
    type Item = R;
    type IntoIter = std::vec::IntoIter<R>;

    fn into_iter(self) -> Self::IntoIter {
        self.values.into_iter()
    }
}

impl<'a, R> IntoIterator for &'a Results<R> {
    type Item = &'a R;
    type IntoIter = std::slice::Iter<'a, R>;

    fn into_iter(self) -> Self::IntoIter {
        self.values.iter()
    }
}
