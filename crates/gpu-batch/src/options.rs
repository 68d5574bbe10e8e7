//! What a caller can ask of a job.

use std::env;
use std::num::NonZeroUsize;
use std::time::Duration;

use gpu_core::{Error, Result};

const FIXED_SIZE_VARIABLE: &str = "HEADROOM_BATCH_SIZE";

/// The order in which items run. Results always come in the original order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sort {
    /// As given.
    #[default]
    Never,
    /// Longest first, within each run of this many items.
    Window(usize),
    /// Longest first over the whole job, which is therefore held in memory.
    All,
}

/// What a job does about an error that a smaller batch is not known to help.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnError {
    /// Ends at once.
    #[default]
    Stop,
    /// Halves the batch until it has the item that fails, and ends there.
    Find,
    /// Finds that item and skips it, as one of [`Options::max_skipped`].
    Skip,
}

/// One successful call: the index of its first item, and how many it had.
pub type Cut = (usize, usize);

/// The settings of a job. They hold for every policy.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// The least size of a batch, unless fewer items are left. 1 by default.
    pub min_size: usize,
    /// The greatest size of a batch.
    pub max_size: usize,
    /// Sizes are multiples of this, except for the last batch and after that many have failed.
    pub multiple_of: usize,
    /// The only sizes to run, the last batch aside, for a step that compiles for each. Empty for any.
    pub sizes: Vec<usize>,
    /// Whether the step pads a short batch to the next of `sizes`.
    pub pad: bool,
    /// A size to use in place of the policy's. It still shrinks on failure.
    pub fixed_size: Option<usize>,
    /// The order in which items run.
    pub sort: Sort,
    /// How many items that never fit may be skipped. By default none: the first stops the job.
    pub max_skipped: usize,
    /// What to do about any other error.
    pub on_error: OnError,
    /// Whether [`Report::cuts`](crate::Report::cuts) lists the batches.
    pub record: bool,
    /// The batches of an earlier run over the same items, to run again exactly. If one of them
    /// fails, the job ends.
    pub replay: Vec<Cut>,
    /// How long to wait for memory when nothing fits. By default a minute, or a second where the
    /// readings show that no other process holds any of it.
    pub patience: Option<Duration>,
    /// The most items that wait to run, which also bounds a batch. By default 65,536, or 1,048,576
    /// if the total is known. The job holds at most twice the sum of this and the sorting window,
    /// counting the results that wait for their turn.
    pub look_ahead: Option<usize>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            min_size: 1,
            max_size: usize::MAX,
            multiple_of: 1,
            sizes: Vec::new(),
            pad: false,
            fixed_size: None,
            sort: Sort::Never,
            max_skipped: 0,
            on_error: OnError::Stop,
            record: false,
            replay: Vec::new(),
            patience: None,
            look_ahead: None,
        }
    }
}

impl Options {
    /// Takes [`fixed_size`](Self::fixed_size) from `HEADROOM_BATCH_SIZE`, if that is set.
    pub fn with_env(mut self) -> Result<Self> {
        let value = env::var_os(FIXED_SIZE_VARIABLE).unwrap_or_default();
        let value = value.to_string_lossy();
        if !value.trim().is_empty() {
            let size: NonZeroUsize = value.trim().parse().map_err(|_| {
                Error::invalid_input(format!(
                    "{FIXED_SIZE_VARIABLE} must be a whole number above 0, not {value:?}"
                ))
            })?;
            self.fixed_size = Some(size.get());
        }
        Ok(self)
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let counts = [
            ("min_size", self.min_size),
            ("max_size", self.max_size),
            ("multiple_of", self.multiple_of),
            ("fixed_size", self.fixed_size.unwrap_or(1)),
            ("look_ahead", self.look_ahead.unwrap_or(1)),
            ("the sorting window", self.window()),
            ("each of sizes", self.sizes.iter().copied().min().unwrap_or(1)),
        ];
        if let Some((name, _)) = counts.iter().find(|(_, count)| *count == 0) {
            return Err(Error::invalid_input(format!("{name} must be at least 1")));
        }
        if self.pad && self.sizes.is_empty() {
            return Err(Error::invalid_input("pad needs the sizes to pad to"));
        }
        let is_allowed = |size: &usize| {
            (self.min_size..=self.max_size).contains(size) && size.is_multiple_of(self.multiple_of)
        };
        if let Some(size) = self.sizes.iter().find(|size| !is_allowed(size)) {
            return Err(Error::invalid_input(format!(
                "the size {size} goes against min_size, max_size or multiple_of"
            )));
        }
        let most = self.max_size.min(self.look_ahead.unwrap_or(usize::MAX));
        match self.min_size.checked_next_multiple_of(self.multiple_of) {
            Some(least) if least <= most => Ok(()),
            _ => Err(Error::invalid_input(format!(
                "no batch size from {} to {most} is a multiple of {}",
                self.min_size, self.multiple_of
            ))),
        }
    }

    /// How many items are taken from the source, and sorted, at a time.
    pub(crate) fn window(&self) -> usize {
        match self.sort {
            Sort::Never => 1,
            Sort::Window(items) => items,
            Sort::All => usize::MAX,
        }
    }
}
