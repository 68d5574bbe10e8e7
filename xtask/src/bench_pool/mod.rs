//! `xtask bench-pool`: the time of an allocation and its free.

mod work;

use std::sync::Barrier;
use std::time::{Duration, Instant};

use anyhow::Result;
use gpu_headroom::Stream;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};

use self::work::{PAIRS, ROWS, Work, plain_pairs, roomy_device};

const ROUNDS: usize = 7;
const SHORTEST_ROUND: Duration = Duration::from_millis(20);
/// Calls of `plain_pairs` that each of two threads makes in a round.
const CONTENDED_CALLS: u32 = 16;

/// Time an allocation and its free, in nanoseconds
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> Result<u8> {
    let mut rows = Vec::new();
    for (name, set_up) in ROWS {
        rows.push((name, best_time(&mut set_up()?)?));
    }
    let (cpu, wall) = two_threads()?;
    rows.extend([("two_threads_cpu", cpu), ("two_threads_wall", wall)]);

    if args.json {
        let entry =
            |(name, ns): (_, f64)| (format!("{name}_ns"), ((ns * 10.0).round() / 10.0).into());
        println!("{}", serde_json::Value::Object(rows.into_iter().map(entry).collect()));
    } else {
        rows.iter().for_each(|(name, ns)| println!("{name:<22}{ns:>8.1} ns"));
    }
    Ok(0)
}

fn read(clock: ClockId) -> Duration {
    let time = clock_gettime(clock);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn per_pair(time: Duration, calls: u32) -> f64 {
    time.as_nanos() as f64 / f64::from(calls * PAIRS)
}

/// The thread's CPU time in the best round, after one that warms up.
fn best_time(work: &mut Work) -> Result<f64> {
    let mut round = || -> Result<f64> {
        let (start, mut calls) = (read(ClockId::ThreadCPUTime), 0);
        loop {
            work()?;
            calls += 1;
            let spent = read(ClockId::ThreadCPUTime) - start;
            if spent >= SHORTEST_ROUND {
                return Ok(per_pair(spent, calls));
            }
        }
    };
    round()?;
    (0..ROUNDS).try_fold(f64::INFINITY, |best, _| Ok(best.min(round()?)))
}

/// CPU and wall time of two threads with a CPU and a stream each, in the round in which they
/// overlapped most. The fastest round would be one in which the scheduler kept them apart.
fn two_threads() -> Result<(f64, f64)> {
    let (_, gpu) = roomy_device()?;
    let streams = [gpu.stream()?, gpu.stream()?];
    let allowed = sched_getaffinity(None)?;
    let ready = Barrier::new(2);
    let work = |thread: usize, stream: &Stream| -> Result<()> {
        ready.wait();
        if let Some(cpu) = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).nth(thread) {
            let mut only = CpuSet::new();
            only.set(cpu);
            sched_setaffinity(None, &only)?;
        }
        Ok((0..CONTENDED_CALLS).try_for_each(|_| plain_pairs(stream, 4096))?)
    };

    let mut best = (0.0, 1.0);
    for _ in 0..ROUNDS {
        let (cpu, wall) = (read(ClockId::ProcessCPUTime), Instant::now());
        std::thread::scope(|scope| {
            let threads = [0, 1].map(|n| {
                let (work, stream) = (&work, &streams[n]);
                scope.spawn(move || work(n, stream))
            });
            threads.into_iter().try_for_each(|thread| thread.join().expect("the work panicked"))
        })?;
        let times = [read(ClockId::ProcessCPUTime) - cpu, wall.elapsed()];
        let [cpu, wall] = times.map(|time| per_pair(time, 2 * CONTENDED_CALLS));
        if cpu / wall > best.0 / best.1 {
            best = (cpu, wall);
        }
    }
    Ok(best)
}
