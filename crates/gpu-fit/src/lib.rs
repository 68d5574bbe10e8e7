//! Predicts a PyTorch script's GPU memory with no GPU.
//!
//! A [`DryRun`] runs the script on a card that is not there, and gives a [`Recording`] of what it
//! allocated. [`Replay`] puts that through a model of PyTorch's allocator, and an [`Answer`] says
//! whether it fits a [`Card`]. [`largest_batch`] repeats this over batch sizes.

mod allocator;
mod answer;
mod cards;
mod dry_run;
mod recording;
mod replay;
mod search;
mod snapshot;

pub use allocator::Settings;
pub use answer::{Answer, LineUse, Split};
pub use cards::{CARDS, Card, LIBRARY_BYTES};
pub use dry_run::DryRun;
pub use recording::{Block, Event, Note, Recording, Role, Site};
pub use replay::Replay;
pub use search::{Search, largest_batch};
pub use snapshot::snapshot;
