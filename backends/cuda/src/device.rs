//! One NVIDIA device: its memory, streams and events.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use cudarc::driver::sys::{CUevent, CUstream};
use cudarc::driver::{CudaContext, CudaStream};
use gpu_core::device::{Capture, DeviceInfo, MemoryInfo, Paging, RawEvent, RawStream};
use gpu_core::{Context, Device, ErrorKind, Result};
use gpu_headroom_driver::{device_of, explained, log_failure, memory_refused, output, pinned};
use parking_lot::Mutex;

use crate::api::{
    Api, CU_EVENT_DISABLE_TIMING, CU_EVENT_WAIT_DEFAULT, CU_MEMHOSTALLOC_PORTABLE,
    CU_STREAM_NON_BLOCKING, CUDA_ERROR_NOT_READY, CUDA_ERROR_OPERATING_SYSTEM,
};
use crate::binding::{Binding, Relaxed};
use crate::blas::IdleHandles;
use crate::driver::Driver;
use crate::lent_streams::LentStreams;
use crate::{VENDOR, paging, probe};

/// An open NVIDIA device. It works in the primary context, which it shares with the CUDA runtime
/// and the libraries built on that.
pub struct CudaDevice {
    pub(crate) api: &'static Api,
    context: ManuallyDrop<Arc<CudaContext>>,
    info: DeviceInfo,
    /// The smallest page, or 0 without virtual memory.
    pub(crate) granularity: u64,
    lent: Mutex<LentStreams>,
    pub(crate) blas: IdleHandles,
}

impl CudaDevice {
    pub(crate) fn open(index: usize) -> Result<Self> {
        let info = probe::device(index)?;
        let api = &Driver::get()?.api;
        let _binding = Binding::preserve(api)?;
        let context = CudaContext::new(index).map_err(crate::error)?;
        let granularity = paging::granularity(api, context.cu_device()).unwrap_or(0);
        let context = ManuallyDrop::new(context);
        Ok(Self {
            api,
            context,
            info,
            granularity,
            lent: Mutex::default(),
            blas: IdleHandles::default(),
        })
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
        // SAFETY: the caller's promise, and `destroy_stream` spares a stream that is still wrapped.
        let wrap = || unsafe { self.context.wrap_borrowed_stream(cu_stream(stream)) };
        self.lent.lock().lend(stream, wrap)
    }

    fn destroy_returned_streams(&self) {
        let returned = self.lent.lock().take_returned();
        for stream in returned {
            // SAFETY: its owner and cudarc are both done with the stream.
            let destroyed = self.call(|api| unsafe { api.cuStreamDestroy_v2(cu_stream(stream)) });
            log_failure("destroy a stream that was lent", destroyed);
        }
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
        Ok(MemoryInfo::new(free as u64, total as u64))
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
        self.destroy_returned_streams();
        if self.lent.lock().retire_if_held(stream) {
            return Ok(());
        }
        // SAFETY: the caller's promise, and cudarc does not hold the stream.
        self.call(|api| unsafe { api.cuStreamDestroy_v2(cu_stream(stream)) })
    }

    unsafe fn synchronize(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|api| unsafe { api.cuStreamSynchronize(cu_stream(stream)) })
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
        self.call(|api| unsafe { api.cuEventRecord(cu_event(event), cu_stream(stream)) })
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
        let (stream, event) = (cu_stream(stream), cu_event(event));
        // SAFETY: the caller's promise.
        self.call(|api| unsafe { api.cuStreamWaitEvent(stream, event, CU_EVENT_WAIT_DEFAULT) })
    }

    unsafe fn copy_to_device(
        &self,
        to: u64,
        from: *const u8,
        bytes: u64,
        on: RawStream,
    ) -> Result<()> {
        let (from, on) = (from.cast(), cu_stream(on));
        // SAFETY: the caller's promise.
        self.call(|api| unsafe { api.cuMemcpyHtoDAsync_v2(to, from, bytes as _, on) })
    }

    unsafe fn copy_to_host(&self, to: *mut u8, from: u64, bytes: u64, on: RawStream) -> Result<()> {
        let (to, on) = (to.cast(), cu_stream(on));
        // SAFETY: the caller's promise.
        self.call(|api| unsafe { api.cuMemcpyDtoHAsync_v2(to, from, bytes as _, on) })
    }

    unsafe fn copy_on_device(&self, to: u64, from: u64, bytes: u64, on: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|api| unsafe { api.cuMemcpyDtoDAsync_v2(to, from, bytes as _, cu_stream(on)) })
    }

    unsafe fn fill(&self, address: u64, value: u8, bytes: u64, on: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|api| unsafe { api.cuMemsetD8Async(address, value, bytes as _, cu_stream(on)) })
    }

    fn paging(&self) -> Option<&dyn Paging> {
        (self.granularity > 0).then_some(self)
    }

    fn capture(&self) -> Option<&dyn Capture> {
        Some(self)
    }
}

impl Drop for CudaDevice {
    fn drop(&mut self) {
        // A stream that cudarc holds even now goes with the context, which cudarc also holds.
        self.destroy_returned_streams();
        let _binding = self.bind();
        self.blas = IdleHandles::default();
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.context) };
    }
}

impl fmt::Debug for CudaDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CudaDevice").field(&self.info).finish()
    }
}
