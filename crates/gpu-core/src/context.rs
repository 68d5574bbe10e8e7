//! A device and its pool, as safe code holds them.

use std::any::Any;
use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::RwLock;

use crate::device::{DeviceInfo, MemoryInfo, RawStream};
use crate::observe::Observer;
use crate::pinned::PinnedCache;
use crate::pool::{PoolStats, Reclaimer, Sharing};
use crate::{Device, Error, ErrorKind, MemoryPool, Result, Stream};

/// An open device with its pool. Clones share both.
#[derive(Clone)]
pub struct Context(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) pool: Arc<dyn MemoryPool>,
    pub(crate) observer: Option<Arc<dyn Observer>>,
    pub(crate) device: Arc<dyn Device>,
    pub(crate) pinned: PinnedCache,
    /// Read while an operation is ordered and queued. Written by a graph, which reaches its
    /// buffers without borrowing them.
    pub(crate) submissions: RwLock<()>,
    pub(crate) captures: AtomicUsize,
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
        let device = Arc::clone(pool.device());
        Self(Arc::new(Shared {
            pinned: PinnedCache::new(Arc::clone(&device)),
            pool,
            observer,
            device,
            submissions: RwLock::new(()),
            captures: AtomicUsize::new(0),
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
        self.0.pool.stats()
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
    /// `raw` names one stream of this device on every thread. It outlives the result, its clones,
    /// and every buffer and graph that was used on it.
    pub unsafe fn adopt_stream(&self, raw: RawStream, sharing: Sharing) -> Result<Stream> {
        // SAFETY: the caller's promise.
        unsafe { Stream::adopt(self, raw, sharing) }
    }

    /// Gives idle memory back until the pool holds at most `keep` bytes, and empties the cache of
    /// pinned memory. Returns the device bytes given back. Does nothing during a capture.
    pub fn trim(&self, keep: u64) -> Result<u64> {
        if !self.is_capturing() {
            self.0.pinned.trim();
        }
        self.call(|_| self.0.pool.trim(keep))
    }

    /// Has the pool call `reclaim`, with the size of the request, before it fails one. Buffers
    /// that it drops serve that request. It stays registered while the result is held.
    pub fn on_pressure(&self, reclaim: impl Fn(u64) + Send + Sync + 'static) -> PressureCallback {
        let reclaimer: Arc<Reclaimer> = Arc::new(reclaim);
        self.0.pool.add_reclaimer(Arc::downgrade(&reclaimer));
        PressureCallback { _reclaimer: reclaimer }
    }

    /// Starts measuring the pool's peak, over all its users.
    pub fn measure_peak(&self) -> PeakScope {
        PeakScope { pool: Arc::clone(&self.0.pool), token: Some(self.0.pool.begin_peak()) }
    }

    /// A reference that does not keep the device open.
    pub fn downgrade(&self) -> WeakContext {
        WeakContext(Arc::downgrade(&self.0))
    }

    /// Calls the device, unless it is lost, and remembers if the call finds it so.
    pub(crate) fn call<T>(&self, call: impl FnOnce(&dyn Device) -> Result<T>) -> Result<T> {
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

    pub(crate) fn expect_same(&self, other: &Self, what: &str) -> Result<()> {
        if self == other {
            return Ok(());
        }
        Err(Error::invalid_input(format!("the {what} belongs to another device than the stream")))
    }
}

impl PartialEq for Context {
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
    /// The context, if it or any of its streams and buffers is still held.
    pub fn upgrade(&self) -> Option<Context> {
        self.0.upgrade().map(Context)
    }
}

/// Keeps a callback from [`Context::on_pressure`] registered.
#[must_use = "dropping this unregisters the callback"]
pub struct PressureCallback {
    _reclaimer: Arc<Reclaimer>,
}

/// A measurement from [`Context::measure_peak`]. Scopes may overlap.
#[must_use]
pub struct PeakScope {
    pool: Arc<dyn MemoryPool>,
    token: Option<u64>,
}

impl PeakScope {
    /// The most bytes that were live during the scope, if the pool measures that.
    pub fn finish(mut self) -> Option<u64> {
        self.pool.end_peak(self.token.take()?)
    }
}

impl Drop for PeakScope {
    fn drop(&mut self) {
        if let Some(token) = self.token {
            self.pool.end_peak(token);
        }
    }
}
