//! Batch-size policies, a retry loop and sweeps for work that may not fit.
//!
//! [`Batches`] runs a step over items on one device or several. It is a thin driver over
//! [`job::Job`], the retry loop itself, which other drivers can use for steps that run elsewhere.
//! Sizes come from a [`BatchPolicy`](policy::BatchPolicy), by default [`Adaptive`]. The
//! [`policy`] module has all that is needed to write another.

pub mod job;
pub mod sweep;

mod driver;
mod error;
mod options;
mod policies;
mod report;

pub use driver::{Batch, Batches, Lane, SinkResult, Spread};
pub use error::{JobError, StepError, Stop};
pub use gpu_core::policy;
pub use options::{Options, Sort};
pub use policies::{Adaptive, Doubling, Fixed};
pub use report::{Report, Results, Skipped};
