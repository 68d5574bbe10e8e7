//! Finding and opening a backend.

use gpu_core::device::GraphSupport;
use gpu_core::{ErrorKind, registry};

use crate::check::{Check, KIB, all_bytes, ensure, refused};
use crate::rig::Rig;

cases![
    the_backend_is_registered_under_a_plain_name,
    a_probe_lists_devices_or_gives_a_reason,
    an_open_device_is_the_one_that_was_listed,
    a_device_past_the_last_is_refused,
    a_device_describes_itself_consistently,
    closing_one_handle_leaves_another_working,
];

fn the_backend_is_registered_under_a_plain_name(rig: &Rig) -> Check {
    let name = rig.backend().name();
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_".contains(c);
    ensure!(!name.is_empty() && name.chars().all(is_plain), "{name:?} is not a lower-case word");
    registry::backend(name)?;
    Ok(())
}

fn a_probe_lists_devices_or_gives_a_reason(rig: &Rig) -> Check {
    let backend = rig.backend();
    match backend.probe() {
        Ok(devices) => {
            ensure!(!devices.is_empty(), "a probe that finds nothing must say why");
            for (at, info) in devices.iter().enumerate() {
                ensure!((info.backend, info.index) == (backend.name(), at), "{at} is {info:?}");
            }
            ensure!(backend.probe()?.len() == devices.len(), "a second probe disagrees");
        }
        Err(reason) => {
            ensure!(!reason.to_string().trim().is_empty(), "the reason is empty");
            ensure!(backend.open(0).is_err(), "a device opened although the probe failed");
        }
    }
    Ok(())
}

fn an_open_device_is_the_one_that_was_listed(rig: &Rig) -> Check {
    let (device, listed) = (rig.raw()?, rig.devices()?.swap_remove(rig.subject.index));
    // The size is left out: memory that is shared with the host changes from moment to moment.
    let mut opened = device.info().clone();
    opened.total_memory = listed.total_memory;
    ensure!(opened == listed, "listed {listed:?}, but opened {opened:?}");
    Ok(())
}

fn a_device_past_the_last_is_refused(rig: &Rig) -> Check {
    let count = rig.devices()?.len();
    // The last would become device 0 if it were cut to 32 bits.
    for index in [count, usize::MAX, usize::MAX / 2 + 1] {
        refused(rig.backend().open(index), &[ErrorKind::InvalidInput, ErrorKind::Unavailable])?;
    }
    Ok(())
}

fn a_device_describes_itself_consistently(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let info = device.info();
    ensure!(!info.name.is_empty() && info.total_memory > 0, "no name or no memory: {info:?}");
    ensure!(info.alignment.is_power_of_two(), "an alignment of {}", info.alignment);
    ensure!(info.alignment >= 16, "an alignment of {} is too small for `u128`", info.alignment);
    let claims_graphs = info.graphs != GraphSupport::Absent;
    ensure!(!claims_graphs || device.capture().is_some(), "it claims graphs, but cannot capture");
    Ok(())
}

fn closing_one_handle_leaves_another_working(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let span = device.span_of(KIB, 7)?;
    drop(rig.backend().open(rig.subject.index)?);
    all_bytes(&device.queue()?.read(span)?, 7)
}
