//! What a pool hands out, and what it says about it.

use gpu_core::ErrorKind::{OutOfMemory, TooLarge};
use gpu_core::{Buffer, Result, Stream};

use crate::check::{Check, KIB, MIB, Stop, all_bytes, disjoint, ensure, refused};
use crate::rig::{BUDGET, Rig, exhaust, extents, filled};
use crate::spy::{Call, is_injected};

cases![
    blocks_are_aligned,
    blocks_and_their_padding_are_disjoint,
    blocks_keep_their_contents_through_churn,
    an_empty_block_is_allowed,
    a_huge_request_is_refused,
    the_warm_path_makes_no_driver_call,
    freed_neighbours_merge,
    scattered_pages_serve_one_large_block,
    the_figures_follow_the_buffers,
    a_peak_scope_sees_only_its_own_time,
    trimming_gives_everything_back,
    trimming_spares_live_blocks,
    a_failure_in_mid_growth_leaves_the_pool_whole,
];

const SIZES: [usize; 11] =
    [1, 255, 256, 481, 512, 513, 4 * KIB, 100 * KIB + 1, MIB, MIB + 1, 5 * MIB + 3];

fn blocks_of_all_sizes(stream: &Stream) -> Result<Vec<Buffer>> {
    SIZES.iter().chain(&SIZES).map(|&bytes| stream.alloc(bytes)).collect()
}

fn blocks_are_aligned(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let alignment = gpu.info().alignment;
    for (address, bytes) in extents(&blocks_of_all_sizes(&gpu.stream()?)?)? {
        ensure!(address % alignment == 0, "{bytes} bytes at {address:#x}, not on {alignment}");
    }
    Ok(())
}

fn blocks_and_their_padding_are_disjoint(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (first, second) = (blocks_of_all_sizes(&gpu.stream()?)?, gpu.stream()?);
    let more = [second.alloc(512)?, second.alloc(512)?, second.alloc(2 * MIB)?];
    disjoint(extents(first.iter().chain(&more))?)
}

fn blocks_keep_their_contents_through_churn(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (stream, mut rng, mut live) = (gpu.stream()?, fastrand::Rng::with_seed(1), Vec::new());
    for value in 0..200 {
        let limit = 16 << rng.u32(..18);
        let mut buffer = stream.alloc::<u8>(rng.usize(1..limit))?;
        stream.fill(&mut buffer, value)?;
        live.push((buffer, value));
        if live.len() > 24 {
            live.swap_remove(rng.usize(..live.len()));
        }
    }
    live.iter().try_for_each(|(buffer, value)| all_bytes(&stream.read(buffer)?, *value))
}

fn an_empty_block_is_allowed(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    let (empty, neighbour) = (stream.alloc::<u8>(0)?, filled(&stream, KIB, 1)?);
    drop([empty, stream.alloc(0)?]);
    let _next = filled(&stream, KIB, 2)?;
    all_bytes(&stream.read(&neighbour)?, 1)
}

fn a_huge_request_is_refused(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    for bytes in [BUDGET + 1, usize::MAX / 2 + 1, usize::MAX - 511, usize::MAX] {
        refused(stream.alloc::<u8>(bytes), &[OutOfMemory, TooLarge])?;
    }
    refused(stream.alloc::<u64>(usize::MAX), &[OutOfMemory, TooLarge])?;
    ensure!(gpu.stats().reserved == 0, "hopeless requests took memory: {:?}", gpu.stats());
    Ok(stream.alloc::<u8>(KIB).map(drop)?)
}

fn the_warm_path_makes_no_driver_call(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    let pass = || blocks_of_all_sizes(&stream).map(drop);
    pass()?;
    let ((), calls) = gpu.watch(|| (0..50).try_for_each(|_| pass()))?;
    ensure!(calls.is_empty(), "repeating the same requests called {calls:?}");
    Ok(())
}

fn freed_neighbours_merge(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    drop(stream.alloc::<u8>(BUDGET / 2)?);
    // The first is large, since a pool may decline to split a whole segment for a small block.
    let sizes = [BUDGET / 2 - 5 * MIB].into_iter().chain([3 * MIB / 2; 3]);
    let mut parts = sizes.map(|bytes| stream.alloc::<u8>(bytes)).collect::<Result<Vec<_>>>()?;
    fastrand::Rng::with_seed(2).shuffle(&mut parts);
    drop(parts);
    let (_whole, calls) = gpu.watch(|| stream.alloc::<u8>(BUDGET / 2))?;
    ensure!(calls.is_empty(), "a block that was split and freed came back with {calls:?}");
    Ok(())
}

fn scattered_pages_serve_one_large_block(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    if gpu.stats().page_size.is_none() {
        return Err(Stop::skip("the pool does not page on this device"));
    }
    let stream = gpu.stream()?;
    let mut kept: Vec<_> = exhaust(&stream, 8 * MIB)?.into_iter().step_by(2).collect();
    for buffer in &mut kept {
        stream.fill(buffer, 1)?;
    }
    // Twice the size of any hole.
    let large = filled(&stream, 16 * MIB, 2)?;
    all_bytes(&stream.read(&large)?, 2)?;
    kept.iter().try_for_each(|buffer| all_bytes(&stream.read(buffer)?, 1))
}

fn the_figures_follow_the_buffers(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (stream, asked) = (gpu.stream()?, 2 * SIZES.iter().sum::<usize>() as u64);
    let buffers = blocks_of_all_sizes(&stream)?;
    let (full, calls) = gpu.watch(|| Ok(gpu.stats()))?;
    ensure!(calls.is_empty(), "reading the figures called {calls:?}");
    ensure!((asked..2 * asked).contains(&full.live), "{asked} bytes are live, but {full:?}");
    ensure!(full.allocations == buffers.len() as u64, "{} blocks, but {full:?}", buffers.len());
    let taken = gpu.spy()?.bytes_taken();
    ensure!(full.reserved == taken, "the driver gave {taken} bytes, but {full:?}");
    drop(buffers);
    let empty = gpu.stats();
    ensure!((empty.live, empty.peak_live) == (0, full.live), "after {full:?} came {empty:?}");
    Ok(())
}

fn a_peak_scope_sees_only_its_own_time(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (stream, outer) = (gpu.stream()?, gpu.measure_peak());
    drop(stream.alloc::<u8>(16 * MIB)?);
    let inner = gpu.measure_peak();
    drop(stream.alloc::<u8>(4 * MIB)?);
    let peaks = inner.finish().zip(outer.finish());
    let (inner, outer) = peaks.ok_or_else(|| Stop::skip("the pool does not measure peaks"))?;
    let is_near = |peak: u64, asked: usize| (asked..2 * asked).contains(&(peak as usize));
    ensure!(is_near(inner, 4 * MIB) && is_near(outer, 16 * MIB), "peaks of {inner} and {outer}");
    ensure!(gpu.stats().peak_live == outer, "a scope disturbed the figures: {:?}", gpu.stats());
    Ok(())
}

fn trimming_gives_everything_back(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    drop(blocks_of_all_sizes(&stream)?);
    let held = gpu.stats().reserved;
    ensure!(gpu.trim(held)? == 0, "trimming to what is held gave memory back");
    let returned = gpu.trim(0)?;
    ensure!(returned == held, "{returned} of {held} bytes came back: {:?}", gpu.stats());
    ensure!(gpu.spy()?.bytes_taken() == 0, "the driver did not get the memory");
    all_bytes(&stream.read(&filled(&stream, KIB, 1)?)?, 1)
}

fn trimming_spares_live_blocks(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    let mut kept: Vec<_> = blocks_of_all_sizes(&stream)?.into_iter().step_by(2).collect();
    for (buffer, value) in kept.iter_mut().zip(1..) {
        stream.fill(buffer, value)?;
    }
    gpu.trim(0)?;
    kept.iter().zip(1..).try_for_each(|(buffer, value)| all_bytes(&stream.read(buffer)?, value))
}

/// Fails each call that growing or moving memory makes, one at a time.
fn a_failure_in_mid_growth_leaves_the_pool_whole(rig: &Rig) -> Check {
    use Call::{Allocate, CreateEvent, CreatePage, Map, Record, Reserve};
    let mut faults = 0;
    for victim in [Reserve, Allocate, CreatePage, Map, Call::UNMAP, CreateEvent, Record] {
        for spared in 0..3 {
            let gpu = rig.gpu()?;
            let (first, second) = (gpu.stream()?, gpu.stream()?);
            let older = filled(&first, KIB, 1)?;
            drop(first.alloc::<u8>(BUDGET / 2)?);

            gpu.spy()?.fail_once(victim, spared);
            let attempt = second.alloc::<u8>(BUDGET * 3 / 4).map(drop);
            faults += gpu.spy()?.repair();
            if let Err(error) = attempt {
                let is_expected = is_injected(&error) || error.kind() == OutOfMemory;
                ensure!(is_expected, "a failed {victim:?} became {error:?}");
            }
            gpu.verify()?;

            let mut retried = second.alloc::<u8>(BUDGET * 3 / 4)?;
            second.fill(retried.slice_mut(BUDGET * 3 / 4 - KIB..)?, 2)?;
            all_bytes(&second.read(&older)?, 1)?;
        }
    }
    ensure!(faults > 0, "the pool grew without calling the driver");
    Ok(())
}
