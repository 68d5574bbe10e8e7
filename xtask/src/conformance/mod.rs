//! `xtask conformance`: every case on every backend, each in a process of its own.

pub(crate) mod child;
mod report;
pub(crate) mod target;

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, ensure};
use gpu_conformance::Case;
use indicatif::ProgressBar;

use child::{Limits, Reply, ask};
use report::{CaseResult, Column, Verdict};
use target::{Choice, Target};

/// Run the conformance cases: on hardware where there is some, else on a stand-in driver
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run only the cases whose name contains one of these
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    limits: Limits,
    /// List the cases, and run nothing
    #[arg(long)]
    list: bool,
    /// Print one JSON object, not a table
    #[arg(long)]
    json: bool,
    /// Also write the results to this file as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    #[command(flatten)]
    reply: Reply,
}

pub(crate) fn run(args: Args) -> anyhow::Result<u8> {
    if args.reply.is_wanted() {
        return run_as_child(&args);
    }
    let (cases, mut out) = (select(&args.filters)?, std::io::stdout());
    if args.list {
        cases.iter().try_for_each(|case| writeln!(out, "{}", case.name()))?;
        return Ok(0);
    }
    // Created first, so that a bad path does not cost a whole run.
    let create = |path| File::create(path).with_context(|| format!("cannot write {path:?}"));
    let junit = args.junit.as_ref().map(create).transpose()?;

    let columns = args.choice.targets()?.into_iter().map(|it| test(it, &cases, &args.limits));
    let columns = columns.collect::<anyhow::Result<Vec<_>>>()?;
    if let Some(file) = junit {
        report::junit(&columns).serialize(file)?;
    }
    if args.json {
        writeln!(out, "{}", report::json(&columns))?;
    } else {
        report::print(&columns, &mut out)?;
    }
    Ok(columns.iter().any(Column::has_failed).into())
}

/// Runs the one case that is named, or with no name probes the backend.
fn run_as_child(args: &Args) -> anyhow::Result<u8> {
    let [name] = &args.filters[..] else { return args.reply.send(&args.choice.probe()?) };
    let case = gpu_conformance::case(name).context("there is no such case")?;
    args.reply.send(&Verdict::from(case.run(&args.choice.subject()?)))
}

fn select(filters: &[String]) -> anyhow::Result<Vec<&'static Case>> {
    let matches = |case: &Case, filter: &String| case.name().contains(&filter.to_lowercase());
    for filter in filters {
        let is_known = gpu_conformance::cases().any(|case| matches(case, filter));
        ensure!(is_known, "no case has {filter:?} in its name; --list shows them all");
    }
    let is_wanted = |case: &&Case| filters.is_empty() || filters.iter().any(|it| matches(case, it));
    Ok(gpu_conformance::cases().filter(is_wanted).collect())
}

fn test(target: Target, cases: &[&'static Case], limits: &Limits) -> anyhow::Result<Column> {
    eprintln!("testing {target}");
    let progress = ProgressBar::new(cases.len() as u64);
    let results = limits.map(progress.wrap_iter(cases.iter()), |case| {
        let (name, start) = (case.name(), Instant::now());
        let verdict = match target.obstacle() {
            Some(reason) => Verdict::Skipped(reason.into()),
            None => ask(target.command("conformance")?.arg(name), limits.timeout)?
                .unwrap_or_else(Verdict::Failed),
        };
        Ok(CaseResult { name, verdict, time: start.elapsed() })
    })?;
    progress.finish_and_clear();
    Ok(Column { target, results })
}
