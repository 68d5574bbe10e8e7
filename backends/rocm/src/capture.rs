//! HIP graphs. A [`RawGraph`] is an instantiated one.

use gpu_core::Result;
use gpu_core::device::{Capture, RawGraph, RawStream};
use gpu_headroom_driver::{log_failure, output};

use crate::RocmDevice;
use crate::api::Api;
use crate::device::hip_stream;
use crate::types::hipStreamCaptureModeRelaxed;

// SAFETY: each method is the runtime's call of the same meaning.
unsafe impl Capture for RocmDevice {
    /// In any other mode, another library's allocation or query would spoil the capture.
    unsafe fn begin(&self, stream: RawStream) -> Result<()> {
        let mode = hipStreamCaptureModeRelaxed;
        // SAFETY: the caller's promise.
        let begin = |api: &Api| unsafe { api.hipStreamBeginCapture(hip_stream(stream), mode) };
        self.captures.begin(stream, || self.call(begin))
    }

    unsafe fn end(&self, stream: RawStream) -> Result<RawGraph> {
        // SAFETY: the caller's promise, and the out-parameter is a local.
        let end = |api: &Api| output(|g| unsafe { api.hipStreamEndCapture(hip_stream(stream), g) });
        let template = self.captures.end(stream, || self.call(end))?;
        // SAFETY: the template is new, and instantiating copies its nodes.
        let ready = self.call(|api| unsafe {
            scopeguard::defer!(log_failure("destroy a graph", api.hipGraphDestroy(template)));
            output(|ready| api.hipGraphInstantiateWithFlags(ready, template, 0))
        })?;
        Ok(RawGraph(ready as u64))
    }

    unsafe fn launch(&self, graph: RawGraph, on: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|api| unsafe { api.hipGraphLaunch(graph.0 as _, hip_stream(on)) })
    }

    unsafe fn destroy(&self, graph: RawGraph) -> Result<()> {
        // SAFETY: the caller's promise. Wherever the gate is open, running launches keep the graph.
        self.call(|api| unsafe { api.hipGraphExecDestroy(graph.0 as _) })
    }
}
