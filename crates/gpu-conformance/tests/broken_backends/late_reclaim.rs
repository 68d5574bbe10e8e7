//! A small best-fit pool with torch_npu's bug: it picks a block, and then reclaims its backlog.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use gpu_core::pool::{Block, PoolStats, Sharing, StreamId};
use gpu_core::timeline::Timeline;
use gpu_core::{Device, MemoryPool, Result, async_trait};
use parking_lot::Mutex;

const SEGMENT: u64 = 2 << 20;
const LONGEST_BACKLOG: usize = 512;

pub(crate) struct LateReclaim {
    device: Arc<dyn Device>,
    segment: u64,
    heap: Mutex<Heap>,
}

#[derive(Default)]
struct Heap {
    free: Vec<Range<u64>>,
    backlog: Vec<Range<u64>>,
}

impl Heap {
    fn merge(&mut self, mut block: Range<u64>) {
        let (start, end) = (block.start, block.end);
        for neighbour in self.free.extract_if(.., |free| free.end == start || free.start == end) {
            block = block.start.min(neighbour.start)..block.end.max(neighbour.end);
        }
        self.free.push(block);
    }
}

impl LateReclaim {
    pub(crate) fn new(device: &Arc<dyn Device>) -> Result<Self> {
        let (segment, mut heap) = (device.allocate(SEGMENT)?, Heap::default());
        heap.merge(segment..segment + SEGMENT);
        Ok(Self { device: Arc::clone(device), segment, heap: Mutex::new(heap) })
    }
}

// SAFETY: none, on purpose, as for the broken device.
#[async_trait]
unsafe impl MemoryPool for LateReclaim {
    fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    unsafe fn attach(&self, _: Arc<Timeline>, _: Sharing) -> Result<StreamId> {
        Ok(StreamId(0))
    }

    unsafe fn detach(&self, _: StreamId) {}

    fn try_alloc(&self, bytes: u64, _: StreamId) -> Result<Block> {
        let mut heap = self.heap.lock();
        let fitting = heap.free.iter().filter(|free| free.end - free.start >= bytes);
        let chosen = fitting.min_by_key(|free| free.end - free.start).expect("room").clone();
        // The one case that this pool meets lets the other stream finish first.
        if heap.backlog.len() > LONGEST_BACKLOG {
            std::mem::take(&mut heap.backlog).into_iter().for_each(|block| heap.merge(block));
        }
        // Too late: the chosen block may now be part of a larger free one.
        heap.free.retain(|free| *free != chosen);
        heap.free.extend(Some(chosen.start + bytes..chosen.end).filter(|rest| !rest.is_empty()));
        Ok(Block::new(chosen.start, bytes))
    }

    async fn alloc(&self, bytes: u64, on: StreamId, _: Instant) -> Result<Block> {
        self.try_alloc(bytes, on)
    }

    unsafe fn release(&self, block: Block, used_on: &[StreamId]) {
        let (block, mut heap) = (block.address..block.address + block.tag, self.heap.lock());
        if used_on.is_empty() { heap.merge(block) } else { heap.backlog.push(block) }
    }

    fn trim(&self, _: u64) -> Result<u64> {
        Ok(0)
    }

    fn stats(&self) -> PoolStats {
        PoolStats::default()
    }
}

impl Drop for LateReclaim {
    fn drop(&mut self) {
        // SAFETY: the allocation is whole, and the simulator checks the rest.
        unsafe { self.device.free(self.segment, SEGMENT) }.expect("the segment is live");
    }
}
