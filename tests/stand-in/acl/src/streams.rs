//! Streams and events, and how many of each a device has.

use stand_in_core::{Machine, Outcome, Refusal, exports};

use crate::header::*;
use crate::in_context;

struct Limits {
    /// The default stream is one of them.
    streams: usize,
    pending_events: usize,
}

fn limits(machine: &Machine) -> Limits {
    match &machine.settings().architecture {
        Some(soc) if soc.starts_with("Ascend310P") => {
            Limits { streams: 1024, pending_events: 1023 }
        }
        _ => Limits { streams: 1984, pending_events: 65536 },
    }
}

/// The stream that `handle` names, which must be in the context of `device`.
pub(crate) fn stream_in(machine: &mut Machine, device: usize, handle: aclrtStream) -> Outcome<u64> {
    match handle {
        0 => machine.default_stream(device),
        _ if machine.device_of_stream(handle)? == device => Ok(handle),
        _ => Err(machine.violation(Refusal::Status(ACL_ERROR_RT_STREAM_CONTEXT), "wrong context")),
    }
}

exports! {
    use in_context as |machine, (acl, device)|;

    fn aclrtCreateStream(stream: *mut aclrtStream) {
        let created = acl.streams.values().filter(|&&(owner, _)| owner == device).count();
        if created + 1 >= limits(machine).streams {
            return Err(Refusal::Status(ACL_ERROR_RT_NO_STREAM_RESOURCE));
        }
        let handle = machine.create_stream(device)?;
        acl.streams.insert(handle, (device, false));
        machine.write(stream, handle)
    }

    fn aclrtSetStreamFailureMode(stream: aclrtStream, mode: u64) {
        stream_in(machine, device, stream)?;
        let was_set = acl.streams.get_mut(&stream).is_some_and(|it| std::mem::replace(&mut it.1, true));
        machine.require(mode <= ACL_STOP_ON_FAILURE && !was_set, "the mode is unknown, or set twice")
    }

    fn aclrtDestroyStream(stream: aclrtStream) {
        let stream = stream_in(machine, device, stream)?;
        let (sim, raw) = machine.running_stream(stream).map(|(at, raw)| (machine.sim(at), raw))?;
        machine.require(sim.is_lost() || sim.is_idle(raw), "the stream has unfinished work")?;
        let destroyed = machine.destroy_stream(stream);
        if matches!(destroyed, Ok(()) | Err(Refusal::Lost)) {
            acl.streams.remove(&stream);
        }
        destroyed
    }

    fn aclrtStreamQuery(stream: aclrtStream, state: *mut u32) {
        let is_idle = stream_in(machine, device, stream).and_then(|it| machine.is_idle(it))?;
        machine.write(state, if is_idle { ACL_STREAM_STATUS_COMPLETE } else { ACL_STREAM_STATUS_NOT_READY })
    }

    fn aclrtSynchronizeStream(stream: aclrtStream) {
        stream_in(machine, device, stream).and_then(|stream| machine.synchronize(stream))
    }

    fn aclrtStreamWaitEvent(stream: aclrtStream, event: aclrtEvent) {
        machine.require(acl.sync_events.contains(&event), "the event lacks ACL_EVENT_SYNC")?;
        stream_in(machine, device, stream).and_then(|stream| machine.queue_wait(stream, event))
    }

    fn aclrtCreateEventExWithFlag(event: *mut aclrtEvent, flags: u32) {
        if flags & !(ACL_EVENT_SYNC | ACL_EVENT_CAPTURE_STREAM_PROGRESS) != 0 {
            return Err(Refusal::Unsupported);
        }
        let handle = machine.create_event(device)?;
        acl.sync_events.extend((flags & ACL_EVENT_SYNC != 0).then_some(handle));
        machine.write(event, handle)
    }

    fn aclrtDestroyEvent(event: aclrtEvent) {
        acl.sync_events.remove(&event);
        acl.recorded.values_mut().for_each(|events| _ = events.remove(&event));
        machine.destroy_event(event)
    }

    fn aclrtRecordEvent(event: aclrtEvent, stream: aclrtStream) {
        let stream = stream_in(machine, device, stream)?;
        if acl.sync_events.contains(&event) {
            let (pending, limit) = (acl.recorded.entry(device).or_default(), limits(machine).pending_events);
            if pending.len() >= limit {
                pending.retain(|&event| machine.poll(event) != Ok(true));
            }
            if pending.len() >= limit {
                return Err(Refusal::Status(ACL_ERROR_RT_NO_EVENT_RESOURCE));
            }
            pending.insert(event);
        }
        machine.record(event, stream)
    }

    fn aclrtQueryEventStatus(event: aclrtEvent, state: *mut u32) {
        let found = match machine.poll(event)? {
            true => ACL_EVENT_RECORDED_STATUS_COMPLETE,
            false => ACL_EVENT_RECORDED_STATUS_NOT_READY,
        };
        machine.write(state, found)
    }

    fn aclrtSynchronizeEvent(event: aclrtEvent) {
        machine.wait(event)
    }
}
