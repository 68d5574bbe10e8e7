//! The boundary between the safe layer and an allocator.

use std::any::Any;
use std::sync::{Arc, Weak};
use std::time::Instant;

use async_trait::async_trait;

use crate::device::Device;
use crate::timeline::Timeline;
use crate::{Error, ErrorKind, Result};

/// A pool's own number for a stream that is attached to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamId(pub u32);

/// A range of device memory that a pool handed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Block {
    /// Where it starts.
    pub address: u64,
    /// Whatever lets the pool find its record again.
    pub tag: u64,
}

impl Block {
    /// The block at `address`, which its pool knows as `tag`.
    #[inline]
    pub const fn new(address: u64, tag: u64) -> Self {
        Self { address, tag }
    }
}

/// Whether the pool may wait for a stream's unfinished work in order to reuse its memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sharing {
    /// It may, when memory is short.
    #[default]
    Shared,
    /// It may not. For a stream that runs collectives, where waiting can deadlock.
    Isolated,
}

/// The life of a stream that records a graph. Its memory is the graph's private pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CapturePhase {
    /// Work is being captured. The pool must not poll, wait, trim or unmap, for any stream.
    Recording,
    /// The graph exists. Memory freed on the stream stays mapped, and nobody may take it.
    Held,
    /// The graph is gone, and the stream is ordered after its last launch.
    Released,
}

/// How a pool is set up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolOptions {
    /// The most bytes that the pool may hold. By default, whatever the device will give.
    pub budget: Option<u64>,
    /// Bytes of the device that the pool leaves free, for libraries that allocate for themselves.
    pub reserve: u64,
    /// Use plain segments even where the device has paging.
    pub segments: bool,
}

/// A pool's state and history. Sizes are bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// The most that the pool may hold.
    pub budget: u64,
    /// What it leaves free on the device for others.
    pub reserve: u64,
    /// Held by buffers, rounding included.
    pub live: u64,
    /// Freed, but not yet known to be finished with on other streams.
    pub pending: u64,
    /// Free and ready for reuse.
    pub cached: u64,
    /// Taken from the device: the sum of the three above.
    pub reserved: u64,
    /// The greatest `live` so far.
    pub peak_live: u64,
    /// The greatest `reserved` so far.
    pub peak_reserved: u64,
    /// The largest page that the pool maps, or `None` on plain segments.
    pub page_size: Option<u64>,
    /// Blocks handed out.
    pub allocations: u64,
    /// Requests that failed for lack of memory.
    pub failures: u64,
    /// Times that the pool gave up idle memory in one place to serve a request in another.
    pub evictions: u64,
    /// The memory given up those times. A fast rise means that the pool is thrashing.
    pub evicted_bytes: u64,
    /// Times that the pool made the host wait for the device.
    pub blocking_waits: u64,
}

/// Asks one pressure callback to give memory back, for a request of this size. An error says why
/// the callback could not be heard from.
pub type Relief = dyn Fn(u64) -> Result<()> + Send + Sync;

/// A stream-ordered allocator for one device.
///
/// # Safety
///
/// A block is valid for the requested size plus the device's padding, is aligned as the device
/// asks, and overlaps no other live block. Work queued on the allocating stream runs after all
/// work that used the same memory before. Memory stays valid until that work has completed, even
/// if the pool is dropped.
#[async_trait]
pub unsafe trait MemoryPool: Any + Send + Sync {
    /// The device whose memory this is.
    fn device(&self) -> &Arc<dyn Device>;

    /// Introduces a stream, by the timeline that tells how far its work has got.
    ///
    /// # Safety
    ///
    /// The stream belongs to the pool's device and stays alive until it is detached.
    unsafe fn attach(&self, timeline: Arc<Timeline>, sharing: Sharing) -> Result<StreamId>;

    /// Says that a stream is about to be destroyed. Its work may be unfinished, and this is the
    /// last chance to mark it.
    ///
    /// # Safety
    ///
    /// No live block was allocated or used on the stream, and the id is not used again.
    unsafe fn detach(&self, stream: StreamId);

    /// Allocates for use on a stream. May wait for the device, but never for another owner.
    fn try_alloc(&self, bytes: u64, on: StreamId) -> Result<Block>;

    /// Allocates, waiting first come first served for other owners to free memory. Dropping the
    /// future gives up its place. A request that can never fit fails at once.
    async fn alloc(&self, bytes: u64, on: StreamId, until: Instant) -> Result<Block>;

    /// Takes a block back, without blocking.
    ///
    /// # Safety
    ///
    /// The block is live and this pool's. All work that uses it is already queued, on the
    /// allocating stream or on one of `used_on`, which are attached.
    unsafe fn release(&self, block: Block, used_on: &[StreamId]);

    /// Gives idle memory back to the device until at most `keep` bytes are reserved, as far as
    /// that is possible, and returns how much. May wait for the device.
    fn trim(&self, keep: u64) -> Result<u64>;

    /// The current figures. Makes no driver call.
    fn stats(&self) -> PoolStats;

    /// Tells the pool that the device is lost. Later requests should return `error`.
    ///
    /// Anyone may say so, so it is no proof that the device's work has stopped.
    fn device_lost(&self, _error: &Error) {}

    /// Registers a function to call, with no lock held, before a request fails.
    fn add_relief(&self, _relief: Weak<Relief>) {}

    /// Starts measuring peak live bytes, and returns a token for [`end_peak`](Self::end_peak).
    fn begin_peak(&self) -> u64 {
        0
    }

    /// The most bytes that were live since `token` was made, if the pool measures that.
    fn end_peak(&self, _token: u64) -> Option<u64> {
        None
    }

    /// Moves a stream through the phases of a capture, in their order.
    ///
    /// # Safety
    ///
    /// The stream is attached, had no allocation before `Recording`, and is in the phase named.
    unsafe fn set_capture_phase(&self, _stream: StreamId, _phase: CapturePhase) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "this pool cannot hold memory for a graph"))
    }
}
