//! Reads, records, replays and explains allocation traces and memory snapshots.
//!
//! [`Recorder`] writes what a program does with its pool. The rest needs the `analysis` feature:
//! `read` takes such a recording, a plain CSV trace or a PyTorch snapshot, `Replay` runs it through
//! the pool on a simulated device, and `Explanation` says where the memory went.

#[cfg(feature = "analysis")]
mod analysis;
mod record;

#[cfg(feature = "analysis")]
pub use analysis::*;
pub use record::Recorder;
