//! One NVIDIA device: its memory, streams and events.

use std::collections::HashMap;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use cudarc::driver::sys::{CUevent, CUstream};
use cudarc::driver::{CudaContext, CudaStream};
use gpu_core::device::{Capture, DeviceInfo, MemoryInfo, Paging, RawEvent, RawStream};
use gpu_core::{Context, Device, Error, ErrorKind, Result};
use gpu_headroom_driver::{
    OwnCaptures, Retirement, can_page, device_of, explained, memory_refused, output, pinned,
};
use gpu_limits::Limits;
use parking_lot::Mutex;

use crate::api::{
    Api, CU_EVENT_DISABLE_TIMING, CU_EVENT_WAIT_DEFAULT, CU_MEMHOSTALLOC_PORTABLE,
    CU_STREAM_CAPTURE_STATUS_NONE, CU_STREAM_NON_BLOCKING, CUDA_ERROR_NOT_READY,
    CUDA_ERROR_OPERATING_SYSTEM, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
};
use crate::binding::{Binding, Relaxed};
use crate::blas::IdleHandles;
use crate::driver::Driver;
use crate::paging::Pages;
use crate::{VENDOR, probe};

/// An open NVIDIA device. It works in the primary context, which it shares with the CUDA runtime
/// and the libraries built on that.
pub struct CudaDevice {
    pub(crate) api: &'static Api,
    context: ManuallyDrop<Arc<CudaContext>>,
    info: DeviceInfo,
    /// The limits of the host, where the device shares its memory.
    host: Option<Limits>,
    pub(crate) pages: Pages,
    /// cudarc's view of each stream that was lent. A cuBLAS handle or a `CudaSlice` keeps a clone,
    /// and uses it when it drops, so the stream is destroyed only after the last.
    lent: Mutex<HashMap<RawStream, Weak<CudaStream>>>,
    retirement: Retirement,
    /// Whether another library may know any of the streams.
    shares_streams: AtomicBool,
    pub(crate) captures: OwnCaptures,
    pub(crate) blas: IdleHandles,
}

impl CudaDevice {
    pub(crate) fn open(index: usize) -> Result<Self> {
        let info = probe::device(index)?;
        let api = &Driver::get()?.api;
        let _binding = Binding::preserve(api)?;
        let context = CudaContext::new(index).map_err(crate::error)?;
        let mut device = Self {
            api,
            pages: Pages::claimed_by(api, context.cu_device()),
            context: ManuallyDrop::new(context),
            host: info.shares_host_memory.then(Limits::find),
            info,
            lent: Mutex::default(),
            retirement: Retirement::default(),
            shares_streams: AtomicBool::new(false),
            captures: OwnCaptures::default(),
            blas: IdleHandles::default(),
        };
        if !device.paging().is_some_and(can_page) {
            device.pages = Pages::default();
        }
        Ok(device)
    }

    /// The device behind `context`. Another backend's is [`ErrorKind::Unsupported`].
    pub fn of(context: &Context) -> Result<&Self> {
        device_of(context)
    }

    /// cudarc's handle to the device, for loading modules and the like.
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }

    #[inline]
    pub(crate) fn bind(&self) -> Result<Binding> {
        // SAFETY: the device holds its context.
        unsafe { Binding::enter(self.api, self.context.cu_ctx()) }
    }

    /// Calls the driver with this device's context current.
    #[inline]
    pub(crate) fn call<T>(&self, call: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        let _thread_state = (self.bind()?, Relaxed::enter(self.api)?);
        call(self.api)
    }

    /// As [`call`](Self::call), for work on `stream`.
    #[inline]
    pub(crate) fn queue(&self, on: RawStream, call: impl FnOnce(&Api) -> Result<()>) -> Result<()> {
        self.refuse_another_librarys_capture(on)?;
        self.call(call)
    }

    /// Nothing would keep the memory of that library's graph alive, nor order its launches.
    pub(crate) fn refuse_another_librarys_capture(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the callers hold the stream.
        let is_captured = || unsafe { self.is_captured_elsewhere(stream) };
        if self.shares_streams.load(Ordering::Acquire) && is_captured()? {
            return Err(Error::invalid_input("another library is capturing the stream"));
        }
        Ok(())
    }

    pub(crate) fn note_shared_stream(&self) {
        self.shares_streams.store(true, Ordering::Release);
    }

    /// As [`call`](Self::call), for taking `bytes` of device memory.
    pub(crate) fn take(&self, bytes: u64, call: impl FnOnce(&Api) -> Result<u64>) -> Result<u64> {
        self.call(call).map_err(|error| memory_refused(error, bytes, &self.info))
    }

    /// cudarc's view of a stream.
    ///
    /// # Safety
    ///
    /// The stream is this device's, and alive. One that another library made outlives the result.
    pub(crate) unsafe fn wrap(&self, stream: RawStream) -> Arc<CudaStream> {
        self.note_shared_stream();
        let mut lent = self.lent.lock();
        lent.get(&stream).and_then(Weak::upgrade).unwrap_or_else(|| {
            // SAFETY: the caller's promise, and a stream that is wrapped is not destroyed.
            let wrapper = unsafe { self.context.wrap_borrowed_stream(cu_stream(stream)) };
            lent.retain(|_, wrapper| wrapper.strong_count() > 0);
            lent.insert(stream, Arc::downgrade(&wrapper));
            wrapper
        })
    }

    /// Destroys the retired streams that cudarc has let go of.
    fn destroy_retired_streams(&self) {
        self.retirement.sweep(|stream| {
            if self.lent.lock().get(&stream).is_some_and(|wrapper| wrapper.strong_count() > 0) {
                return Ok(false);
            }
            // SAFETY: its owner and cudarc are both done with the stream.
            self.call(|api| unsafe { api.cuStreamDestroy_v2(cu_stream(stream)) }).map(|()| true)
        });
    }
}

pub(crate) fn cu_stream(stream: RawStream) -> CUstream {
    stream.0 as CUstream
}

fn cu_event(event: RawEvent) -> CUevent {
    event.0 as CUevent
}

// SAFETY: each method is the driver's call of the same meaning. Its allocations are aligned to 256
// bytes, and a context runs no more work after a sticky error.
unsafe impl Device for CudaDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn memory(&self) -> Result<MemoryInfo> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the out-parameters are locals.
        self.call(|api| unsafe { api.cuMemGetInfo_v2(&mut free, &mut total) })?;
        // The driver leaves out the page cache, which the system gives up on demand.
        let reclaimable = self.host.as_ref().and_then(|host| host.fatal().ok());
        let free = reclaimable.map_or(free as u64, |room| room.free.max(free as u64));
        Ok(MemoryInfo::new(free.min(total as u64), total as u64))
    }

    fn allocate(&self, bytes: u64) -> Result<u64> {
        // SAFETY: the out-parameter is a local.
        self.take(bytes, |api| output(|address| unsafe { api.cuMemAlloc_v2(address, bytes as _) }))
    }

    unsafe fn free(&self, address: u64, _bytes: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|api| unsafe { api.cuMemFree_v2(address) })
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>> {
        let flags = CU_MEMHOSTALLOC_PORTABLE;
        // SAFETY: the out-parameter is a local.
        let pin = |api: &Api| output(|memory| unsafe { api.cuMemHostAlloc(memory, bytes, flags) });
        match self.call(pin) {
            Err(error) if VENDOR.returned(&error, CUDA_ERROR_OPERATING_SYSTEM) => {
                Err(explained(&error, ErrorKind::HostOutOfMemory, "cannot pin host memory"))
            }
            outcome => pinned(outcome, bytes),
        }
    }

    unsafe fn free_pinned(&self, memory: NonNull<u8>, _bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|api| unsafe { api.cuMemFreeHost(memory.as_ptr().cast()) })
    }

    fn create_stream(&self) -> Result<RawStream> {
        // SAFETY: the out-parameter is a local.
        let create =
            |api: &Api| output(|s| unsafe { api.cuStreamCreate(s, CU_STREAM_NON_BLOCKING) });
        Ok(RawStream(self.call(create)? as u64))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        self.retirement.retire(stream);
        self.destroy_retired_streams();
        Ok(())
    }

    unsafe fn synchronize(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.queue(stream, |api| unsafe { api.cuStreamSynchronize(cu_stream(stream)) })
    }

    unsafe fn is_captured_elsewhere(&self, stream: RawStream) -> Result<bool> {
        // SAFETY: the caller's promise, and the out-parameter is a local.
        let ask =
            |api: &Api| output(|it| unsafe { api.cuStreamIsCapturing(cu_stream(stream), it) });
        self.captures.is_elsewhere(stream, || match self.call(ask) {
            // The default stream cannot be used while a blocking one is captured.
            Err(error) if VENDOR.returned(&error, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) => Ok(true),
            status => Ok(status? != CU_STREAM_CAPTURE_STATUS_NONE),
        })
    }

    fn create_event(&self) -> Result<RawEvent> {
        // SAFETY: the out-parameter is a local.
        let create =
            |api: &Api| output(|e| unsafe { api.cuEventCreate(e, CU_EVENT_DISABLE_TIMING) });
        Ok(RawEvent(self.call(create)? as u64))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|api| unsafe { api.cuEventDestroy_v2(cu_event(event)) })
    }

    unsafe fn record(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.queue(stream, |api| unsafe { api.cuEventRecord(cu_event(event), cu_stream(stream)) })
    }

    unsafe fn poll(&self, event: RawEvent) -> Result<bool> {
        // SAFETY: the caller's promise.
        self.call(|api| match unsafe { (api.cuEventQuery)(cu_event(event)) } {
            CUDA_ERROR_NOT_READY => Ok(false),
            code => api.check("cuEventQuery", code).map(|()| true),
        })
    }

    unsafe fn wait(&self, event: RawEvent) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|api| unsafe { api.cuEventSynchronize(cu_event(event)) })
    }

    unsafe fn queue_wait(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        let (event, flags) = (cu_event(event), CU_EVENT_WAIT_DEFAULT);
        // SAFETY: the caller's promise.
        self.queue(stream, |api| unsafe { api.cuStreamWaitEvent(cu_stream(stream), event, flags) })
    }

    unsafe fn copy_to_device(
        &self,
        to: u64,
        from: *const u8,
        bytes: u64,
        on: RawStream,
    ) -> Result<()> {
        let (from, stream) = (from.cast(), cu_stream(on));
        // SAFETY: the caller's promise.
        self.queue(on, |api| unsafe { api.cuMemcpyHtoDAsync_v2(to, from, bytes as _, stream) })
    }

    unsafe fn copy_to_host(&self, to: *mut u8, from: u64, bytes: u64, on: RawStream) -> Result<()> {
        let (to, stream) = (to.cast(), cu_stream(on));
        // SAFETY: the caller's promise.
        self.queue(on, |api| unsafe { api.cuMemcpyDtoHAsync_v2(to, from, bytes as _, stream) })
    }

    unsafe fn copy_on_device(&self, to: u64, from: u64, bytes: u64, on: RawStream) -> Result<()> {
        let stream = cu_stream(on);
        // SAFETY: the caller's promise.
        self.queue(on, |api| unsafe { api.cuMemcpyDtoDAsync_v2(to, from, bytes as _, stream) })
    }

    unsafe fn fill(&self, address: u64, value: u8, bytes: u64, on: RawStream) -> Result<()> {
        let stream = cu_stream(on);
        // SAFETY: the caller's promise.
        self.queue(on, |api| unsafe { api.cuMemsetD8Async(address, value, bytes as _, stream) })
    }

    fn paging(&self) -> Option<&dyn Paging> {
        (self.pages.granularity > 0).then_some(self)
    }

    fn capture(&self) -> Option<&dyn Capture> {
        Some(self)
    }
}

impl Drop for CudaDevice {
    fn drop(&mut self) {
        // A stream that cudarc holds even now goes with the context, which cudarc also holds.
        self.destroy_retired_streams();
        let _binding = self.bind();
        self.blas.discard_all(self.api);
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.context) };
    }
}

impl fmt::Debug for CudaDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CudaDevice").field(&self.info).finish()
    }
}
