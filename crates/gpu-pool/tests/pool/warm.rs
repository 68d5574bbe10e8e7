//! Work that repeats costs neither the driver nor the host's allocator anything.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use fastrand::Rng;
use gpu_core::{Buffer, Stream};
use gpu_headroom_sim::{Progress, SimDevice};

use crate::Rig;

thread_local!(static HOST_ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HOST_ALLOCATIONS.set(HOST_ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Replaces random blocks by ones of 512 B to 32 MiB, and frees them all.
fn churn(streams: &[Stream], seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let mut blocks: [Option<Buffer>; 64] = [const { None }; 64];
    for _ in 0..2000 {
        let bytes = (9.0 + 16.0 * rng.f64()).exp2() as usize;
        blocks[rng.usize(..64)] = Some(rng.choice(streams).unwrap().alloc(bytes).unwrap());
    }
}

#[test]
fn a_repeat_makes_no_driver_call_and_no_host_allocation() {
    for seed in 0..8 {
        let rig = Rig::new(SimDevice::builder().capacity(80 << 30).progress(Progress::Manual), 2);
        let costs = || (rig.sim.counters().total_calls(), HOST_ALLOCATIONS.get());
        let cold = costs();
        churn(&rig.streams, seed);
        let warm = costs();
        assert!(warm.0 > cold.0 && warm.1 > cold.1);
        churn(&rig.streams, seed);
        assert_eq!(costs(), warm, "seed {seed}");
        rig.finish();
    }
}
