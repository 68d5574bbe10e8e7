//! Tells what an accelerator failure means, and whether a smaller batch can help.
//!
//! A [`Classifier`] reads a [`Failure`](gpu_core::classify::Failure) that is at hand, and its
//! [`Scanner`] reads output as it arrives. This crate has the rules that belong to no vendor.
//! Each backend brings its own, and [`Classifier::for_program`] joins them all.
//!
//! ```
//! use gpu_classify::Classifier;
//! use gpu_core::classify::Class;
//!
//! let mut scanner = Classifier::new().scanner();
//! scanner.feed(b"step 41\nmemory allocation of 1073741824 by");
//! scanner.feed(b"tes failed\n");
//! let verdict = scanner.verdict(None);
//! assert_eq!(verdict.class, Class::HostOom);
//! assert_eq!(verdict.requested_bytes, Some(1 << 30));
//! assert_eq!(verdict.line, Some(2));
//! ```

mod advice;
mod automaton;
mod classifier;
mod format;
mod hits;
mod lines;
mod outline;
mod passage;
mod phrase;
mod ranking;
mod reader;
mod records;
mod rulebook;
mod scanner;
mod sizes;
mod tokens;
mod typed;

pub use classifier::Classifier;
pub use scanner::{Scanner, Significance};
