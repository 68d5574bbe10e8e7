//! Raw device memory and pinned memory.

use gpu_core::ErrorKind::{HostOutOfMemory, OutOfMemory, TooLarge, Unsupported};
use gpu_core::Result;
use gpu_core::device::MemoryInfo;

use crate::check::{Check, KIB, MIB, Stop, all_bytes, disjoint, ensure, refused};
use crate::raw::{Raw, Span};
use crate::rig::Rig;

cases![
    the_reading_agrees_with_the_description,
    allocations_are_aligned,
    allocations_are_disjoint,
    allocations_keep_their_own_contents,
    an_allocation_can_pass_four_gibibytes,
    more_than_the_largest_allocation_is_refused,
    more_than_the_device_has_is_refused,
    sizes_near_the_integer_limit_are_refused,
    a_refusal_leaves_the_device_usable,
    a_full_device_recovers,
    freeing_gives_the_memory_back,
    pinned_memory_is_aligned_and_disjoint,
    a_huge_pinned_request_is_refused,
];

const SIZES: [usize; 9] = [1, 3, 31, 255, 256, 257, 4097, 100 * KIB + 1, 2 * MIB + 1];

fn spans_of_all_sizes(device: &Raw) -> Result<Vec<Span<'_>>> {
    SIZES.iter().chain(&SIZES).map(|&bytes| device.span(bytes)).collect()
}

/// Skips the case unless the driver tells how much is free.
fn reading(device: &Raw) -> Check<MemoryInfo> {
    match device.memory() {
        Err(absent) if absent.kind() == Unsupported => Err(Stop::skip(absent.to_string())),
        memory => Ok(memory?),
    }
}

fn the_reading_agrees_with_the_description(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (memory, described) = (reading(&device)?, device.info().total_memory);
    ensure!(memory.free <= memory.total, "more is free than there is: {memory:?}");
    // Drivers keep a little for themselves, and differ on whether it counts.
    let is_close = memory.total.abs_diff(described) <= described / 10;
    ensure!(is_close, "described as {described} bytes, but reads {memory:?}");
    Ok(())
}

fn allocations_are_aligned(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let alignment = device.info().alignment;
    for Span { address, bytes, .. } in spans_of_all_sizes(&device)? {
        ensure!(address % alignment == 0, "{bytes} bytes at {address:#x}, not on {alignment}");
    }
    Ok(())
}

fn allocations_are_disjoint(rig: &Rig) -> Check {
    let device = rig.raw()?;
    disjoint(spans_of_all_sizes(&device)?.iter().map(|span| (span.address, span.bytes)))
}

fn allocations_keep_their_own_contents(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (spans, queue) = (spans_of_all_sizes(&device)?, device.queue()?);
    for (&span, value) in spans.iter().zip(1..) {
        queue.fill(span, value)?;
    }
    spans.iter().zip(1..).try_for_each(|(&span, value)| all_bytes(&queue.read(span)?, value))
}

fn an_allocation_can_pass_four_gibibytes(rig: &Rig) -> Check {
    const WRAP: u64 = 1 << 32;
    let device = rig.raw()?;
    let free = device.memory().map_or(device.info().total_memory, |memory| memory.free);
    if free < 3 * WRAP || device.info().largest_allocation < 2 * WRAP {
        return Err(Stop::skip("under 12 GiB is free, or an allocation cannot be so large"));
    }
    // Only two small parts are touched: those that a 32-bit offset would confuse.
    let (span, queue) = (device.span(WRAP as usize + MIB)?, device.queue()?);
    let (low, high) = (span.part(0, KIB), span.part(WRAP as usize, KIB));
    queue.fill(low, 1)?;
    queue.fill(high, 2)?;
    all_bytes(&queue.read(low)?, 1)?;
    all_bytes(&queue.read(high)?, 2)
}

fn more_than_the_largest_allocation_is_refused(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let Some(too_much) = device.info().largest_allocation.checked_add(1) else {
        return Err(Stop::skip("the device states no largest allocation"));
    };
    refused(device.span(too_much as usize), &[OutOfMemory, TooLarge]).map(drop)
}

fn more_than_the_device_has_is_refused(rig: &Rig) -> Check {
    let device = rig.raw()?;
    refused(device.span(2 * device.info().total_memory as usize), &[OutOfMemory]).map(drop)
}

fn sizes_near_the_integer_limit_are_refused(rig: &Rig) -> Check {
    let device = rig.raw()?;
    for bytes in [usize::MAX, usize::MAX - 31, usize::MAX - 255, usize::MAX / 2 + 1] {
        refused(device.span(bytes), &[OutOfMemory, TooLarge])?;
    }
    Ok(())
}

fn a_refusal_leaves_the_device_usable(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (older, queue) = (device.span_of(KIB, 1)?, device.busy_queue()?);
    refused(device.span(2 * device.info().total_memory as usize), &[OutOfMemory])?;
    all_bytes(&queue.read(older)?, 1)?;
    all_bytes(&queue.read(device.span_of(KIB, 2)?)?, 2)
}

fn a_full_device_recovers(rig: &Rig) -> Check {
    let device = rig.raw()?;
    if device.is_shared() {
        return Err(Stop::skip("filling this device would take memory from other programs"));
    }
    let piece = reading(&device)?.free / 8;
    let fill_and_empty = || -> Check<usize> {
        let attempts: Vec<_> = (0..10).map(|_| device.allocate(piece)).collect();
        for &address in attempts.iter().flatten() {
            // SAFETY: the allocation is whole, and no work touches it.
            unsafe { device.free(address, piece) }?;
        }
        refused(attempts[9].clone(), &[OutOfMemory])?;
        Ok(attempts.iter().flatten().count())
    };
    let (first, second) = (fill_and_empty()?, fill_and_empty()?);
    ensure!(first >= 7 && second == first, "{first} eighths fitted, and then {second}");
    Ok(())
}

fn freeing_gives_the_memory_back(rig: &Rig) -> Check {
    let device = rig.raw()?;
    // SAFETY: the allocation is whole, and no work touches it.
    let free = |address, bytes| unsafe { device.free(address, bytes) };
    reading_follows(&device, |bytes| device.allocate(bytes), free)
}

/// Checks that the free memory falls when some is taken, and rises when it is given back.
///
/// Other programs move the reading too, so one clear try out of several is enough.
pub(super) fn reading_follows<T>(
    device: &Raw,
    take: impl Fn(u64) -> Result<T>,
    give_back: impl Fn(T, u64) -> Result<()>,
) -> Check {
    const BYTES: u64 = 32 * MIB as u64;
    let mut readings = [0; 3];
    for _ in 0..if device.is_shared() { 16 } else { 1 } {
        let (before, taken) = (reading(device)?.free, take(BYTES)?);
        let during = reading(device)?.free;
        give_back(taken, BYTES)?;
        readings = [before, during, reading(device)?.free];
        if before.min(readings[2]) >= during + BYTES / 2 {
            return Ok(());
        }
    }
    Err(Stop::fail(format_args!("free bytes before, with and after {BYTES}: {readings:?}")))
}

fn pinned_memory_is_aligned_and_disjoint(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let hosts = SIZES.map(|bytes| device.host(&vec![bytes as u8; bytes]));
    let hosts = hosts.into_iter().collect::<Result<Vec<_>>>()?;
    for host in &hosts {
        ensure!(host.address % 64 == 0, "{:#x} is not aligned to 64 bytes", host.address);
        all_bytes(&host.contents(), host.bytes as u8)?;
    }
    disjoint(hosts.iter().map(|host| (host.address, host.bytes)))
}

fn a_huge_pinned_request_is_refused(rig: &Rig) -> Check {
    let device = rig.raw()?;
    // No address space is this large, so the driver cannot start to pin it.
    refused(device.allocate_pinned(usize::MAX / 8), &[HostOutOfMemory])?;
    all_bytes(&device.host(&[5; KIB])?.contents(), 5)
}
