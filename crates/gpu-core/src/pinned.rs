//! Page-locked host memory, cached because drivers take milliseconds to pin it.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use concurrent_queue::ConcurrentQueue;

use crate::error::log_failure;
use crate::fork::Origin;
use crate::sync::Mutex;
use crate::timeline::Mark;
use crate::{Context, Device, Error, ErrorKind, Pod, Result};

/// What [`Device::allocate_pinned`] guarantees.
const ALIGNMENT: usize = 64;
const SMALLEST_CHUNK: usize = 4096;
/// Above this, a miss first frees what is cached: the program has moved on to other sizes.
const MOST_CACHED_ON_MISS: usize = 64 << 20;

/// One pinned allocation, which is freed on drop.
struct Chunk {
    device: Arc<dyn Device>,
    origin: Origin,
    memory: NonNull<u8>,
    bytes: usize,
    /// Completes after the copy that is using the memory, if there is one.
    busy_until: Option<Mark>,
}

// SAFETY: a chunk owns its memory, which is not tied to a thread.
unsafe impl Send for Chunk {}
// SAFETY: a shared chunk gives no way to write.
unsafe impl Sync for Chunk {}

impl Chunk {
    fn is_idle(&mut self) -> bool {
        self.busy_until.take_if(|mark| matches!(mark.poll(), Ok(true)));
        self.busy_until.is_none()
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        if self.origin.is_elsewhere() {
            return;
        }
        if let Some(Err(error)) = self.busy_until.as_ref().map(Mark::wait)
            && error.kind() != ErrorKind::DeviceLost
        {
            return tracing::warn!(%error, "leaking pinned memory that a copy may still use");
        }
        // SAFETY: the memory is this device's, and no copy can touch it any more.
        log_failure("free pinned memory", unsafe {
            self.device.free_pinned(self.memory, self.bytes)
        });
    }
}

pub(crate) struct PinnedCache {
    device: Arc<dyn Device>,
    origin: Origin,
    /// Oldest first, so the likeliest to be idle comes first.
    chunks: Mutex<Vec<Chunk>>,
    /// On their way there, since that lock is held across polls and a drop must not wait for it.
    returned: ConcurrentQueue<Chunk>,
}

impl PinnedCache {
    pub(crate) fn new(device: Arc<dyn Device>, origin: Origin) -> Self {
        Self { device, origin, chunks: Mutex::default(), returned: ConcurrentQueue::unbounded() }
    }

    /// `may_poll` is false during a capture, when drivers forbid queries and frees.
    fn take(&self, bytes: usize, may_poll: bool) -> Result<Chunk> {
        let bytes = size_class(bytes);
        let mut chunks = self.chunks.lock();
        chunks.extend(self.returned.try_iter());
        let is_idle = |chunk: &mut Chunk| chunk.busy_until.is_none() || may_poll && chunk.is_idle();
        if let Some(at) = chunks.iter_mut().position(|c| c.bytes == bytes && is_idle(c)) {
            return Ok(chunks.remove(at));
        }
        let mut stale = Vec::new();
        if may_poll && chunks.iter().map(|chunk| chunk.bytes).sum::<usize>() > MOST_CACHED_ON_MISS {
            stale.extend(chunks.extract_if(.., Chunk::is_idle));
        }
        drop(chunks);
        drop(stale);

        let memory = match self.device.allocate_pinned(bytes) {
            Err(error) if may_poll && error.kind() == ErrorKind::HostOutOfMemory => {
                self.trim();
                self.device.allocate_pinned(bytes)?
            }
            first_try => first_try?,
        };
        // SAFETY: the allocation is ours and this long. Rust may not read it uninitialised.
        unsafe { memory.write_bytes(0, bytes) };
        let (device, origin) = (Arc::clone(&self.device), self.origin);
        Ok(Chunk { device, origin, memory, bytes, busy_until: None })
    }

    /// Frees everything, waiting for abandoned copies.
    pub(crate) fn trim(&self) {
        let chunks = std::mem::take(&mut *self.chunks.lock());
        drop(chunks);
        self.returned.try_iter().for_each(drop);
    }
}

/// Four classes to each doubling, so that near sizes share chunks and under a quarter is wasted.
fn size_class(bytes: usize) -> usize {
    let bytes = bytes.max(SMALLEST_CHUNK);
    bytes.next_multiple_of(1 << (bytes.ilog2() - 2))
}

/// Host memory that a device can copy from and to while the host does other work. It derefs to a
/// slice, and returns to a cache on drop.
pub struct Pinned<T = u8> {
    /// `None` only once dropped or leaked.
    chunk: Option<Chunk>,
    len: usize,
    context: Context,
    element: PhantomData<T>,
}

impl Context {
    /// Allocates pinned host memory for `len` elements, with unspecified contents.
    pub fn pinned<T: Pod>(&self, len: usize) -> Result<Pinned<T>> {
        const { assert!(align_of::<T>() <= ALIGNMENT, "pinned memory is aligned to 64 bytes") };
        let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= usize::MAX / 4);
        let bytes = bytes.ok_or_else(|| {
            Error::new(ErrorKind::TooLarge, format!("{len} elements do not fit the address space"))
        })?;
        let chunk = self.call(|_| self.0.pinned.take(bytes, !self.is_capturing()))?;
        Ok(Pinned { chunk: Some(chunk), len, context: self.clone(), element: PhantomData })
    }
}

impl<T> Pinned<T> {
    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    pub(crate) fn as_raw(&self) -> *mut u8 {
        self.chunk.as_ref().map_or(std::ptr::null_mut(), |chunk| chunk.memory.as_ptr())
    }

    /// The mark after the copy that uses this memory. Only a `Transfer` holds a `Pinned` with one.
    pub(crate) fn busy_until(&self) -> Option<&Mark> {
        self.chunk.as_ref()?.busy_until.as_ref()
    }

    pub(crate) fn set_busy_until(&mut self, mark: Option<Mark>) {
        if let Some(chunk) = &mut self.chunk {
            chunk.busy_until = mark;
        }
    }

    /// Gives the memory up for good, when nothing can tell whether a copy still uses it.
    pub(crate) fn leak(mut self) {
        std::mem::forget(self.chunk.take());
    }
}

impl<T: Pod> Deref for Pinned<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the chunk is aligned, initialised and long enough, any bytes are a valid `T`,
        // and a `Pinned` is out of reach while a copy uses it.
        unsafe { std::slice::from_raw_parts(self.as_raw().cast(), self.len) }
    }
}

impl<T: Pod> DerefMut for Pinned<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.as_raw().cast(), self.len) }
    }
}

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        let cache = &self.context.0.pinned;
        if let Some(chunk) = self.chunk.take().filter(|_| !cache.origin.is_elsewhere()) {
            _ = cache.returned.push(chunk);
        }
    }
}

impl<T> fmt::Debug for Pinned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pinned([{}; {}])", std::any::type_name::<T>(), self.len)
    }
}
