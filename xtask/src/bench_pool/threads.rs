//! Two threads, with a CPU and a stream each, on one pool and on two.

use std::hint::black_box;
use std::sync::Barrier;
use std::time::Instant;

use anyhow::Result;
use gpu_headroom::Stream;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::ClockId;

use super::work::{Work, bare_pair, bare_pairs, plain_pairs, random_sizes_on, roomy_device};
use super::{ROUNDS, per_pair, read};

/// Calls of a [`Work`] that each thread makes in a round.
const CALLS: u32 = 16;
/// Pairs that each thread times one by one.
const SAMPLES: usize = 500_000;

type SetUp = fn(Stream) -> gpu_headroom::Result<Work>;

const WORKS: [(&str, SetUp); 3] = [
    ("", |stream| Ok(Box::new(move || plain_pairs(&stream, 4096)))),
    ("_bare", |stream| Ok(Box::new(move || bare_pairs(&stream, 4096)))),
    ("_random", |stream| random_sizes_on(stream, 1000)),
];

/// Each figure's name, with its nanoseconds a pair.
pub(super) fn rows() -> Result<Vec<(String, f64)>> {
    let mut rows = Vec::new();
    for (suffix, set_up) in WORKS {
        let (mut shared, mut apart) = (works(streams(1)?, set_up)?, works(streams(2)?, set_up)?);
        let rounds = (0..ROUNDS).map(|_| Ok([round(&mut shared)?, round(&mut apart)?]));
        let rounds = rounds.collect::<Result<Vec<_>>>()?;
        // The fastest round could be one in which the scheduler kept the threads apart.
        let [(cpu, wall), (_, wall_apart)] = [0, 1].map(|side| {
            let overlap = |(cpu, wall): &(f64, f64)| cpu / wall;
            let times = rounds.iter().map(|round| round[side]);
            times.max_by(|a, b| overlap(a).total_cmp(&overlap(b))).unwrap_or_default()
        });
        rows.extend(suffix.is_empty().then(|| ("two_threads_cpu".into(), cpu)));
        rows.push((format!("two_threads{suffix}_wall"), wall));
        rows.push((format!("two_pools{suffix}_wall"), wall_apart));
    }
    let buffer = |stream: &Stream| stream.alloc::<u8>(4096).map(|buffer| _ = black_box(&buffer));
    rows.push(("two_threads_p999".into(), slowest_thousandth(buffer)?));
    rows.push(("two_threads_bare_p999".into(), slowest_thousandth(|on| bare_pair(on, 4096))?));
    Ok(rows)
}

/// Two streams, on one pool or on one each.
fn streams(pools: usize) -> Result<[Stream; 2]> {
    let first = roomy_device()?.1;
    let second = if pools == 1 { first.clone() } else { roomy_device()?.1 };
    Ok([first.stream()?, second.stream()?])
}

fn works([first, second]: [Stream; 2], set_up: SetUp) -> Result<[Work; 2]> {
    Ok([set_up(first)?, set_up(second)?])
}

/// The CPU and wall time of one round.
fn round(works: &mut [Work; 2]) -> Result<(f64, f64)> {
    let (cpu, wall) = (read(ClockId::ProcessCPUTime), Instant::now());
    side_by_side(works.each_mut(), |work| Ok((0..CALLS).try_for_each(|_| work())?))?;
    let times = [read(ClockId::ProcessCPUTime) - cpu, wall.elapsed()];
    Ok(times.map(|time| per_pair(time, 2 * CALLS)).into())
}

/// The 99.9th percentile of one pair's wall time on one pool, a reading of the clock included.
fn slowest_thousandth(pair: fn(&Stream) -> gpu_headroom::Result<()>) -> Result<f64> {
    let mut sides = streams(1)?.map(|stream| (stream, vec![u32::MAX; SAMPLES]));
    side_by_side(sides.each_mut(), |(stream, samples)| {
        let mut last = Instant::now();
        for sample in samples {
            pair(stream)?;
            let began = std::mem::replace(&mut last, Instant::now());
            *sample = (last - began).as_nanos().try_into().unwrap_or(u32::MAX);
        }
        Ok(())
    })?;
    let mut all = sides.map(|(_, samples)| samples).concat();
    Ok((*all.select_nth_unstable(2 * SAMPLES * 999 / 1000).1).into())
}

fn side_by_side<T: Send>(inputs: [T; 2], work: impl Fn(T) -> Result<()> + Sync) -> Result<()> {
    let (allowed, ready) = (sched_getaffinity(None)?, Barrier::new(2));
    let mut cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    let pinned = |input, cpu: Option<usize>| {
        let mut only = CpuSet::new();
        cpu.inspect(|&cpu| only.set(cpu));
        let pinning = cpu.map_or(Ok(()), |_| sched_setaffinity(None, &only));
        ready.wait();
        pinning.map_err(Into::into).and_then(|()| work(input))
    };
    std::thread::scope(|scope| {
        let threads = inputs.map(|input| {
            let (pinned, cpu) = (&pinned, cpus.next());
            scope.spawn(move || pinned(input, cpu))
        });
        threads.into_iter().try_for_each(|thread| thread.join().expect("the work panicked"))
    })
}
