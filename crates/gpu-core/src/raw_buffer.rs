//! A buffer as plain data, for an allocator that hands memory to another library.

use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Arc;

use crate::allocation::Allocation;
use crate::pool::Block;
use crate::{Buffer, Pod, Result, Stream};

/// Stands in `home` for a buffer that has more to remember than its parts, and was boxed.
const BOXED: usize = 0;

/// What [`Buffer::into_raw`] leaves of a buffer. The memory stays allocated until
/// [`Buffer::from_raw`] takes it back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct RawBuffer {
    /// Where the memory starts on the device.
    pub address: u64,
    /// The number of elements.
    pub len: usize,
    /// The pool's tag, or the box.
    tag: u64,
    home: usize,
}

impl<T: Pod> Buffer<T> {
    /// Gives up the buffer, for any work on [its own stream](Self::stream), which first waits for
    /// the buffer's uses elsewhere. Where there are none, this takes no lock and no host memory.
    #[inline]
    pub fn into_raw(mut self) -> Result<RawBuffer> {
        let (Block { address, tag }, len) = (self.allocation.block, self.len());
        if !self.allocation.is_at_home() {
            self.address_mut(&self.stream().clone())?;
            let tag = Box::into_raw(Box::new(self)).expose_provenance() as u64;
            return Ok(RawBuffer { address, len, tag, home: BOXED });
        }
        // The buffer's count of its stream passes to the parts.
        let home = Arc::as_ptr(&ManuallyDrop::new(self).stream().0).expose_provenance();
        Ok(RawBuffer { address, len, tag, home })
    }

    /// Takes a buffer back, as last written by the work that is queued on its own stream.
    ///
    /// # Safety
    ///
    /// `raw` came unchanged from [`into_raw`](Self::into_raw) on a `Buffer<T>`, and is not taken
    /// back again. All work that used it meanwhile is queued on that stream or, until the result
    /// is dropped, is announced with [`record_use`](Self::record_use).
    #[inline]
    pub unsafe fn from_raw(raw: RawBuffer) -> Self {
        if raw.home == BOXED {
            // SAFETY: the caller's promise: this is the box that `into_raw` made.
            return *unsafe { Box::from_raw(ptr::with_exposed_provenance_mut(raw.tag as usize)) };
        }
        // SAFETY: the caller's promise: this is the count that `into_raw` kept.
        let home = Stream(unsafe { Arc::from_raw(ptr::with_exposed_provenance(raw.home)) });
        Self::new(Allocation::new(Block::new(raw.address, raw.tag), home, None), raw.len)
    }
}
