//! The policies that ship.

mod adaptive;
mod doubling;

pub use adaptive::Adaptive;
pub(crate) use adaptive::SHARE_OF_FATAL;
pub use doubling::Doubling;
