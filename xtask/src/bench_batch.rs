//! `xtask bench-batch`: simulated jobs through the real retry loop, against an oracle.

mod generate;
mod oracle;
mod replay;
mod scenario;
mod table;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use anyhow::Context;
use fastrand::Rng;
use gpu_core::ErrorClassifier;
use serde_json::json;

use replay::{Bench, Row};
use scenario::{Suite, Workload};
use table::Summary;

/// Replay simulated batch jobs
#[derive(clap::Args)]
pub(crate) struct Args {
    /// A file of scenarios, such as xtask/src/bench_batch/scenarios.json
    #[arg(required_unless_present = "generate", conflicts_with = "generate")]
    scenarios: Option<PathBuf>,
    /// Draw this many jobs of each kind, and run each with and without noise
    #[arg(long, value_name = "JOBS", value_parser = clap::value_parser!(u32).range(1..))]
    generate: Option<u32>,
    /// The seed of the generated jobs
    #[arg(long, default_value_t = 0, conflicts_with = "scenarios")]
    seed: u64,
    /// Generate only the jobs of this kind
    #[arg(long, conflicts_with = "scenarios")]
    #[arg(value_parser = ["linear", "fixed_cost", "quadratic", "cotenant", "varlen", "poison", "slower"])]
    kind: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Add every call to the JSON rows
    #[arg(long, requires = "json")]
    timeline: bool,
}

pub(crate) fn run(args: Args) -> anyhow::Result<u8> {
    let classifier = gpu_headroom::classifier();
    if let Some(path) = &args.scenarios {
        let suite = Suite::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let rows = replay_all(&suite, &*classifier, args.timeline)?;
        if args.json {
            println!("{}", json!({ "rows": rows }));
        } else {
            table::print_rows(&rows);
        }
    } else {
        let (rows, summaries) = generated(&args, &*classifier)?;
        if args.json {
            println!("{}", json!({ "rows": rows, "summary": summaries }));
        } else {
            table::print_summaries(&summaries);
        }
    }
    Ok(0)
}

fn replay_all(
    suite: &Suite,
    classifier: &dyn ErrorClassifier,
    timeline: bool,
) -> anyhow::Result<Vec<Row>> {
    let bench = Bench { errors: &suite.errors, classifier, timeline };
    let mut rows = Vec::new();
    for scenario in &suite.scenarios {
        for &order in scenario.orders() {
            let workload = Workload::new(scenario.clone(), order);
            let stated = scenario.oracle_us.get(&order).copied();
            let oracle_us =
                stated.or_else(|| scenario.bug_item.is_none().then(|| workload.oracle().time_us));
            rows.extend(bench.rows(&workload, oracle_us)?);
        }
    }
    Ok(rows)
}

fn generated(
    args: &Args,
    classifier: &dyn ErrorClassifier,
) -> anyhow::Result<(Vec<Row>, Vec<Summary>)> {
    let bench = Bench { errors: &generate::errors(), classifier, timeline: args.timeline };
    let mut seeds = Rng::with_seed(args.seed);
    let (mut rows, mut summaries) = (Vec::new(), Vec::new());
    for (name, kind) in generate::KINDS {
        let (mut rng, mut quiet, mut noisy) = (seeds.fork(), Vec::new(), Vec::new());
        if args.kind.as_ref().is_some_and(|only| only != name) {
            continue;
        }
        for _ in 0..args.generate.unwrap_or(0) {
            let (mut workload, oracle_us) = generate::job(name, kind, &mut rng);
            quiet.extend(bench.rows(&workload, Some(oracle_us))?);
            generate::add_noise(&mut workload, &mut rng);
            noisy.extend(bench.rows(&workload, Some(oracle_us))?);
        }
        for group in [quiet, noisy] {
            summaries.extend(table::summarise(&group));
            rows.extend(group);
        }
    }
    Ok((rows, summaries))
}
