//! Seeded random work on many streams, under failures and beside a co-tenant.

mod actor;
mod graph;
mod tracked;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use fastrand::Rng;
use gpu_core::{ErrorKind, Result};
use parking_lot::Mutex;

use crate::check::{Check, MIB, ensure, on_threads};
use crate::rig::{Gpu, Rig};
use crate::spy::{Call, is_injected};
use crate::{Outcome, Subject};
use actor::Actor;
use tracked::{Ranges, Tracked};

const ACTORS: usize = 4;

/// How a round of [`stress`] went.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct StressReport {
    /// The round stops at its first violation.
    pub outcome: Outcome,
    /// The operations that were started.
    pub ops: u64,
    /// The driver calls that were made to fail.
    pub faults: u64,
    /// The requests that found no memory.
    pub refusals: u64,
    /// The times that a buffer's contents were read back and compared.
    pub comparisons: u64,
}

/// Runs one round of `ops` random operations on a new pool, and then checks for leaks.
///
/// The seed decides the pool's options and what each of four actors does. With an even seed they
/// take turns on this thread, so on a deterministic backend the round repeats exactly. With an odd
/// seed each has a thread.
pub fn stress(subject: &Subject, seed: u64, ops: u64) -> StressReport {
    let (mut rng, tally) = (Rng::with_seed(seed), Tally::default());
    let check = Rig::new(subject, rng.u8(..3) == 0).run(|rig| {
        let gpu = rig.gpu_with(|options| {
            options.budget = rng.bool().then(|| rng.u64(16..48) * 2 * MIB as u64);
            options.reserve = rng.u64(..3) * 4 * MIB as u64;
        })?;
        let round = Round::new(&gpu, &tally, seed % 2 == 1);
        round.play(rng, ops)?;
        drop(round);
        expect_empty(&gpu)
    });
    let [ops, faults, refusals, comparisons] =
        [tally.ops, tally.faults, tally.refusals, tally.comparisons].map(AtomicU64::into_inner);
    StressReport { outcome: Outcome::of(check), ops, faults, refusals, comparisons }
}

fn expect_empty(gpu: &Gpu) -> Check {
    gpu.release();
    gpu.verify()?;
    ensure!(gpu.stats().live == 0, "every buffer is dropped, but {:?}", gpu.stats());
    Ok(())
}

#[derive(Default)]
struct Tally {
    ops: AtomicU64,
    faults: AtomicU64,
    refusals: AtomicU64,
    comparisons: AtomicU64,
}

/// What the actors share.
struct Round<'a> {
    gpu: &'a Gpu,
    tally: &'a Tally,
    is_threaded: bool,
    ranges: Arc<Ranges>,
    /// Buffers on their way from one actor to another. The pool may ask for them back.
    exchange: Arc<Mutex<Vec<Tracked>>>,
    has_failed: AtomicBool,
}

impl<'a> Round<'a> {
    fn new(gpu: &'a Gpu, tally: &'a Tally, is_threaded: bool) -> Self {
        let (ranges, exchange, has_failed) = Default::default();
        Self { gpu, tally, is_threaded, ranges, exchange, has_failed }
    }

    fn play(&self, mut rng: Rng, ops: u64) -> Check {
        let exchange = Arc::clone(&self.exchange);
        let _on_pressure = self.gpu.on_pressure(move |_| {
            let spare = std::mem::take(&mut *exchange.lock());
            drop(spare);
        });
        let actors = (0..ACTORS).map(|_| Actor::new(self, rng.fork()).map(Mutex::new));
        let actors = actors.collect::<Check<Vec<_>>>()?;

        let (spy, mut dice) = (self.gpu.spy()?, rng.fork());
        spy.sabotage(move |call| one_failure_in(call).is_some_and(|calls| dice.u32(..calls) == 0));
        let played = if self.is_threaded {
            let share = |n| (ops + n as u64) / ACTORS as u64;
            on_threads(ACTORS, |n| self.run(&mut actors[n].lock(), share(n))).map(drop)
        } else {
            (0..ops).try_for_each(|_| self.run(&mut actors[rng.usize(..ACTORS)].lock(), 1))
        };
        self.tally.faults.store(spy.repair(), Relaxed);
        played?;
        actors.into_iter().try_for_each(|actor| actor.into_inner().finish())
    }

    fn run(&self, actor: &mut Actor, ops: u64) -> Check {
        (0..ops).take_while(|_| !self.has_failed.load(Relaxed)).try_for_each(|_| {
            self.tally.ops.fetch_add(1, Relaxed);
            actor.step().inspect_err(|_| self.has_failed.store(true, Relaxed))
        })
    }

    /// `None` for a failure that this round brings about. Any other is a violation.
    #[track_caller]
    fn tolerate<T>(&self, result: Result<T>) -> Check<Option<T>> {
        match result {
            Err(error) if is_injected(&error) => Ok(None),
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.tally.refusals.fetch_add(1, Relaxed);
                Ok(None)
            }
            result => Ok(Some(result?)),
        }
    }
}

/// How rarely each call fails. Blocking waits and frees never do: after those, leaking is the only
/// safe course, and a leak is a violation here.
fn one_failure_in(call: Call) -> Option<u32> {
    use Call::*;
    match call {
        Allocate | AllocatePinned | CreateStream | Reserve | CreatePage | Map => Some(50),
        BeginCapture | EndCapture | Launch | Call::UNMAP => Some(50),
        Memory | CreateEvent | Record | Poll | QueueWait | Copy | Fill => Some(1000),
        Wait | Synchronize | GiveBack(_) => None,
    }
}
