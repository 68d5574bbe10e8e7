//! Tests across crates.

/// The whole programs in the README and the manual run.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/sim-and-host.md")]
#[doc = include_str!("../../docs/sweeps.md")]
struct Manual;
