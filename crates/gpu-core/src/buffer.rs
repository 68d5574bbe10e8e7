//! Typed device memory, and views of part of it.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use crate::allocation::Allocation;
use crate::users::{Access, Use};
use crate::{Error, Pod, Result, Stream};

/// Device memory for `len` values of `T`. It returns to its pool on drop, without blocking, and
/// is not reused until the work queued on it has completed.
pub struct Buffer<T = u8> {
    pub(crate) allocation: Allocation,
    len: usize,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> Buffer<T> {
    #[inline(always)]
    pub(crate) fn new(allocation: Allocation, len: usize) -> Self {
        Self { allocation, len, element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The stream that it was allocated on.
    pub fn stream(&self) -> &Stream {
        &self.allocation.home
    }

    /// A view of some of the elements, for reading.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Slice<'_, T>> {
        Slice::from(self).slice(range)
    }

    /// A view of some of the elements, for writing.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<SliceMut<'_, T>> {
        self.slice(range).map(SliceMut)
    }

    /// The device address, for work that reads the buffer on `stream`.
    ///
    /// The stream is ordered after the latest write on any other, and the memory is not reused
    /// before that work has completed. Queue it before the buffer is next used on another stream
    /// or by a graph. That use then waits for all that `stream` has queued, where an address from
    /// a [`Submission`](crate::Submission) makes it wait for the one operation.
    pub fn address(&self, stream: &Stream) -> Result<u64> {
        Slice::from(self).address(stream)
    }

    /// Like [`address`](Self::address), for work that writes. It is ordered after reads too.
    pub fn address_mut(&mut self, stream: &Stream) -> Result<u64> {
        SliceMut::from(self).address_mut(stream)
    }

    /// The device address, with nothing ordered or noted. Work on [its own stream](Self::stream)
    /// may use it until the buffer drops, as long as no other stream or graph does.
    #[inline]
    pub fn raw_address(&self) -> u64 {
        self.allocation.block.address
    }

    /// Keeps the memory from being reused until `stream` has finished the work that is queued on
    /// it when the buffer drops. It orders nothing, so it is for code that does its own ordering.
    #[inline]
    pub fn record_use(&self, stream: &Stream) -> Result<()> {
        self.allocation.access(stream, open_ended(stream, Access::Hold))
    }
}

#[inline]
fn open_ended(stream: &Stream, access: Access) -> Use {
    Use { access, point: stream.now(), is_open_ended: true }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (element, address) = (std::any::type_name::<T>(), self.allocation.block.address);
        write!(f, "Buffer([{element}; {}] at {address:#x})", self.len)
    }
}

/// Part of a [`Buffer`], for reading.
#[derive(Clone, Copy, Debug)]
pub struct Slice<'a, T> {
    buffer: &'a Buffer<T>,
    start: usize,
    len: usize,
}

impl<T: Pod> Slice<'_, T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A view of some of these elements.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        if start > end || end > self.len {
            let message = format!("the range {start}..{end} is not within {} elements", self.len);
            return Err(Error::invalid_input(message));
        }
        Ok(Self { buffer: self.buffer, start: self.start + start, len: end - start })
    }

    /// The address of the first element. See [`Buffer::address`].
    pub fn address(&self, stream: &Stream) -> Result<u64> {
        self.address_for(stream, open_ended(stream, Access::Read))
    }

    pub(crate) fn address_for(&self, stream: &Stream, new: Use) -> Result<u64> {
        self.buffer.allocation.access(stream, new).map(|()| self.start_address())
    }

    pub(crate) fn start_address(&self) -> u64 {
        self.buffer.raw_address() + self.start as u64 * size_of::<T>() as u64
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.len as u64 * size_of::<T>() as u64
    }
}

/// Part of a [`Buffer`], for writing.
#[derive(Debug)]
pub struct SliceMut<'a, T>(pub(crate) Slice<'a, T>);

impl<T: Pod> SliceMut<'_, T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// A view of some of these elements.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<SliceMut<'_, T>> {
        self.0.slice(range).map(SliceMut)
    }

    /// The address of the first element. See [`Buffer::address_mut`].
    pub fn address_mut(&mut self, stream: &Stream) -> Result<u64> {
        self.0.address_for(stream, open_ended(stream, Access::Write))
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.0.bytes()
    }
}

impl<'a, T> From<&'a Buffer<T>> for Slice<'a, T> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        Self { buffer, start: 0, len: buffer.len }
    }
}

impl<'a, T> From<&'a mut Buffer<T>> for SliceMut<'a, T> {
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        Self(Slice::from(&*buffer))
    }
}
