//! Queues of device work, and allocation on them.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use parking_lot::{Mutex, RwLockReadGuard};

use crate::device::RawStream;
use crate::error::log_failure;
use crate::event::OwnedEvent;
use crate::graph::Touched;
use crate::observe::{Activity, Observer};
use crate::pool::{Block, Sharing, StreamId};
use crate::{Buffer, Context, Error, ErrorKind, Event, MemoryPool, Pod, Result, Slice, SliceMut};

/// A queue of device work that runs in order. Clones name the same queue.
///
/// Dropping it does not wait: its work still runs, and its buffers stay valid.
#[derive(Clone)]
pub struct Stream(pub(crate) Arc<Queue>);

pub(crate) struct Queue {
    pub(crate) context: Context,
    /// The context's pool and observer again, which saves the warm path a pointer to follow.
    pub(crate) pool: Arc<dyn MemoryPool>,
    observer: Option<Arc<dyn Observer>>,
    pub(crate) id: StreamId,
    raw: RawStream,
    owned: bool,
    /// The operations that may have taken addresses, and have yet to queue their work.
    queueing: AtomicUsize,
    /// The buffers that the graph has touched so far, while one is being captured.
    pub(crate) capture: Mutex<Option<Touched>>,
}

/// Covers the time between taking a buffer's address and queueing the work that uses it, so that
/// other threads and graph launches do not take that work for queued. See [`Stream::submission`].
#[must_use]
pub struct Submission<'a> {
    _queueing: Queueing<'a>,
    _turn: RwLockReadGuard<'a, ()>,
}

pub(crate) struct Queueing<'a>(&'a AtomicUsize);

impl Drop for Queueing<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Release);
    }
}

impl Stream {
    pub(crate) fn create(context: &Context, sharing: Sharing) -> Result<Self> {
        let raw = context.call(|device| device.create_stream())?;
        // SAFETY: the stream is new, and only `Queue::drop` destroys it.
        unsafe { Self::attach(context, raw, sharing, true) }.inspect_err(|_| {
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
        unsafe { Self::attach(context, raw, sharing, false) }
    }

    unsafe fn attach(
        context: &Context,
        raw: RawStream,
        sharing: Sharing,
        owned: bool,
    ) -> Result<Self> {
        // SAFETY: the caller keeps the stream alive as long as the `Queue`, which detaches it.
        let id = context.call(|_| unsafe { context.pool().attach(raw, sharing) })?;
        let (pool, observer) = (Arc::clone(context.pool()), context.0.observer.clone());
        let (context, queueing, capture) = (context.clone(), AtomicUsize::new(0), Mutex::new(None));
        let queue = Queue { context, pool, observer, id, raw, owned, queueing, capture };
        Ok(Self(Arc::new(queue)))
    }

    #[inline(always)]
    pub(crate) fn report<'a>(&self, activity: impl FnOnce() -> Activity<'a>) {
        if let Some(observer) = &self.0.observer {
            observer.observe(activity(), &*self.0.pool);
        }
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
    pub fn id(&self) -> StreamId {
        self.0.id
    }

    #[inline]
    pub(crate) fn number(&self) -> u64 {
        self.0.id.0.into()
    }

    /// Allocates `len` elements with unspecified contents.
    ///
    /// When memory is short this may wait for the device, but never for another owner of memory.
    #[inline(always)]
    #[track_caller]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let bytes = self.bytes_for::<T>(len)?;
        let block = self.0.pool.try_alloc(bytes, self.0.id);
        self.own(block, len, bytes, Location::caller())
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
            let bytes = self.bytes_for::<T>(len)?;
            let block = self.0.pool.alloc(bytes, self.0.id, until).await;
            self.own(block, len, bytes, site)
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
    fn bytes_for<T>(&self, len: usize) -> Result<u64> {
        if align_of::<T>() > 16 && align_of::<T>() as u64 > self.context().info().alignment {
            return Err(Error::invalid_input(
                "the type needs more alignment than the device gives",
            ));
        }
        (len as u64).checked_mul(size_of::<T>() as u64).ok_or_else(|| {
            Error::new(ErrorKind::TooLarge, format!("the size of {len} elements overflows 64 bits"))
        })
    }

    // Inlined so that the buffer is built where the caller keeps it, and not copied there.
    #[inline(always)]
    fn own<T: Pod>(
        &self,
        block: Result<Block>,
        len: usize,
        bytes: u64,
        site: &'static Location<'static>,
    ) -> Result<Buffer<T>> {
        let Block { address, tag } = block.map_err(|error| self.refusal(error, bytes, site))?;
        self.report(move || Activity::Alloc { address, bytes, stream: self.number(), site });
        Ok(Buffer::new(Block::new(address, tag), len, self.clone()))
    }

    #[cold]
    fn refusal(&self, error: Error, bytes: u64, site: &'static Location<'static>) -> Error {
        self.context().note_failure(&error);
        self.report(|| Activity::Failed { error: &error, bytes, stream: self.number(), site });
        error
    }

    /// Queues setting every byte of `target` to `value`.
    pub fn fill<'a, T: Pod>(&self, target: impl Into<SliceMut<'a, T>>, value: u8) -> Result<()> {
        let mut target = target.into();
        let _submission = self.submission();
        let address = target.address_mut(self)?;
        match target.bytes() {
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
        let (source, mut target) = (source.into(), target.into());
        expect_equal_lengths(source.len(), target.len())?;
        let _submission = self.submission();
        let (from, to) = (source.address(self)?, target.address_mut(self)?);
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
        let context = self.context().clone();
        let event = OwnedEvent::create(&context)?;
        // SAFETY: both handles are alive, and this device's.
        context.call(|device| unsafe { device.record(event.raw, self.raw()) })?;
        Ok(Event { event, context })
    }

    /// Makes later work on this stream wait for `event`, without blocking the host.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        self.refuse_while_capturing("wait for an event")?;
        self.context().expect_same(&event.context, "event")?;
        // SAFETY: both handles are alive, and this device's.
        self.context().call(|device| unsafe { device.queue_wait(self.raw(), event.event.raw) })
    }

    /// Makes later work on this stream wait for what is queued on `other` now.
    pub(crate) fn follow(&self, other: &Self) -> Result<()> {
        if self == other { Ok(()) } else { self.wait_for(&other.record()?) }
    }

    /// Blocks until the work queued so far has completed.
    pub fn synchronize(&self) -> Result<()> {
        self.refuse_while_capturing("synchronize")?;
        self.context().pool().checkpoint(self.0.id);
        // SAFETY: the stream is alive, and this device's.
        self.context().call(|device| unsafe { device.synchronize(self.raw()) })?;
        self.report(|| Activity::Sync { stream: self.number() });
        Ok(())
    }

    /// Resolves once the work queued so far has completed, on any executor.
    pub async fn completed(&self) -> Result<()> {
        self.context().pool().checkpoint(self.0.id);
        self.record()?.completed().await?;
        self.report(|| Activity::Sync { stream: self.number() });
        Ok(())
    }

    /// For building a safe operation out of raw addresses: hold the result from taking the
    /// addresses until the work is queued. Do not launch or capture a graph meanwhile.
    pub fn submission(&self) -> Submission<'_> {
        let _turn = self.context().0.submissions.read_recursive();
        Submission { _queueing: self.queueing(), _turn }
    }

    /// The count rises before a buffer's lock is taken, which publishes it to the buffer's users.
    pub(crate) fn queueing(&self) -> Queueing<'_> {
        self.0.queueing.fetch_add(1, Ordering::Relaxed);
        Queueing(&self.0.queueing)
    }

    pub(crate) fn is_queueing(&self) -> bool {
        self.0.queueing.load(Ordering::Acquire) > 0
    }

    /// Whether work queued here is being captured into a graph, not run.
    pub fn is_capturing(&self) -> bool {
        self.context().is_capturing() && self.0.capture.lock().is_some()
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

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: every buffer holds the streams that it was used on, so none is left.
        unsafe { self.context.pool().detach(self.id) };
        if self.owned {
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
