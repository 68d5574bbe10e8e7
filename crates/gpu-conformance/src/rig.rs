//! What a case is given: ways to open the subject, all checked for leaks when the case ends.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::ops::Deref;
use std::sync::Arc;

use gpu_classify::Classifier;
use gpu_core::device::DeviceInfo;
use gpu_core::pool::PoolOptions;
use gpu_core::registry::Backend;
use gpu_core::{Buffer, Context, Device, ErrorKind, MemoryPool, Stream, display_size};
use gpu_pool::Pool;

use crate::Subject;
use crate::check::{Check, MIB, Stop, catching, ensure, refused};
use crate::raw::Raw;
use crate::spy::{Call, Spy};

/// The size that the device seems to have to a pool, so that filling it harms nobody.
pub(crate) const CAPACITY: usize = 128 * MIB;
/// The budget of a case's pool, unless the case sets another.
pub(crate) const BUDGET: usize = 64 * MIB;

pub(crate) struct Rig<'a> {
    pub(crate) subject: &'a Subject,
    segments: bool,
    spies: RefCell<Vec<Arc<Spy>>>,
    made_paged_pool: Cell<bool>,
    leaks_on_purpose: Cell<bool>,
}

impl<'a> Rig<'a> {
    pub(crate) fn new(subject: &'a Subject, segments: bool) -> Self {
        Self {
            subject,
            segments,
            spies: RefCell::default(),
            made_paged_pool: Cell::new(false),
            leaks_on_purpose: Cell::new(false),
        }
    }

    /// Runs `case`, and then fails if it broke a rule or left anything behind.
    pub(crate) fn run(&self, case: impl FnOnce(&Self) -> Check) -> Check {
        let census = || self.subject.census.as_ref().map(|census| census()).unwrap_or_default();
        let (before, outcome) = (census(), catching(|| case(self)));
        let must_not_leak = outcome.is_ok() && !self.leaks_on_purpose.get();
        for spy in self.spies.take() {
            spy.release();
            // A broken rule is the cause of whatever else went wrong.
            let mut violations = spy.violations();
            violations.extend(self.subject.audit.iter().flat_map(|audit| audit(&**spy.inner())));
            if must_not_leak {
                violations.extend(spy.leaks());
            }
            if let Some(first) = violations.into_iter().next() {
                return Err(Stop::Fail(first));
            }
        }
        let after = census();
        if must_not_leak && after != before {
            return Err(Stop::Fail(format!("the backend leaked {after:?}, from {before:?}")));
        }
        outcome
    }

    pub(crate) fn made_paged_pool(&self) -> bool {
        self.made_paged_pool.get()
    }

    pub(crate) fn allow_leaks(&self) {
        self.leaks_on_purpose.set(true);
    }

    pub(crate) fn backend(&self) -> &'static dyn Backend {
        self.subject.backend
    }

    /// The backend's devices. The case is skipped on a machine that has none.
    pub(crate) fn devices(&self) -> Check<Vec<DeviceInfo>> {
        self.backend().probe().map_err(|error| match error.kind() {
            ErrorKind::Unavailable | ErrorKind::Unsupported => Stop::skip(error.to_string()),
            _ => error.into(),
        })
    }

    /// What reads this backend's failures: the neutral rules, and its own.
    pub(crate) fn classifier(&self) -> Classifier {
        self.backend().classifier().into_iter().fold(Classifier::new(), Classifier::with_classifier)
    }

    /// The subject's device and one other.
    pub(crate) fn two_devices(&self) -> Check<[usize; 2]> {
        let (first, count) = (self.subject.index, self.devices()?.len());
        if count < 2 {
            return Err(Stop::skip("the backend has one device"));
        }
        Ok([first, (first + 1) % count])
    }

    fn open(&self, index: usize, capacity: Option<u64>) -> Check<Arc<Spy>> {
        self.devices()?;
        let device = self.backend().open(index)?;
        let (free, needed) = (free_memory(&*device)?, CAPACITY as u64);
        if free < needed {
            let (free, needed) = (display_size(free), display_size(needed));
            return Err(Stop::skip(format!("the device has {free} free, and {needed} are needed")));
        }
        let spy = Arc::new(Spy::new(device, capacity));
        self.spies.borrow_mut().push(Arc::clone(&spy));
        Ok(spy)
    }

    /// The device alone, at its true size.
    pub(crate) fn raw(&self) -> Check<Raw> {
        self.raw_at(self.subject.index)
    }

    pub(crate) fn raw_at(&self, index: usize) -> Check<Raw> {
        Ok(Raw::new(self.open(index, None)?))
    }

    /// The device under a pool of [`BUDGET`] bytes.
    pub(crate) fn gpu(&self) -> Check<Gpu> {
        self.gpu_with(|_| {})
    }

    pub(crate) fn gpu_with(&self, adjust: impl FnOnce(&mut PoolOptions)) -> Check<Gpu> {
        self.gpu_at(self.subject.index, adjust)
    }

    pub(crate) fn gpu_at(&self, index: usize, adjust: impl FnOnce(&mut PoolOptions)) -> Check<Gpu> {
        let mut options = PoolOptions::default();
        (options.budget, options.segments) = (Some(BUDGET as u64), self.segments);
        adjust(&mut options);

        let spy = self.open(index, Some(CAPACITY as u64))?;
        let (pool, is_watched) = self.pool(&spy, options)?;
        self.made_paged_pool.update(|made| made || pool.stats().page_size.is_some());
        Ok(Gpu { context: Context::new(pool), spy, is_watched })
    }

    /// The backend's own pool if it has one, else the standard one; and whether it calls the spy.
    fn pool(&self, spy: &Arc<Spy>, mut options: PoolOptions) -> Check<(Arc<dyn MemoryPool>, bool)> {
        let device: Arc<dyn Device> = spy.clone();
        if let Ok(Some(pool)) = self.backend().pool(&device, &options) {
            return Ok((pool, true));
        }
        // A pool that downcasts its device declines the spy, so only a budget keeps it small.
        let budget = options.budget.replace(options.budget.unwrap_or(CAPACITY as u64));
        if let Some(pool) = self.backend().pool(spy.inner(), &options)? {
            return Ok((pool, false));
        }
        options.budget = budget;
        Ok((Arc::new(Pool::new(device, &options)?), true))
    }
}

/// A context, with the spy under its pool. The pool's invariants are checked when it drops.
pub(crate) struct Gpu {
    context: Context,
    spy: Arc<Spy>,
    is_watched: bool,
}

impl Gpu {
    pub(crate) fn spy(&self) -> Check<&Arc<Spy>> {
        let reason = "the backend's own pool does not accept a wrapped device";
        self.is_watched.then_some(&self.spy).ok_or_else(|| Stop::skip(reason))
    }

    /// A stream whose work does not start until it is released or the host blocks on it.
    pub(crate) fn held_stream(&self) -> Check<Stream> {
        let stream = self.stream()?;
        self.hold(&stream)?;
        Ok(stream)
    }

    pub(crate) fn hold(&self, stream: &Stream) -> Check {
        self.spy().map(|spy| spy.hold(stream.raw()))
    }

    pub(crate) fn release(&self) {
        self.spy.release();
    }

    /// What `action` returns, and the driver calls that it made.
    #[track_caller]
    pub(crate) fn watch<T>(
        &self,
        action: impl FnOnce() -> gpu_core::Result<T>,
    ) -> Check<(T, Vec<Call>)> {
        let (output, calls) = self.spy()?.watch(action);
        Ok((output?, calls))
    }

    /// Skips the case unless graphs can be captured.
    pub(crate) fn with_graphs(self) -> Check<Self> {
        if let Some(reason) = self.info().why_no_graphs() {
            return Err(Stop::skip(reason));
        }
        Ok(self)
    }

    /// Checks the figures of any pool, and the inner structure of the standard one.
    pub(crate) fn verify(&self) -> Check {
        let stats = self.stats();
        let parts = stats.live + stats.pending + stats.cached;
        ensure!(parts == stats.reserved, "the pool's figures do not add up: {stats:?}");
        ensure!(stats.peak_reserved <= stats.budget, "the pool passed its budget: {stats:?}");
        if let Some(pool) = (&**self.pool() as &dyn Any).downcast_ref::<Pool>() {
            pool.verify().map_err(|why| Stop::fail(format_args!("the pool is corrupt: {why}")))?;
        }
        Ok(())
    }
}

impl Deref for Gpu {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.context
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if !std::thread::panicking()
            && let Err(Stop::Fail(why)) = self.verify()
        {
            self.spy.report(why);
        }
    }
}

/// What the driver calls free or, if it cannot tell, all that there is.
pub(crate) fn free_memory(device: &dyn Device) -> gpu_core::Result<u64> {
    match device.memory() {
        Err(error) if error.kind() == ErrorKind::Unsupported => Ok(device.info().total_memory),
        reading => Ok(reading?.free),
    }
}

/// A buffer in which every byte is already `value`.
pub(crate) fn filled(stream: &Stream, bytes: usize, value: u8) -> gpu_core::Result<Buffer> {
    let mut buffer = stream.alloc(bytes)?;
    stream.fill(&mut buffer, value)?;
    stream.synchronize()?;
    Ok(buffer)
}

/// Allocates blocks of one size until the pool has no more.
pub(crate) fn exhaust(stream: &Stream, bytes: usize) -> Check<Vec<Buffer>> {
    let mut buffers = Vec::new();
    loop {
        match stream.alloc(bytes) {
            Ok(buffer) => buffers.push(buffer),
            full => return refused(full, &[ErrorKind::OutOfMemory]).and(Ok(buffers)),
        }
        let live = buffers.len() * bytes;
        ensure!(live <= CAPACITY, "the pool handed out {live} bytes, more than there are");
    }
}

/// Where a buffer is, and the bytes that it may touch.
pub(crate) fn extent(buffer: &Buffer) -> gpu_core::Result<(u64, u64)> {
    let padding = buffer.stream().context().info().padding;
    Ok((buffer.address(buffer.stream())?, buffer.len() as u64 + padding))
}

pub(crate) fn extents<'a>(
    buffers: impl IntoIterator<Item = &'a Buffer>,
) -> gpu_core::Result<Vec<(u64, u64)>> {
    buffers.into_iter().map(extent).collect()
}
