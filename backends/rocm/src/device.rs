//! One AMD device: its memory, streams and events.

use std::ffi::{c_int, c_void};
use std::fmt;
use std::ptr::NonNull;

use gpu_core::device::{Capture, DeviceInfo, MemoryInfo, Paging, RawEvent, RawStream};
use gpu_core::{Context, Device, ErrorKind, Result};
use gpu_headroom_driver::{
    OwnCaptures, Retirement, device_of, log_failure, memory_refused, output, pinned,
};
use parking_lot::Mutex;

use crate::api::Api;
use crate::kernel::Loaded;
use crate::paging::Chunks;
use crate::runtime::Runtime;
use crate::status::is_ready;
use crate::types::*;
use crate::{VENDOR, probe, self_test};

/// An open AMD device.
pub struct RocmDevice {
    api: &'static Api,
    info: DeviceInfo,
    /// `hipStreamDestroy` blocks, and a query of an event reads the stream that it was recorded on.
    retirement: Retirement,
    pub(crate) captures: OwnCaptures,
    pub(crate) chunks: Chunks,
    why_no_paging: Option<String>,
    pub(crate) modules: Mutex<Vec<Loaded>>,
}

impl RocmDevice {
    pub(crate) fn open(index: usize) -> Result<Self> {
        let (api, info) = (&Runtime::get()?.api, probe::device(index)?);
        let (retirement, captures, chunks, modules) = Default::default();
        let mut device =
            Self { api, info, retirement, captures, chunks, why_no_paging: None, modules };
        device.why_no_paging = self_test::vet_paging(&device).err();
        Ok(device)
    }

    /// The device behind `context`. Another backend's is [`ErrorKind::Unsupported`].
    pub fn of(context: &Context) -> Result<&Self> {
        device_of(context)
    }

    /// Why the pool uses plain segments here, or `None` where it may use virtual memory.
    ///
    /// That takes `HEADROOM_ROCM_PAGING=1`, and a runtime that passes a self-test.
    pub fn why_no_paging(&self) -> Option<&str> {
        self.why_no_paging.as_deref()
    }

    pub(crate) fn ordinal(&self) -> c_int {
        self.info.index as c_int
    }

    /// Calls the runtime with this device current, and then puts the thread's own back: other
    /// libraries rely on it, and a buffer may drop in the middle of their work.
    #[inline]
    pub(crate) fn bound<T>(&self, call: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        let api = self.api;
        // SAFETY: the out-parameter is a local.
        let earlier = output(|ordinal| unsafe { api.hipGetDevice(ordinal) })?;
        if earlier == self.ordinal() {
            return call(api);
        }
        // SAFETY: the runtime checks the ordinal.
        let select = |ordinal| unsafe { api.hipSetDevice(ordinal) };
        select(self.ordinal())?;
        scopeguard::defer!(log_failure("restore the thread's HIP device", select(earlier)));
        call(api)
    }

    /// As [`bound`](Self::bound), for our own calls. Unless the thread is in relaxed mode, an
    /// allocation or a query spoils a capture that another library has open on any thread.
    #[inline]
    pub(crate) fn call<T>(&self, call: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        self.bound(|api| {
            let exchange = |mut mode| {
                // SAFETY: the pointer is to a local.
                unsafe { api.hipThreadExchangeStreamCaptureMode(&mut mode) }.map(|()| mode)
            };
            let earlier = exchange(hipStreamCaptureModeRelaxed)?;
            scopeguard::defer!(log_failure("restore a capture mode", exchange(earlier).map(drop)));
            call(api)
        })
    }

    /// Destroys the retired streams that are idle. With `may_block`, the busy ones too.
    fn destroy_retired_streams(&self, may_block: bool) {
        self.retirement.sweep(|stream| {
            // SAFETY: the stream is alive, and neither its owner nor an event needs it any more.
            self.call(|api| unsafe {
                let stream = hip_stream(stream);
                let is_due = match is_ready(api, "hipStreamQuery", (api.hipStreamQuery)(stream)) {
                    Err(error) if error.kind() == ErrorKind::DeviceLost => true,
                    is_idle => may_block || is_idle?,
                };
                is_due.then(|| api.hipStreamDestroy(stream)).transpose().map(|_| is_due)
            })
        });
    }

    /// Whether a fault has halted the device. It asks about a new stream, since a question about
    /// the one at hand would spoil its capture.
    pub(crate) fn has_faulted(&self) -> bool {
        // SAFETY: the stream is new.
        let asked = self.create_stream().and_then(|stream| unsafe {
            scopeguard::defer!(log_failure("destroy a stream", self.destroy_stream(stream)));
            self.call(|api| api.hipStreamQuery(hip_stream(stream)))
        });
        asked.is_err_and(|error| error.kind() == ErrorKind::DeviceLost)
    }

    unsafe fn copy(
        &self,
        to: *mut c_void,
        from: *const c_void,
        bytes: u64,
        kind: hipMemcpyKind,
        on: RawStream,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|api| unsafe { api.hipMemcpyAsync(to, from, bytes as _, kind, hip_stream(on)) })
    }
}

pub(crate) fn hip_stream(stream: RawStream) -> hipStream_t {
    stream.0 as hipStream_t
}

fn hip_event(event: RawEvent) -> hipEvent_t {
    event.0 as hipEvent_t
}

// SAFETY: each method is the runtime's call of the same meaning. Its allocations are aligned to 256
// bytes, and a fault halts the device's queues, if it does not abort the process.
unsafe impl Device for RocmDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn memory(&self) -> Result<MemoryInfo> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the out-parameters are locals.
        self.call(|api| unsafe { api.hipMemGetInfo(&mut free, &mut total) })?;
        Ok(MemoryInfo::new(free as u64, total as u64))
    }

    fn allocate(&self, bytes: u64) -> Result<u64> {
        // SAFETY: the out-parameter is a local.
        let memory = self.call(|api| output(|memory| unsafe { api.hipMalloc(memory, bytes as _) }));
        Ok(memory.map_err(|error| memory_refused(error, bytes, &self.info))? as u64)
    }

    unsafe fn free(&self, address: u64, _bytes: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|api| unsafe { api.hipFree(address as _) })
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>> {
        // SAFETY: the out-parameter is a local.
        let pin =
            |api: &Api| output(|m| unsafe { api.hipHostMalloc(m, bytes, hipHostMallocDefault) });
        pinned(self.call(pin), bytes)
    }

    unsafe fn free_pinned(&self, memory: NonNull<u8>, _bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|api| unsafe { api.hipHostFree(memory.as_ptr().cast()) })
    }

    fn create_stream(&self) -> Result<RawStream> {
        self.destroy_retired_streams(false);
        let stream = self.call(|api| {
            // SAFETY: the out-parameter is a local.
            output(|stream| unsafe { api.hipStreamCreateWithFlags(stream, hipStreamNonBlocking) })
        })?;
        Ok(RawStream(stream as u64))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        self.retirement.retire(stream);
        self.destroy_retired_streams(false);
        Ok(())
    }

    unsafe fn synchronize(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|api| unsafe { api.hipStreamSynchronize(hip_stream(stream)) })
    }

    unsafe fn is_captured_elsewhere(&self, stream: RawStream) -> Result<bool> {
        // SAFETY: the caller's promise, and the out-parameter is a local.
        let ask =
            |api: &Api| output(|it| unsafe { api.hipStreamIsCapturing(hip_stream(stream), it) });
        self.captures.is_elsewhere(stream, || match self.call(ask) {
            // The default stream cannot be used while a blocking one is captured.
            Err(error) if VENDOR.returned(&error, hipErrorStreamCaptureImplicit) => Ok(true),
            status => Ok(status? != hipStreamCaptureStatusNone),
        })
    }

    fn create_event(&self) -> Result<RawEvent> {
        let event = self.call(|api| {
            // SAFETY: the out-parameter is a local.
            output(|event| unsafe { api.hipEventCreateWithFlags(event, hipEventDisableTiming) })
        })?;
        Ok(RawEvent(event as u64))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        // SAFETY: the caller's promise.
        let destroy = || self.call(|api| unsafe { api.hipEventDestroy(hip_event(event)) });
        self.retirement.destroy_event(event, destroy)
    }

    unsafe fn record(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|api| unsafe { api.hipEventRecord(hip_event(event), hip_stream(stream)) })?;
        self.retirement.note_record(event, stream);
        Ok(())
    }

    unsafe fn poll(&self, event: RawEvent) -> Result<bool> {
        self.call(|api| {
            // SAFETY: the caller's promise.
            is_ready(api, "hipEventQuery", unsafe { (api.hipEventQuery)(hip_event(event)) })
        })
    }

    unsafe fn wait(&self, event: RawEvent) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|api| unsafe { api.hipEventSynchronize(hip_event(event)) })
    }

    unsafe fn queue_wait(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|api| unsafe { api.hipStreamWaitEvent(hip_stream(stream), hip_event(event), 0) })
    }

    unsafe fn copy_to_device(
        &self,
        to: u64,
        from: *const u8,
        bytes: u64,
        on: RawStream,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(to as _, from.cast(), bytes, hipMemcpyHostToDevice, on) }
    }

    unsafe fn copy_to_host(&self, to: *mut u8, from: u64, bytes: u64, on: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(to.cast(), from as _, bytes, hipMemcpyDeviceToHost, on) }
    }

    unsafe fn copy_on_device(&self, to: u64, from: u64, bytes: u64, on: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(to as _, from as _, bytes, hipMemcpyDeviceToDevice, on) }
    }

    unsafe fn fill(&self, address: u64, value: u8, bytes: u64, on: RawStream) -> Result<()> {
        let (value, on) = (value.into(), hip_stream(on));
        // SAFETY: the caller's promise.
        self.call(|api| unsafe { api.hipMemsetAsync(address as _, value, bytes as _, on) })
    }

    fn paging(&self) -> Option<&dyn Paging> {
        self.why_no_paging.is_none().then_some(self)
    }

    fn capture(&self) -> Option<&dyn Capture> {
        Some(self)
    }
}

impl Drop for RocmDevice {
    fn drop(&mut self) {
        // This waits for their kernels, so the modules go after it.
        self.destroy_retired_streams(true);
        self.unload_modules();
        log_failure("give back virtual memory", self.settle());
    }
}

impl fmt::Debug for RocmDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RocmDevice").field(&self.info).finish()
    }
}
