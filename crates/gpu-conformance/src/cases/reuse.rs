//! When freed memory may be used again. A held stream stands for work that has not run yet.

use gpu_core::ErrorKind::OutOfMemory;
use gpu_core::pool::Sharing;
use gpu_core::{Buffer, Stream};

use crate::check::{Check, KIB, MIB, all_bytes, ensure, refused};
use crate::rig::{BUDGET, Gpu, Rig, filled};

cases![
    a_stream_reuses_its_own_memory_at_once,
    a_stream_takes_anothers_idle_memory,
    a_stream_takes_anothers_busy_memory_only_in_order,
    a_block_used_elsewhere_is_reused_only_in_order,
    a_dropped_streams_memory_is_reused_only_in_order,
    an_isolated_stream_is_never_waited_for,
    dropping_a_buffer_never_blocks,
    trimming_spares_unfinished_work,
    dropping_the_pool_spares_unfinished_work,
];

/// Two blocks of this size cannot both fit, so the second must be the memory of the first.
pub(super) const MOST: usize = BUDGET * 3 / 4;

/// Queues a fill of a few bytes in every mebibyte: enough to touch each page, and quick.
pub(super) fn stamp(stream: &Stream, buffer: &mut Buffer, value: u8) -> Check {
    for at in (0..buffer.len() - KIB).step_by(MIB) {
        stream.fill(buffer.slice_mut(at..at + KIB)?, value)?;
    }
    Ok(())
}

pub(super) fn expect_stamp(stream: &Stream, buffer: &Buffer, value: u8) -> Check {
    let mut stamps = stream.alloc::<u8>(buffer.len().div_ceil(MIB) * KIB)?;
    for (n, at) in (0..buffer.len() - KIB).step_by(MIB).enumerate() {
        stream.copy(buffer.slice(at..at + KIB)?, stamps.slice_mut(n * KIB..(n + 1) * KIB)?)?;
    }
    all_bytes(&stream.read(&stamps)?, value)
}

/// Frees a block that `user` has yet to write.
fn free_unfinished(home: &Stream, user: &Stream) -> Check {
    stamp(user, &mut home.alloc(MOST)?, 1)
}

/// Allocates that memory again, and checks that the late writes do not land on the new ones.
fn reuse_safely(gpu: &Gpu, on: &Stream, late_writer: Option<&Stream>) -> Check {
    let mut buffer = on.alloc(MOST)?;
    stamp(on, &mut buffer, 2)?;
    on.synchronize()?;
    gpu.release();
    late_writer.map(Stream::synchronize).transpose()?;
    expect_stamp(on, &buffer, 2)
}

fn a_stream_reuses_its_own_memory_at_once(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.held_stream()?;
    free_unfinished(&stream, &stream)?;
    let (_again, calls) = gpu.watch(|| stream.alloc::<u8>(MOST))?;
    ensure!(calls.is_empty(), "reuse on one stream called {calls:?}");
    Ok(())
}

fn a_stream_takes_anothers_idle_memory(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (first, second, unrelated) = (gpu.stream()?, gpu.stream()?, gpu.stream()?);
    free_unfinished(&first, &first)?;
    first.synchronize()?;
    let mut busy = unrelated.alloc::<u8>(KIB)?;
    gpu.hold(&unrelated)?;
    unrelated.fill(&mut busy, 0)?;
    let _taken = second.alloc::<u8>(MOST)?;
    ensure!(gpu.spy()?.is_holding_work(), "the pool waited for a stream that had no part in it");
    Ok(())
}

fn a_stream_takes_anothers_busy_memory_only_in_order(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (slow, taker) = (gpu.held_stream()?, gpu.stream()?);
    free_unfinished(&slow, &slow)?;
    reuse_safely(&gpu, &taker, Some(&slow))
}

fn a_block_used_elsewhere_is_reused_only_in_order(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (home, slow) = (gpu.stream()?, gpu.held_stream()?);
    free_unfinished(&home, &slow)?;
    reuse_safely(&gpu, &home, Some(&slow))
}

fn a_dropped_streams_memory_is_reused_only_in_order(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let slow = gpu.held_stream()?;
    free_unfinished(&slow, &slow)?;
    let done = slow.record()?;
    drop(slow);
    // A new stream may get the old one's handle or number, and must not get its rights.
    let heir = gpu.stream()?;
    let mut buffer = heir.alloc(MOST)?;
    stamp(&heir, &mut buffer, 2)?;
    heir.synchronize()?;
    done.wait()?;
    expect_stamp(&heir, &buffer, 2)
}

fn an_isolated_stream_is_never_waited_for(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (collective, other) = (gpu.stream_with(Sharing::Isolated)?, gpu.stream()?);
    gpu.hold(&collective)?;
    free_unfinished(&collective, &collective)?;
    refused(other.alloc::<u8>(MOST), &[OutOfMemory])?;
    other.synchronize()?;
    ensure!(gpu.spy()?.is_holding_work(), "the pool waited for the isolated stream");
    collective.synchronize()?;
    reuse_safely(&gpu, &other, None)
}

fn dropping_a_buffer_never_blocks(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (home, guest) = (gpu.held_stream()?, gpu.held_stream()?);
    let mut buffers = [home.alloc::<u8>(KIB)?, home.alloc(KIB)?, home.alloc(8 * MIB)?];
    for (buffer, user) in buffers.iter_mut().zip([&home, &guest, &guest]) {
        user.fill(buffer.slice_mut(..KIB)?, 1)?;
    }
    let ((), calls) = gpu.spy()?.watch(|| drop(buffers));
    let may_block = calls.iter().any(|call| call.blocks() || call.frees_memory());
    ensure!(!may_block, "dropping buffers called {calls:?}");
    Ok(())
}

/// The spy fails these two if memory is freed or unmapped under held work.
fn trimming_spares_unfinished_work(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (home, guest) = (gpu.stream()?, gpu.stream()?);
    for user in [&home, &guest] {
        gpu.hold(user)?;
        free_unfinished(&home, user)?;
        gpu.trim(0)?;
    }
    all_bytes(&home.read(&filled(&home, KIB, 2)?)?, 2)
}

fn dropping_the_pool_spares_unfinished_work(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (home, guest) = (gpu.stream()?, gpu.held_stream()?);
    free_unfinished(&home, &guest)?;
    let spy = gpu.spy()?.clone();
    drop((home, guest, gpu));
    ensure!(!spy.is_holding_work(), "the pool went away without waiting for its memory's users");
    Ok(())
}
