//! Tests across crates.

/// The Rust in the README and the manual compiles, and runs unless it needs hardware.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/batches.md")]
#[doc = include_str!("../../docs/classify.md")]
#[doc = include_str!("../../docs/graphs.md")]
#[doc = include_str!("../../docs/guard.md")]
#[doc = include_str!("../../docs/kernels.md")]
#[doc = include_str!("../../docs/pool.md")]
#[doc = include_str!("../../docs/sim-and-host.md")]
#[doc = include_str!("../../docs/sweeps.md")]
struct Manual;
