//! `gpu-headroom classify`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use gpu_headroom::{Classifier, Failure, Verdict, display_size};
use serde::{Deserialize, Serialize};

/// The longest line of `--jsonl`, which has to be held whole.
const MAX_RECORD: u64 = 16 << 20;
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

/// Tell what a failure means, and whether a smaller batch can help
#[derive(clap::Args)]
pub(crate) struct Args {
    /// A log or an error message, plain or gzipped [default: stdin]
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
    /// Bytes, since Python writes a log's stray ones as lone surrogates, which a string refuses.
    #[serde(alias = "Text", alias = "TEXT", with = "serde_bytes")]
    text: Vec<u8>,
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
    ensure!(path.is_some() || !io::stdin().is_terminal(), "name a log file, or pipe one in");
    let unreadable =
        || format!("cannot read {}", path.as_deref().unwrap_or("stdin".as_ref()).display());
    let mut input = open(path.as_deref()).with_context(unreadable)?;
    let out = &mut io::stdout().lock();
    if args.jsonl {
        classify_records(&classifier, input, out).with_context(unreadable)?;
        return Ok(0);
    }
    let mut scanner = classifier.scanner();
    if io::copy(&mut input, &mut scanner).with_context(unreadable)? == 0 {
        eprintln!("gpu-headroom: the log is empty; errors usually go to stderr, so add `2>&1`");
    }
    let verdict = scanner.verdict(None);
    let report = Report::from(&verdict);
    if args.json {
        report.print_json(out)?;
    } else {
        report.print(out)?;
    }
    Ok(0)
}

/// The text of the file at `path`, or of stdin.
fn open(path: Option<&Path>) -> io::Result<BufReader<impl Read + use<>>> {
    let source: Box<dyn Read> = match path {
        Some(path) => Box::new(File::open(path)?),
        None => Box::new(io::stdin()),
    };
    let mut source = BufReader::new(source);
    let bytes: Box<dyn Read> = if source.fill_buf()?.starts_with(GZIP_MAGIC) {
        Box::new(MultiGzDecoder::new(source))
    } else {
        Box::new(source)
    };
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
    Ok(BufReader::with_capacity(128 << 10, text))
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
        let Record { text, id } = serde_json::from_slice(&line)
            .with_context(|| format!("line {number} is not a JSON object with a `text`"))?;
        let verdict = classifier.verdict(&Failure::default().with_stderr(&text));
        Report { id, ..Report::from(&verdict) }.print_json(out)?;
    }
    Ok(())
}
