//! The behaviour tests that every gpu-headroom backend must pass, and a stress test.
//!
//! A backend gets the whole suite from one call of [`conformance!`]. Other runners can list the
//! [`cases`] and run each on a [`Subject`]:
//!
//! ```
//! # use gpu_headroom_sim as _;
//! use gpu_conformance::{Outcome, Subject};
//!
//! let sim = Subject::named("sim")?;
//! for case in gpu_conformance::cases().filter(|case| case.name().starts_with("registry::")) {
//!     assert_eq!(case.run(&sim), Outcome::Passed, "{}", case.name());
//! }
//! # Ok::<(), gpu_core::Error>(())
//! ```
//!
//! The cases are safe on a device that others are using. They fill only a pretended device of
//! 128 MiB, and every one of them fails if it leaks.

#[doc(hidden)]
pub mod child;

mod cases;
mod check;
mod harness;
mod raw;
mod rig;
mod spy;
mod stress;
mod subject;

pub use cases::{Case, case, cases};
pub use check::Outcome;
#[doc(hidden)]
pub use harness::{run_as_main, run_as_one_test};
pub use stress::{StressReport, stress};
pub use subject::Subject;
