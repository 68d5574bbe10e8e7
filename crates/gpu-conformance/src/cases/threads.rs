//! Any call from any thread. Drivers keep state for each thread, which a backend must bind.

use std::sync::Barrier;

use futures_lite::future::block_on;
use gpu_core::Result;

use super::pressure::waiter;
use super::reuse::{MOST, expect_stamp, stamp};
use crate::check::{
    Check, KIB, all_bytes, disjoint, ensure, eventually, on_new_thread, on_threads,
};
use crate::raw::UNWRITTEN;
use crate::rig::{Rig, extents, filled, free_memory};

cases![
    any_call_can_be_a_threads_first,
    any_paging_call_can_be_a_threads_first,
    concurrent_allocations_are_disjoint,
    threads_can_share_a_stream,
    many_threads_can_wait_for_one_event,
    concurrent_blocks_are_disjoint,
    a_buffer_can_be_read_and_dropped_on_other_threads,
    threads_take_turns_with_scarce_memory,
];

const THREADS: usize = 4;

#[track_caller]
fn fresh<T: Send>(call: impl FnOnce() -> Result<T> + Send) -> Check<T> {
    Ok(on_new_thread(|| Ok(call()))??)
}

fn drop_on_new_thread(value: impl Send) -> Check {
    fresh(|| {
        drop(value);
        Ok(())
    })
}

fn any_call_can_be_a_threads_first(rig: &Rig) -> Check {
    let device = rig.raw()?;
    fresh(|| free_memory(device.spy()))?;
    let (source, target) = (fresh(|| device.span(KIB))?, device.span(KIB)?);
    let (host, queue) = (fresh(|| device.host(&[UNWRITTEN; KIB]))?, fresh(|| device.queue())?);
    fresh(|| queue.upload(host, source))?;
    fresh(|| queue.fill(source, 1))?;
    fresh(|| queue.copy(source, target))?;
    fresh(|| queue.download(target, host))?;
    let marker = fresh(|| queue.mark())?;
    fresh(|| queue.wait_for(&marker))?;
    fresh(|| marker.poll())?;
    fresh(|| marker.wait())?;
    fresh(|| queue.record(&marker))?;
    fresh(|| queue.synchronize())?;
    all_bytes(&host.contents(), 1)?;
    drop_on_new_thread(marker)?;
    drop_on_new_thread(queue)?;
    drop_on_new_thread(device)
}

fn any_paging_call_can_be_a_threads_first(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (pages, queue) = (device.pages()?, device.queue()?);
    let (reservation, page) = (fresh(|| pages.reserve(1))?, fresh(|| pages.page(1))?);
    let mapping = fresh(|| pages.map(page, reservation, 0))?;
    queue.fill(mapping.span, 1)?;
    all_bytes(&queue.read(mapping.span)?, 1)?;
    drop_on_new_thread(mapping)?;
    drop(queue);
    drop_on_new_thread(device)
}

fn concurrent_allocations_are_disjoint(rig: &Rig) -> Check {
    let (device, start) = (rig.raw()?, Barrier::new(THREADS));
    let spans = on_threads(THREADS, |_| {
        start.wait();
        Ok((1..50).map(|n| device.span(100 * n)).collect::<Result<Vec<_>>>()?)
    })?;
    disjoint(spans.iter().flatten().map(|span| (span.address, span.bytes)))
}

fn threads_can_share_a_stream(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (span, queue) = (device.span(THREADS * KIB)?, device.queue()?);
    on_threads(THREADS, |thread| {
        let own = span.part(thread * KIB, KIB);
        (0..50).try_for_each(|value| queue.fill(own, value + thread as u8))?;
        all_bytes(&queue.read(own)?, 49 + thread as u8)
    })
    .map(drop)
}

fn many_threads_can_wait_for_one_event(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (span, host) = (device.span_of(KIB, 1)?, device.host(&[UNWRITTEN; KIB])?);
    let queue = device.busy_queue()?;
    queue.download(span, host)?;
    let marker = queue.mark()?;
    on_threads(6, |thread| {
        match thread % 3 {
            0 => marker.wait()?,
            1 => block_on(marker.completed())?,
            _ => eventually("the event", || marker.poll())?,
        }
        all_bytes(&host.contents(), 1)
    })
    .map(drop)
}

fn concurrent_blocks_are_disjoint(rig: &Rig) -> Check {
    let (gpu, start) = (rig.gpu()?, Barrier::new(THREADS));
    let shared = gpu.stream()?;
    let kept = on_threads(THREADS, |thread| {
        start.wait();
        let (own, mut rng) = (gpu.stream()?, fastrand::Rng::with_seed(thread as u64));
        let mut live = Vec::new();
        for _ in 0..500 {
            let stream = if rng.bool() { &own } else { &shared };
            live.push(stream.alloc::<u8>(rng.usize(1..64 * KIB))?);
            if live.len() > 20 {
                live.swap_remove(rng.usize(..20)).record_use(&shared)?;
            }
        }
        Ok(live)
    })?;
    disjoint(extents(kept.iter().flatten())?)
}

fn a_buffer_can_be_read_and_dropped_on_other_threads(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let home = gpu.stream()?;
    let mut buffer = filled(&home, KIB, 1)?;
    gpu.hold(&home)?;
    home.fill(&mut buffer, 2)?;
    on_threads(THREADS, |_| all_bytes(&gpu.stream()?.read(&buffer)?, 2))?;
    drop_on_new_thread(buffer)?;
    ensure!(gpu.stats().live == 0, "the buffer did not return: {:?}", gpu.stats());
    Ok(())
}

/// Only one of the blocks fits at a time.
fn threads_take_turns_with_scarce_memory(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    on_threads(THREADS, |thread| {
        let stream = gpu.stream()?;
        (0..3).try_for_each(|_| {
            let mut buffer = block_on(waiter(&stream, MOST))?;
            stamp(&stream, &mut buffer, thread as u8)?;
            expect_stamp(&stream, &buffer, thread as u8)
        })
    })
    .map(drop)
}
