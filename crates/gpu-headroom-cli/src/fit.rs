//! `gpu-headroom fit`.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use gpu_core::{Error, display_size as size, parse_size};
use gpu_fit::{Answer, Card, DryRun, Note, Recording};
use gpu_trace::{Explanation, Trace};
use serde::Serialize;

const LINES_FOR_A_ROLE: usize = 3;
const MOST_NOTES: usize = 8;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Say whether a PyTorch script fits a card, and at what batch size, with no GPU
///
/// The script runs unchanged for a few steps, with no arithmetic. Its writes are diverted or
/// refused. The exit status is 0 whether it fits or not.
#[derive(clap::Args)]
#[command(after_help = "Example: gpu-headroom fit --card L40S -- python train.py --bs {batch}")]
pub(crate) struct Args {
    /// The card, such as RTX-4090 or A100-80GB
    #[arg(long, value_name = "NAME", value_parser = Card::named)]
    card: Option<Card>,
    /// The memory of a card that is not in the table, such as 24GiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size, conflicts_with = "card")]
    memory: Option<u64>,
    /// The size to put in place of {batch} [default: the largest that fits]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    batch: Option<u32>,
    /// Run as the first of N ranks, as under torchrun
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    ranks: u32,
    /// Stop each dry run after this long, and answer for what it did until then
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// Show the script's output, whose numbers are invented
    #[arg(long)]
    verbose: bool,
    /// Run without Landlock, so that native code and other programs can write files
    #[arg(long)]
    unconfined: bool,
    /// Also write a page with plots, which works offline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Python, the script and its arguments. No shell is involved
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    answer: Answer,
    batch: Option<u32>,
    largest_batch: Option<u32>,
    roomy_batch: Option<u32>,
    search_stopped_by: Option<String>,
    runs: usize,
}

pub(crate) fn run(args: Args) -> anyhow::Result<u8> {
    if let Some(page) = &args.html {
        check_page(page, &args.command)?;
    }
    let mut dry_run = DryRun::new(args.command.clone())?;
    dry_run.card = args.card.or(args.memory.map(Card::with_memory));
    dry_run.ranks = args.ranks;
    dry_run.timeout = Duration::from_secs(args.timeout.into());
    dry_run.shows_output = args.verbose;
    dry_run.is_confined = !args.unconfined;

    outlive_interrupt();
    let outcome = ask(&dry_run, args.batch);
    if INTERRUPTED.load(Ordering::Relaxed) {
        return Ok(130);
    }
    let (report, recording) = outcome?;
    if let Some(page) = &args.html {
        let snapshot = gpu_fit::snapshot(&recording, dry_run.card)?;
        let trace = Trace::choose(gpu_trace::read(&snapshot[..])?, None)?;
        let words: Vec<_> = args.command.iter().map(|word| word.to_string_lossy()).collect();
        let batch = report.batch.unwrap_or_default().to_string();
        let title = format!("Dry run of {}", words.join(" ").replace("{batch}", &batch));
        fs::write(page, Explanation::new(&trace)?.to_html(&title)?)
            .with_context(|| format!("cannot write {}", page.display()))?;
    }

    let mut out = io::stdout().lock();
    if args.json {
        writeln!(out, "{}", serde_json::to_string(&report)?)?;
    } else {
        print_verdict(&mut out, &report)?;
        print_peak(&mut out, &report.answer)?;
        print_notes(&mut out, "Invented", &report.answer.guesses)?;
        print_notes(&mut out, "Not seen", &report.answer.unseen)?;
    }
    Ok(0)
}

/// Finds out now, and not after minutes of dry runs.
fn check_page(page: &Path, command: &[OsString]) -> anyhow::Result<()> {
    let folder = std::path::absolute(page)?.with_file_name("");
    ensure!(folder.is_dir(), "cannot write {}: there is no such folder", page.display());
    if let Ok(page) = page.canonicalize() {
        let is_page = |word| fs::canonicalize(word).is_ok_and(|input| input == page);
        ensure!(!command.iter().any(is_page), "--html would overwrite {}", page.display());
    }
    Ok(())
}

fn ask(dry_run: &DryRun, batch: Option<u32>) -> anyhow::Result<(Report, Recording)> {
    let record = |batch: Option<u32>| {
        if INTERRUPTED.load(Ordering::Relaxed) {
            return Err(Error::invalid_input("interrupted"));
        }
        let at = batch.map(|batch| format!(" at batch {batch}")).unwrap_or_default();
        let _ = writeln!(io::stderr(), "gpu-headroom: dry run{at}");
        dry_run.record(batch)
    };
    match (dry_run.takes_batch(), dry_run.card, batch) {
        (true, Some(card), _) => {
            let search = gpu_fit::largest_batch(card, batch, |batch| record(Some(batch)))?;
            let report = Report {
                answer: search.answer,
                batch: Some(search.batch),
                largest_batch: Some(search.largest_batch),
                roomy_batch: Some(search.roomy_batch),
                search_stopped_by: search.stopped_by,
                runs: search.runs,
            };
            Ok((report, search.recording))
        }
        (true, None, None) => {
            bail!("{{batch}} needs --batch, or --card or --memory to search for it")
        }
        (false, _, Some(_)) => bail!("--batch needs {{batch}} in the command"),
        (_, card, _) => {
            let recording = record(batch)?;
            let report = Report {
                answer: Answer::new(&recording, card),
                batch,
                largest_batch: None,
                roomy_batch: None,
                search_stopped_by: None,
                runs: 1,
            };
            Ok((report, recording))
        }
    }
}

/// Ctrl-C also reaches the dry run, and its temporary files must be removed after it has died.
fn outlive_interrupt() {
    extern "C" fn note(_: libc::c_int) {
        INTERRUPTED.store(true, Ordering::Relaxed);
    }
    // SAFETY: the handler only stores to an atomic.
    unsafe { libc::signal(libc::SIGINT, note as *const () as libc::sighandler_t) };
}

fn print_verdict(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let answer = &report.answer;
    let at = report.batch.map(|batch| format!(" at batch {batch}")).unwrap_or_default();
    let needed = size(answer.needed_bytes);
    if let (Some(card), Some(available)) = (answer.card, answer.available_bytes) {
        let verdict = if answer.fits == Some(true) { "Fits" } else { "Does not fit" };
        let name = if card.name.is_empty() { "a card" } else { card.name };
        let (memory, available) = (size(card.memory_bytes), size(available));
        writeln!(out, "{verdict} {name} of {memory}{at}: it needs {needed} of {available}.")?;
    } else {
        writeln!(out, "It needs {needed}{at}.")?;
    }
    if !answer.complete {
        writeln!(out, "That is only as far as the script ran, and what follows may need more.")?;
    }
    if answer.tight == Some(true) {
        writeln!(out, "That is tight: within 5% of the line, a real run can go either way.")?;
    }
    match (report.largest_batch, report.roomy_batch, &report.search_stopped_by) {
        (Some(0), ..) => writeln!(out, "No batch fits.")?,
        (Some(largest), _, Some(why)) => {
            writeln!(out, "Batch {largest} fits, and memory is not what limits it: {why}")?;
        }
        (Some(largest), Some(roomy), _) if (1..largest).contains(&roomy) => {
            writeln!(out, "The largest batch is {largest}. About {roomy} leaves 5% to spare.")?;
        }
        (Some(largest), ..) => writeln!(out, "The largest batch is {largest}.")?,
        (None, ..) => {}
    }
    match (answer.fits, answer.smallest_card) {
        (Some(true), _) => Ok(()),
        (_, Some(card)) => writeln!(out, "The smallest card that fits is {card}."),
        (_, None) => writeln!(out, "No single card in the table fits."),
    }
}

fn print_peak(out: &mut impl Write, answer: &Answer) -> io::Result<()> {
    let (live, reserved) = (size(answer.peak_live_bytes), size(answer.peak_reserved_bytes));
    let outside = size(answer.context_bytes + answer.library_bytes);
    writeln!(out, "\nPeak live {live}, peak reserved {reserved}, outside PyTorch {outside}")?;
    for (role, &bytes) in &answer.at_peak {
        let lines =
            answer.lines.iter().filter(|line| line.role == *role && line.bytes > bytes / 50);
        let lines: Vec<_> = (lines.take(LINES_FOR_A_ROLE))
            .map(|line| format!("{} ({})", line.at, size(line.bytes)))
            .collect();
        writeln!(out, "{:>12}  {role:15}  {}", size(bytes).to_string(), lines.join(", "))?;
    }
    Ok(())
}

fn print_notes(out: &mut impl Write, heading: &str, notes: &[Note]) -> io::Result<()> {
    if !notes.is_empty() {
        writeln!(out, "\n{heading}")?;
    }
    for Note { at, what } in notes.iter().take(MOST_NOTES) {
        writeln!(out, "  {at}: {what}")?;
    }
    if notes.len() > MOST_NOTES {
        writeln!(out, "  and {} more, which --json lists", notes.len() - MOST_NOTES)?;
    }
    Ok(())
}
