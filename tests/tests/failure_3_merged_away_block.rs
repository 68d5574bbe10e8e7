//! Failure 3: the allocator that merged away its own answer.
//!
//! torch_npu picked a free block and then polled its backlog of blocks that were freed while in use
//! on another stream. A reclaimed neighbour merged with the picked block, and the process crashed.

use std::collections::BTreeSet;
use std::sync::Arc;

use gpu_conformance::{Outcome, Subject};
use gpu_headroom::sim::{Call, Progress, SimDevice};
use gpu_headroom::{Buffer, Gpu, Result, Stream};

const BLOCK: usize = 512;
/// One more than the backlog at which torch_npu polled.
const BACKLOG: usize = 513;

fn blocks(stream: &Stream, count: usize) -> Result<Vec<Buffer>> {
    (0..count).map(|_| stream.alloc(BLOCK)).collect()
}

/// The report's own steps, with a free block beside the backlog for the last allocation to pick.
#[test]
fn an_allocation_that_reclaims_the_backlog_keeps_its_block() -> Result<()> {
    for segments in [false, true] {
        let sim = SimDevice::builder().progress(Progress::Manual).build();
        let gpu = Gpu::builder().segments(segments).open_device(Arc::clone(&sim) as _)?;
        let (home, second) = (gpu.stream()?, gpu.stream()?);
        let (neighbour, backlog) = (blocks(&home, 1)?, blocks(&home, BACKLOG)?);
        drop(neighbour);
        backlog.into_iter().try_for_each(|block| block.record_use(&second))?;
        assert_eq!(gpu.stats().pending, (BACKLOG * BLOCK) as u64);
        sim.complete(second.raw());

        let chosen = home.alloc::<u8>(BLOCK)?;
        let stats = gpu.stats();
        assert!(stats.pending <= 64 * BLOCK as u64, "the backlog was not reclaimed: {stats:?}");
        assert_eq!(stats.live, BLOCK as u64);

        // A block that was merged away would now be handed out again.
        let others = blocks(&home, 2 * BACKLOG)?;
        let addresses = others.iter().chain([&chosen]).map(|block| block.address(&home));
        assert_eq!(addresses.collect::<Result<BTreeSet<_>>>()?.len(), others.len() + 1);
        assert_eq!((sim.counters().blocking_waits(), sim.violations()), (0, vec![]));
    }
    Ok(())
}

#[test]
fn a_backlog_that_cannot_shrink_is_not_polled_by_every_allocation() -> Result<()> {
    const ALLOCATIONS: usize = 1000;
    let sim = SimDevice::builder().progress(Progress::Manual).build();
    let gpu = Gpu::builder().open_device(Arc::clone(&sim) as _)?;
    let (home, second) = (gpu.stream()?, gpu.stream()?);
    let (at_hand, backlog) = (blocks(&home, ALLOCATIONS)?, blocks(&home, BACKLOG)?);
    drop(at_hand);
    backlog.into_iter().try_for_each(|block| block.record_use(&second))?;

    let before = sim.counters().calls(Call::Poll);
    let _live = blocks(&home, ALLOCATIONS)?;
    let polls = sim.counters().calls(Call::Poll) - before;
    assert!(polls <= ALLOCATIONS as u64 / 10, "{polls} polls");
    assert_eq!(gpu.stats().pending, (BACKLOG * BLOCK) as u64, "unfinished blocks were reclaimed");
    Ok(())
}

/// The bounds on the backlog and on polling are conformance cases, so every backend is held to them.
#[test]
fn the_rules_of_lazy_reclaim_hold() -> Result<()> {
    let sim = Subject::named("sim")?;
    let cases = gpu_conformance::cases().filter(|case| case.name().contains("failure_3"));
    let outcomes: Vec<_> = cases.map(|case| (case.name(), case.run(&sim))).collect();
    assert!(outcomes.len() >= 6, "cases are missing from {outcomes:?}");
    assert!(outcomes.iter().all(|(_, outcome)| *outcome == Outcome::Passed), "{outcomes:#?}");
    Ok(())
}
