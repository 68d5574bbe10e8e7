//! Everything that reads a trace.

mod explain;
mod input;
mod pickle;
mod replay;
mod rows;
mod snapshot;
mod stacks;
mod trace;

pub use explain::{Cause, Diagnosis, Explanation, Leak, LineUse, Oom};
pub use input::read;
pub use replay::{Calls, MinCapacity, Outcome, Replay};
pub use stacks::SourceLine;
pub use trace::Trace;
