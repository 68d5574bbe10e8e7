//! The host as a driver.

use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, io, thread};

use gpu_core::device::{
    Capture, DeviceInfo, GraphSupport, MemoryInfo, Paging, RawEvent, RawGraph, RawPage, RawStream,
};
use gpu_core::{Device, Error, ErrorKind, Result, async_trait, display_size};
use parking_lot::Mutex;

use crate::ledger::LEDGER;
use crate::limits::addresses_are_limited;
use crate::mapping::{self, GRANULE, pointer};
use crate::stream::{Health, Kernel, Point, Sender, Step};

// What the handles point to.
type StreamCell = Mutex<Sender>;
type EventCell = Mutex<Option<Point>>;
type GraphCell = Vec<Kernel>;

/// The CPU and its memory.
pub struct HostDevice {
    info: DeviceInfo,
    has_paging: bool,
    used: AtomicU64,
    pages_made: AtomicU64,
    health: Arc<Health>,
}

impl HostDevice {
    /// A device of its own with at most `bytes` of memory. The machine's limits still hold.
    pub fn with_capacity(bytes: u64) -> Result<Arc<Self>> {
        let total = bytes.min(LEDGER.lock().read()?.total);
        let threads = thread::available_parallelism().map_or(1, usize::from);
        let mut info = DeviceInfo::new(crate::NAME, 0, format!("CPU, {threads} threads"), total);
        info.architecture = Some(std::env::consts::ARCH.into());
        info.shares_host_memory = true;
        info.graphs = GraphSupport::Safe;
        Ok(Arc::new(Self {
            info,
            // RLIMIT_AS counts empty reservations, which would leave no room for memory.
            has_paging: !addresses_are_limited(),
            used: AtomicU64::new(0),
            pages_made: AtomicU64::new(0),
            health: Arc::default(),
        }))
    }

    /// Takes `bytes` of this device's capacity.
    fn charge(&self, bytes: u64) -> Result<()> {
        self.health.check()?;
        let mut ledger = LEDGER.lock();
        if bytes > self.unused() || !ledger.promise(bytes)? {
            let free = display_size(self.unused().min(ledger.read()?.free));
            let asked = display_size(bytes);
            let message = format!("out of device memory: asked for {asked} with {free} free");
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        self.used.fetch_add(bytes, Ordering::Relaxed);
        Ok(())
    }

    fn refund(&self, bytes: u64) {
        LEDGER.lock().withdraw(bytes);
        self.used.fetch_sub(bytes, Ordering::Relaxed);
    }

    fn unused(&self) -> u64 {
        self.info.total_memory - self.used.load(Ordering::Relaxed)
    }

    /// # Safety
    ///
    /// The stream is alive, and this device's.
    pub(crate) unsafe fn queue(
        &self,
        kernel: impl FnMut() + Send + 'static,
        on: RawStream,
    ) -> Result<()> {
        self.health.check()?;
        // SAFETY: the caller's promise.
        unsafe { borrow::<StreamCell>(on.0) }.lock().push(Step::Run(Arc::new(Mutex::new(kernel))))
    }

    /// # Safety
    ///
    /// The event is alive, and this device's.
    unsafe fn point_of(&self, event: RawEvent) -> Option<Point> {
        // SAFETY: the caller's promise.
        unsafe { borrow::<EventCell>(event.0) }.lock().clone()
    }
}

fn into_handle<T>(value: T) -> u64 {
    Box::into_raw(Box::new(value)).expose_provenance() as u64
}

/// # Safety
///
/// The handle was made from a `T`, and is not destroyed during `'a`.
unsafe fn borrow<'a, T>(handle: u64) -> &'a T {
    // SAFETY: the caller's promise.
    unsafe { &*pointer(handle) }
}

/// # Safety
///
/// The handle was made from a `T`, and is not used again.
unsafe fn destroy<T>(handle: u64) -> Result<()> {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::<T>::from_raw(pointer(handle)) });
    Ok(())
}

/// Maps memory that the ledger has promised.
fn map_promised(bytes: u64) -> io::Result<u64> {
    let address = mapping::reserve(bytes)?;
    // SAFETY: the range was just reserved, and nobody else knows it.
    unsafe {
        mapping::commit(address, bytes).inspect_err(|_| _ = mapping::release(address, bytes))
    }?;
    LEDGER.lock().note_mapped(address, bytes);
    Ok(address)
}

/// # Safety
///
/// The range came from [`map_promised`], and nothing uses it any more.
unsafe fn unmap_promised(address: u64, bytes: u64) -> Result<()> {
    LEDGER.lock().note_unmapped(address);
    // SAFETY: the caller's promise.
    unsafe { mapping::release(address, bytes) }.map_err(failed(ErrorKind::Other, "free", bytes))
}

fn failed(kind: ErrorKind, action: &str, bytes: u64) -> impl FnOnce(io::Error) -> Error {
    move |cause| {
        let message = format!("cannot {action} {} of host memory", display_size(bytes));
        Error::new(kind, message).with_source(cause)
    }
}

// SAFETY: the kernel's mappings are disjoint and page-aligned, one thread runs a stream's steps in
// order and counts each off afterwards, and a loss is announced only when no kernel runs or will.
#[async_trait]
unsafe impl Device for HostDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn memory(&self) -> Result<MemoryInfo> {
        self.health.check()?;
        let free = LEDGER.lock().read()?.free;
        Ok(MemoryInfo::new(free.min(self.unused()), self.info.total_memory))
    }

    fn allocate(&self, bytes: u64) -> Result<u64> {
        self.charge(bytes)?;
        let mapped = map_promised(bytes).inspect_err(|_| self.refund(bytes));
        mapped.map_err(failed(ErrorKind::OutOfMemory, "map", bytes))
    }

    unsafe fn free(&self, address: u64, bytes: u64) -> Result<()> {
        // SAFETY: the caller gives back a whole, idle allocation.
        unsafe { unmap_promised(address, bytes) }.inspect(|()| self.refund(bytes))
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>> {
        self.health.check()?;
        let bytes = bytes as u64;
        let no_room = || io::Error::from(io::ErrorKind::OutOfMemory);
        let is_promised = LEDGER.lock().promise(bytes)?;
        let mapped = if is_promised {
            map_promised(bytes).inspect_err(|_| LEDGER.lock().withdraw(bytes))
        } else {
            Err(no_room())
        };
        let memory = mapped.and_then(|address| NonNull::new(pointer(address)).ok_or_else(no_room));
        memory.map_err(failed(ErrorKind::HostOutOfMemory, "take", bytes))
    }

    unsafe fn free_pinned(&self, memory: NonNull<u8>, bytes: usize) -> Result<()> {
        let (address, bytes) = (memory.addr().get() as u64, bytes as u64);
        // SAFETY: the caller gives back a whole, idle allocation.
        unsafe { unmap_promised(address, bytes) }.inspect(|()| LEDGER.lock().withdraw(bytes))
    }

    fn create_stream(&self) -> Result<RawStream> {
        self.health.check()?;
        Ok(RawStream(into_handle(StreamCell::new(Sender::spawn(Arc::clone(&self.health))?))))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller gives up a live stream.
        unsafe { destroy::<StreamCell>(stream.0) }
    }

    unsafe fn synchronize(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller passes a live stream.
        let end = unsafe { borrow::<StreamCell>(stream.0) }.lock().end()?;
        end.wait()?;
        self.health.check()
    }

    fn create_event(&self) -> Result<RawEvent> {
        self.health.check()?;
        Ok(RawEvent(into_handle(EventCell::new(None))))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        // SAFETY: the caller gives up a live event.
        unsafe { destroy::<EventCell>(event.0) }
    }

    unsafe fn record(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        // SAFETY: the caller passes live handles.
        let (event, stream): (&EventCell, &StreamCell) =
            unsafe { (borrow(event.0), borrow(stream.0)) };
        *event.lock() = Some(stream.lock().end()?);
        self.health.check()
    }

    unsafe fn poll(&self, event: RawEvent) -> Result<bool> {
        // SAFETY: the caller passes a live event.
        let is_reached = unsafe { self.point_of(event) }.is_none_or(|point| point.is_reached());
        self.health.check().map(|()| is_reached)
    }

    unsafe fn wait(&self, event: RawEvent) -> Result<()> {
        // SAFETY: the caller passes a live event.
        unsafe { self.point_of(event) }.map_or(Ok(()), |point| point.wait())?;
        self.health.check()
    }

    async unsafe fn completed(&self, event: RawEvent) -> Result<()> {
        // SAFETY: the caller passes a live event.
        if let Some(point) = unsafe { self.point_of(event) } {
            point.reached().await;
        }
        self.health.check()
    }

    unsafe fn queue_wait(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        // SAFETY: the caller passes live handles.
        let (stream, point) = unsafe { (borrow::<StreamCell>(stream.0), self.point_of(event)) };
        if let Some(point) = point.filter(|point| !point.is_reached()) {
            stream.lock().push(Step::Await(point))?;
        }
        self.health.check()
    }

    unsafe fn copy_to_device(
        &self,
        to: u64,
        from: *const u8,
        bytes: u64,
        on: RawStream,
    ) -> Result<()> {
        // SAFETY: pinned memory is device memory here.
        unsafe { self.copy_on_device(to, from.expose_provenance() as u64, bytes, on) }
    }

    unsafe fn copy_to_host(&self, to: *mut u8, from: u64, bytes: u64, on: RawStream) -> Result<()> {
        // SAFETY: pinned memory is device memory here.
        unsafe { self.copy_on_device(to.expose_provenance() as u64, from, bytes, on) }
    }

    unsafe fn copy_on_device(&self, to: u64, from: u64, bytes: u64, on: RawStream) -> Result<()> {
        let len = bytes as usize;
        // SAFETY: the stream is alive, and the ranges are disjoint and valid until the kernel has run.
        unsafe {
            self.queue(move || ptr::copy_nonoverlapping::<u8>(pointer(from), pointer(to), len), on)
        }
    }

    unsafe fn fill(&self, address: u64, value: u8, bytes: u64, on: RawStream) -> Result<()> {
        // SAFETY: the stream is alive, and the range is valid until the kernel has run.
        unsafe { self.queue(move || pointer::<u8>(address).write_bytes(value, bytes as usize), on) }
    }

    fn paging(&self) -> Option<&dyn Paging> {
        self.has_paging.then_some(self)
    }

    fn capture(&self) -> Option<&dyn Capture> {
        Some(self)
    }
}

// A page is only the right to that much memory. Unmapping returns the memory to the kernel and
// mapping takes fresh memory, so a page that moves is never resident twice.
//
// SAFETY: reservations are the kernel's mappings, and what is committed in one is contiguous.
unsafe impl Paging for HostDevice {
    fn granularity(&self) -> u64 {
        GRANULE
    }

    fn reserve(&self, bytes: u64) -> Result<u64> {
        self.health.check()?;
        mapping::reserve(bytes).map_err(failed(ErrorKind::OutOfMemory, "reserve", bytes))
    }

    unsafe fn unreserve(&self, address: u64, bytes: u64) -> Result<()> {
        // SAFETY: the caller gives back a whole, empty reservation.
        let released = unsafe { mapping::release(address, bytes) };
        released.map_err(failed(ErrorKind::Other, "unreserve", bytes))
    }

    fn create_page(&self, bytes: u64) -> Result<RawPage> {
        self.charge(bytes)?;
        Ok(RawPage(self.pages_made.fetch_add(1, Ordering::Relaxed) + 1))
    }

    unsafe fn destroy_page(&self, _page: RawPage, bytes: u64) -> Result<()> {
        self.refund(bytes);
        Ok(())
    }

    unsafe fn map(&self, address: u64, _page: RawPage, bytes: u64) -> Result<()> {
        self.health.check()?;
        // SAFETY: the caller passes a reserved range.
        let committed = unsafe { mapping::commit(address, bytes) };
        committed.map_err(failed(ErrorKind::OutOfMemory, "map", bytes))?;
        LEDGER.lock().note_mapped(address, bytes);
        Ok(())
    }

    unsafe fn unmap(&self, address: u64, bytes: u64) -> Result<()> {
        LEDGER.lock().note_unmapped(address);
        // SAFETY: the caller passes a mapped, idle range.
        let decommitted = unsafe { mapping::decommit(address, bytes) };
        decommitted.map_err(failed(ErrorKind::Other, "unmap", bytes))
    }
}

// SAFETY: captured kernels are set aside, and a launch queues them in order.
unsafe impl Capture for HostDevice {
    unsafe fn begin(&self, stream: RawStream) -> Result<()> {
        self.health.check()?;
        // SAFETY: the caller passes a live stream.
        let mut sender = unsafe { borrow::<StreamCell>(stream.0) }.lock();
        if sender.capture.is_some() {
            return Err(Error::invalid_input("the stream is already capturing"));
        }
        sender.capture = Some(Vec::new());
        Ok(())
    }

    unsafe fn end(&self, stream: RawStream) -> Result<RawGraph> {
        // SAFETY: the caller passes a live stream.
        let kernels = unsafe { borrow::<StreamCell>(stream.0) }.lock().capture.take();
        self.health.check()?;
        let kernels = kernels.ok_or_else(|| Error::invalid_input("the stream is not capturing"))?;
        Ok(RawGraph(into_handle::<GraphCell>(kernels)))
    }

    unsafe fn launch(&self, graph: RawGraph, on: RawStream) -> Result<()> {
        self.health.check()?;
        // SAFETY: the caller passes live handles.
        let (kernels, stream): (&GraphCell, &StreamCell) =
            unsafe { (borrow(graph.0), borrow(on.0)) };
        let mut sender = stream.lock();
        kernels.iter().try_for_each(|kernel| sender.push(Step::Run(Arc::clone(kernel))))
    }

    unsafe fn destroy(&self, graph: RawGraph) -> Result<()> {
        // SAFETY: the caller gives up a live graph.
        unsafe { destroy::<GraphCell>(graph.0) }
    }
}

impl fmt::Debug for HostDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HostDevice").field(&self.info).finish()
    }
}
