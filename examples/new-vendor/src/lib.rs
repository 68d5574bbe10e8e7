//! A whole backend, for an imaginary vendor whose "driver" is the system allocator.
//!
//! Its work runs at once, on the thread that queues it, which is the simplest way to keep stream
//! order. The pool, the retry loop and safe buffers all come from gpu-headroom:
//!
//! ```
//! use new_vendor as _;
//!
//! let stream = gpu_headroom::open("acme")?.stream()?;
//! assert_eq!(stream.read(&stream.alloc_from(&[1, 2, 3])?)?, [1, 2, 3]);
//! # Ok::<(), gpu_headroom::Error>(())
//! ```

use std::alloc::{self, Layout};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gpu_core::classify::{Class, Failure, Verdict};
use gpu_core::device::{DeviceInfo, MemoryInfo, RawEvent, RawStream};
use gpu_core::registry::Backend;
use gpu_core::{Device, DriverCode, Error, ErrorClassifier, ErrorKind, Result};

const NAME: &str = "acme";
const CAPACITY: u64 = 256 << 20;
const ALIGNMENT: usize = 256;
/// The driver's status for a full device.
const DEVICE_FULL: DriverCode = DriverCode::new(NAME, 2);

struct Acme;

gpu_core::register_backend!(Acme);

impl Backend for Acme {
    fn name(&self) -> &'static str {
        NAME
    }

    /// A real accelerator says `Some(100)`, so that `open_best` prefers it to the host.
    fn priority(&self) -> Option<i32> {
        None
    }

    /// A real backend loads its driver here, and returns `ErrorKind::Unavailable` without one.
    fn probe(&self) -> Result<Vec<DeviceInfo>> {
        Ok(vec![describe()])
    }

    fn open(&self, index: usize) -> Result<Arc<dyn Device>> {
        if index != 0 {
            return Err(Error::invalid_input(format!("acme has no device {index}, only 0")));
        }
        Ok(Arc::new(AcmeDevice { info: describe(), used: 0.into(), handles: 0.into() }))
    }

    fn classifier(&self) -> Option<Arc<dyn ErrorClassifier>> {
        Some(Arc::new(Acme))
    }
}

/// Users who call the driver themselves get its bare status, and need it read too.
impl ErrorClassifier for Acme {
    fn classify(&self, failure: &Failure<'_>) -> Option<Verdict> {
        let is_full = failure.code == Some(DEVICE_FULL);
        is_full.then(|| Verdict::new(Class::DeviceOom, "acme-device-full", "status 2"))
    }
}

fn describe() -> DeviceInfo {
    let mut info = DeviceInfo::new(NAME, 0, "Acme Accelerator", CAPACITY);
    info.alignment = ALIGNMENT as u64;
    info
}

fn take(bytes: usize) -> Option<NonNull<u8>> {
    let layout = Layout::from_size_align(bytes, ALIGNMENT).ok().filter(|_| bytes > 0)?;
    // SAFETY: the size is not zero. Zeroing matters, as safe code may read what it never wrote.
    NonNull::new(unsafe { alloc::alloc_zeroed(layout) })
}

/// # Safety
///
/// The memory came from `take(bytes)`, and is not used again.
unsafe fn give_back(memory: *mut u8, bytes: usize) {
    // SAFETY: `take` made the same layout.
    unsafe { alloc::dealloc(memory, Layout::from_size_align_unchecked(bytes, ALIGNMENT)) }
}

struct AcmeDevice {
    info: DeviceInfo,
    used: AtomicU64,
    /// Streams and events have no state here, but no two live ones may share a handle.
    handles: AtomicU64,
}

// SAFETY: allocations are the system allocator's, so they are disjoint and aligned. Work is done
// before the call that queues it returns, so it is in order and every event is already complete.
unsafe impl Device for AcmeDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn memory(&self) -> Result<MemoryInfo> {
        Ok(MemoryInfo::new(CAPACITY - self.used.load(Relaxed), CAPACITY))
    }

    fn allocate(&self, bytes: u64) -> Result<u64> {
        let full = || {
            Error::new(ErrorKind::OutOfMemory, format!("acme has no room for {bytes} bytes"))
                .with_code(DEVICE_FULL)
        };
        let claim = |used: u64| used.checked_add(bytes).filter(|&sum| sum <= CAPACITY);
        self.used.try_update(Relaxed, Relaxed, claim).map_err(|_| full())?;
        let Some(memory) = take(bytes as usize) else {
            self.used.fetch_sub(bytes, Relaxed);
            return Err(full());
        };
        Ok(memory.as_ptr() as u64)
    }

    unsafe fn free(&self, address: u64, bytes: u64) -> Result<()> {
        // SAFETY: the caller gives back a whole allocation.
        unsafe { give_back(address as *mut u8, bytes as usize) };
        self.used.fetch_sub(bytes, Relaxed);
        Ok(())
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>> {
        take(bytes).ok_or_else(|| {
            Error::new(ErrorKind::HostOutOfMemory, format!("acme cannot pin {bytes} bytes"))
        })
    }

    unsafe fn free_pinned(&self, memory: NonNull<u8>, bytes: usize) -> Result<()> {
        // SAFETY: the caller gives back a whole allocation.
        unsafe { give_back(memory.as_ptr(), bytes) };
        Ok(())
    }

    fn create_stream(&self) -> Result<RawStream> {
        Ok(RawStream(self.handles.fetch_add(1, Relaxed)))
    }

    unsafe fn destroy_stream(&self, _: RawStream) -> Result<()> {
        Ok(())
    }

    unsafe fn synchronize(&self, _: RawStream) -> Result<()> {
        Ok(())
    }

    fn create_event(&self) -> Result<RawEvent> {
        Ok(RawEvent(self.handles.fetch_add(1, Relaxed)))
    }

    unsafe fn destroy_event(&self, _: RawEvent) -> Result<()> {
        Ok(())
    }

    unsafe fn record(&self, _: RawEvent, _: RawStream) -> Result<()> {
        Ok(())
    }

    unsafe fn poll(&self, _: RawEvent) -> Result<bool> {
        Ok(true)
    }

    unsafe fn wait(&self, _: RawEvent) -> Result<()> {
        Ok(())
    }

    unsafe fn queue_wait(&self, _: RawStream, _: RawEvent) -> Result<()> {
        Ok(())
    }

    unsafe fn copy_to_device(
        &self,
        to: u64,
        from: *const u8,
        bytes: u64,
        on: RawStream,
    ) -> Result<()> {
        // SAFETY: the caller's promise, and this device's addresses are the host's.
        unsafe { self.copy_on_device(to, from as u64, bytes, on) }
    }

    unsafe fn copy_to_host(&self, to: *mut u8, from: u64, bytes: u64, on: RawStream) -> Result<()> {
        // SAFETY: the caller's promise, and this device's addresses are the host's.
        unsafe { self.copy_on_device(to as u64, from, bytes, on) }
    }

    unsafe fn copy_on_device(&self, to: u64, from: u64, bytes: u64, _: RawStream) -> Result<()> {
        // SAFETY: the caller passes live ranges that do not overlap.
        unsafe { ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes as usize) };
        Ok(())
    }

    unsafe fn fill(&self, address: u64, value: u8, bytes: u64, _: RawStream) -> Result<()> {
        // SAFETY: the caller passes a live range.
        unsafe { ptr::write_bytes(address as *mut u8, value, bytes as usize) };
        Ok(())
    }
}
