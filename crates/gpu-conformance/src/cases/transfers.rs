//! Copies that own their host memory, and the cache of that memory.

use gpu_core::ErrorKind::{HostOutOfMemory, TooLarge};
use gpu_core::{Pinned, Result};

use crate::check::{Check, KIB, all_bytes, ensure, poll_once, refused};
use crate::rig::{Gpu, Rig, filled};
use crate::spy::Call;

cases![
    a_transfer_gives_its_host_memory_back,
    a_dropped_upload_keeps_its_source,
    a_dropped_download_keeps_its_target,
    a_cancelled_future_keeps_its_target,
    a_forgotten_transfer_is_harmless,
    a_transfer_outlives_its_buffer,
    trimming_spares_a_dropped_transfer,
    a_transfer_that_cannot_be_tracked_is_finished_first,
    pinned_memory_is_cached,
    a_huge_pinned_request_is_an_error,
];

fn pinned(gpu: &Gpu, value: u8) -> Result<Pinned> {
    let mut host = gpu.pinned(KIB)?;
    host.fill(value);
    Ok(host)
}

/// Checks that a download which `abandon` lets go of does not land in the next pinned memory.
fn abandoned_download(rig: &Rig, abandon: impl FnOnce(gpu_core::Transfer<u8>)) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    let buffer = filled(&stream, KIB, 1)?;
    gpu.hold(&stream)?;
    abandon(stream.download(&buffer, gpu.pinned(KIB)?)?);
    ensure!(gpu.spy()?.is_holding_work(), "letting go of a transfer waited for it");
    let next = pinned(&gpu, 2)?;
    stream.synchronize()?;
    all_bytes(&next, 2)
}

fn a_transfer_gives_its_host_memory_back(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.held_stream()?;
    let mut buffer = stream.alloc(KIB)?;
    let mut host = stream.upload(pinned(&gpu, 1)?, &mut buffer)?.wait()?;
    host.fill(2);
    gpu.hold(&stream)?;
    all_bytes(&stream.download(&buffer, host)?.wait()?, 1)
}

fn a_dropped_upload_keeps_its_source(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.held_stream()?;
    let mut buffer = stream.alloc(KIB)?;
    drop(stream.upload(pinned(&gpu, 1)?, &mut buffer)?);
    let _next = pinned(&gpu, 2)?;
    all_bytes(&stream.read(&buffer)?, 1)
}

fn a_dropped_download_keeps_its_target(rig: &Rig) -> Check {
    abandoned_download(rig, drop)
}

fn a_cancelled_future_keeps_its_target(rig: &Rig) -> Check {
    abandoned_download(rig, |transfer| drop(poll_once(&mut transfer.into_future())))
}

fn a_forgotten_transfer_is_harmless(rig: &Rig) -> Check {
    rig.allow_leaks();
    abandoned_download(rig, std::mem::forget)
}

fn a_transfer_outlives_its_buffer(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (home, reader) = (gpu.stream()?, gpu.held_stream()?);
    let transfer = reader.download(&filled(&home, KIB, 1)?, gpu.pinned(KIB)?)?;
    let _next = filled(&home, KIB, 2)?;
    all_bytes(&transfer.wait()?, 1)
}

/// The spy fails this if pinned memory is freed under the held copy.
fn trimming_spares_a_dropped_transfer(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.held_stream()?;
    let mut buffer = stream.alloc(KIB)?;
    drop(stream.upload(pinned(&gpu, 1)?, &mut buffer)?);
    gpu.trim(0)?;
    all_bytes(&stream.read(&buffer)?, 1)
}

fn a_transfer_that_cannot_be_tracked_is_finished_first(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    let (buffer, host) = (filled(&stream, KIB, 1)?, gpu.pinned(KIB)?);
    gpu.hold(&stream)?;
    gpu.spy()?.fail_once(Call::Record, 0);
    ensure!(stream.download(&buffer, host).is_err(), "a failed record went unreported");
    let next = pinned(&gpu, 2)?;
    stream.synchronize()?;
    all_bytes(&next, 2)
}

fn pinned_memory_is_cached(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    drop(gpu.pinned::<u8>(100 * KIB)?);
    let (_, warm) = gpu.watch(|| gpu.pinned::<u32>(25 * KIB).map(drop))?;
    ensure!(warm.is_empty(), "pinning the same size again called {warm:?}");
    gpu.trim(0)?;
    let (_, cold) = gpu.watch(|| gpu.pinned::<u8>(100 * KIB))?;
    ensure!(cold == [Call::AllocatePinned], "after a trim it called {cold:?}");
    Ok(())
}

fn a_huge_pinned_request_is_an_error(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    refused(gpu.pinned::<u64>(usize::MAX), &[TooLarge])?;
    refused(gpu.pinned::<u8>(usize::MAX / 8), &[HostOutOfMemory, TooLarge])?;
    all_bytes(&pinned(&gpu, 1)?, 1)
}
