//! Batch-size policies, a retry loop and sweeps for work that may not fit.
//!
//! [`Batches`] runs a step over items on one device or several. It is a thin driver over
//! [`job::Job`], the retry loop itself, which other drivers can use for steps that run elsewhere.
//! Sizes come from a [`BatchPolicy`](gpu_core::BatchPolicy), by default [`Adaptive`].

pub mod job;
pub mod sweep;

mod driver;
mod error;
mod options;
mod policy;
mod report;

pub use driver::{Batch, Batches, Lane, SinkResult, Spread};
pub use error::{JobError, StepError, Stop};
pub use options::{Options, Sort};
pub use policy::{Adaptive, Doubling, Fixed};
pub use report::{Report, Results, Skipped};
