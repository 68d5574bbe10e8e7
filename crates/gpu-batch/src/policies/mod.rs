//! The policies that come with the crate.

mod adaptive;
mod doubling;
mod fixed;

pub use adaptive::Adaptive;
pub use doubling::Doubling;
pub use fixed::Fixed;
