//! Several devices in one process.

use gpu_core::ErrorKind::InvalidInput;

use crate::check::{Check, KIB, MIB, all_bytes, ensure, refused};
use crate::rig::{Rig, exhaust, filled};

cases![
    one_thread_can_alternate_between_devices,
    each_device_has_its_own_pool,
    a_buffer_stays_on_its_device,
];

fn one_thread_can_alternate_between_devices(rig: &Rig) -> Check {
    let [first, second] = rig.two_devices()?;
    let (a, b) = (rig.raw_at(first)?, rig.raw_at(second)?);
    ensure!(a.info().index != b.info().index, "both handles name device {}", a.info().index);
    let (on_a, on_b) = (a.queue()?, b.queue()?);
    let (in_a, in_b) = (a.span(KIB)?, b.span(KIB)?);
    on_a.fill(in_a, 1)?;
    on_b.fill(in_b, 2)?;
    let (after_a, after_b) = (on_a.mark()?, on_b.mark()?);
    after_a.wait()?;
    after_b.wait()?;
    all_bytes(&on_a.read(in_a)?, 1)?;
    all_bytes(&on_b.read(in_b)?, 2)
}

fn each_device_has_its_own_pool(rig: &Rig) -> Check {
    let [first, second] = rig.two_devices()?;
    let (a, b) = (rig.gpu_at(first, |_| {})?, rig.gpu_at(second, |_| {})?);
    let (on_a, on_b) = (a.stream()?, b.stream()?);
    let _all_of_a = exhaust(&on_a, 4 * MIB)?;
    let in_b = filled(&on_b, 4 * MIB, 1)?;
    all_bytes(&on_b.read(&in_b)?, 1)
}

fn a_buffer_stays_on_its_device(rig: &Rig) -> Check {
    let [first, second] = rig.two_devices()?;
    let (a, b) = (rig.gpu_at(first, |_| {})?, rig.gpu_at(second, |_| {})?);
    let (on_a, on_b) = (a.stream()?, b.stream()?);
    let in_a = filled(&on_a, KIB, 1)?;
    refused(on_b.read(&in_a), &[InvalidInput])?;
    let in_b = on_b.alloc_from(&on_a.read(&in_a)?)?;
    all_bytes(&on_b.read(&in_b)?, 1)
}
