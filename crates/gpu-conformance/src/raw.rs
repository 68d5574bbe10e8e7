//! Owning handles over a bare [`Device`], so that cases about it read plainly.
//!
//! Nothing here orders work or waits for it unless asked. Memory lasts as long as the [`Raw`], and
//! every [`Queue`] is drained before that.

use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

use gpu_core::device::{Capture, DriverKind, Paging, RawEvent, RawGraph, RawPage, RawStream};
use gpu_core::{Device, Result};
use parking_lot::Mutex;

use crate::check::{Check, MIB, Stop};
use crate::spy::Spy;

/// What new host memory holds, so that a copy that never arrived shows.
pub(crate) const UNWRITTEN: u8 = 0xEE;

type Cleanup = Box<dyn FnOnce(&dyn Device) -> Result<()> + Send>;

/// A device. The spy reports any failure to free what was made through it.
pub(crate) struct Raw {
    spy: Arc<Spy>,
    cleanups: Mutex<Vec<Cleanup>>,
}

/// A range of device memory.
#[derive(Clone, Copy)]
pub(crate) struct Span<'r> {
    pub(crate) address: u64,
    pub(crate) bytes: u64,
    raw: PhantomData<&'r Raw>,
}

/// A range of pinned memory.
#[derive(Clone, Copy)]
pub(crate) struct Host<'r> {
    pub(crate) address: u64,
    pub(crate) bytes: u64,
    raw: PhantomData<&'r Raw>,
}

/// A stream, drained and destroyed on drop.
pub(crate) struct Queue<'r> {
    raw: &'r Raw,
    handle: RawStream,
}

/// An event, destroyed on drop.
pub(crate) struct Marker<'r> {
    raw: &'r Raw,
    handle: RawEvent,
}

/// A graph, destroyed on drop.
pub(crate) struct Recording<'r> {
    capture: &'r dyn Capture,
    handle: RawGraph,
}

impl Raw {
    pub(crate) fn new(spy: Arc<Spy>) -> Self {
        Self { spy, cleanups: Mutex::default() }
    }

    pub(crate) fn spy(&self) -> &Spy {
        &self.spy
    }

    /// Whether taking all the memory could hurt other programs.
    pub(crate) fn is_shared(&self) -> bool {
        self.info().driver == DriverKind::Hardware || self.info().shares_host_memory
    }

    fn finally(&self, cleanup: impl FnOnce(&dyn Device) -> Result<()> + Send + 'static) {
        self.cleanups.lock().push(Box::new(cleanup));
    }

    pub(crate) fn span(&self, bytes: usize) -> Result<Span<'_>> {
        let (address, bytes) = (self.allocate(bytes as u64)?, bytes as u64);
        // SAFETY: cleanups run once, after the queues are drained.
        self.finally(move |device| unsafe { device.free(address, bytes) });
        Ok(Span { address, bytes, raw: PhantomData })
    }

    /// Device memory in which every byte is already `value`.
    pub(crate) fn span_of(&self, bytes: usize, value: u8) -> Result<Span<'_>> {
        let (span, queue) = (self.span(bytes)?, self.queue()?);
        queue.fill(span, value)?;
        queue.synchronize()?;
        Ok(span)
    }

    /// Pinned memory that holds `contents`.
    pub(crate) fn host(&self, contents: &[u8]) -> Result<Host<'_>> {
        let (memory, len) = (self.allocate_pinned(contents.len())?, contents.len());
        // SAFETY: the allocation is new, and this long.
        unsafe { memory.as_ptr().copy_from_nonoverlapping(contents.as_ptr(), len) };
        let address = memory.as_ptr() as u64;
        // SAFETY: the address is not null. Cleanups run once, after the queues are drained.
        self.finally(move |d| unsafe { d.free_pinned(NonNull::new_unchecked(address as _), len) });
        Ok(Host { address, bytes: len as u64, raw: PhantomData })
    }

    pub(crate) fn queue(&self) -> Result<Queue<'_>> {
        Ok(Queue { raw: self, handle: self.create_stream()? })
    }

    /// A stream with some milliseconds of work ahead of it, so that what follows runs late.
    pub(crate) fn busy_queue(&self) -> Result<Queue<'_>> {
        let queue = self.queue()?;
        queue.keep_busy()?;
        Ok(queue)
    }

    /// Skips the case unless the device has paging.
    pub(crate) fn pages(&self) -> Check<Pages<'_>> {
        let paging = self.paging().ok_or_else(|| Stop::skip("the device has no paging"))?;
        Ok(Pages { raw: self, paging, size: paging.granularity() as usize })
    }

    /// Skips the case unless graphs can be captured.
    pub(crate) fn graphs(&self) -> Check<&dyn Capture> {
        if let Some(reason) = self.info().why_no_graphs() {
            return Err(Stop::skip(reason));
        }
        self.capture().ok_or_else(|| Stop::fail("the device claims graphs but has no `Capture`"))
    }
}

impl Deref for Raw {
    type Target = dyn Device;

    fn deref(&self) -> &dyn Device {
        &*self.spy
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        for cleanup in self.cleanups.get_mut().drain(..).rev() {
            let _ = cleanup(&*self.spy);
        }
    }
}

impl Span<'_> {
    pub(crate) fn part(self, offset: usize, bytes: usize) -> Self {
        assert!((offset + bytes) as u64 <= self.bytes);
        Self { address: self.address + offset as u64, bytes: bytes as u64, ..self }
    }
}

impl Host<'_> {
    pub(crate) fn part(self, offset: usize, bytes: usize) -> Self {
        assert!((offset + bytes) as u64 <= self.bytes);
        Self { address: self.address + offset as u64, bytes: bytes as u64, ..self }
    }

    /// What it holds now. Call it once the backend has said that the copies into it are done.
    pub(crate) fn contents(self) -> Vec<u8> {
        // SAFETY: the memory is alive and initialised, and no copy writes it.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.bytes as usize) }.into()
    }
}

impl<'r> Queue<'r> {
    pub(crate) fn fill(&self, span: Span<'r>, value: u8) -> Result<()> {
        // SAFETY: the memory outlives the queue's work.
        unsafe { self.raw.fill(span.address, value, span.bytes, self.handle) }
    }

    pub(crate) fn copy(&self, from: Span<'r>, to: Span<'r>) -> Result<()> {
        assert!(from.bytes == to.bytes && from.address.abs_diff(to.address) >= to.bytes);
        // SAFETY: the ranges are apart, and outlive the queue's work.
        unsafe { self.raw.copy_on_device(to.address, from.address, to.bytes, self.handle) }
    }

    pub(crate) fn upload(&self, from: Host<'r>, to: Span<'r>) -> Result<()> {
        assert_eq!(from.bytes, to.bytes);
        // SAFETY: the memory outlives the queue's work.
        unsafe { self.raw.copy_to_device(to.address, from.address as _, to.bytes, self.handle) }
    }

    pub(crate) fn download(&self, from: Span<'r>, to: Host<'r>) -> Result<()> {
        assert_eq!(from.bytes, to.bytes);
        // SAFETY: the memory outlives the queue's work.
        unsafe { self.raw.copy_to_host(to.address as _, from.address, to.bytes, self.handle) }
    }

    /// Queues writing `contents` to the device.
    pub(crate) fn write(&self, contents: &[u8], to: Span<'r>) -> Result<()> {
        self.upload(self.raw.host(contents)?, to)
    }

    /// Drains the queue, and returns what `span` then holds.
    pub(crate) fn read(&self, span: Span<'r>) -> Result<Vec<u8>> {
        let host = self.raw.host(&vec![UNWRITTEN; span.bytes as usize])?;
        self.download(span, host)?;
        self.synchronize()?;
        Ok(host.contents())
    }

    /// Queues some milliseconds of work. Pinning memory may drain the device, so do that first.
    pub(crate) fn keep_busy(&self) -> Result<()> {
        let (host, span) = (self.raw.host(&vec![0; 2 * MIB])?, self.raw.span(2 * MIB)?);
        let is_real = matches!(self.raw.info().driver, DriverKind::Hardware | DriverKind::Cpu);
        let copies = if is_real { 256 } else { 16 };
        (0..copies).try_for_each(|_| self.upload(host, span))
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { self.raw.synchronize(self.handle) }
    }

    /// Records a new event.
    pub(crate) fn mark(&self) -> Result<Marker<'r>> {
        let marker = Marker { raw: self.raw, handle: self.raw.create_event()? };
        self.record(&marker)?;
        Ok(marker)
    }

    /// Records an event that is new or has completed.
    pub(crate) fn record(&self, marker: &Marker<'r>) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { self.raw.record(marker.handle, self.handle) }
    }

    pub(crate) fn wait_for(&self, marker: &Marker<'r>) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { self.raw.queue_wait(self.handle, marker.handle) }
    }

    /// Destroys the stream with its work unfinished. Returns an event that follows that work.
    pub(crate) fn abandon(self) -> Result<Marker<'r>> {
        let (raw, handle, last) = (self.raw, self.handle, self.mark()?);
        std::mem::forget(self);
        // SAFETY: the stream is alive, and is not used again.
        unsafe { raw.destroy_stream(handle) }.and(Ok(last))
    }

    /// Captures what `work` queues here.
    pub(crate) fn capture(&self, work: impl FnOnce() -> Check) -> Check<Recording<'r>> {
        let capture = self.raw.graphs()?;
        // SAFETY: the stream is alive.
        unsafe { capture.begin(self.handle) }?;
        let queued = work();
        // SAFETY: the stream is capturing, since this thread began.
        let recording = Recording { capture, handle: unsafe { capture.end(self.handle) }? };
        queued.and(Ok(recording))
    }

    pub(crate) fn launch(&self, recording: &Recording<'r>) -> Result<()> {
        // SAFETY: both handles are alive, and the graph's memory outlives the queue's work.
        unsafe { recording.capture.launch(recording.handle, self.handle) }
    }
}

impl Drop for Queue<'_> {
    fn drop(&mut self) {
        let _ = self.synchronize();
        // SAFETY: the stream is alive, and is not used again.
        let _ = unsafe { self.raw.destroy_stream(self.handle) };
    }
}

impl Marker<'_> {
    pub(crate) fn poll(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        unsafe { self.raw.poll(self.handle) }
    }

    pub(crate) fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { self.raw.wait(self.handle) }
    }

    pub(crate) async fn completed(&self) -> Result<()> {
        // SAFETY: the future borrows the event.
        unsafe { self.raw.completed(self.handle) }.await
    }
}

impl Drop for Marker<'_> {
    fn drop(&mut self) {
        // SAFETY: the event is alive, and is not used again.
        let _ = unsafe { self.raw.destroy_event(self.handle) };
    }
}

impl Drop for Recording<'_> {
    fn drop(&mut self) {
        // SAFETY: the graph is alive, and is not used again.
        let _ = unsafe { self.capture.destroy(self.handle) };
    }
}

/// A device's virtual memory.
pub(crate) struct Pages<'r> {
    raw: &'r Raw,
    pub(crate) paging: &'r dyn Paging,
    /// The size of the smallest page.
    pub(crate) size: usize,
}

/// A page that is mapped until this drops. Drain the work on it first.
pub(crate) struct Mapping<'r> {
    paging: &'r dyn Paging,
    pub(crate) span: Span<'r>,
}

impl<'r> Pages<'r> {
    /// Addresses for `count` of the smallest pages.
    pub(crate) fn reserve(&self, count: usize) -> Result<Span<'r>> {
        let bytes = (count * self.size) as u64;
        let address = self.paging.reserve(bytes)?;
        // SAFETY: cleanups run once, after the mappings have dropped.
        self.raw.finally(move |device| unsafe {
            device.paging().map_or(Ok(()), |paging| paging.unreserve(address, bytes))
        });
        Ok(Span { address, bytes, raw: PhantomData })
    }

    /// One page, as large as `count` of the smallest.
    pub(crate) fn page(&self, count: usize) -> Result<(RawPage, usize)> {
        let bytes = count * self.size;
        let page = self.paging.create_page(bytes as u64)?;
        // SAFETY: cleanups run once, after the mappings have dropped.
        self.raw.finally(move |device| unsafe {
            device.paging().map_or(Ok(()), |paging| paging.destroy_page(page, bytes as u64))
        });
        Ok((page, bytes))
    }

    /// Maps a page that is not mapped, `slot` of the smallest pages into a reservation.
    pub(crate) fn map(
        &self,
        (page, bytes): (RawPage, usize),
        reservation: Span<'r>,
        slot: usize,
    ) -> Result<Mapping<'r>> {
        let span = reservation.part(slot * self.size, bytes);
        // SAFETY: the page and the reservation are alive.
        unsafe { self.paging.map(span.address, page, span.bytes) }?;
        Ok(Mapping { paging: self.paging, span })
    }
}

impl Drop for Mapping<'_> {
    fn drop(&mut self) {
        // SAFETY: the range is one mapping, whose work the case has drained.
        let _ = unsafe { self.paging.unmap(self.span.address, self.span.bytes) };
    }
}
