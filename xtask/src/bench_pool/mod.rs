//! `xtask bench-pool`: the time of an allocation and its free.

mod overlap;
mod threads;
mod work;

use std::time::Duration;

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};

use self::work::{PAIRS, ROWS, Work};

const ROUNDS: usize = 7;
const SHORTEST_ROUND: Duration = Duration::from_millis(20);

/// Time an allocation and its free, in nanoseconds, and double buffering
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> Result<u8> {
    let mut rows = Vec::new();
    for (name, set_up) in ROWS {
        rows.push((name.to_owned(), best_time(&mut set_up()?)?));
    }
    rows.extend(threads::rows()?);
    let overlap = overlap::double_buffering()?;

    if args.json {
        let entry = |(name, ns): (_, f64)| (format!("{name}_ns"), (ns * 10.0).round() / 10.0);
        let entries = rows.into_iter().map(entry).chain([("double_buffering".into(), overlap)]);
        println!("{}", entries.collect::<serde_json::Value>());
    } else {
        rows.iter().for_each(|(name, ns)| println!("{name:<26}{ns:>8.1} ns"));
        println!("{:<26}{overlap:>8.3} times the ideal", "double_buffering");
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
