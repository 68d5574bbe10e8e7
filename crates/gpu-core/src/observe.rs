//! A hook that sees what a program does with its memory, for recording traces.

use std::panic::Location;

use crate::{Error, MemoryPool};

/// One thing that a program did. A stream goes by the pool's number for it, which a later stream
/// may take over, and an address names a block from its `Alloc` to its `Free`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants explain their fields")]
pub enum Activity<'a> {
    /// The code at `site` got a block of `bytes`.
    #[non_exhaustive]
    Alloc { address: u64, bytes: u64, stream: u64, site: &'static Location<'static> },
    /// The code at `site` asked for `bytes` in vain.
    #[non_exhaustive]
    Failed { error: &'a Error, bytes: u64, stream: u64, site: &'static Location<'static> },
    /// A block was used on another stream than its own, for the first time.
    #[non_exhaustive]
    Use { address: u64, stream: u64 },
    /// A block is about to return to the pool.
    #[non_exhaustive]
    Free { address: u64 },
    /// The host waited for a stream's work.
    #[non_exhaustive]
    Sync { stream: u64 },
}

/// Receives a [`Context`](crate::Context)'s activity, on the thread where it happens.
pub trait Observer: Send + Sync {
    /// Takes note of one activity. It may read the pool's statistics, but must not touch buffers.
    fn observe(&self, activity: Activity<'_>, pool: &dyn MemoryPool);
}
