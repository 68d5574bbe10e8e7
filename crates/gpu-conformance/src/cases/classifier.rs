//! Reading failures, with the backend's own classifier joined to the neutral rules.

use std::io;

use gpu_core::classify::{Class, Failure};
use gpu_core::{DriverCode, Error, ErrorKind};

use super::reuse::MOST;
use crate::check::{Check, KIB, Stop, ensure, pattern, refused};
use crate::rig::Rig;

cases![
    the_drivers_refusal_is_a_lack_of_device_memory,
    a_pinned_refusal_is_a_lack_of_host_memory,
    the_drivers_code_is_enough,
    the_pools_refusal_states_its_size,
    a_cause_is_found_behind_wrappers,
    a_lost_device_is_never_retried,
    an_unrelated_failure_is_never_retried,
    another_vendors_codes_are_left_alone,
    noise_gets_a_calm_answer,
];

#[track_caller]
fn expect_class(rig: &Rig, failure: Failure, class: Class) -> Check {
    let verdict = rig.classifier().verdict(&failure);
    ensure!(verdict.class == class, "expected {class}, got {verdict:?}");
    Ok(())
}

fn driver_refusal(rig: &Rig) -> Check<Error> {
    let device = rig.raw()?;
    refused(device.span(2 * device.info().total_memory as usize), &[ErrorKind::OutOfMemory])
}

fn the_drivers_refusal_is_a_lack_of_device_memory(rig: &Rig) -> Check {
    expect_class(rig, Failure::default().with_error(&driver_refusal(rig)?), Class::DeviceOom)
}

/// Drivers return one code for both kinds of memory, so the code must not outweigh the error.
fn a_pinned_refusal_is_a_lack_of_host_memory(rig: &Rig) -> Check {
    let error = refused(rig.raw()?.allocate_pinned(usize::MAX / 8), &[ErrorKind::HostOutOfMemory])?;
    expect_class(rig, Failure::default().with_error(&error), Class::HostOom)
}

/// A user who calls the vendor's library has nothing else.
fn the_drivers_code_is_enough(rig: &Rig) -> Check {
    let code = driver_refusal(rig)?.code().ok_or_else(|| Stop::skip("the driver has no codes"))?;
    ensure!(code.backend == rig.backend().name(), "the code is in another numbering: {code:?}");
    expect_class(rig, Failure::default().with_code(code), Class::DeviceOom)
}

fn the_pools_refusal_states_its_size(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    let _live = stream.alloc::<u8>(MOST)?;
    let error = refused(stream.alloc::<u8>(MOST + 1), &[ErrorKind::OutOfMemory])?;
    let verdict = rig.classifier().verdict(&Failure::default().with_error(&error));
    let expected = (Class::DeviceOom, Some(MOST as u64 + 1));
    ensure!((verdict.class, verdict.requested_bytes) == expected, "got {verdict:?}");
    ensure!(!verdict.rule.is_empty() && !verdict.advice.is_empty(), "no grounds: {verdict:?}");
    Ok(())
}

fn a_cause_is_found_behind_wrappers(rig: &Rig) -> Check {
    let inner = io::Error::other(driver_refusal(rig)?);
    let outer = Error::new(ErrorKind::Other, "the model failed").with_source(inner);
    expect_class(rig, Failure::default().with_error(&outer), Class::DeviceOom)
}

fn a_lost_device_is_never_retried(rig: &Rig) -> Check {
    let error = Error::new(ErrorKind::DeviceLost, "the device is gone");
    expect_class(rig, Failure::default().with_error(&error), Class::DeviceLost)
}

fn an_unrelated_failure_is_never_retried(rig: &Rig) -> Check {
    let messages = [
        "mat1 and mat2 shapes cannot be multiplied (8x16 and 32x4)",
        "No such file or directory: weights/memory_bank.bin",
        "assertion failed: the loss is not finite",
    ];
    messages.into_iter().try_for_each(|message| {
        expect_class(rig, Failure::default().with_error(&io::Error::other(message)), Class::Other)?;
        expect_class(rig, Failure::default().with_stderr(message.as_bytes()), Class::Other)
    })
}

fn another_vendors_codes_are_left_alone(rig: &Rig) -> Check {
    let own = rig.backend().classifier();
    let own = own.ok_or_else(|| Stop::skip("the backend has no classifier of its own"))?;
    let its_own_code = driver_refusal(rig).ok().and_then(|error| error.code());
    for code in (-1..1000).chain(its_own_code.map(|own| own.code)) {
        let verdict = own.classify(&Failure::default().with_code(DriverCode::new("other", code)));
        let is_neutral = verdict.as_ref().is_none_or(|verdict| verdict.class == Class::Other);
        ensure!(is_neutral, "another vendor's code {code} got {verdict:?}");
    }
    Ok(())
}

fn noise_gets_a_calm_answer(rig: &Rig) -> Check {
    let unknown = [i64::MIN, i64::MAX].map(|code| DriverCode::new(rig.backend().name(), code));
    let (nothing, binary) = (Failure::default(), pattern(1, 64 * KIB));
    let failures = [nothing, nothing.with_stderr(&binary)].into_iter();
    failures
        .chain(unknown.map(|code| nothing.with_code(code)))
        .try_for_each(|failure| expect_class(rig, failure, Class::Other))
}
