//! Batch sizes, retries and sweeps for work that may not fit.
//!
//! [`Batches`] runs a step over items on one device or several, and [`Service`] over the items that
//! tasks submit. Both join three parts, as the workers and the Python package do:
//!
//! | Part | Holds |
//! |---|---|
//! | [`Sizer`] | What is known of one step on one device. It asks a [`policy::BatchPolicy`] |
//! | [`job::Job`] | The items of one call, and the order of their results |
//! | [`Runner`] | Where the step runs, and its [`meter::Meter`] |

pub mod job;
pub mod meter;
pub mod sweep;

mod driver;
mod error;
mod options;
mod policies;
mod report;
mod runner;
mod sizer;

pub use driver::{Batch, Batches, Drive, Lane, Service, SinkResult, Spread, SubmitError};
#[doc(hidden)]
pub use driver::{Feed, OnDevice, SizerOf, catch_out_of_memory};
pub use error::{JobError, StepError, Stop};
pub use gpu_core::policy;
pub use options::{Cut, OnError, Options, Sort};
pub use policies::{Adaptive, Doubling};
pub use report::{Report, Results, Skipped};
pub use runner::{Called, Runner};
pub use sizer::{Advice, Remedy, Sizer};
