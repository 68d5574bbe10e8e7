//! Stream capture and graphs.

use std::ffi::{c_uint, c_ulonglong};

use stand_in_core::exports;

use crate::header::*;
use crate::streams::stream_in;
use crate::{after_init, in_context};

exports! {
    use in_context as |machine, (_, device)|;

    fn cuStreamBeginCapture_v2(stream: CUstream, mode: c_uint) {
        let mode = machine.capture_mode(Some(mode))?;
        let stream = stream_in(machine, device, stream)?;
        machine.begin_capture(stream, mode)
    }

    fn cuStreamIsCapturing(stream: CUstream, is_capturing: *mut c_uint) {
        let stream = stream_in(machine, device, stream)?;
        machine.write(is_capturing, machine.is_capturing(stream).into())
    }

    fn cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph) {
        let stream = stream_in(machine, device, stream)?;
        let captured = machine.end_capture(stream);
        machine.write(graph, captured.unwrap_or(0)).and(captured.map(drop))
    }

    fn cuGraphInstantiateWithFlags(ready: *mut CUgraphExec, graph: CUgraph, flags: c_ulonglong) {
        let instance = machine.instantiate(graph)?;
        machine.write(ready, instance)
    }

    fn cuGraphLaunch(ready: CUgraphExec, on: CUstream) {
        let on = stream_in(machine, device, on)?;
        machine.launch(ready, on)
    }
}

exports! {
    use after_init as |machine, _|;

    fn cuThreadExchangeStreamCaptureMode(mode: *mut c_uint) {
        machine.exchange_capture_mode(mode)
    }

    fn cuGraphDestroy(graph: CUgraph) {
        machine.destroy_graph(graph)
    }

    fn cuGraphExecDestroy(ready: CUgraphExec) {
        machine.destroy_graph(ready)
    }
}
