//! Running out of memory, and waiting for it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_lite::future::block_on;
use gpu_core::ErrorKind::OutOfMemory;
use gpu_core::{Buffer, Device, Result, Stream};
use parking_lot::Mutex;

use super::reuse::MOST;
use crate::check::{Check, KIB, MIB, PATIENCE, Stop, all_bytes, ensure, poll_once, refused};
use crate::raw::Raw;
use crate::rig::{BUDGET, CAPACITY, Rig, exhaust, filled};

cases![
    the_budget_can_be_used_and_is_not_passed,
    a_full_pool_recovers,
    cached_small_blocks_make_way_for_a_large_one,
    the_error_says_where_the_memory_is,
    the_reserve_stays_free,
    memory_taken_by_others_is_reported_and_outlasted,
    a_callback_can_save_a_request,
    a_dropped_callback_is_not_called,
    a_waiter_gets_what_is_freed,
    a_waiter_gives_up_at_its_deadline,
    waiters_are_served_in_order,
    a_cancelled_waiter_gives_up_its_place,
    a_request_that_can_never_fit_does_not_wait,
];

/// A request that may wait for as long as the case can.
pub(super) fn waiter(
    stream: &Stream,
    bytes: usize,
) -> impl Future<Output = Result<Buffer>> + Send + Unpin {
    Box::pin(stream.alloc_until(bytes, Instant::now() + PATIENCE))
}

/// A request that has taken its place in the queue.
pub(super) fn queued_waiter(
    stream: &Stream,
    bytes: usize,
) -> Check<impl Future<Output = Result<Buffer>> + Send + Unpin> {
    let mut request = waiter(stream, bytes);
    let early = poll_once(&mut request);
    ensure!(early.is_none(), "a request for {bytes} bytes did not wait, but gave {early:?}");
    Ok(request)
}

/// Checks that `request` ends because it is woken, not because its deadline comes.
pub(super) fn promptly<T>(request: impl Future<Output = T>) -> Check<T> {
    let start = Instant::now();
    let output = block_on(request);
    ensure!(start.elapsed() < PATIENCE / 2, "the request slept until its deadline");
    Ok(output)
}

fn the_budget_can_be_used_and_is_not_passed(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    for bytes in [100 * KIB, 3 * MIB] {
        let buffers = exhaust(&stream, bytes)?;
        let (live, taken) = (buffers.len() * bytes, gpu.spy()?.bytes_taken() as usize);
        ensure!(live >= BUDGET * 3 / 4, "blocks of {bytes} filled only {live} of {BUDGET} bytes");
        ensure!(live.max(taken) <= BUDGET, "{live} live and {taken} taken pass {BUDGET} bytes");
    }
    Ok(())
}

fn a_full_pool_recovers(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    let older = filled(&stream, KIB, 1)?;
    let fill_and_empty = || exhaust(&stream, 4 * MIB).map(|buffers| buffers.len());
    let (first, second) = (fill_and_empty()?, fill_and_empty()?);
    ensure!(first > 0 && second >= first, "{first} blocks fitted, and then {second}");
    ensure!(gpu.stats().failures == 2, "two requests failed, but {:?}", gpu.stats());
    all_bytes(&stream.read(&older)?, 1)
}

fn cached_small_blocks_make_way_for_a_large_one(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    drop(exhaust(&stream, 100 * KIB)?);
    Ok(stream.alloc::<u8>(MOST).map(drop)?)
}

fn the_error_says_where_the_memory_is(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    let _live = stream.alloc::<u8>(MOST)?;
    let error = refused(stream.alloc::<u8>(BUDGET / 2 + 1), &[OutOfMemory])?;
    let told = error.shortfall().ok_or_else(|| Stop::fail("the error has no shortfall"))?;
    let truth = (BUDGET as u64 / 2 + 1, BUDGET as u64, gpu.stats().live, false);
    ensure!((told.requested, told.budget, told.live, told.never_fits()) == truth, "{told:?}");
    Ok(())
}

fn the_reserve_stays_free(rig: &Rig) -> Check {
    const RESERVE: u64 = CAPACITY as u64 * 3 / 4;
    let gpu = rig.gpu_with(|options| (options.budget, options.reserve) = (None, RESERVE))?;
    gpu.spy()?;
    let buffers = exhaust(&gpu.stream()?, 3 * MIB)?;
    let free = gpu.memory()?.free;
    ensure!(!buffers.is_empty(), "nothing fitted beside the reserve");
    ensure!(free >= RESERVE, "{free} bytes are free, of a reserve of {RESERVE}");
    Ok(())
}

fn memory_taken_by_others_is_reported_and_outlasted(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (stream, tenant) = (gpu.stream()?, Raw::new(gpu.spy()?.clone()));
    let taken = tenant.span(CAPACITY - BUDGET / 2)?.bytes;
    let error = refused(stream.alloc::<u8>(MOST), &[OutOfMemory])?;
    let blamed = error.shortfall().map(|told| told.held_by_others);
    ensure!(blamed == Some(taken), "others hold {taken} bytes, but: {error}");
    ensure!(gpu.spy()?.memory()?.free + gpu.stats().reserved == BUDGET as u64 / 2, "it leaked");
    drop(tenant);
    Ok(stream.alloc::<u8>(MOST).map(drop)?)
}

fn a_callback_can_save_a_request(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    let cache = Arc::new(Mutex::new(Some(stream.alloc::<u8>(MOST)?)));
    let shared = Arc::clone(&cache);
    let _registered = gpu.on_pressure(move |_| *shared.lock() = None);
    let _fits_beside = stream.alloc::<u8>(KIB)?;
    ensure!(cache.lock().is_some(), "the callback ran although memory was not short");
    Ok(stream.alloc::<u8>(MOST).map(drop)?)
}

fn a_dropped_callback_is_not_called(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (stream, heard) = (gpu.stream()?, Arc::new(Mutex::new(Vec::new())));
    let (_live, shared) = (stream.alloc::<u8>(MOST)?, Arc::clone(&heard));
    let registered = gpu.on_pressure(move |bytes| shared.lock().push(bytes));
    refused(stream.alloc::<u8>(MOST), &[OutOfMemory])?;
    ensure!(gpu.has_pressure_callbacks(), "the callback is not counted");
    drop(registered);
    ensure!(!gpu.has_pressure_callbacks(), "the dropped callback is still counted");
    refused(stream.alloc::<u8>(MOST + MIB), &[OutOfMemory])?;
    let mut heard = heard.lock();
    heard.dedup();
    ensure!(*heard == [MOST as u64], "the callback heard of {heard:?}");
    Ok(())
}

fn a_waiter_gets_what_is_freed(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (owner, other) = (gpu.stream()?, gpu.stream()?);
    let blocker = owner.alloc::<u8>(MOST)?;
    let request = queued_waiter(&other, MOST)?;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // Most likely the waiter is asleep by now, but either order must work.
            std::thread::sleep(Duration::from_millis(10));
            drop(blocker);
        });
        Ok(promptly(request)?.map(drop)?)
    })
}

fn a_waiter_gives_up_at_its_deadline(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    let _blocker = stream.alloc::<u8>(MOST)?;
    let deadline = Instant::now() + Duration::from_millis(20);
    refused(promptly(stream.alloc_until::<u8>(MOST, deadline))?, &[OutOfMemory])?;
    ensure!(Instant::now() >= deadline, "the request gave up early");
    // A deadline that has passed still allows a request that fits.
    Ok(block_on(stream.alloc_until::<u8>(KIB, deadline)).map(drop)?)
}

fn waiters_are_served_in_order(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    let blocker = stream.alloc::<u8>(MOST)?;
    let first = queued_waiter(&stream, MOST)?;
    // This one would fit now, and a stream of such requests would starve the first.
    let small = queued_waiter(&stream, KIB)?;
    let mut last = queued_waiter(&stream, MOST)?;
    drop(blocker);
    ensure!(poll_once(&mut last).is_none(), "the last waiter overtook the first");
    let served = promptly(first)??;
    let _small = promptly(small)??;
    drop(served);
    Ok(promptly(last)?.map(drop)?)
}

fn a_cancelled_waiter_gives_up_its_place(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    let blocker = stream.alloc::<u8>(MOST)?;
    let (first, second) = (queued_waiter(&stream, MOST)?, queued_waiter(&stream, MOST)?);
    // The first is cancelled after its turn has come, so it must pass that on.
    drop(blocker);
    drop(first);
    drop(promptly(second)??);
    ensure!(gpu.stats().live == 0, "the cancelled request kept memory: {:?}", gpu.stats());
    Ok(())
}

fn a_request_that_can_never_fit_does_not_wait(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    let _blocker = stream.alloc::<u8>(MOST)?;
    let _ahead = queued_waiter(&stream, MOST)?;
    let answer = poll_once(&mut waiter(&stream, BUDGET + 1));
    let error = refused(answer.ok_or_else(|| Stop::fail("it waited"))?, &[OutOfMemory])?;
    ensure!(error.shortfall().is_some_and(|told| told.never_fits()), "it said: {error}");
    Ok(())
}
