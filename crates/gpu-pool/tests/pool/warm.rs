//! Work that repeats costs neither the driver nor the host's allocator anything.

use fastrand::Rng;
use gpu_core::{Buffer, Stream};
use gpu_headroom_sim::{Progress, SimDevice};

use crate::Rig;

/// Replaces random blocks by ones of 512 B to 32 MiB, uses each, and frees them all.
fn churn(streams: &[Stream], seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let mut blocks: [Option<Buffer>; 64] = [const { None }; 64];
    for _ in 0..2000 {
        let bytes = (9.0 + 16.0 * rng.f64()).exp2() as usize;
        let stream = rng.choice(streams).unwrap();
        blocks[rng.usize(..64)].insert(stream.alloc(bytes).unwrap()).address_mut(stream).unwrap();
    }
}

/// The driver calls and the host allocations that `work` makes.
fn costs(rig: &Rig, work: impl FnOnce()) -> (u64, u64) {
    let before = rig.sim.counters().total_calls();
    let on_host = allocation_counter::measure(work).count_total;
    (rig.sim.counters().total_calls() - before, on_host)
}

fn rig(streams: usize) -> Rig {
    Rig::new(SimDevice::builder().capacity(80 << 30).progress(Progress::Manual), streams)
}

#[test]
fn a_repeat_makes_no_driver_call_and_no_host_allocation() {
    for seed in 0..8 {
        let rig = rig(2);
        let cold = costs(&rig, || churn(&rig.streams, seed));
        assert!(cold.0 > 0 && cold.1 > 0);
        assert_eq!(costs(&rig, || churn(&rig.streams, seed)), (0, 0), "seed {seed}");
        rig.finish();
    }
}

#[test]
fn so_it_is_on_the_last_of_very_many_streams() {
    let rig = rig(300);
    let last = &rig.streams[299..];
    churn(last, 1);
    assert_eq!(costs(&rig, || churn(last, 1)), (0, 0));
    rig.finish();
}

#[test]
fn a_recorded_use_of_a_new_buffer_takes_no_host_memory() {
    let rig = rig(2);
    let buffer = rig.streams[0].alloc::<u8>(64).unwrap();
    assert_eq!(costs(&rig, || buffer.record_use(&rig.streams[1]).unwrap()), (0, 0));
    drop(buffer);
    rig.finish();
}
