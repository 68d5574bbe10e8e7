//! One OpenCL device. Its memory is coarse-grained shared virtual memory, and a stream is a queue
//! that runs in order.

use std::alloc::{self, Layout};
use std::ffi::c_void;
use std::fmt;
use std::ptr::{NonNull, null, null_mut};
use std::sync::Arc;

use gpu_core::device::{DeviceInfo, RawEvent, RawStream};
use gpu_core::{Context, Device, Error, ErrorKind, Result, display_size};
use gpu_headroom_driver::{device_of, log_failure, output};
use parking_lot::Mutex;

use crate::api::*;
use crate::probe::{self, Found};
use crate::{VENDOR, status};

/// Drivers copy straight from host memory that starts on a page.
const HOST_ALIGNMENT: usize = 4096;

/// An open OpenCL device, in a context of its own.
pub struct OpenClDevice {
    pub(crate) api: &'static Api,
    pub(crate) context: cl_context,
    pub(crate) device: cl_device_id,
    info: DeviceInfo,
}

/// What a [`RawEvent`] points to. OpenCL makes a new event for each recording.
type Recording = Mutex<Option<Arc<Marker>>>;

struct Marker(&'static Api, cl_event);

impl Drop for Marker {
    fn drop(&mut self) {
        // SAFETY: this is our one reference. The driver keeps its own for the queues that wait.
        log_failure("release an event", unsafe { self.0.clReleaseEvent(self.1) });
    }
}

impl OpenClDevice {
    pub(crate) fn open(index: usize) -> Result<Self> {
        let (api, found) = (Api::get()?, probe::find()?);
        VENDOR.require_device(index, found.len())?;
        let Found { platform, device, ref info } = found[index];
        let properties = [CL_CONTEXT_PLATFORM, platform, 0];
        // SAFETY: the properties end in zero, and there is one device.
        let context = created("clCreateContext", |status| unsafe {
            (api.clCreateContext)(properties.as_ptr(), 1, &device, None, null_mut(), status)
        })?;
        Ok(Self { api, context, device, info: info.clone() })
    }

    /// The device behind `context`. Another backend's is [`ErrorKind::Unsupported`].
    pub fn of(context: &Context) -> Result<&Self> {
        device_of(context)
    }

    /// The `cl_context`, for another library's programs. It is valid while the device is open.
    pub fn context(&self) -> *mut c_void {
        self.context as _
    }

    /// Queues work, which a driver may hold back until its queue is flushed.
    ///
    /// # Safety
    ///
    /// The stream is alive.
    pub(crate) unsafe fn queue(
        &self,
        on: RawStream,
        enqueue: impl FnOnce(&Api, cl_command_queue) -> Result<()>,
    ) -> Result<()> {
        enqueue(self.api, on.0 as _)?;
        // The work is queued, so this must not read as a refusal. The next event flushes again.
        // SAFETY: the caller's promise.
        log_failure("flush a queue", unsafe { self.api.clFlush(on.0 as _) });
        Ok(())
    }

    /// # Safety
    ///
    /// As for the copies of [`Device`].
    unsafe fn copy(&self, to: u64, from: u64, bytes: u64, on: RawStream) -> Result<()> {
        let (to, from, bytes) = (to as _, from as _, bytes as _);
        // SAFETY: the caller's promise.
        unsafe {
            self.queue(on, |api, on| {
                api.clEnqueueSVMMemcpy(on, CL_FALSE, to, from, bytes, 0, null(), null_mut())
            })
        }
    }
}

/// The event's latest recording.
///
/// # Safety
///
/// The event is alive.
unsafe fn marker_of(event: RawEvent) -> Option<Arc<Marker>> {
    // SAFETY: the caller's promise.
    unsafe { &*(event.0 as *const Recording) }.lock().clone()
}

// SAFETY: allocations are the driver's, with the alignment that was asked for. Queues run in order,
// a marker completes after all that is before it, and no call reports a lost device.
unsafe impl Device for OpenClDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: u64) -> Result<u64> {
        let (flags, alignment) = (CL_MEM_READ_WRITE, self.info.alignment as u32);
        // SAFETY: the context is alive.
        let take = || unsafe { (self.api.clSVMAlloc)(self.context, flags, bytes as _, alignment) };
        // The call gives no status.
        let memory = (bytes <= self.info.largest_allocation).then(take).and_then(NonNull::new);
        memory.map(|memory| memory.as_ptr() as u64).ok_or_else(|| {
            let [asked, most] = [bytes, self.info.largest_allocation].map(display_size);
            let message = format!(
                "out of device memory: asked for {asked}, and one allocation has at most {most}"
            );
            Error::new(ErrorKind::OutOfMemory, message)
        })
    }

    unsafe fn free(&self, address: u64, _bytes: u64) -> Result<()> {
        // SAFETY: the caller's promise, which is all there is: this call waits for no work.
        unsafe { (self.api.clSVMFree)(self.context, address as _) };
        Ok(())
    }

    /// Ordinary memory, which the driver locks for as long as it copies.
    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>> {
        let layout = Layout::from_size_align(bytes, HOST_ALIGNMENT).ok().filter(|_| bytes > 0);
        // SAFETY: the size is not zero.
        let memory = layout.and_then(|layout| NonNull::new(unsafe { alloc::alloc_zeroed(layout) }));
        memory.ok_or_else(|| {
            let message = format!("cannot pin {} of host memory", display_size(bytes as u64));
            Error::new(ErrorKind::HostOutOfMemory, message)
        })
    }

    unsafe fn free_pinned(&self, memory: NonNull<u8>, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise, and `allocate_pinned` made the same layout.
        unsafe {
            let layout = Layout::from_size_align_unchecked(bytes, HOST_ALIGNMENT);
            alloc::dealloc(memory.as_ptr(), layout);
        }
        Ok(())
    }

    fn create_stream(&self) -> Result<RawStream> {
        // SAFETY: the context is alive. With no properties, a queue runs in order.
        let queue = created("clCreateCommandQueueWithProperties", |status| unsafe {
            (self.api.clCreateCommandQueueWithProperties)(self.context, self.device, null(), status)
        })?;
        Ok(RawStream(queue as u64))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise. The driver keeps the queue until its work has run.
        unsafe { self.api.clReleaseCommandQueue(stream.0 as _) }
    }

    unsafe fn synchronize(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.api.clFinish(stream.0 as _) }
    }

    fn create_event(&self) -> Result<RawEvent> {
        Ok(RawEvent(Box::into_raw(Box::<Recording>::default()) as u64))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        // SAFETY: the caller's promise.
        drop(unsafe { Box::from_raw(event.0 as *mut Recording) });
        Ok(())
    }

    unsafe fn record(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        let (api, on) = (self.api, stream.0 as _);
        // SAFETY: the caller's promise, and the out-parameter is a local.
        unsafe {
            let new = output(|new| api.clEnqueueMarkerWithWaitList(on, 0, null(), new))?;
            let marker = Marker(api, new);
            // Without this, neither a poll nor another queue would ever see it complete.
            api.clFlush(on)?;
            *(*(event.0 as *const Recording)).lock() = Some(Arc::new(marker));
        }
        Ok(())
    }

    unsafe fn poll(&self, event: RawEvent) -> Result<bool> {
        // SAFETY: the caller's promise.
        let Some(marker) = (unsafe { marker_of(event) }) else { return Ok(true) };
        let which = CL_EVENT_COMMAND_EXECUTION_STATUS;
        // SAFETY: the marker is held, and `number` gives as much room as it says.
        match number(|room, at, n| unsafe {
            self.api.clGetEventInfo(marker.1, which, room, at, n)
        })? {
            failure @ ..0 => Err(status::error("queued work", failure)),
            state => Ok(state == CL_COMPLETE),
        }
    }

    unsafe fn wait(&self, event: RawEvent) -> Result<()> {
        // SAFETY: the caller's promise, and the marker is held meanwhile.
        unsafe { marker_of(event).map_or(Ok(()), |marker| self.api.clWaitForEvents(1, &marker.1)) }
    }

    unsafe fn queue_wait(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        // SAFETY: the caller's promise, and the marker is held meanwhile.
        unsafe {
            let Some(marker) = marker_of(event) else { return Ok(()) };
            self.api.clEnqueueBarrierWithWaitList(stream.0 as _, 1, &marker.1, null_mut())
        }
    }

    unsafe fn copy_to_device(
        &self,
        to: u64,
        from: *const u8,
        bytes: u64,
        on: RawStream,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(to, from as u64, bytes, on) }
    }

    unsafe fn copy_to_host(&self, to: *mut u8, from: u64, bytes: u64, on: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(to as u64, from, bytes, on) }
    }

    unsafe fn copy_on_device(&self, to: u64, from: u64, bytes: u64, on: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(to, from, bytes, on) }
    }

    unsafe fn fill(&self, address: u64, value: u8, bytes: u64, on: RawStream) -> Result<()> {
        let (memory, pattern, bytes) = (address as _, (&raw const value).cast(), bytes as _);
        // SAFETY: the caller's promise, and the driver copies the pattern at once.
        unsafe {
            self.queue(on, |api, on| {
                api.clEnqueueSVMMemFill(on, memory, pattern, 1, bytes, 0, null(), null_mut())
            })
        }
    }
}

impl Drop for OpenClDevice {
    fn drop(&mut self) {
        // SAFETY: this is our one reference. Queues and programs hold their own.
        log_failure("release a context", unsafe { self.api.clReleaseContext(self.context) });
    }
}

impl fmt::Debug for OpenClDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OpenClDevice").field(&self.info).finish()
    }
}
