//! `gpu-headroom explain`.

use std::fs::File;
use std::path::PathBuf;

use anyhow::Context;
use gpu_trace::Trace;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Explain a memory snapshot or a trace
#[derive(clap::Args)]
pub(crate) struct Args {}

pub(crate) fn run(_args: Args) -> anyhow::Result<u8> {
    anyhow::bail!("not built yet")
}

/// The file that `explain` and `replay` read.
#[derive(clap::Args)]
pub(crate) struct Input {
    /// A PyTorch memory snapshot or a CSV trace, plain or gzipped
    file: PathBuf,
    /// The device in a snapshot [default: the first that ran out of memory, or else the first]
    #[arg(long, value_name = "N")]
    device: Option<usize>,
}

impl Input {
    /// The chosen trace, and the numbers of all the devices in the file.
    pub(crate) fn load(&self) -> anyhow::Result<(Trace, Vec<usize>)> {
        let read = || {
            let file = File::open(&self.file)?;
            let style = ProgressStyle::with_template("reading {wide_bar} {bytes}/{total_bytes}")?;
            let progress = ProgressBar::new(file.metadata()?.len()).with_style(style);
            let traces =
                gpu_trace::read(progress.with_finish(ProgressFinish::AndClear).wrap_read(file))?;
            let devices = traces.iter().map(Trace::device).collect();
            anyhow::Ok((Trace::choose(traces, self.device)?, devices))
        };
        read().with_context(|| self.file.display().to_string())
    }
}
