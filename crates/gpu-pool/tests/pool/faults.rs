//! One driver call fails, at each place in turn.

use gpu_core::{ErrorKind, Result};
use gpu_headroom_sim::{Call, Progress, SimDevice};

use crate::{MIB, Rig};

const CAPACITY: u64 = 32 * MIB;

/// Grows, takes another stream's memory in flight, moves pages and trims.
fn work(rig: &Rig) -> Result<()> {
    let zeros = |stream: usize, mib: u64| rig.streams[stream].zeros::<u8>((mib * MIB) as usize);
    let (first, between, mut last) = (zeros(0, 12)?, zeros(0, 2)?, zeros(0, 12)?);
    // A block that stays makes pages move around it. It would pin a whole segment.
    let kept = rig.context.stats().page_size.map(|_| between);
    rig.streams[1].fill(&mut last, 1)?;
    drop((first, last));
    drop(zeros(1, 10)?);
    drop((zeros(1, 26)?, kept));
    rig.context.trim(0).map(drop)
}

#[test]
fn the_pool_is_whole_after_any_one_call_fails() {
    use Call::*;
    let shared = [Memory, CreateEvent, Record, Poll, Wait];
    let paged = [Reserve, Unreserve, CreatePage, DestroyPage, Map, Unmap, QueueWait];
    let cases = shared.iter().chain(&paged).map(|&call| (true, call));
    for (paging, call) in cases.chain([(false, Allocate), (false, Free)]) {
        for kind in [ErrorKind::Other, ErrorKind::OutOfMemory] {
            let strikes = (1..).take_while(|&nth| {
                println!("{call:?} number {nth} fails with {kind:?}");
                let device = SimDevice::builder().capacity(CAPACITY).progress(Progress::Manual);
                let rig = Rig::new(device.paging(paging), 2);
                rig.sim.fail_nth(call, nth, kind);
                let outcome = work(&rig);
                let was_struck = rig.sim.counters().faults > 0;
                assert!(outcome.is_ok() || was_struck, "{outcome:?}");

                rig.sim.clear_faults();
                rig.pool.verify().unwrap();
                work(&rig).unwrap();
                drop(rig.streams[0].zeros::<u8>(CAPACITY as usize).unwrap());
                rig.finish();
                was_struck
            });
            assert!(strikes.count() > 0, "the work never calls {call:?}");
        }
    }
}
