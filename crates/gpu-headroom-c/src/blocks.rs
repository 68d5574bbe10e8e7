//! Buffers by address, since that is all that a framework gives back.

use std::collections::HashMap;

use crossbeam_utils::CachePadded;
use foldhash::fast::FixedState;
use gpu_headroom::{Buffer, Result, Stream};
use parking_lot::{Mutex, MutexGuard};

/// A prime, so that the regions of different streams do not fall in step.
const SHARDS: usize = 251;

/// Neighbours share a shard. They are mostly one stream's, so threads seldom meet.
const NEIGHBOURHOOD: u64 = 2 << 20;

type Shard = HashMap<u64, Buffer, FixedState>;

pub(crate) struct Blocks([CachePadded<Mutex<Shard>>; SHARDS]);

impl Blocks {
    pub(crate) fn new() -> Self {
        Self(std::array::from_fn(|_| CachePadded::default()))
    }

    #[inline]
    fn shard(&self, address: u64) -> MutexGuard<'_, Shard> {
        self.0[(address / NEIGHBOURHOOD) as usize % SHARDS].lock()
    }

    /// Allocates, and returns the address.
    #[inline]
    pub(crate) fn add(&self, bytes: usize, on: &Stream) -> Result<u64> {
        let buffer = on.alloc(bytes)?;
        let address = buffer.raw_address();
        self.shard(address).insert(address, buffer);
        Ok(address)
    }

    #[inline]
    pub(crate) fn remove(&self, address: u64) -> Option<Buffer> {
        self.shard(address).remove(&address)
    }

    pub(crate) fn with<R>(&self, address: u64, action: impl FnOnce(&Buffer) -> R) -> Option<R> {
        self.shard(address).get(&address).map(action)
    }
}
