//! One Ascend device: its memory, streams and events.

use std::fmt;
use std::ptr::NonNull;

use ascend_sys::*;
use gpu_core::device::{
    Capture, DeviceInfo, GraphSupport, MemoryInfo, Paging, RawEvent, RawStream,
};
use gpu_core::{Context, Device, Error, ErrorKind, Result};
use gpu_headroom_driver::{
    OwnCaptures, Retirement, can_page, device_of, explained, memory_refused, output, pinned,
};

use crate::VENDOR;
use crate::context::DefaultContext;
use crate::probe::{self, ALIGNMENT};
use crate::runtime::{Runtime, acl};
use crate::staging::Staging;

/// The most that is filled by way of the host.
const FILLED_FROM_HOST: u64 = 256 << 10;

/// An open Ascend device. It works in the default context, which it shares with torch_npu and other
/// libraries.
pub struct AscendDevice {
    context: DefaultContext,
    info: DeviceInfo,
    has_paging: bool,
    /// A stream must be idle before it is destroyed.
    retirement: Retirement,
    pub(crate) captures: OwnCaptures,
    pub(crate) staging: Staging,
}

impl AscendDevice {
    pub(crate) fn open(index: usize) -> Result<Self> {
        let runtime = Runtime::get()?;
        VENDOR.require_device(index, probe::count(&runtime.acl)?)?;
        let context = DefaultContext::retain(&runtime.acl, index)?;
        let info = probe::describe(runtime, index, probe::memory(&context)?.total);
        let (retirement, captures, staging) = Default::default();
        let mut device = Self { context, info, has_paging: false, retirement, captures, staging };
        device.has_paging = runtime.has_paging && can_page(&device);
        Ok(device)
    }

    /// The device behind `context`. Another backend's is [`ErrorKind::Unsupported`].
    pub fn of(context: &Context) -> Result<&Self> {
        device_of(context)
    }

    #[inline]
    pub(crate) fn call<T>(&self, call: impl FnOnce(&Acl) -> Result<T>) -> Result<T> {
        self.context.call(call)
    }

    /// Calls the runtime to learn of queued work.
    ///
    /// A failed task's status stays with the context, whatever it is. So one of no known kind means
    /// a lost device if it comes again, also from calls that have nothing to do with that work.
    fn ask_after_work<T>(&self, ask: impl Fn(&Acl) -> Result<T>) -> Result<T> {
        self.call(&ask).map_err(|error| {
            let is_the_same = |again: Error| again.code() == error.code();
            let stays = || {
                self.call(&ask).is_err_and(is_the_same) && self.try_afresh().is_err_and(is_the_same)
            };
            if error.kind() != ErrorKind::Other || !stays() {
                return error;
            }
            explained(&error, ErrorKind::DeviceLost, "a failed task has stopped the device")
        })
    }

    fn try_afresh(&self) -> Result<()> {
        // SAFETY: the out-parameter is a local, and the stream is new.
        self.call(|acl| unsafe {
            let fresh = output(|stream| acl!(acl.aclrtCreateStream(stream)))?;
            scopeguard::defer!(self.retirement.retire(RawStream(fresh as u64)));
            acl!(acl.aclrtSynchronizeStream(fresh))
        })
    }

    /// Destroys the retired streams that are idle. With `may_block`, the busy ones too.
    fn destroy_retired_streams(&self, may_block: bool) {
        // SAFETY: the stream is alive, its owner is done with it, and it goes only once it is idle.
        self.retirement.sweep(|stream| unsafe {
            let is_idle = if may_block {
                self.synchronize(stream).map(|()| true)
            } else {
                self.call(|acl| output(|it| acl!(acl.aclrtStreamQuery(stream.0 as _, it))))
                    .map(|state| state == ACL_STREAM_STATUS_COMPLETE)
            };
            let is_lost = is_idle.as_ref().is_err_and(|it| it.kind() == ErrorKind::DeviceLost);
            if !is_lost && !is_idle? {
                return Ok(false);
            }
            // First, since a new stream may get the same handle.
            self.free_area(self.staging.remove(stream));
            self.call(|acl| acl!(acl.aclrtDestroyStream(stream.0 as _))).map(|()| true)
        });
    }

    /// # Safety
    ///
    /// As for the copies of [`Device`]. On the device, both addresses are aligned.
    pub(crate) unsafe fn copy(
        &self,
        to: u64,
        from: u64,
        bytes: u64,
        kind: aclrtMemcpyKind,
        on: RawStream,
    ) -> Result<()> {
        let (to, from, bytes, on) = (to as _, from as _, bytes as _, on.0 as _);
        // SAFETY: the caller's promise.
        self.call(|acl| unsafe { acl!(acl.aclrtMemcpyAsync(to, bytes, from, bytes, kind, on)) })
    }
}

// SAFETY: each method is the runtime's call of the same meaning. Its allocations are aligned to 64
// bytes, and every stream is set to stop the context's work once a task has failed.
unsafe impl Device for AscendDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn memory(&self) -> Result<MemoryInfo> {
        probe::memory(&self.context)
    }

    /// The pool pads each block itself. `aclrtMalloc` would pad again, into another huge page.
    fn allocate(&self, bytes: u64) -> Result<u64> {
        let policy = ACL_MEM_MALLOC_HUGE_FIRST;
        let memory = self.call(|acl| {
            // SAFETY: the out-parameter is a local.
            output(|memory| unsafe { acl!(acl.aclrtMallocAlign32(memory, bytes as _, policy)) })
        });
        Ok(memory.map_err(|error| memory_refused(error, bytes, &self.info))? as u64)
    }

    unsafe fn free(&self, address: u64, _bytes: u64) -> Result<()> {
        // SAFETY: the caller's promise, which is all there is: this call waits for no work.
        self.call(|acl| unsafe { acl!(acl.aclrtFree(address as _)) })
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>> {
        // SAFETY: the out-parameter is a local.
        let pin = |acl: &Acl| output(|memory| unsafe { acl!(acl.aclrtMallocHost(memory, bytes)) });
        let memory = pinned(self.call(pin), bytes)?;
        // The runtime promises that alignment only to a host that is apart from the device.
        if memory.addr().get().is_multiple_of(64) {
            return Ok(memory);
        }
        // SAFETY: the memory is new.
        unsafe { self.free_pinned(memory, bytes) }?;
        Err(Error::new(ErrorKind::Unsupported, "aclrtMallocHost does not align to 64 bytes here"))
    }

    unsafe fn free_pinned(&self, memory: NonNull<u8>, _bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|acl| unsafe { acl!(acl.aclrtFreeHost(memory.as_ptr().cast())) })
    }

    fn create_stream(&self) -> Result<RawStream> {
        self.destroy_retired_streams(false);
        // SAFETY: the out-parameter is a local.
        let create = || self.call(|acl| output(|it| unsafe { acl!(acl.aclrtCreateStream(it)) }));
        let stream = create().or_else(|error| {
            if !VENDOR.returned(&error, ACL_ERROR_RT_NO_STREAM_RESOURCE) {
                return Err(error);
            }
            self.destroy_retired_streams(true);
            create()
        })?;
        // By default later tasks run on after one has failed, in memory that may be gone by then.
        let mode = ACL_STOP_ON_FAILURE.into();
        // SAFETY: the stream is new.
        let set = self.call(|acl| unsafe { acl!(acl.aclrtSetStreamFailureMode(stream, mode)) });
        let stream = RawStream(stream as u64);
        set.map(|()| stream).inspect_err(|_| self.retirement.retire(stream))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        self.retirement.retire(stream);
        self.destroy_retired_streams(false);
        Ok(())
    }

    unsafe fn synchronize(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.ask_after_work(|acl| unsafe { acl!(acl.aclrtSynchronizeStream(stream.0 as _)) })
    }

    unsafe fn is_captured_elsewhere(&self, stream: RawStream) -> Result<bool> {
        let mut model = std::ptr::null_mut();
        // SAFETY: the caller's promise, and the out-parameters are locals.
        let ask = |acl: &Acl| unsafe {
            output(|status| acl!(acl.aclmdlRICaptureGetInfo(stream.0 as _, status, &mut model)))
        };
        let is_capturing = || Ok(self.call(ask)? != ACL_MODEL_RI_CAPTURE_STATUS_NONE);
        Ok(self.capture().is_some() && self.captures.is_elsewhere(stream, is_capturing)?)
    }

    fn create_event(&self) -> Result<RawEvent> {
        let flags = ACL_EVENT_CAPTURE_STREAM_PROGRESS | ACL_EVENT_SYNC;
        let event = self.call(|acl| {
            // SAFETY: the out-parameter is a local.
            output(|event| unsafe { acl!(acl.aclrtCreateEventExWithFlag(event, flags)) })
        })?;
        Ok(RawEvent(event as u64))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        // SAFETY: the caller's promise. The header's comment wants the event to be complete, but the
        // reference manual allows a pending one, which is released once it completes.
        self.call(|acl| unsafe { acl!(acl.aclrtDestroyEvent(event.0 as _)) })
    }

    /// Each pending event holds one of the device's, of which some have only 1023. With none left,
    /// this drains the stream instead: the event still reads as complete, which is then the truth.
    unsafe fn record(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|acl| unsafe {
            match acl!(acl.aclrtRecordEvent(event.0 as _, stream.0 as _)) {
                Err(it) if VENDOR.returned(&it, ACL_ERROR_RT_NO_EVENT_RESOURCE) => {
                    self.synchronize(stream)
                }
                recorded => recorded,
            }
        })
    }

    unsafe fn poll(&self, event: RawEvent) -> Result<bool> {
        let state = self.ask_after_work(|acl| {
            // SAFETY: the caller's promise, and the out-parameter is a local.
            output(|state| unsafe { acl!(acl.aclrtQueryEventStatus(event.0 as _, state)) })
        })?;
        Ok(state == ACL_EVENT_RECORDED_STATUS_COMPLETE)
    }

    unsafe fn wait(&self, event: RawEvent) -> Result<()> {
        // SAFETY: the caller's promise.
        self.ask_after_work(|acl| unsafe { acl!(acl.aclrtSynchronizeEvent(event.0 as _)) })
    }

    unsafe fn queue_wait(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|acl| unsafe { acl!(acl.aclrtStreamWaitEvent(stream.0 as _, event.0 as _)) })
    }

    unsafe fn copy_to_device(
        &self,
        to: u64,
        from: *const u8,
        bytes: u64,
        on: RawStream,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(to, from as u64, bytes, ACL_MEMCPY_HOST_TO_DEVICE, on) }
    }

    unsafe fn copy_to_host(&self, to: *mut u8, from: u64, bytes: u64, on: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(to as u64, from, bytes, ACL_MEMCPY_DEVICE_TO_HOST, on) }
    }

    unsafe fn copy_on_device(&self, to: u64, from: u64, bytes: u64, on: RawStream) -> Result<()> {
        // Where both are off by the same amount, only the bytes up to the next boundary are staged.
        let is_in_step = to % ALIGNMENT == from % ALIGNMENT;
        let head = if is_in_step { bytes.min(to.next_multiple_of(ALIGNMENT) - to) } else { bytes };
        // SAFETY: the caller's promise, and what follows the head is aligned.
        unsafe {
            if head > 0 {
                self.copy_through_host(to, from, head, on)?;
            }
            if head < bytes {
                self.copy(to + head, from + head, bytes - head, ACL_MEMCPY_DEVICE_TO_DEVICE, on)?;
            }
        }
        Ok(())
    }

    /// On most chips the runtime fills pinned memory and copies it over the bus. So only the start
    /// is filled that way, and doubled on the device until it covers the rest.
    unsafe fn fill(&self, address: u64, value: u8, bytes: u64, on: RawStream) -> Result<()> {
        let (aligned, end) = (address.next_multiple_of(ALIGNMENT), address + bytes);
        let mut reached = end.min(aligned + FILLED_FROM_HOST);
        let (start, head) = (address as _, (reached - address) as _);
        // SAFETY: the caller's promise, and each copy is between aligned parts of the range.
        unsafe {
            self.call(|acl| {
                acl!(acl.aclrtMemsetAsync(start, head, value.into(), head, on.0 as _))
            })?;
            while reached < end {
                let piece = (reached - aligned).min(end - reached);
                self.copy(reached, aligned, piece, ACL_MEMCPY_DEVICE_TO_DEVICE, on)?;
                reached += piece;
            }
        }
        Ok(())
    }

    fn paging(&self) -> Option<&dyn Paging> {
        self.has_paging.then_some(self)
    }

    fn capture(&self) -> Option<&dyn Capture> {
        (self.info.graphs != GraphSupport::Absent).then_some(self)
    }
}

impl Drop for AscendDevice {
    fn drop(&mut self) {
        self.destroy_retired_streams(true);
        // The rest are adopted streams'. Their work ended before the pool gave its memory back.
        for area in self.staging.take_all() {
            // SAFETY: that work was all that touched it.
            unsafe { self.free_area(Some(area)) };
        }
    }
}

impl fmt::Debug for AscendDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AscendDevice").field(&self.info).finish()
    }
}
