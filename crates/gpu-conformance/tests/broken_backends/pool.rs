//! The standard pool, with one flaw in how it is called.

use std::sync::Arc;
use std::time::Instant;

use gpu_core::pool::{Block, PoolOptions, PoolStats, Sharing, StreamId};
use gpu_core::timeline::Timeline;
use gpu_core::{Device, MemoryPool, Result, async_trait};
use gpu_pool::Pool;

use crate::Flaw;

pub(crate) struct BrokenPool {
    flaw: Flaw,
    pool: Pool,
}

impl BrokenPool {
    pub(crate) fn new(flaw: Flaw, device: &Arc<dyn Device>, options: &PoolOptions) -> Result<Self> {
        let mut options = options.clone();
        options.budget.take_if(|_| flaw == Flaw::PoolIgnoresItsBudget);
        Ok(Self { flaw, pool: Pool::new(Arc::clone(device), &options)? })
    }
}

// SAFETY: none, on purpose, as for the broken device.
#[allow(unsafe_op_in_unsafe_fn, reason = "each method passes its caller's promise on")]
#[async_trait]
unsafe impl MemoryPool for BrokenPool {
    fn device(&self) -> &Arc<dyn Device> {
        self.pool.device()
    }

    unsafe fn attach(&self, timeline: Arc<Timeline>, sharing: Sharing) -> Result<StreamId> {
        self.pool.attach(timeline, sharing)
    }

    unsafe fn detach(&self, stream: StreamId) {
        self.pool.detach(stream);
    }

    fn try_alloc(&self, bytes: u64, on: StreamId) -> Result<Block> {
        let rounded_down = bytes - bytes % 512;
        let bytes = if self.flaw == Flaw::PoolBlocksOverlap { rounded_down } else { bytes };
        self.pool.try_alloc(bytes, on)
    }

    async fn alloc(&self, bytes: u64, on: StreamId, until: Instant) -> Result<Block> {
        self.pool.alloc(bytes, on, until).await
    }

    unsafe fn release(&self, block: Block, used_on: &[StreamId]) {
        let used_on = if self.flaw == Flaw::PoolForgetsOtherStreams { &[] } else { used_on };
        self.pool.release(block, used_on);
    }

    fn trim(&self, keep: u64) -> Result<u64> {
        if self.flaw == Flaw::PoolNeverTrims { Ok(0) } else { self.pool.trim(keep) }
    }

    fn stats(&self) -> PoolStats {
        self.pool.stats()
    }
}
