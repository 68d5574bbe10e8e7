//! HIP graphs. A [`RawGraph`] is an instantiated one.

use gpu_core::Result;
use gpu_core::device::{Capture, RawGraph, RawStream};
use gpu_headroom_driver::{log_failure, output};

use crate::RocmDevice;
use crate::device::hip_stream;
use crate::types::hipStreamCaptureModeRelaxed;

// SAFETY: each method is the runtime's call of the same meaning.
unsafe impl Capture for RocmDevice {
    /// In any other mode, another library's allocation or query would spoil the capture.
    unsafe fn begin(&self, stream: RawStream) -> Result<()> {
        let stream = hip_stream(stream);
        // SAFETY: the caller's promise.
        self.call(|api| unsafe { api.hipStreamBeginCapture(stream, hipStreamCaptureModeRelaxed) })
    }

    unsafe fn end(&self, stream: RawStream) -> Result<RawGraph> {
        // SAFETY: the caller's promise, and instantiating copies the template's nodes.
        let ready = self.call(|api| unsafe {
            let template = output(|graph| api.hipStreamEndCapture(hip_stream(stream), graph))?;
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
