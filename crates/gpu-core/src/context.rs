//! A device and its pool, as safe code holds them.

use std::any::Any;
use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use crate::device::{DeviceInfo, MemoryInfo, RawStream};
use crate::fork::Origin;
use crate::observe::Observer;
use crate::pinned::PinnedCache;
use crate::pool::{PoolStats, Sharing};
use crate::pressure::Registry;
use crate::{Device, Error, ErrorKind, MemoryPool, Result, Stream};

/// An open device with its pool. Clones share both.
///
/// A process that inherits it through `fork` gets errors from it, and from all that it made.
#[derive(Clone)]
pub struct Context(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) pool: Arc<dyn MemoryPool>,
    pub(crate) observer: Option<Arc<dyn Observer>>,
    pub(crate) device: Arc<dyn Device>,
    pub(crate) pinned: PinnedCache,
    /// How many streams there are, apart from those of captures.
    pub(crate) streams: AtomicUsize,
    pub(crate) captures: AtomicUsize,
    pub(crate) callbacks: Arc<Registry>,
    pub(crate) origin: Origin,
    lost: OnceLock<Error>,
}

impl Context {
    /// A context that allocates from `pool`.
    pub fn new(pool: Arc<dyn MemoryPool>) -> Self {
        Self::assemble(pool, None)
    }

    /// A context that also tells `observer` what is done with its memory.
    pub fn observed(pool: Arc<dyn MemoryPool>, observer: Arc<dyn Observer>) -> Self {
        Self::assemble(pool, Some(observer))
    }

    fn assemble(pool: Arc<dyn MemoryPool>, observer: Option<Arc<dyn Observer>>) -> Self {
        let (device, origin) = (Arc::clone(pool.device()), Origin::here());
        Self(Arc::new(Shared {
            pinned: PinnedCache::new(Arc::clone(&device), origin),
            pool,
            observer,
            device,
            streams: AtomicUsize::new(0),
            captures: AtomicUsize::new(0),
            callbacks: Arc::new(Registry(origin)),
            origin,
            lost: OnceLock::new(),
        }))
    }

    /// What the device is.
    pub fn info(&self) -> &DeviceInfo {
        self.0.device.info()
    }

    /// How much of the device's memory is free, by the driver's count.
    pub fn memory(&self) -> Result<MemoryInfo> {
        self.call(|device| device.memory())
    }

    /// The pool's figures.
    pub fn stats(&self) -> PoolStats {
        if self.0.origin.is_elsewhere() { PoolStats::default() } else { self.0.pool.stats() }
    }

    /// The raw device.
    pub fn device(&self) -> &Arc<dyn Device> {
        &self.0.device
    }

    /// The device as its backend's own type, if it is one.
    pub fn device_as<D: Device>(&self) -> Option<&D> {
        (&*self.0.device as &dyn Any).downcast_ref()
    }

    /// The raw pool.
    pub fn pool(&self) -> &Arc<dyn MemoryPool> {
        &self.0.pool
    }

    /// Creates a stream.
    pub fn stream(&self) -> Result<Stream> {
        self.stream_with(Sharing::Shared)
    }

    /// Creates a stream, saying whether the pool may wait for its work.
    pub fn stream_with(&self, sharing: Sharing) -> Result<Stream> {
        Stream::create(self, sharing)
    }

    /// Wraps a stream that another library made and will destroy.
    ///
    /// # Safety
    ///
    /// `raw` names one stream of this device on every thread. It stays alive until this context
    /// and all that was made from it have been dropped, since some drivers read a stream whenever
    /// one of its events is queried.
    pub unsafe fn adopt_stream(&self, raw: RawStream, sharing: Sharing) -> Result<Stream> {
        // SAFETY: the caller's promise.
        unsafe { Stream::adopt(self, raw, sharing) }
    }

    /// Gives idle memory back until the pool holds at most `keep` bytes, and empties the cache of
    /// pinned memory. Returns the device bytes given back. Does nothing during a capture.
    pub fn trim(&self, keep: u64) -> Result<u64> {
        self.0.origin.expect_here()?;
        if !self.is_capturing() {
            self.0.pinned.trim();
        }
        self.call(|_| self.0.pool.trim(keep))
    }

    /// Starts measuring the peak of live bytes, over all the pool's users. It disturbs neither
    /// [`stats`](Self::stats) nor another measurement.
    pub fn measure_peak(&self) -> PeakScope {
        let Shared { pool, origin, .. } = &*self.0;
        let token = (!origin.is_elsewhere()).then(|| pool.begin_peak());
        PeakScope { pool: Arc::clone(pool), origin: *origin, token }
    }

    /// A reference that does not keep the device open.
    pub fn downgrade(&self) -> WeakContext {
        WeakContext(Arc::downgrade(&self.0))
    }

    /// Calls the device, unless it is lost, and remembers if the call finds it so.
    pub(crate) fn call<T>(&self, call: impl FnOnce(&dyn Device) -> Result<T>) -> Result<T> {
        self.0.origin.expect_here()?;
        match self.0.lost.get() {
            Some(lost) => Err(lost.clone()),
            None => call(&*self.0.device).inspect_err(|error| self.note_failure(error)),
        }
    }

    pub(crate) fn note_failure(&self, error: &Error) {
        if error.kind() == ErrorKind::DeviceLost && self.0.lost.set(error.clone()).is_ok() {
            self.0.pool.device_lost(error);
        }
    }

    #[inline]
    pub(crate) fn is_capturing(&self) -> bool {
        self.0.captures.load(Ordering::Acquire) > 0
    }

    pub(crate) fn has_several_streams(&self) -> bool {
        self.0.streams.load(Ordering::Relaxed) > 1
    }

    #[inline]
    pub(crate) fn expect_same(&self, other: &Self, what: &str) -> Result<()> {
        if self == other {
            return Ok(());
        }
        Err(Error::invalid_input(format!("the {what} belongs to another device than the stream")))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.origin.is_elsewhere() {
            // Their drops would wait for the parent's work, and write to its files.
            std::mem::forget((self.pool.clone(), self.observer.take()));
        }
    }
}

impl PartialEq for Context {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Context {}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let DeviceInfo { backend, index, name, .. } = self.info();
        write!(f, "{backend}:{index} ({name})")
    }
}

/// A reference to a [`Context`] that does not keep it open.
#[derive(Clone)]
pub struct WeakContext(Weak<Shared>);

impl WeakContext {
    /// The context, if it or any of its streams and buffers is still held, and this process opened it.
    pub fn upgrade(&self) -> Option<Context> {
        self.0.upgrade().filter(|shared| !shared.origin.is_elsewhere()).map(Context)
    }
}

/// A measurement from [`Context::measure_peak`]. Scopes may overlap.
#[must_use]
pub struct PeakScope {
    pool: Arc<dyn MemoryPool>,
    origin: Origin,
    token: Option<u64>,
}

impl PeakScope {
    /// The most bytes that were live during the scope, if the pool measures that.
    pub fn finish(mut self) -> Option<u64> {
        self.end()
    }

    fn end(&mut self) -> Option<u64> {
        if self.origin.is_elsewhere() {
            std::mem::forget(self.pool.clone());
            return None;
        }
        self.pool.end_peak(self.token.take()?)
    }
}

impl Drop for PeakScope {
    fn drop(&mut self) {
        self.end();
    }
}
