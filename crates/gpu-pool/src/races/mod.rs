//! Free, reclaim and growth racing on two threads, under seeded schedules.

#![allow(unexpected_cfgs)]

#[cfg(shuttle)]
mod safe_layer;

use std::sync::Arc;

use gpu_core::pool::PoolOptions;
use gpu_core::{Buffer, Context, Stream};
use gpu_headroom_sim::{Progress, SimDevice};
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, Runner, thread};

use crate::Pool;

const MIB: usize = 1 << 20;
const SCHEDULES: usize = 150;

struct Rig {
    sim: Arc<SimDevice>,
    pool: Arc<Pool>,
    streams: [Stream; 2],
}

impl Rig {
    fn new(segments: bool) -> Self {
        let sim = SimDevice::builder().capacity(32 << 20).progress(Progress::Manual).build();
        let mut options = PoolOptions::default();
        options.segments = segments;
        let pool = Arc::new(Pool::new(sim.clone(), &options).unwrap());
        let context = Context::new(pool.clone());
        Self { sim, pool, streams: [(); 2].map(|()| context.stream().unwrap()) }
    }

    /// A block with unfinished work on it, which the simulator's checker watches.
    fn busy(&self, stream: usize, bytes: usize) -> Buffer {
        self.streams[stream].zeros(bytes).expect("the live blocks leave room for it")
    }

    fn busy_on_both(&self, home: usize, bytes: usize) -> Buffer {
        let mut buffer = self.busy(home, bytes);
        self.streams[1 - home].fill(&mut buffer, 1).unwrap();
        buffer
    }

    fn check(self) {
        self.pool.verify().unwrap();
        let Self { sim, pool, streams } = self;
        drop((pool, streams));
        assert_eq!(sim.violations(), []);
        assert!(sim.live().is_empty(), "{:?}", sim.live());
    }
}

/// Runs `scenario` on a new rig under each schedule, and checks the rig after it.
fn explore(segments: bool, scenario: impl Fn(&Arc<Rig>) + Copy + Send + Sync + 'static) {
    let checked = move || {
        let rig = Arc::new(Rig::new(segments));
        scenario(&rig);
        Arc::into_inner(rig).unwrap().check();
    };
    let mut config = Config::new();
    config.stack_size = 1 << 20;
    Runner::new(RandomScheduler::new_from_seed(1, SCHEDULES), config.clone()).run(checked);
    Runner::new(PctScheduler::new_from_seed(1, 3, SCHEDULES), config).run(checked);
}

/// Runs `first` and `second` at once. What `prepare` returns goes to `first`.
fn race<T: Send + 'static>(
    segments: bool,
    prepare: fn(&Rig) -> T,
    first: fn(&Rig, T),
    second: fn(&Rig),
) {
    explore(segments, move |rig| {
        let (shared, prepared) = (Arc::clone(rig), prepare(rig));
        let other = thread::spawn(move || first(&shared, prepared));
        second(rig);
        other.join().unwrap();
    });
}

/// A free that finds its lane locked is carried out later, and must still count before a new peak.
#[test]
fn peaks_are_exact_while_streams_trade_headroom() {
    explore(false, |rig| {
        let (block, shared) = (rig.busy(0, 4 * MIB), Arc::clone(rig));
        let other = thread::spawn(move || {
            drop(block);
            shared.busy(1, 4 * MIB)
        });
        let kept = [rig.busy(0, 2 * MIB), other.join().unwrap()];
        let stats = rig.streams[0].context().stats();
        assert_eq!((stats.live, stats.peak_live), (6 << 20, 6 << 20));
        drop(kept);
    });
}

#[test]
fn a_free_races_with_growth_into_its_neighbour() {
    race(
        false,
        |rig| [rig.busy(0, 3 * MIB), rig.busy(0, 3 * MIB)],
        |rig, blocks| {
            drop(blocks);
            rig.busy(0, 2 * MIB);
        },
        |rig| drop([rig.busy(0, 5 * MIB), rig.busy(0, 7 * MIB)]),
    );
}

#[test]
fn a_reclaim_races_with_a_free_and_growth() {
    for segments in [false, true] {
        race(
            segments,
            |rig| [rig.busy_on_both(0, 4 * MIB), rig.busy_on_both(0, 4 * MIB)],
            |rig, [one, another]| {
                drop(one);
                rig.sim.complete_all();
                drop(another);
                rig.busy(0, 4 * MIB);
            },
            |rig| drop([rig.busy_on_both(1, 4 * MIB), rig.busy(1, 4 * MIB)]),
        );
    }
}

#[test]
fn two_misses_that_both_need_pages_moved_are_both_served() {
    race(
        false,
        |rig| drop(rig.busy_on_both(0, 30 * MIB)),
        |rig, ()| drop(rig.busy(0, 14 * MIB)),
        |rig| drop(rig.busy(1, 14 * MIB)),
    );
}

#[test]
fn a_trim_races_with_reuse() {
    for segments in [false, true] {
        race(
            segments,
            |rig| rig.busy_on_both(0, 12 * MIB),
            |rig, block| {
                drop(block);
                rig.streams[0].context().trim(0).unwrap();
            },
            |rig| (0..2).for_each(|stream| drop(rig.busy(stream, 12 * MIB))),
        );
    }
}
