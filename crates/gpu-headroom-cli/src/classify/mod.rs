//! `gpu-headroom classify`.

mod log;
mod notebook;
mod records;
mod report;

use std::cmp::Reverse;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use gpu_headroom::{Classifier, Failure};

use self::log::Log;
use self::records::Record;
use self::report::Report;

const UNWRITABLE: &str = "cannot write the verdict";

/// Tell what a failure means, and whether a smaller batch can help
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The logs or notebooks of one job, plain or compressed [default: stdin]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Read one JSON object with a `text` a line, and print one verdict a line
    #[arg(long)]
    jsonl: bool,
    /// Add the rules in this TOML file; may be repeated
    #[arg(long, value_name = "FILE")]
    rules: Vec<PathBuf>,
}

pub(crate) fn run(Args { mut files, json, jsonl, rules }: Args) -> anyhow::Result<u8> {
    let classifier =
        rules.iter().try_fold(Classifier::for_program(), Classifier::with_rules_file)?;
    if files.is_empty() {
        ensure!(!io::stdin().is_terminal(), "name a log file, or pipe one in");
        files.push("-".into());
    }
    let out = &mut io::stdout().lock();
    if jsonl {
        files.iter().try_for_each(|path| classify_records(&classifier, path, out))?;
    } else {
        classify_job(&classifier, &files, json, out)?;
    }
    Ok(0)
}

fn classify_job(
    classifier: &Classifier,
    files: &[PathBuf],
    json: bool,
    out: &mut impl Write,
) -> anyhow::Result<()> {
    let (mut judged, mut is_empty) = (Vec::new(), true);
    for path in files {
        let read = log::open(path).and_then(|text| Log::read(classifier.scanner(), text));
        let log = read.with_context(|| unreadable(path))?;
        if log.is_unfinished {
            warn(&format!("{path:?} is cut short, so the verdict is on the part that is there"));
        }
        is_empty &= log.is_empty;
        judged.push((path.to_string_lossy(), log.verdict(), log.scanner.significance()));
    }
    if is_empty {
        warn("the log is empty; errors usually go to stderr, so add `2>&1`");
    }
    let cause = judged.iter().min_by_key(|(.., significance)| Reverse(*significance));
    let (file, verdict, _) = cause.context("there is no log")?;
    let mut report = Report::from(verdict);
    if judged.len() > 1 {
        report.file = Some(file);
        for (file, verdict, _) in &judged {
            report.files.push_mut(verdict.into()).file = Some(file);
        }
    }
    if json { report.print_json(out) } else { report.print(out) }.context(UNWRITABLE)
}

fn classify_records(
    classifier: &Classifier,
    path: &Path,
    out: &mut impl Write,
) -> anyhow::Result<()> {
    for record in records::read(log::open(path).with_context(|| unreadable(path))?) {
        let Record { text, id } = record.with_context(|| unreadable(path))?;
        let text = text.unwrap_or_default();
        let verdict = match Log::read(classifier.scanner(), text.as_slice()) {
            Ok(log) => log.verdict(),
            // A piece of a notebook is still text.
            Err(_) => classifier.verdict(&Failure::default().with_stderr(&text)),
        };
        let mut report = Report::from(&verdict);
        report.id = id;
        report.print_json(out).context(UNWRITABLE)?;
    }
    Ok(())
}

fn unreadable(path: &Path) -> String {
    format!("cannot read {}", if path == "-" { "stdin".as_ref() } else { path }.display())
}

fn warn(message: &str) {
    // The verdict matters more than a warning that cannot be written.
    _ = writeln!(io::stderr(), "gpu-headroom: {message}");
}
