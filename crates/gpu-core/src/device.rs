//! The boundary between the safe layer and a driver.
//!
//! Everything here is raw: handles are integers, and nothing is checked twice. Every method may be
//! called from any thread, so a backend binds its per-thread state on each entry.

use std::any::Any;
use std::ptr::NonNull;
use std::time::Duration;

use async_trait::async_trait;
use futures_timer::Delay;

use crate::{Error, ErrorKind, Result};

/// A backend's handle to a queue of work that runs in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawStream(pub u64);

/// A backend's handle to a marker in a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawEvent(pub u64);

/// A backend's handle to physical memory that can be mapped at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawPage(pub u64);

/// A backend's handle to captured work that is ready to launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawGraph(pub u64);

/// What answers a backend's calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DriverKind {
    /// A vendor's driver, with a real device.
    Hardware,
    /// A real driver that runs its work on the CPU, such as PoCL.
    Cpu,
    /// A test library in the place of a vendor's driver. It cannot run kernels.
    StandIn,
    /// No driver: the backend does the work itself.
    None,
}

impl DriverKind {
    /// The name used in reports: `hardware`, `cpu`, `stand-in` or `none`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Hardware => "hardware",
            Self::Cpu => "cpu",
            Self::StandIn => "stand-in",
            Self::None => "none",
        }
    }
}

/// Whether work may be captured into graphs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GraphSupport {
    /// Capture works, or nothing is known against it.
    Safe,
    /// Capture exists but is known to misbehave here, for the reason given.
    Hazardous(String),
    /// The device cannot capture.
    Absent,
}

/// What a device is and what it asks of its memory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The name of the backend.
    pub backend: &'static str,
    /// The device's position among that backend's devices.
    pub index: usize,
    /// The product name.
    pub name: String,
    /// The instruction set, such as `sm_90` or `gfx950`, where it is known.
    pub architecture: Option<String>,
    /// The size of the device's memory in bytes.
    pub total_memory: u64,
    /// The most that one [`Device::allocate`] can give, however much is free. No limit by default.
    pub largest_allocation: u64,
    /// Whether [`Device::free`] may block until every stream is idle. Not by default.
    pub free_waits_for_device: bool,
    /// Every block starts at a multiple of this power of two. 256 by default.
    pub alignment: u64,
    /// Bytes that kernels may touch past the end of every block. None by default.
    pub padding: u64,
    /// Whether the memory is the host's own, where running out may end in a kill, not an error.
    pub shares_host_memory: bool,
    /// What answers the backend's calls. [`DriverKind::None`] by default.
    pub driver: DriverKind,
    /// Whether graphs may be captured. [`GraphSupport::Absent`] by default.
    pub graphs: GraphSupport,
}

impl DeviceInfo {
    /// Describes a device; the other fields start at their defaults.
    pub fn new(
        backend: &'static str,
        index: usize,
        name: impl Into<String>,
        total_memory: u64,
    ) -> Self {
        Self {
            backend,
            index,
            name: name.into(),
            architecture: None,
            total_memory,
            largest_allocation: u64::MAX,
            free_waits_for_device: false,
            alignment: 256,
            padding: 0,
            shares_host_memory: false,
            driver: DriverKind::None,
            graphs: GraphSupport::Absent,
        }
    }

    /// The capture gate: why graphs are off on this device, or `None` where they are on.
    ///
    /// `HEADROOM_FORCE_GRAPHS=1` overrides a hazard.
    pub fn why_no_graphs(&self) -> Option<&str> {
        match &self.graphs {
            GraphSupport::Safe => None,
            GraphSupport::Hazardous(_) if is_switched_on("HEADROOM_FORCE_GRAPHS") => None,
            GraphSupport::Hazardous(reason) => Some(reason),
            GraphSupport::Absent => Some("this device cannot capture graphs"),
        }
    }
}

/// Whether an environment variable is `1`, `true`, `yes` or `on`, in any letter case.
pub fn is_switched_on(variable: &str) -> bool {
    std::env::var(variable).is_ok_and(|value| {
        ["1", "true", "yes", "on"].iter().any(|yes| value.trim().eq_ignore_ascii_case(yes))
    })
}

/// A device's memory at one moment, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// What no process has taken.
    pub free: u64,
    /// All of it.
    pub total: u64,
}

impl MemoryInfo {
    /// A reading of `free` bytes out of `total`.
    pub const fn new(free: u64, total: u64) -> Self {
        Self { free, total }
    }
}

/// One accelerator: its memory, streams and events.
///
/// Running out of memory is [`OutOfMemory`](ErrorKind::OutOfMemory) (or
/// [`HostOutOfMemory`](ErrorKind::HostOutOfMemory) when pinned), and leaves the device
/// usable. No size passed to these methods is zero.
///
/// # Safety
///
/// Safe buffers rely on an implementation to keep these promises:
///
/// - Allocations are disjoint, and aligned as [`DeviceInfo::alignment`] says.
/// - Work on one stream runs in the order in which it was queued, and touches only what it names.
/// - An event completes only after all the work that was queued before it was recorded.
/// - Once a call has returned [`DeviceLost`](ErrorKind::DeviceLost), no queued work runs.
///
/// The caller of every `unsafe` method passes handles that this device made and that are still
/// alive, and memory that stays valid until the queued work has completed.
#[async_trait]
#[allow(clippy::missing_safety_doc, reason = "the trait states the one contract of its methods")]
pub unsafe trait Device: Any + Send + Sync {
    /// What the device is.
    fn info(&self) -> &DeviceInfo;

    /// How much memory is free now, where the driver can tell.
    ///
    /// It is a hint: a driver may give more than it calls free, or less.
    fn memory(&self) -> Result<MemoryInfo> {
        Err(Error::new(ErrorKind::Unsupported, "the driver does not tell how much memory is free"))
    }

    /// Takes device memory from the driver and returns its address.
    fn allocate(&self, bytes: u64) -> Result<u64>;

    /// Gives back a whole allocation that no unfinished work touches.
    unsafe fn free(&self, address: u64, bytes: u64) -> Result<()>;

    /// Takes page-locked host memory, aligned to at least 64 bytes.
    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>>;

    /// Gives back a whole pinned allocation that no unfinished work touches.
    unsafe fn free_pinned(&self, memory: NonNull<u8>, bytes: usize) -> Result<()>;

    /// Creates a stream that is not ordered against any other.
    fn create_stream(&self) -> Result<RawStream>;

    /// Destroys a stream. Its queued work still runs, and its events still complete.
    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()>;

    /// Blocks until the stream's queued work has completed.
    unsafe fn synchronize(&self, stream: RawStream) -> Result<()>;

    /// Whether the stream is being captured into a graph by another library.
    ///
    /// Until that ends, recording an event on it, waiting for it, or asking about an event that was
    /// recorded on it may spoil that capture.
    unsafe fn is_captured_elsewhere(&self, _stream: RawStream) -> Result<bool> {
        Ok(false)
    }

    /// Creates an event. It is recorded before it is polled or waited for.
    fn create_event(&self) -> Result<RawEvent>;

    /// Destroys an event, which may be pending. Streams that wait for it go on waiting.
    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()>;

    /// Makes the event stand for all the work queued on `stream` so far. It may be recorded again
    /// once it has completed.
    unsafe fn record(&self, event: RawEvent, stream: RawStream) -> Result<()>;

    /// Whether the event has completed. Never blocks.
    unsafe fn poll(&self, event: RawEvent) -> Result<bool>;

    /// Blocks until the event has completed.
    unsafe fn wait(&self, event: RawEvent) -> Result<()>;

    /// Makes later work on `stream` wait for the event's current recording. Never blocks.
    unsafe fn queue_wait(&self, stream: RawStream, event: RawEvent) -> Result<()>;

    /// Queues a copy from pinned memory to the device.
    unsafe fn copy_to_device(
        &self,
        to: u64,
        from: *const u8,
        bytes: u64,
        on: RawStream,
    ) -> Result<()>;

    /// Queues a copy from the device to pinned memory.
    unsafe fn copy_to_host(&self, to: *mut u8, from: u64, bytes: u64, on: RawStream) -> Result<()>;

    /// Queues a copy between two device ranges that do not overlap.
    unsafe fn copy_on_device(&self, to: u64, from: u64, bytes: u64, on: RawStream) -> Result<()>;

    /// Queues setting every byte of a device range to `value`.
    unsafe fn fill(&self, address: u64, value: u8, bytes: u64, on: RawStream) -> Result<()>;

    /// Resolves once the event has completed, on any executor.
    ///
    /// The default sleeps between polls, since drivers skip their callbacks after a failure.
    async unsafe fn completed(&self, event: RawEvent) -> Result<()> {
        const LONGEST_PAUSE: Duration = Duration::from_millis(2);
        let mut pause = Duration::from_micros(25);
        // SAFETY: the caller keeps the event alive for as long as this future.
        while !unsafe { self.poll(event) }? {
            Delay::new(pause).await;
            pause = LONGEST_PAUSE.min(pause * 3 / 2);
        }
        Ok(())
    }

    /// Virtual memory, where the device has it and it can be trusted.
    fn paging(&self) -> Option<&dyn Paging> {
        None
    }

    /// Graph capture, where the device has it.
    fn capture(&self) -> Option<&dyn Capture> {
        None
    }
}

/// Addresses and physical memory, handled apart.
///
/// Every size and address is a multiple of [`granularity`](Self::granularity). Pages may differ in
/// size; each is mapped whole, at one address at a time.
///
/// # Safety
///
/// Reserved ranges are disjoint from each other and from allocations, and so are pages. Adjacent
/// mappings in one reservation behave as one allocation. Callers keep the contract of [`Device`].
#[allow(clippy::missing_safety_doc, reason = "the trait states the one contract of its methods")]
pub unsafe trait Paging: Send + Sync {
    /// The smallest page, a power of two.
    fn granularity(&self) -> u64;

    /// Reserves addresses with no memory behind them.
    fn reserve(&self, bytes: u64) -> Result<u64>;

    /// Gives back a whole reservation in which nothing is mapped.
    unsafe fn unreserve(&self, address: u64, bytes: u64) -> Result<()>;

    /// Takes physical memory from the driver.
    fn create_page(&self, bytes: u64) -> Result<RawPage>;

    /// Gives back a page that is not mapped.
    unsafe fn destroy_page(&self, page: RawPage, bytes: u64) -> Result<()>;

    /// Makes a page readable and writable at a reserved address, with unspecified contents. A
    /// failure leaves it unmapped.
    unsafe fn map(&self, address: u64, page: RawPage, bytes: u64) -> Result<()>;

    /// Undoes one [`map`](Self::map) whose range no unfinished work touches.
    unsafe fn unmap(&self, address: u64, bytes: u64) -> Result<()>;
}

/// Recording a stream's work, to launch it many times.
///
/// # Safety
///
/// Work queued during a capture does not run until the graph is launched, and then runs in stream
/// order. Callers keep the contract of [`Device`].
#[allow(clippy::missing_safety_doc, reason = "the trait states the one contract of its methods")]
pub unsafe trait Capture: Send + Sync {
    /// Starts capturing. Allocating and mapping memory must stay possible meanwhile.
    unsafe fn begin(&self, stream: RawStream) -> Result<()>;

    /// Stops capturing, also when it fails. Called on the thread that began.
    unsafe fn end(&self, stream: RawStream) -> Result<RawGraph>;

    /// Queues the captured work.
    unsafe fn launch(&self, graph: RawGraph, on: RawStream) -> Result<()>;

    /// Destroys a graph. Launches that are already queued still run.
    unsafe fn destroy(&self, graph: RawGraph) -> Result<()>;
}
