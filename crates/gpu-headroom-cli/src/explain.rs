//! `gpu-headroom explain`.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use gpu_core::parse_size;
use gpu_trace::{Explanation, Trace, peek};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

/// Say why memory ran out, from a PyTorch snapshot or a trace
#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    input: Input,
    /// The device's memory, such as 24GiB, to see what was held outside PyTorch
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    capacity: Option<u64>,
    /// Also write a page with plots, which works offline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    explanation: Explanation,
    devices: Vec<usize>,
}

pub(crate) fn run(args: Args) -> anyhow::Result<u8> {
    if let Some(page) = &args.html {
        ensure!(
            can_replace(page),
            "--html would overwrite {}, which is not a page of ours: name another file",
            page.display()
        );
    }
    let Loaded { trace, devices, progress } = args.input.load("explaining")?;
    let trace = args.capacity.into_iter().fold(trace, Trace::with_device_size);
    let explanation = Explanation::new(&trace)?;
    if let Some(page) = &args.html {
        let title = args.input.file.file_name().unwrap_or_default().to_string_lossy();
        fs::write(page, explanation.to_html(&title)?)
            .with_context(|| format!("cannot write {}", page.display()))?;
    }

    drop(progress);
    let mut out = std::io::stdout().lock();
    if args.json {
        writeln!(out, "{}", serde_json::to_string(&Report { explanation, devices })?)?;
    } else {
        write!(out, "{explanation}")?;
        if devices.len() > 1 {
            writeln!(out, "The file has devices {devices:?}. Choose one with --device.")?;
        }
    }
    Ok(0)
}

/// Whether nothing is lost by writing a page to `path`. A shell's `--html *.pickle` names an input.
pub(crate) fn can_replace(path: &Path) -> bool {
    const PAGE_START: &[u8] = b"<!DOCTYPE html><html lang=\"en\">";
    let head = || peek(File::open(path)?, PAGE_START.len() as u64).map(|(head, _)| head);
    !path.is_file() || head().is_ok_and(|head| head.is_empty() || head == PAGE_START)
}

/// The file that `explain` and `replay` read.
#[derive(clap::Args)]
pub(crate) struct Input {
    /// A PyTorch memory snapshot or a CSV trace, plain or compressed
    file: PathBuf,
    /// The device in a snapshot [default: the first that ran out of memory, or else the first]
    #[arg(long, value_name = "N")]
    device: Option<usize>,
}

pub(crate) struct Loaded {
    pub(crate) trace: Trace,
    /// The numbers of all the devices in the file.
    devices: Vec<usize>,
    /// Stays on a terminal until it is dropped.
    pub(crate) progress: ProgressBar,
}

impl Input {
    /// Reads the file behind a progress bar, which then names the `next_task`.
    pub(crate) fn load(&self, next_task: &'static str) -> anyhow::Result<Loaded> {
        let read = || {
            let file = File::open(&self.file)?;
            let template = "{spinner} {msg:10} {wide_bar} {bytes}/{total_bytes}";
            let progress = ProgressBar::new(file.metadata()?.len())
                .with_style(ProgressStyle::with_template(template)?)
                .with_message("reading")
                .with_finish(ProgressFinish::AndClear);
            progress.tick();
            progress.enable_steady_tick(Duration::from_millis(100));
            let traces = gpu_trace::read(progress.wrap_read(file))?;
            progress.set_message(next_task);
            let devices = traces.iter().map(Trace::device).collect();
            anyhow::Ok(Loaded { trace: Trace::choose(traces, self.device)?, devices, progress })
        };
        read().with_context(|| self.file.display().to_string())
    }
}
