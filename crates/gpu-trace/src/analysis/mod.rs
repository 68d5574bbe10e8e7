//! Everything that reads a trace.

mod compression;
mod explain;
mod fields;
mod input;
mod paths;
mod pickle;
mod ranges;
mod replay;
mod rows;
mod snapshot;
mod stacks;
mod trace;

pub use compression::{decompress, peek};
pub use explain::{Cause, Diagnosis, Explanation, Leak, LineUse, Oom};
pub use input::read;
pub use replay::{Calls, MinCapacity, Outcome, Replay};
pub use stacks::SourceLine;
pub use trace::Trace;
