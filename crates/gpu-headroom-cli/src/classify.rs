//! `gpu-headroom classify`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use gpu_headroom::{Classifier, Failure, Verdict, display_size};
use serde::{Deserialize, Serialize};

/// The longest line of `--jsonl`, which has to be held whole.
const MAX_RECORD: u64 = 16 << 20;

/// Tell what a failure means, and whether a smaller batch can help
#[derive(clap::Args)]
pub(crate) struct Args {
    /// A log or an error message [default: stdin]
    file: Option<PathBuf>,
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

#[derive(Deserialize)]
#[serde(expecting = "an object with a `text`")]
struct Record {
    #[serde(alias = "Text", alias = "TEXT")]
    text: String,
    id: Option<serde_json::Value>,
}

#[derive(Serialize)]
struct Report<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<serde_json::Value>,
    class: &'static str,
    retry: bool,
    vendor: &'a str,
    requested_bytes: Option<u64>,
    total_bytes: Option<u64>,
    free_bytes: Option<u64>,
    allocated_bytes: Option<u64>,
    cached_bytes: Option<u64>,
    rule: &'a str,
    evidence: &'a str,
    line: Option<u64>,
    advice: &'a str,
}

impl<'a> From<&'a Verdict> for Report<'a> {
    fn from(verdict: &'a Verdict) -> Self {
        Self {
            id: None,
            class: verdict.class.name(),
            retry: verdict.class.smaller_batch_can_help(),
            vendor: verdict.vendor.as_deref().unwrap_or("none"),
            requested_bytes: verdict.requested_bytes,
            total_bytes: verdict.total_bytes,
            free_bytes: verdict.free_bytes,
            allocated_bytes: verdict.allocated_bytes,
            cached_bytes: verdict.cached_bytes,
            rule: &verdict.rule,
            evidence: &verdict.evidence,
            line: verdict.line,
            advice: &verdict.advice,
        }
    }
}

impl Report<'_> {
    fn print_json(&self, out: &mut impl Write) -> anyhow::Result<()> {
        Ok(writeln!(out, "{}", serde_json::to_string(self)?)?)
    }

    fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let outlook = if self.retry { "can help" } else { "will not help" };
        writeln!(out, "verdict   {}: a smaller batch {outlook}", self.class)?;
        if self.vendor != "none" {
            writeln!(out, "vendor    {}", self.vendor)?;
        }
        writeln!(out, "rule      {}", self.rule)?;
        if let Some(line) = self.line {
            writeln!(out, "{:<9} {}", format!("line {line}"), self.evidence)?;
        }
        let figures = [
            (self.requested_bytes, "requested"),
            (self.free_bytes, "free"),
            (self.allocated_bytes, "allocated"),
            (self.cached_bytes, "cached"),
            (self.total_bytes, "in total"),
        ];
        let stated = figures.map(|(bytes, name)| Some(format!("{} {name}", display_size(bytes?))));
        let stated: Vec<_> = stated.into_iter().flatten().collect();
        if !stated.is_empty() {
            writeln!(out, "sizes     {}", stated.join(", "))?;
        }
        writeln!(out, "advice    {}", self.advice)
    }
}

pub(crate) fn run(args: Args) -> anyhow::Result<u8> {
    let classifier =
        args.rules.iter().try_fold(Classifier::for_program(), Classifier::with_rules_file)?;
    let path = args.file.filter(|path| path != "-");
    let name = path.as_ref().map_or("stdin".into(), |path| path.display().to_string());
    let input: Box<dyn Read> = match path {
        Some(path) => Box::new(File::open(path).with_context(|| format!("cannot read {name}"))?),
        None if io::stdin().is_terminal() => bail!("name a log file, or pipe one in"),
        None => Box::new(io::stdin()),
    };
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input);
    let mut text = BufReader::with_capacity(128 << 10, text);
    let out = &mut io::stdout().lock();
    if args.jsonl {
        classify_records(&classifier, text, out).with_context(|| format!("cannot read {name}"))?;
        return Ok(0);
    }
    let verdict = scan(&classifier, &mut text).with_context(|| format!("cannot read {name}"))?;
    let report = Report::from(&verdict);
    if args.json {
        report.print_json(out)?;
    } else {
        report.print(out)?;
    }
    Ok(0)
}

fn scan(classifier: &Classifier, log: &mut impl BufRead) -> anyhow::Result<Verdict> {
    let mut scanner = classifier.scanner();
    io::copy(log, &mut scanner)?;
    Ok(scanner.verdict(None))
}

fn classify_records(
    classifier: &Classifier,
    mut input: impl BufRead,
    out: &mut impl Write,
) -> anyhow::Result<()> {
    let mut line = Vec::new();
    for number in 1u64.. {
        line.clear();
        let length = input.by_ref().take(MAX_RECORD + 1).read_until(b'\n', &mut line)? as u64;
        ensure!(
            length <= MAX_RECORD,
            "line {number} is longer than {}; classify a log of that size without --jsonl",
            display_size(MAX_RECORD)
        );
        if length == 0 {
            break;
        }
        if line.trim_ascii().is_empty() {
            continue;
        }
        let Record { text, id } = serde_json::from_str(&String::from_utf8_lossy(&line))
            .with_context(|| format!("line {number} is not a JSON object with a `text`"))?;
        let verdict = classifier.verdict(&Failure::default().with_stderr(text.as_bytes()));
        Report { id, ..Report::from(&verdict) }.print_json(out)?;
    }
    Ok(())
}
