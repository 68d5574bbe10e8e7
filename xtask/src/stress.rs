//! `xtask stress`: rounds of seeded random work, each in a process of its own.

use std::io::Write;
use std::iter::successors;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gpu_conformance::{Outcome, StressReport};
use indicatif::ProgressBar;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::conformance::child::{Limits, Reply, ask};
use crate::conformance::target::{Choice, Target};

/// Short enough that a failing round is quick to run again.
const ROUND_OPS: u64 = 50_000;
/// Seeds stay below this, so that every JSON reader keeps them whole.
const SEEDS: u64 = 1 << 48;

/// Run seeded random work on many streams and threads, with driver failures and a co-tenant
#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    choice: Choice,
    /// The seed of the first round, from which the others follow [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// How many operations to run on each backend
    #[arg(long, value_name = "N", default_value = "200000")]
    ops: std::num::NonZeroU64,
    #[command(flatten)]
    limits: Limits,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    reply: Reply,
}

/// What one round did, or the sum over several.
#[derive(Default, Serialize, Deserialize)]
struct Totals {
    ops: u64,
    faults: u64,
    refusals: u64,
    comparisons: u64,
    failures: Vec<Failure>,
    skipped: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Failure {
    seed: u64,
    ops: u64,
    reason: String,
}

#[derive(Clone, Copy)]
struct Round {
    seed: u64,
    ops: u64,
}

impl Round {
    fn failed(self, reason: String) -> Totals {
        let failure = Failure { seed: self.seed, ops: self.ops, reason };
        Totals { failures: vec![failure], ..Totals::default() }
    }

    fn totals(self, report: StressReport) -> Totals {
        let StressReport { outcome, ops, faults, refusals, comparisons, .. } = report;
        let ending = match outcome {
            Outcome::Passed => Totals::default(),
            Outcome::Failed(why) => self.failed(why),
            Outcome::Skipped(why) => Totals { skipped: Some(why), ..Totals::default() },
        };
        Totals { ops, faults, refusals, comparisons, ..ending }
    }
}

impl Totals {
    fn plus(mut self, other: Self) -> Self {
        self.ops += other.ops;
        self.faults += other.faults;
        self.refusals += other.refusals;
        self.comparisons += other.comparisons;
        self.failures.extend(other.failures);
        self.skipped = self.skipped.or(other.skipped);
        self
    }
}

pub(crate) fn run(args: Args) -> anyhow::Result<u8> {
    let (seed, ops) = (args.seed.unwrap_or_else(|| fastrand::u64(..SEEDS)), args.ops.get());
    if args.reply.is_wanted() {
        let report = gpu_conformance::stress(&args.choice.subject()?, seed, ops);
        return args.reply.send(&Round { seed, ops }.totals(report));
    }
    let mut results = Vec::new();
    for target in args.choice.targets()? {
        eprintln!("stressing {target} with seed {seed}");
        let totals = stress(&target, seed, ops, &args.limits)?;
        if args.json {
            print(&target, &totals, &mut std::io::stderr())?;
        } else {
            print(&target, &totals, &mut std::io::stdout())?;
        }
        results.push((target, totals));
    }
    if args.json {
        writeln!(std::io::stdout(), "{}", to_json(seed, &results))?;
    }
    Ok(results.iter().any(|(_, totals)| !totals.failures.is_empty()).into())
}

/// A round's seed leads to the next one's, so any round can be run again as the first. Odd and
/// even seeds take turns, as a round has threads only if its seed is odd.
fn rounds(seed: u64, ops: u64) -> impl Iterator<Item = Round> {
    let next = |&seed: &u64| Some(fastrand::Rng::with_seed(seed).u64(..SEEDS) & !1 | !seed & 1);
    let sizes = (0..ops).step_by(ROUND_OPS as usize).map(move |done| ROUND_OPS.min(ops - done));
    successors(Some(seed), next).zip(sizes).map(|(seed, ops)| Round { seed, ops })
}

/// Starts no more rounds once one has failed.
fn stress(target: &Target, seed: u64, ops: u64, limits: &Limits) -> anyhow::Result<Totals> {
    if let Some(reason) = target.obstacle() {
        return Ok(Totals { skipped: Some(reason.into()), ..Totals::default() });
    }
    let (progress, has_failed) = (ProgressBar::new(ops), AtomicBool::new(false));
    let rounds = rounds(seed, ops).take_while(|_| !has_failed.load(Relaxed));
    let results = limits.map(rounds, |round| {
        let mut command = target.command("stress")?;
        command.args(["--seed", &round.seed.to_string(), "--ops", &round.ops.to_string()]);
        let totals = ask(&mut command, limits.timeout)?.unwrap_or_else(|why| round.failed(why));
        has_failed.fetch_or(!totals.failures.is_empty(), Relaxed);
        progress.inc(round.ops);
        Ok(totals)
    })?;
    progress.finish_and_clear();
    Ok(results.into_iter().fold(Totals::default(), Totals::plus))
}

fn print(target: &Target, totals: &Totals, out: &mut impl Write) -> std::io::Result<()> {
    let Totals { ops, faults, refusals, comparisons, failures, skipped } = totals;
    writeln!(
        out,
        "{target}: {ops} operations, {faults} faults, {refusals} refusals, \
         {comparisons} comparisons, {} violations",
        failures.len()
    )?;
    for Failure { seed, ops, reason } in failures {
        let again = format!("{} --seed={seed} --ops={ops}", target.arguments().join(" "));
        writeln!(out, "  VIOLATION {reason}\n  to reproduce: cargo xtask stress {again}")?;
    }
    skipped.iter().try_for_each(|why| writeln!(out, "  skipped: {why}"))
}

fn to_json(seed: u64, results: &[(Target, Totals)]) -> serde_json::Value {
    let sum = |of: fn(&Totals) -> u64| results.iter().map(|(_, totals)| of(totals)).sum::<u64>();
    let backends = results.iter().map(|(target, totals)| {
        let mut entry = json!(totals);
        entry["name"] = target.name.into();
        entry["driver"] = target.driver().into();
        entry["violations"] = totals.failures.len().into();
        entry
    });
    json!({
        "seed": seed,
        "ops": sum(|totals| totals.ops),
        "faults": sum(|totals| totals.faults),
        "violations": sum(|totals| totals.failures.len() as u64),
        "backends": backends.collect::<serde_json::Value>(),
    })
}
