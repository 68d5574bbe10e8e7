//! Drivers that limit, misreport or block.

use gpu_core::ErrorKind::{OutOfMemory, TooLarge, Unsupported};
use gpu_core::pool::Sharing;
use gpu_headroom_sim::{Call, Progress, SimBuilder, SimDevice};

use crate::{MIB, Rig};

fn mib(count: usize) -> usize {
    count * MIB as usize
}

fn segments(capacity: u64) -> SimBuilder {
    SimDevice::builder().capacity(capacity).paging(false)
}

/// Allocates a batch that grows, as a sizer's does. Returns peak reserved over peak live bytes.
fn waste_of_a_growing_batch(rig: &Rig) -> f64 {
    for step in 1..=60 {
        drop([2, 1].map(|size| rig.streams[0].alloc::<u8>(mib(size * step)).unwrap()));
    }
    let stats = rig.context.stats();
    stats.peak_reserved as f64 / stats.peak_live as f64
}

#[test]
fn blocks_still_merge_where_a_large_reservation_is_refused() {
    let rig = Rig::new(SimDevice::builder().capacity(2048 * MIB), 1);
    (0..3).for_each(|_| rig.sim.fail_next(Call::Reserve, OutOfMemory));
    assert!(waste_of_a_growing_batch(&rig) < 1.05);
    rig.finish();
}

#[test]
fn outgrown_segments_go_back_before_the_budget_is_full() {
    let rig = Rig::new(segments(2048 * MIB).progress(Progress::Eager), 1);
    assert!(waste_of_a_growing_batch(&rig) <= 3.0, "{:?}", rig.context.stats());
    rig.finish();
}

/// The block that stays would pin the large segment, and then the last request could not fit.
#[test]
fn near_the_limit_a_block_does_not_strand_a_large_segment() {
    let rig = Rig::new(segments(1000 * MIB).progress(Progress::Manual), 1);
    let stream = &rig.streams[0];
    let weights = stream.alloc::<u8>(mib(400)).unwrap();
    drop(stream.alloc::<u8>(mib(500)).unwrap());
    let stays = stream.alloc::<u8>(mib(200)).unwrap();
    drop((stream.alloc::<u8>(mib(390)).unwrap(), stays, weights));
    rig.finish();
}

#[test]
fn the_budget_is_the_limit_where_the_driver_cannot_count() {
    let rig = Rig::new(SimDevice::builder().capacity(32 * MIB), 1);
    rig.sim.fail_randomly(Call::Memory, 1.0, Unsupported);
    let all = rig.streams[0].alloc::<u8>(mib(32)).unwrap();
    assert_eq!(rig.streams[0].alloc::<u8>(1).unwrap_err().kind(), OutOfMemory);
    drop(all);
    rig.finish();
}

#[test]
fn no_segment_passes_the_largest_allocation() {
    let rig = Rig::new(segments(64 * MIB).info(|info| info.largest_allocation = 8 * MIB), 1);
    drop(rig.streams[0].alloc::<u8>(mib(3)).unwrap());
    assert_eq!(rig.context.stats().reserved, 8 * MIB);
    assert_eq!(rig.streams[0].alloc::<u8>(mib(8) + 1).unwrap_err().kind(), TooLarge);
    assert_eq!(rig.context.stats().reserved, 8 * MIB, "the cache was emptied in vain");
    rig.finish();
}

#[test]
fn a_free_that_waits_for_the_device_is_put_off_while_an_isolated_stream_is_busy() {
    let device = segments(32 * MIB).info(|info| info.free_waits_for_device = true);
    let rig = Rig::new(device.free_completes_all(true).progress(Progress::Eager), 1);
    let (stream, collective) =
        (&rig.streams[0], rig.context.stream_with(Sharing::Isolated).unwrap());
    drop(stream.alloc::<u8>(mib(20)).unwrap());
    rig.sim.hold(collective.raw());
    let message = collective.zeros::<u8>(1).unwrap();

    assert_eq!(stream.alloc::<u8>(mib(24)).unwrap_err().kind(), OutOfMemory);
    assert_eq!(rig.context.trim(0).unwrap(), 0);
    assert!(!rig.sim.is_idle(collective.raw()), "the pool waited for the isolated stream");

    rig.sim.resume(collective.raw());
    drop((stream.alloc::<u8>(mib(24)).unwrap(), message, collective));
    rig.finish();
}
