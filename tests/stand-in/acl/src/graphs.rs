//! Capture, and the models that it makes.

use stand_in_core::exports;

use crate::header::*;
use crate::in_context;
use crate::streams::stream_in;

exports! {
    use in_context as |machine, (acl, device)|;

    fn aclmdlRICaptureBegin(stream: aclrtStream, mode: u32) {
        let (stream, mode) = (stream_in(machine, device, stream)?, machine.capture_mode(Some(mode))?);
        machine.begin_capture(stream, mode)
    }

    fn aclmdlRICaptureGetInfo(stream: aclrtStream, is_capturing: *mut u32, model: *mut aclmdlRI) {
        let stream = stream_in(machine, device, stream)?;
        machine.write(is_capturing, machine.is_capturing(stream).into())
    }

    fn aclmdlRICaptureEnd(stream: aclrtStream, model: *mut aclmdlRI) {
        let captured = stream_in(machine, device, stream).and_then(|it| machine.end_capture(it))?;
        machine.write(model, captured)
    }

    fn aclmdlRIExecuteAsync(model: aclmdlRI, on: aclrtStream) {
        let on = stream_in(machine, device, on)?;
        machine.launch(model, on)?;
        let behind = match acl.launches.get(&model) {
            Some(&event) => event,
            None => machine.create_event(device)?,
        };
        acl.launches.insert(model, behind);
        machine.record(behind, on)
    }

    fn aclmdlRIDestroy(model: aclmdlRI) {
        if let Some(behind) = acl.launches.remove(&model) {
            let is_running = machine.poll(behind) == Ok(false);
            _ = machine.destroy_event(behind);
            machine.require(!is_running, "the model is still running")?;
        }
        machine.destroy_graph(model)
    }
}
