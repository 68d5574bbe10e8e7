//! Replays a trace through the pool, to measure its memory, its driver calls and its time.

mod player;

use std::collections::BTreeSet;
use std::time::Duration;

use gpu_core::pool::PoolOptions;
use gpu_core::{Error, Result};
use gpu_headroom_sim::Call;
use rustix::time::{ClockId, clock_gettime};
use serde::Serialize;

use self::player::{Op, Player, Purpose, Script};
use crate::analysis::trace::{Event, MOST_BYTES, Trace};

/// Capacities are searched in steps of the smallest page that devices have.
const STEP: u64 = 2 << 20;
/// Past this many rows, a full search for the smallest device would keep its user waiting.
const MOST_ROWS_FOR_FULL_SEARCH: u64 = 1 << 18;
const TIMED_ROUNDS: usize = 7;
const SHORTEST_ROUND: Duration = Duration::from_millis(20);

/// A trace that is ready to be replayed, each time on a new pool with default settings.
///
/// ```
/// use gpu_trace::{Replay, Trace};
///
/// let rows = "op,id,bytes,stream\nalloc,a,3000000,0\nfree,a,,\n";
/// let trace = Trace::choose(gpu_trace::read(rows.as_bytes())?, None)?;
/// let replay = Replay::new(&trace);
/// assert!(replay.at(2 << 20)?.oom);
/// assert!(!replay.at(Replay::UNLIMITED)?.oom);
/// # Ok::<(), gpu_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Replay {
    script: Script,
    options: PoolOptions,
}

/// What one pass over a trace came to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// Whether memory ran out.
    pub oom: bool,
    /// The rows done before it did.
    pub ops_done: u64,
    /// The most bytes that the pool held.
    pub peak_reserved: u64,
    /// Times that the pool gave up idle memory to serve a request.
    pub cache_flushes: u64,
    /// The largest page that the pool maps, or `None` on plain segments.
    pub page_size: Option<u64>,
    /// What the driver was asked to do.
    pub calls: Calls,
}

/// Counts of driver calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Calls {
    /// Plain segments allocated.
    pub malloc: u64,
    /// Plain segments freed.
    pub free: u64,
    /// Pages created.
    pub create: u64,
    /// Pages destroyed.
    pub release: u64,
    /// Pages mapped.
    pub map: u64,
    /// Pages unmapped.
    pub unmap: u64,
    /// Grants of access to mapped memory.
    pub set_access: u64,
    /// Ranges of addresses reserved.
    pub reserve: u64,
    /// Segments and pages that the device had no room for.
    pub refused: u64,
    /// Events created.
    pub event_create: u64,
    /// Events recorded.
    pub event_record: u64,
    /// Events polled.
    pub event_query: u64,
    /// Blocking waits.
    pub sync: u64,
}

/// The smallest device on which a trace completes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MinCapacity {
    /// A capacity at which the trace completes, while 2 MiB less fails.
    pub min_capacity: u64,
    /// Whether some capacity failed although a smaller one did not.
    pub non_monotonic: bool,
    /// The smallest capacity that was seen to complete.
    pub lowest_fit: u64,
    /// The largest capacity that was seen to fail.
    pub highest_oom: u64,
    /// Whether the probes covered every capacity.
    pub exhaustive: bool,
    /// The replay at `min_capacity`.
    pub at_min_capacity: Outcome,
}

impl Replay {
    /// The capacity that stands for no limit: 16 TiB.
    pub const UNLIMITED: u64 = MOST_BYTES;

    /// Prepares `trace`. Requests that failed in it are left out.
    pub fn new(trace: &Trace) -> Self {
        Self::of(Script::new(trace, Purpose::Measure))
    }

    fn of(script: Script) -> Self {
        Self { script, options: PoolOptions::default() }
    }

    /// Whether the pool uses plain segments in place of paging.
    #[must_use]
    pub fn segments(mut self, segments: bool) -> Self {
        self.options.segments = segments;
        self
    }

    /// The number of rows.
    pub fn ops(&self) -> u64 {
        self.script.ops.len() as u64
    }

    /// The number of allocations.
    pub fn allocs(&self) -> u64 {
        self.script.allocs
    }

    /// The number of streams.
    pub fn streams(&self) -> usize {
        self.script.streams
    }

    /// The most requested bytes that are live at once.
    pub fn peak_live(&self) -> u64 {
        self.script.peak_live
    }

    /// Replays once on a device of `capacity` bytes. Running out of memory is an outcome.
    pub fn at(&self, capacity: u64) -> Result<Outcome> {
        self.measure(&mut self.player(capacity)?)
    }

    /// Replays twice on one pool with no limit, and reports the calls of the second pass.
    pub fn warm_repeat(&self) -> Result<Outcome> {
        let mut player = self.player(Self::UNLIMITED)?;
        player.play()?;
        player.clear();
        self.measure(&mut player)
    }

    /// The thread's CPU time for each allocation, with its free, on a warm pool with no limit.
    /// It is the best of seven rounds.
    pub fn warm_ns_per_pair(&self) -> Result<f64> {
        let mut player = self.player(Self::UNLIMITED)?;
        let mut round = || {
            let (start, mut pairs) = (thread_time(), 0);
            loop {
                player.play()?;
                player.clear();
                pairs += self.script.allocs.max(1);
                let spent = thread_time() - start;
                if spent >= SHORTEST_ROUND {
                    return Ok::<_, Error>(spent.as_nanos() as f64 / pairs as f64);
                }
            }
        };
        round()?;
        let best =
            (0..TIMED_ROUNDS).try_fold(f64::INFINITY, |best, _| round().map(|ns| best.min(ns)))?;
        Ok((best * 10.0).round() / 10.0)
    }

    /// Bisects for the smallest capacity that completes. More capacity can fail too, so `probes`
    /// further capacities are tried on each side, densest near the answer.
    pub fn min_capacity(&self, probes: u64) -> Result<MinCapacity> {
        let (floor, probes) = (self.floor(), probes.min(Self::UNLIMITED / STEP));
        let mut ceiling = floor.max(self.unlimited()?.peak_reserved / STEP);
        while !self.fits(ceiling)? {
            ceiling += ceiling / 16 + 1;
        }
        let (mut bad, mut good) = (floor - 1, ceiling);
        while good - bad > 1 {
            let middle = bad.midpoint(good);
            *(if self.fits(middle)? { &mut good } else { &mut bad }) = middle;
        }

        let (below, above) = (good - floor, ceiling - good);
        let offset = |span: u64, i: u64| span.min(i.max(span * i / probes * i / probes));
        let extra = (1..=probes).flat_map(|i| [good - offset(below, i), good + offset(above, i)]);
        let (mut lowest_fit, mut highest_oom) = (good, good - 1);
        for steps in extra.collect::<BTreeSet<_>>() {
            if self.fits(steps)? {
                lowest_fit = lowest_fit.min(steps);
            } else {
                highest_oom = highest_oom.max(steps);
            }
        }
        Ok(MinCapacity {
            min_capacity: good * STEP,
            non_monotonic: highest_oom > lowest_fit,
            lowest_fit: lowest_fit * STEP,
            highest_oom: highest_oom * STEP,
            exhaustive: probes >= below.max(above),
            at_min_capacity: self.at(good * STEP)?,
        })
    }

    /// Replays once with no limit, which must complete.
    pub fn unlimited(&self) -> Result<Outcome> {
        match self.at(Self::UNLIMITED)? {
            Outcome { oom: true, .. } => {
                Err(Error::invalid_input("the trace needs more than 16 TiB"))
            }
            outcome => Ok(outcome),
        }
    }

    /// The smallest device on which `trace` completes with its failed requests granted, or `None`
    /// if that is over 16 TiB. For a long trace it is the first of a few sizes that is enough.
    pub(crate) fn smallest_device(trace: &Trace) -> Result<Option<u64>> {
        let replay = Self::of(Script::new(trace, Purpose::Estimate));
        if replay.ops() <= MOST_ROWS_FOR_FULL_SEARCH {
            return match replay.at(Self::UNLIMITED)?.oom {
                true => Ok(None),
                false => Ok(Some(replay.min_capacity(0)?.min_capacity)),
            };
        }
        let (floor, mut margin) = (replay.floor(), replay.floor() / 100 + 1);
        while floor + margin <= Self::UNLIMITED / STEP {
            if replay.fits(floor + margin)? {
                return Ok(Some((floor + margin) * STEP));
            }
            margin *= 2;
        }
        Ok(None)
    }

    /// Gives a trace of bare rows the addresses and reserved totals that it has in our pool.
    pub(crate) fn place(rows: &Trace) -> Result<Trace> {
        let replay = Self::of(Script::new(rows, Purpose::Estimate));
        replay.unlimited()?;
        let mut player = replay.player(Self::UNLIMITED)?;
        let (mut placed, mut reserved) = (Trace { events: Vec::new(), ..rows.clone() }, 0);
        let ops_by_row = replay.script.ops.chunk_by(|_, next| matches!(next, Op::CatchUp { .. }));
        for (&event, ops) in rows.events.iter().zip(ops_by_row) {
            let address = ops.iter().try_fold(None, |_, &op| player.place(op))?;
            if let (Some(address), Event::Alloc(id)) = (address, event) {
                placed.blocks[id as usize].address = address;
                let before = std::mem::replace(&mut reserved, player.context.stats().reserved);
                placed.push_reserved(before, reserved);
            }
            placed.events.push(event);
        }
        Ok(placed)
    }

    /// The fewest steps that could hold the live bytes.
    fn floor(&self) -> u64 {
        self.script.peak_live.div_ceil(STEP).max(1)
    }

    fn fits(&self, steps: u64) -> Result<bool> {
        Ok(self.player(steps * STEP)?.play()? == self.script.ops.len())
    }

    fn player(&self, capacity: u64) -> Result<Player<'_>> {
        Player::new(&self.script, capacity, &self.options)
    }

    fn measure(&self, player: &mut Player<'_>) -> Result<Outcome> {
        let (evictions, before) = (player.context.stats().evictions, player.sim.counters());
        let done = player.play()?;
        let (stats, after) = (player.context.stats(), player.sim.counters());
        let count = |call| after.calls(call) - before.calls(call);
        let calls = Calls {
            malloc: count(Call::Allocate),
            free: count(Call::Free),
            create: count(Call::CreatePage),
            release: count(Call::DestroyPage),
            map: count(Call::Map),
            unmap: count(Call::Unmap),
            // A backend grants access as part of each mapping.
            set_access: count(Call::Map),
            reserve: count(Call::Reserve),
            refused: after.refused - before.refused,
            event_create: count(Call::CreateEvent),
            event_record: count(Call::Record),
            event_query: count(Call::Poll),
            sync: after.blocking_waits() - before.blocking_waits(),
        };
        Ok(Outcome {
            oom: done < self.script.ops.len(),
            ops_done: done as u64,
            peak_reserved: after.peak_bytes,
            cache_flushes: stats.evictions - evictions,
            page_size: stats.page_size,
            calls,
        })
    }
}

fn thread_time() -> Duration {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
