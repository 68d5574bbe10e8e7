//! Graphs and kernels.

use std::ffi::{c_char, c_uint, c_ulonglong, c_void};

use stand_in_core::{Refusal, exports};

use crate::header::*;
use crate::streams::resolve;
use crate::{ROCM_7, on_device};

exports! {
    use on_device as |machine, (_, device)|;

    fn hipThreadExchangeStreamCaptureMode(mode: *mut c_uint) {
        machine.exchange_capture_mode(mode)
    }

    fn hipStreamBeginCapture(stream: hipStream_t, mode: c_uint) {
        let (stream, mode) = (resolve(machine, device, stream)?, machine.capture_mode(Some(mode))?);
        machine.begin_capture(stream, mode)
    }

    fn hipStreamIsCapturing(stream: hipStream_t, is_capturing: *mut c_uint) {
        let stream = resolve(machine, device, stream)?;
        machine.write(is_capturing, machine.is_capturing(stream).into())
    }

    fn hipStreamEndCapture(stream: hipStream_t, graph: *mut hipGraph_t) {
        machine.write(graph, 0)?;
        machine.end_capture(stream).and_then(|captured| machine.write(graph, captured))
    }

    fn hipGraphInstantiateWithFlags(
        ready: *mut hipGraphExec_t,
        graph: hipGraph_t,
        flags: c_ulonglong,
    ) {
        machine.instantiate(graph).and_then(|instance| machine.write(ready, instance))
    }

    fn hipGraphLaunch(ready: hipGraphExec_t, on: hipStream_t) {
        resolve(machine, device, on).and_then(|on| machine.launch(ready, on))
    }

    fn hipGraphDestroy(graph: hipGraph_t) {
        machine.destroy_graph(graph)
    }

    fn hipGraphExecDestroy(ready: hipGraphExec_t) {
        machine.destroy_graph(ready)
    }

    fn hipModuleLoadData(module: *mut hipModule_t, image: *const c_void) {
        machine.require(image.cast::<u64>().is_aligned(), "the image is not aligned")?;
        machine.load_module(image).and_then(|loaded| machine.write(module, loaded))
    }

    fn hipModuleUnload(module: hipModule_t) {
        machine.unload_module(module)
    }

    fn hipModuleGetFunction(kernel: *mut hipFunction_t, module: hipModule_t, name: *const c_char) {
        machine.kernel(module, name).and_then(|found| machine.write(kernel, found))
    }

    fn hipModuleLaunchKernel(
        kernel: hipFunction_t,
        blocks_x: c_uint,
        blocks_y: c_uint,
        blocks_z: c_uint,
        threads_x: c_uint,
        threads_y: c_uint,
        threads_z: c_uint,
        shared_bytes: c_uint,
        on: hipStream_t,
        arguments: *mut *mut c_void,
        extra: *mut *mut c_void,
    ) {
        let (grid, block) = ([blocks_x, blocks_y, blocks_z], [threads_x, threads_y, threads_z]);
        // Only an older runtime tells too many threads from any other bad value, and only along x.
        match (0..3).find(|&axis| grid[axis].checked_mul(block[axis]).is_none()) {
            Some(0) if machine.settings().version < ROCM_7 => {
                return Err(Refusal::Status(hipErrorInvalidConfiguration));
            }
            Some(_) => return Err(Refusal::BadValue),
            None if machine.exceeds_launch_bounds(kernel, block) => {
                return Err(Refusal::Status(hipErrorLaunchFailure));
            }
            None => {}
        }
        let on = resolve(machine, device, on)?;
        let owner = machine.device_of_stream(on)?;
        machine.require(owner == device, "the stream is not the current device's")?;
        machine.launch_kernel(kernel, grid, block, arguments, on)
    }
}
