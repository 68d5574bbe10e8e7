//! What a step sees of its job.

use gpu_core::{Context, Stream};
use parking_lot::Mutex;

use crate::job::Attempt;

/// What a step is given: some of the job's items, and where to run them.
pub struct Batch<T> {
    pub(super) attempt: Attempt<T>,
    pub(super) stream: Stream,
    pub(super) stderr: Mutex<Vec<u8>>,
}

impl<T> Batch<T> {
    /// The items, at least one. The step returns one result for each, in this order.
    pub fn items(&self) -> &[T] {
        self.attempt.items()
    }

    /// The position of each item in the job.
    pub fn indices(&self) -> &[usize] {
        self.attempt.indices()
    }

    /// The length of each item, at least 1.
    pub fn lengths(&self) -> &[usize] {
        self.attempt.lengths()
    }

    /// How many items to pad the batch to, with [`sizes`](crate::Batches::sizes) and
    /// [`pad`](crate::Batches::pad). The step still returns one result for each real item.
    pub fn padded_size(&self) -> usize {
        self.attempt.padded_size()
    }

    /// The greatest length among the items.
    pub fn longest(&self) -> usize {
        self.lengths().iter().copied().max().unwrap_or(1)
    }

    /// The stream to queue work on. Results are delivered only once that work has completed.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The device that runs this batch.
    pub fn device(&self) -> &Context {
        self.stream().context()
    }

    /// That device's position in the job: 0, then 1 for the first
    /// [`also_on`](crate::Batches::also_on), and so on. It picks the device's own copy of a model.
    pub fn lane(&self) -> usize {
        self.attempt.lane()
    }

    /// Adds what a library or a subprocess logged during this call. If the call fails, the
    /// classifier reads it beside the error.
    pub fn add_stderr(&self, text: impl AsRef<[u8]>) {
        self.stderr.lock().extend(text.as_ref());
    }
}
