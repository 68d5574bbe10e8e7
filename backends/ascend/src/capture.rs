//! Graphs, which ACL calls model run instances. A [`RawGraph`] is the address of a [`Model`].

use ascend_sys::{ACL_MODEL_RI_CAPTURE_MODE_RELAXED, Acl, aclmdlRI};
use gpu_core::device::{Capture, RawEvent, RawGraph, RawStream};
use gpu_core::{Device, ErrorKind, Result};
use gpu_headroom_driver::{log_failure, output};
use parking_lot::Mutex;

use crate::AscendDevice;
use crate::runtime::acl;
use crate::staging::Area;

struct Model {
    handle: aclmdlRI,
    /// Stands for every launch so far, since each waits for the one before.
    launched: Mutex<RawEvent>,
    area: Option<Area>,
}

impl AscendDevice {
    /// # Safety
    ///
    /// The model is not running, and is not used again.
    unsafe fn destroy_model(&self, handle: aclmdlRI, area: Option<Area>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.free_area(area);
            self.call(|acl| acl!(acl.aclmdlRIDestroy(handle)))
        }
    }
}

// SAFETY: each method is the runtime's call of the same meaning.
unsafe impl Capture for AscendDevice {
    /// Only the relaxed mode leaves other threads alone.
    unsafe fn begin(&self, stream: RawStream) -> Result<()> {
        let mode = ACL_MODEL_RI_CAPTURE_MODE_RELAXED;
        // SAFETY: the caller's promise.
        let begin = |acl: &Acl| unsafe { acl!(acl.aclmdlRICaptureBegin(stream.0 as _, mode)) };
        self.captures.begin(stream, || self.call(begin))?;
        self.staging.begin_capture(stream);
        Ok(())
    }

    unsafe fn end(&self, stream: RawStream) -> Result<RawGraph> {
        let area = self.staging.end_capture(stream);
        // SAFETY: the caller's promise, and nothing that was captured has run.
        unsafe {
            let end = |acl: &Acl| output(|it| acl!(acl.aclmdlRICaptureEnd(stream.0 as _, it)));
            let handle = match self.captures.end(stream, || self.call(end)) {
                Ok(handle) => handle,
                Err(error) => {
                    self.free_area(area);
                    return Err(error);
                }
            };
            match self.create_event() {
                Ok(event) => {
                    let model = Box::new(Model { handle, launched: Mutex::new(event), area });
                    Ok(RawGraph(Box::into_raw(model) as u64))
                }
                Err(error) => self.destroy_model(handle, area).and(Err(error)),
            }
        }
    }

    unsafe fn launch(&self, graph: RawGraph, on: RawStream) -> Result<()> {
        // SAFETY: the caller's promise, so the graph is a `Model` from `end`.
        unsafe {
            let model = &*(graph.0 as *const Model);
            let launched = model.launched.lock();
            self.queue_wait(on, *launched)?;
            self.call(|acl| acl!(acl.aclmdlRIExecuteAsync(model.handle, on.0 as _)))?;
            self.record(*launched, on).or_else(|_| self.synchronize(on))
        }
    }

    /// Blocks until the launches have run. The runtime would wait too, but gives up after 10 s.
    unsafe fn destroy(&self, graph: RawGraph) -> Result<()> {
        // SAFETY: the caller's promise, and the model goes only once it has stopped.
        unsafe {
            let Model { handle, launched, area } = *Box::from_raw(graph.0 as *mut Model);
            let launched = launched.into_inner();
            let stopped = self.wait(launched);
            log_failure("destroy an event", self.destroy_event(launched));
            match stopped {
                Err(error) if error.kind() != ErrorKind::DeviceLost => Err(error),
                _ => self.destroy_model(handle, area),
            }
        }
    }
}
