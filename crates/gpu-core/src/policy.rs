//! How the size of the next batch is chosen.

/// Chooses batch sizes.
pub trait BatchPolicy: Send {}
