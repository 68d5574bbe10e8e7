//! Streams, events and copies.

#![allow(non_upper_case_globals)]

use std::ffi::{c_int, c_uint, c_void};

use stand_in_core::{Machine, Outcome, Refusal, exports};

use crate::header::*;
use crate::{Hip, ROCM_6_4, on_device};

/// The stream that `handle` names on a thread whose device is `device`.
pub(crate) fn resolve(machine: &mut Machine, device: usize, handle: hipStream_t) -> Outcome<u64> {
    if handle == 0 { machine.default_stream(device) } else { Ok(handle) }
}

/// The runtime looks at an event's stream whenever it is asked about the event.
fn require_stream_of(machine: &mut Machine, hip: &Hip, event: hipEvent_t) -> Outcome {
    let stream = hip.recorded_on.get(&event);
    stream.map_or(Ok(()), |&stream| machine.running_stream(stream).map(drop))
}

fn answer(is_ready: bool) -> Outcome {
    is_ready.then_some(()).ok_or(Refusal::Status(hipErrorNotReady))
}

exports! {
    use on_device as |machine, (hip, device)|;

    fn hipStreamCreateWithFlags(stream: *mut hipStream_t, flags: c_uint) {
        // The core cannot order a blocking stream against the default one.
        let created = match flags {
            hipStreamNonBlocking => machine.create_stream(device)?,
            _ => return Err(Refusal::Unsupported),
        };
        machine.write(stream, created)
    }

    fn hipStreamDestroy(stream: hipStream_t) {
        let (owner, raw) = machine.running_stream(stream)?;
        machine.sim(owner).complete(raw);
        machine.destroy_stream(stream)
    }

    fn hipStreamQuery(stream: hipStream_t) {
        machine.refuse_under_strict_capture()?;
        resolve(machine, device, stream).and_then(|stream| answer(machine.is_idle(stream)?))
    }

    fn hipStreamSynchronize(stream: hipStream_t) {
        machine.refuse_under_strict_capture()?;
        resolve(machine, device, stream).and_then(|stream| machine.synchronize(stream))
    }

    fn hipStreamWaitEvent(stream: hipStream_t, event: hipEvent_t, flags: c_uint) {
        machine.require(flags == 0, "the flags are not zero")?;
        require_stream_of(machine, hip, event)?;
        resolve(machine, device, stream).and_then(|stream| machine.queue_wait(stream, event))
    }

    fn hipEventCreateWithFlags(event: *mut hipEvent_t, flags: c_uint) {
        if flags & !(hipEventBlockingSync | hipEventDisableTiming) != 0 {
            return Err(Refusal::Unsupported);
        }
        machine.create_event(device).and_then(|created| machine.write(event, created))
    }

    fn hipEventDestroy(event: hipEvent_t) {
        hip.recorded_on.remove(&event);
        machine.destroy_event(event)
    }

    fn hipEventRecord(event: hipEvent_t, stream: hipStream_t) {
        let stream = resolve(machine, device, stream)?;
        machine.record(event, stream).map(|()| _ = hip.recorded_on.insert(event, stream))
    }

    fn hipEventQuery(event: hipEvent_t) {
        machine.refuse_under_strict_capture()?;
        require_stream_of(machine, hip, event)?;
        answer(machine.poll(event)?)
    }

    fn hipEventSynchronize(event: hipEvent_t) {
        machine.refuse_under_strict_capture()?;
        require_stream_of(machine, hip, event)?;
        machine.wait(event)
    }

    fn hipMemcpyAsync(
        to: *mut c_void,
        from: *const c_void,
        bytes: usize,
        kind: c_uint,
        on: hipStream_t,
    ) {
        let (bytes, on) = (bytes as u64, resolve(machine, device, on)?);
        match kind {
            hipMemcpyHostToDevice => machine.copy_to_device(to as u64, from.cast(), bytes, on),
            hipMemcpyDeviceToHost => machine.copy_to_host(to.cast(), from as u64, bytes, on),
            hipMemcpyDeviceToDevice => machine.copy_on_device(to as u64, from as u64, bytes, on),
            _ => Err(Refusal::Unsupported),
        }
    }

    fn hipMemsetAsync(memory: *mut c_void, value: c_int, bytes: usize, on: hipStream_t) {
        let loses_writes = machine.settings().architecture.as_deref() == Some("gfx1201");
        if std::mem::take(&mut hip.has_fresh_mapping) && loses_writes {
            return Ok(());
        }
        let is_confined = machine.settings().version < ROCM_6_4;
        if is_confined && machine.mappings_under(memory as u64, bytes as u64).count() > 1 {
            return Err(Refusal::BadValue);
        }
        let on = resolve(machine, device, on)?;
        machine.fill(memory as u64, value as u8, bytes as u64, on)
    }
}
