//! Lazy reclaim of blocks that were freed while another stream used them.
//!
//! torch_npu once picked a free block and then polled a backlog of over 512 such blocks. One of
//! them merged with the picked block, which was not yet marked as taken, and the process crashed.

use gpu_core::{Buffer, Result, Stream};

use crate::check::{Check, MIB, all_bytes, disjoint, ensure};
use crate::rig::{BUDGET, Gpu, Rig, extents};
use crate::spy::Call;

cases![
    failure_3_a_chosen_block_is_not_merged_away,
    failure_3_the_backlog_is_bounded,
    failure_3_an_allocation_polls_at_most_once,
    failure_3_no_poll_with_a_block_at_hand,
    failure_3_no_poll_during_a_capture,
    failure_3_reclaim_comes_before_growth,
    one_event_covers_many_frees,
];

const BLOCK: usize = 512;
/// One more than torch_npu's limit.
const BACKLOG: usize = 513;

fn blocks(stream: &Stream, count: usize) -> Result<Vec<Buffer>> {
    (0..count).map(|_| stream.alloc(BLOCK)).collect()
}

fn use_and_free(blocks: Vec<Buffer>, guest: &Stream) -> Result<()> {
    blocks.into_iter().try_for_each(|block| block.record_use(guest))
}

/// Lets a stream finish without the pool hearing of it.
fn finish_quietly(gpu: &Gpu, stream: &Stream) -> Result<()> {
    gpu.release();
    // SAFETY: the stream is alive, and this device's.
    unsafe { gpu.device().synchronize(stream.raw()) }
}

fn count(calls: &[Call], kind: Call) -> usize {
    calls.iter().filter(|&&call| call == kind).count()
}

/// The original reproduction, then again with a free block on either side of the backlog.
fn failure_3_a_chosen_block_is_not_merged_away(rig: &Rig) -> Check {
    for free_neighbours in [false, true] {
        let gpu = rig.gpu()?;
        let (home, guest) = (gpu.stream()?, gpu.held_stream()?);
        let (before, backlog, after) =
            (blocks(&home, 1)?, blocks(&home, BACKLOG)?, blocks(&home, 1)?);
        let mut live: Vec<_> =
            before.into_iter().chain(after).filter(|_| !free_neighbours).collect();
        use_and_free(backlog, &guest)?;
        finish_quietly(&gpu, &guest)?;

        let mut chosen = home.alloc::<u8>(BLOCK)?;
        gpu.verify()?;
        home.fill(&mut chosen, 1)?;
        // Had it been merged away, it would now be handed out again.
        for mut block in blocks(&home, 2 * BACKLOG)? {
            home.fill(&mut block, 2)?;
            live.push(block);
        }
        disjoint(extents(live.iter().chain([&chosen]))?)?;
        all_bytes(&home.read(&chosen)?, 1)?;
    }
    Ok(())
}

/// There is always a block at hand here, so no miss ever forces a poll.
fn failure_3_the_backlog_is_bounded(rig: &Rig) -> Check {
    const FREES: usize = 8 * BACKLOG;
    let gpu = rig.gpu()?;
    let (home, guest) = (gpu.stream()?, gpu.stream()?);
    let warm = blocks(&home, FREES + 1)?;
    let block_size = gpu.stats().live / warm.len() as u64;
    drop(warm);
    for freed in 0..FREES {
        use_and_free(blocks(&home, 1)?, &guest)?;
        if freed % 64 == 0 {
            finish_quietly(&gpu, &guest)?;
        }
        let backlog = gpu.stats().pending / block_size;
        ensure!(backlog < FREES as u64 / 2, "{backlog} blocks wait for work that has finished");
    }
    Ok(())
}

fn failure_3_an_allocation_polls_at_most_once(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (home, guest) = (gpu.stream()?, gpu.held_stream()?);
    drop(blocks(&home, 4 * BACKLOG)?);
    use_and_free(blocks(&home, 2 * BACKLOG)?, &guest)?;
    let mut live = Vec::new();
    for is_finished in [false, true] {
        if is_finished {
            finish_quietly(&gpu, &guest)?;
        }
        for _ in 0..8 {
            let (block, calls) = gpu.watch(|| home.alloc::<u8>(BLOCK))?;
            let is_brief = count(&calls, Call::Poll) <= 1 && !calls.iter().any(|c| c.blocks());
            ensure!(is_brief, "one allocation called {calls:?}");
            live.push(block);
        }
    }
    Ok(())
}

fn failure_3_no_poll_with_a_block_at_hand(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (home, guest) = (gpu.stream()?, gpu.stream()?);
    let (short_backlog, at_hand) = (blocks(&home, 4)?, blocks(&home, 8)?);
    drop(at_hand);
    use_and_free(short_backlog, &guest)?;
    finish_quietly(&gpu, &guest)?;
    let (_blocks, calls) = gpu.watch(|| blocks(&home, 8))?;
    ensure!(calls.is_empty(), "with blocks at hand and a backlog of 4, the pool called {calls:?}");
    Ok(())
}

fn failure_3_no_poll_during_a_capture(rig: &Rig) -> Check {
    let gpu = rig.gpu()?.with_graphs()?;
    let (home, guest) = (gpu.stream()?, gpu.held_stream()?);
    use_and_free(blocks(&home, 4 * BACKLOG)?, &guest)?;
    finish_quietly(&gpu, &guest)?;
    let (_graph, (_blocks, calls)) = gpu.capture(|capturing| {
        // Hits and misses, on the stream that captures and on the one with the backlog.
        gpu.watch(|| {
            let large = [capturing.alloc::<u8>(8 * MIB)?, home.alloc(8 * MIB)?];
            Ok((large, blocks(capturing, 4)?, blocks(&home, 4)?))
        })
    })?;
    let is_forbidden = |call: &Call| *call == Call::Poll || call.blocks() || call.frees_memory();
    ensure!(!calls.iter().any(is_forbidden), "during a capture the pool called {calls:?}");
    Ok(())
}

fn failure_3_reclaim_comes_before_growth(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (home, guest) = (gpu.stream()?, gpu.stream()?);
    use_and_free(vec![home.alloc(BUDGET / 4)?], &guest)?;
    guest.synchronize()?;
    let before = gpu.stats().reserved;
    let _again = home.alloc::<u8>(BUDGET / 4)?;
    let after = gpu.stats().reserved;
    ensure!(after == before, "the pool grew from {before} to {after} bytes past a finished block");
    Ok(())
}

fn one_event_covers_many_frees(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (home, guest) = (gpu.stream()?, gpu.held_stream()?);
    let backlog = blocks(&home, BACKLOG)?;
    let ((), calls) = gpu.watch(|| use_and_free(backlog, &guest))?;
    let records = count(&calls, Call::Record);
    ensure!(records <= BACKLOG / 10, "{BACKLOG} frees recorded {records} events");
    Ok(())
}
