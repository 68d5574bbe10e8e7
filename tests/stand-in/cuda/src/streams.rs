//! Streams, events and copies.
//!
//! A strict capture forbids queries and waits too, as it does allocations.

use std::ffi::{c_uchar, c_uint, c_void};

use stand_in_core::{Machine, Outcome, Refusal, exports};

use crate::device::context_of;
use crate::header::*;
use crate::{after_init, in_context};

/// The stream that `handle` names while `device`'s context is current.
fn resolve(machine: &mut Machine, device: usize, handle: CUstream) -> Outcome<u64> {
    if handle <= CU_STREAM_PER_THREAD { machine.default_stream(device) } else { Ok(handle) }
}

/// As [`resolve`], for a stream that must be that context's own.
pub(crate) fn stream_in(machine: &mut Machine, device: usize, handle: CUstream) -> Outcome<u64> {
    let stream = resolve(machine, device, handle)?;
    if machine.device_of_stream(stream)? != device {
        return Err(machine.violation(Refusal::BadHandle, "the stream is another context's"));
    }
    Ok(stream)
}

fn ready(is_complete: bool) -> Outcome {
    if is_complete { Ok(()) } else { Err(Refusal::Status(CUDA_ERROR_NOT_READY)) }
}

exports! {
    use in_context as |machine, (_, device)|;

    fn cuStreamCreate(stream: *mut CUstream, flags: c_uint) {
        machine.require(flags <= CU_STREAM_NON_BLOCKING, "a flag is unknown")?;
        // The core cannot order a blocking stream against the default one.
        if flags != CU_STREAM_NON_BLOCKING {
            return Err(Refusal::Unsupported);
        }
        let created = machine.create_stream(device)?;
        machine.write(stream, created)
    }

    fn cuStreamDestroy_v2(stream: CUstream) {
        let stream = stream_in(machine, device, stream)?;
        machine.destroy_stream(stream)
    }

    fn cuStreamGetCtx(stream: CUstream, context: *mut CUcontext) {
        let stream = resolve(machine, device, stream)?;
        let owner = machine.device_of_stream(stream)?;
        machine.write(context, context_of(owner))
    }

    fn cuStreamQuery(stream: CUstream) {
        machine.refuse_under_strict_capture()?;
        let stream = stream_in(machine, device, stream)?;
        ready(machine.is_idle(stream)?)
    }

    fn cuStreamSynchronize(stream: CUstream) {
        machine.refuse_under_strict_capture()?;
        let stream = stream_in(machine, device, stream)?;
        machine.synchronize(stream)
    }

    fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint) {
        machine.require(flags == 0, "the flags are not zero")?;
        let stream = stream_in(machine, device, stream)?;
        machine.queue_wait(stream, event)
    }

    fn cuEventCreate(event: *mut CUevent, flags: c_uint) {
        let known = CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING;
        machine.require(flags & !known == 0, "a flag is unknown")?;
        let created = machine.create_event(device)?;
        machine.write(event, created)
    }

    fn cuEventDestroy_v2(event: CUevent) {
        machine.destroy_event(event)
    }

    fn cuEventRecord(event: CUevent, stream: CUstream) {
        let stream = stream_in(machine, device, stream)?;
        machine.record(event, stream)
    }

    fn cuEventSynchronize(event: CUevent) {
        machine.refuse_under_strict_capture()?;
        machine.wait(event)
    }

    fn cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, bytes: usize, on: CUstream) {
        let on = stream_in(machine, device, on)?;
        machine.copy_to_device(to, from.cast(), bytes as u64, on)
    }

    fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, bytes: usize, on: CUstream) {
        let on = stream_in(machine, device, on)?;
        machine.copy_to_host(to.cast(), from, bytes as u64, on)
    }

    fn cuMemcpyDtoDAsync_v2(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, on: CUstream) {
        let on = stream_in(machine, device, on)?;
        machine.copy_on_device(to, from, bytes as u64, on)
    }

    fn cuMemcpyPeerAsync(
        to: CUdeviceptr,
        to_context: CUcontext,
        from: CUdeviceptr,
        from_context: CUcontext,
        bytes: usize,
        on: CUstream,
    ) {
        let on = stream_in(machine, device, on)?;
        machine.copy_between_devices(to, from, bytes as u64, on)
    }

    fn cuMemsetD8Async(address: CUdeviceptr, value: c_uchar, bytes: usize, on: CUstream) {
        let on = stream_in(machine, device, on)?;
        machine.fill(address, value, bytes as u64, on)
    }
}

exports! {
    use after_init as |machine, _|;

    fn cuEventQuery(event: CUevent) {
        machine.refuse_under_strict_capture()?;
        ready(machine.poll(event)?)
    }
}
