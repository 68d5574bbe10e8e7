//! Queues of device work, and allocation on them.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use crate::allocation::{Allocation, SharedAllocation};
use crate::device::RawStream;
use crate::error::log_failure;
use crate::fork::Origin;
use crate::graph::Private;
use crate::observe::{Activity, Observer};
use crate::pool::{Block, Sharing, StreamId};
use crate::sync::Mutex;
use crate::timeline::{Clock, Point, Timeline};
use crate::{Buffer, Context, Error, ErrorKind, Event, MemoryPool, Pod, Result, Slice, SliceMut};

/// A queue of device work that runs in order. Clones name the same queue.
///
/// Dropping it does not wait: its work still runs, and its buffers stay valid.
#[derive(Clone)]
pub struct Stream(pub(crate) Arc<Attached>);

// Aligned so that two streams' counts, which every buffer changes, never share a cache line.
#[repr(align(128))]
pub(crate) struct Attached {
    pub(crate) context: Context,
    pub(crate) timeline: Arc<Timeline>,
    /// Parts of those two again, which saves the warm path pointers to follow.
    pub(crate) pool: Arc<dyn MemoryPool>,
    observer: Option<Arc<dyn Observer>>,
    pub(crate) origin: Origin,
    /// The origin again, unless an observer or a graph has to hear of each buffer.
    plain_in: Origin,
    clock: Arc<Clock>,
    id: StreamId,
    raw: RawStream,
    kind: Kind,
    pub(crate) private: Mutex<Private>,
    /// Whether `private` is recording, for those who hold other locks.
    pub(crate) is_capturing: AtomicBool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Created,
    Adopted,
    /// Created for a capture.
    Private,
}

impl Stream {
    pub(crate) fn create(context: &Context, sharing: Sharing) -> Result<Self> {
        Self::create_as(Kind::Created, context, sharing)
    }

    pub(crate) fn create_private(context: &Context) -> Result<Self> {
        Self::create_as(Kind::Private, context, Sharing::Shared)
    }

    fn create_as(kind: Kind, context: &Context, sharing: Sharing) -> Result<Self> {
        let raw = context.call(|device| device.create_stream())?;
        // SAFETY: the stream is new, and only the drop of `Attached` destroys it.
        unsafe { Self::attach(kind, context, raw, sharing) }.inspect_err(|_| {
            // SAFETY: nothing else has seen the stream.
            log_failure("destroy a stream", unsafe { context.device().destroy_stream(raw) });
        })
    }

    /// # Safety
    ///
    /// As for [`Context::adopt_stream`].
    pub(crate) unsafe fn adopt(
        context: &Context,
        raw: RawStream,
        sharing: Sharing,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::attach(Kind::Adopted, context, raw, sharing) }
    }

    /// # Safety
    ///
    /// The stream is this device's, and outlives the result and its clones.
    unsafe fn attach(
        kind: Kind,
        context: &Context,
        raw: RawStream,
        sharing: Sharing,
    ) -> Result<Self> {
        // SAFETY: the caller's promise, and both ways out close the timeline.
        let timeline = Arc::new(unsafe { Timeline::new(Arc::clone(context.device()), raw) });
        // SAFETY: the caller's promise, and the drop of `Attached` detaches it.
        let id = context.call(|_| unsafe { context.pool().attach(timeline.clone(), sharing) });
        let id = id.inspect_err(|_| timeline.close())?;
        context.0.streams.fetch_add((kind != Kind::Private).into(), Ordering::Relaxed);
        let is_plain = kind != Kind::Private && context.0.observer.is_none();
        Ok(Self(Arc::new(Attached {
            context: context.clone(),
            clock: Arc::clone(timeline.clock()),
            timeline,
            pool: Arc::clone(context.pool()),
            observer: context.0.observer.clone(),
            origin: context.0.origin,
            plain_in: if is_plain { context.0.origin } else { Origin::NOWHERE },
            id,
            raw,
            kind,
            private: Mutex::new(Private::Released),
            is_capturing: AtomicBool::new(false),
        })))
    }

    #[inline(always)]
    pub(crate) fn report<'a>(&self, activity: impl FnOnce() -> Activity<'a>) {
        if let Some(observer) = &self.0.observer {
            observer.observe(activity(), &*self.0.pool);
        }
    }

    /// Whether a buffer's coming and going concerns nobody but the pool.
    #[inline]
    pub(crate) fn is_plain(&self) -> bool {
        !self.0.plain_in.is_elsewhere()
    }

    /// The device that runs this stream.
    #[inline]
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// The backend's handle, valid while this stream is.
    pub fn raw(&self) -> RawStream {
        self.0.raw
    }

    /// The pool's number for this stream.
    #[inline]
    pub fn id(&self) -> StreamId {
        self.0.id
    }

    #[inline]
    pub(crate) fn number(&self) -> u64 {
        self.0.id.0.into()
    }

    #[inline]
    pub(crate) fn now(&self) -> Point {
        self.0.clock.now()
    }

    /// Allocates `len` elements with unspecified contents.
    ///
    /// When memory is short this may wait for the device, but never for another owner of memory.
    #[inline(always)]
    #[track_caller]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let (bytes, site) = (self.bytes_of::<T>(len)?, Location::caller());
        let (Block { address, tag }, shared) = if self.is_plain() {
            let block = self.0.pool.try_alloc(bytes, self.0.id);
            (block.map_err(|error| self.refusal(error, bytes, site))?, None)
        } else {
            self.0.origin.expect_here()?;
            self.announce(self.0.pool.try_alloc(bytes, self.0.id), bytes, site)?
        };
        Ok(Buffer::new(Allocation::new(Block::new(address, tag), self.clone(), shared), len))
    }

    /// Allocates `len` elements, waiting up to `until` for other owners to free memory.
    ///
    /// Waiters are served in order of arrival, and dropping the future is safe. A request that can
    /// never fit fails at once.
    #[track_caller]
    pub fn alloc_until<T: Pod>(
        &self,
        len: usize,
        until: Instant,
    ) -> impl Future<Output = Result<Buffer<T>>> + Send {
        let site = Location::caller();
        async move {
            self.0.origin.expect_here()?;
            let bytes = self.bytes_of::<T>(len)?;
            let block = self.0.pool.alloc(bytes, self.0.id, until).await;
            let (block, shared) = self.announce(block, bytes, site)?;
            Ok(Buffer::new(Allocation::new(block, self.clone(), shared), len))
        }
    }

    /// Allocates `len` elements and queues setting them to zero.
    #[track_caller]
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let mut buffer = self.alloc(len)?;
        self.fill(&mut buffer, 0)?;
        Ok(buffer)
    }

    #[inline]
    fn bytes_of<T>(&self, len: usize) -> Result<u64> {
        if align_of::<T>() > 16 && align_of::<T>() as u64 > self.context().info().alignment {
            return Err(Error::invalid_input(
                "the type needs more alignment than the device gives",
            ));
        }
        (len as u64).checked_mul(size_of::<T>() as u64).ok_or_else(|| {
            Error::new(ErrorKind::TooLarge, format!("the size of {len} elements overflows 64 bits"))
        })
    }

    /// Tells the observer of the pool's answer, and gives a capture's block to its graph.
    #[inline(never)]
    fn announce(
        &self,
        answer: Result<Block>,
        bytes: u64,
        site: &'static Location<'static>,
    ) -> Result<(Block, Option<Arc<SharedAllocation>>)> {
        let block = answer.map_err(|error| self.refusal(error, bytes, site))?;
        let (address, stream) = (block.address, self.number());
        self.report(|| Activity::Alloc { address, bytes, stream, site });
        let shared = (self.0.kind == Kind::Private).then(|| self.claim_for_graph(block));
        Ok((block, shared.transpose()?))
    }

    #[cold]
    fn refusal(&self, error: Error, bytes: u64, site: &'static Location<'static>) -> Error {
        self.context().note_failure(&error);
        self.report(|| Activity::Failed { error: &error, bytes, stream: self.number(), site });
        error
    }

    /// Queues setting every byte of `target` to `value`.
    pub fn fill<'a, T: Pod>(&self, target: impl Into<SliceMut<'a, T>>, value: u8) -> Result<()> {
        let (target, submission) = (target.into(), self.submission());
        let (bytes, address) = (target.bytes(), submission.write(target)?);
        match bytes {
            0 => Ok(()),
            // SAFETY: the range is the buffer's, which now knows that this stream uses it.
            bytes => self.context().call(|d| unsafe { d.fill(address, value, bytes, self.raw()) }),
        }
    }

    /// Queues a copy between buffers, or parts of them, of equal length.
    pub fn copy<'a, 'b, T: Pod>(
        &self,
        source: impl Into<Slice<'a, T>>,
        target: impl Into<SliceMut<'b, T>>,
    ) -> Result<()> {
        let (source, target) = (source.into(), target.into());
        expect_equal_lengths(source.len(), target.len())?;
        let submission = self.submission();
        let (from, to) = (submission.read(source)?, submission.write(target)?);
        let bytes = source.bytes();
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: both buffers know that this stream uses them, and one is borrowed exclusively,
        // so they do not overlap.
        self.context().call(|device| unsafe { device.copy_on_device(to, from, bytes, self.raw()) })
    }

    /// Marks the work queued so far.
    pub fn record(&self) -> Result<Event> {
        self.refuse_while_capturing("record an event")?;
        let mark = self.context().call(|_| self.0.timeline.mark())?;
        Ok(Event { mark, context: self.context().clone() })
    }

    /// Makes later work on this stream wait for `event`, without blocking the host.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        self.refuse_while_capturing("wait for an event")?;
        self.context().expect_same(&event.context, "event")?;
        self.context().call(|_| self.0.timeline.wait_for(&event.mark))
    }

    /// Makes later work on this stream wait for a submission on `other` whose work is queued, or,
    /// given [`Point::MAX`], for all that is queued there.
    pub(crate) fn follow(&self, other: &Self, submission: Point) -> Result<()> {
        if self == other {
            return Ok(());
        }
        if self.is_capturing() || other.is_capturing() {
            let message = "a buffer that a capture made cannot be used elsewhere until it ends";
            return Err(Error::invalid_input(message));
        }
        self.context().call(|_| match other.0.timeline.mark_after(submission)? {
            Some(mark) => self.0.timeline.wait_for(&mark),
            None => Ok(()),
        })
    }

    /// Blocks until the work queued so far has completed.
    pub fn synchronize(&self) -> Result<()> {
        self.refuse_while_capturing("synchronize")?;
        // SAFETY: the stream is alive.
        self.context().call(|_| unsafe { self.0.timeline.synchronize() })?;
        self.report(|| Activity::Sync { stream: self.number() });
        Ok(())
    }

    /// Resolves once the work queued so far has completed, on any executor.
    pub async fn completed(&self) -> Result<()> {
        self.record()?.completed().await?;
        self.report(|| Activity::Sync { stream: self.number() });
        Ok(())
    }

    /// Whether work queued here is being captured into a graph, not run.
    #[inline]
    pub fn is_capturing(&self) -> bool {
        self.0.is_capturing.load(Ordering::Acquire)
    }

    pub(crate) fn refuse_while_capturing(&self, action: &str) -> Result<()> {
        if self.is_capturing() {
            return Err(Error::invalid_input(format!("cannot {action} while capturing a graph")));
        }
        Ok(())
    }
}

pub(crate) fn expect_equal_lengths(source: usize, target: usize) -> Result<()> {
    if source == target {
        return Ok(());
    }
    Err(Error::invalid_input(format!("cannot copy {source} elements into room for {target}")))
}

impl Drop for Attached {
    fn drop(&mut self) {
        if self.origin.is_elsewhere() {
            return;
        }
        // SAFETY: every buffer holds the streams that it was used on, so none is left.
        unsafe { self.pool.detach(self.id) };
        self.timeline.close();
        self.context.0.streams.fetch_sub((self.kind != Kind::Private).into(), Ordering::Relaxed);
        if self.kind != Kind::Adopted {
            // SAFETY: the stream is ours, and neither the pool nor a handle can reach it now.
            let destroyed = unsafe { self.context.device().destroy_stream(self.raw) };
            log_failure("destroy a stream", destroyed);
        }
    }
}

impl PartialEq for Stream {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stream {} of {:?}", self.number(), self.context())
    }
}
