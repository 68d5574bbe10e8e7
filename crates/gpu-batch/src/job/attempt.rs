//! One call of the step, on its way out and on its way back.

use gpu_core::policy::Outcome;

use super::Fault;
use super::queue::Group;

/// One call of the step. It goes back to the job that made it, through
/// [`Job::finish`](super::Job::finish).
#[derive(Debug)]
#[must_use = "the job cannot finish without these items"]
pub struct Attempt<T> {
    pub(super) group: Group<T>,
    pub(super) lane: usize,
    pub(super) role: Role,
    pub(super) padded_size: usize,
    pub(super) is_news: bool,
    pub(super) is_routine: bool,
    /// Whether the sizer has already been told that it succeeded.
    pub(super) is_recorded: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// The sizer chose it.
    Batch,
    /// An earlier run chose it.
    Replay,
    /// Half of a batch that raised an error, to find the item that did.
    Half,
    /// An item that did not fit alone, once more.
    Suspect,
    /// Another item, to show whether anything fits.
    Control,
    /// As a control, with an item that already has its result.
    Witness,
}

impl<T> Attempt<T> {
    /// The items, at least one.
    pub fn items(&self) -> &[T] {
        &self.group.items
    }

    /// The position of each item in the job.
    pub fn indices(&self) -> &[usize] {
        &self.group.indices
    }

    /// The length of each item.
    pub fn lengths(&self) -> &[usize] {
        &self.group.lengths
    }

    /// The lane that is to run it.
    pub fn lane(&self) -> usize {
        self.lane
    }

    /// How many items the step should pad it to. See [`Options::pad`](crate::Options::pad).
    pub fn padded_size(&self) -> usize {
        self.padded_size
    }

    /// Whether measuring its memory can teach anything. It cannot for the odd few items.
    pub fn is_news(&self) -> bool {
        self.is_news
    }

    /// Whether its size has worked before, so that the next batch can be readied while it runs.
    pub fn is_routine(&self) -> bool {
        self.is_routine
    }

    /// Whether its item already has a result, and runs only to show that something fits.
    pub fn is_witness(&self) -> bool {
        self.role == Role::Witness
    }
}

/// A call whose work has completed or failed.
#[derive(Debug)]
pub struct Settled<R, E> {
    /// One result for each item, or why there are none.
    pub results: Result<Vec<R>, Fault<E>>,
    /// What was measured. The job adds the fault's verdict.
    pub outcome: Outcome,
}
