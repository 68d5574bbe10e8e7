//! CUDA graphs. A [`RawGraph`] is an instantiated one.

use cudarc::driver::sys::CUgraphExec;
use gpu_core::Result;
use gpu_core::device::{Capture, RawGraph, RawStream};
use gpu_headroom_driver::{log_failure, output};

use crate::CudaDevice;
use crate::api::{Api, CU_STREAM_CAPTURE_MODE_RELAXED};
use crate::device::cu_stream;

// SAFETY: each method is the driver's call of the same meaning.
unsafe impl Capture for CudaDevice {
    /// Only the relaxed mode lets the pool grow meanwhile, and leaves other threads alone.
    unsafe fn begin(&self, stream: RawStream) -> Result<()> {
        let mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the caller's promise.
        let begin = |api: &Api| unsafe { api.cuStreamBeginCapture_v2(cu_stream(stream), mode) };
        self.captures.begin(stream, || self.call(begin))
    }

    unsafe fn end(&self, stream: RawStream) -> Result<RawGraph> {
        // SAFETY: the caller's promise, and the out-parameter is a local.
        let end = |api: &Api| output(|it| unsafe { api.cuStreamEndCapture(cu_stream(stream), it) });
        let template = self.captures.end(stream, || self.call(end))?;
        // SAFETY: the template is new, and an instantiated graph does not need it.
        self.call(|api| unsafe {
            let ready = output(|ready| api.cuGraphInstantiateWithFlags(ready, template, 0));
            log_failure("destroy a graph's template", api.cuGraphDestroy(template));
            Ok(RawGraph(ready? as u64))
        })
    }

    unsafe fn launch(&self, graph: RawGraph, on: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.queue(on, |api| unsafe { api.cuGraphLaunch(graph.0 as CUgraphExec, cu_stream(on)) })
    }

    unsafe fn destroy(&self, graph: RawGraph) -> Result<()> {
        // SAFETY: the caller's promise. The driver frees it after the launches in flight.
        self.call(|api| unsafe { api.cuGraphExecDestroy(graph.0 as CUgraphExec) })
    }
}
