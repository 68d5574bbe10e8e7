//! `gpu-headroom run`.

use std::env;
use std::error::Error as _;
use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

use gpu_core::ErrorKind;
use gpu_guard::run::Supervisor;

use crate::say;

/// Run a command, with a smaller batch after it runs out of memory
///
/// The output and the exit status are the command's. A rerun starts the command from the top, so
/// it repeats side effects. HEADROOM_ATTEMPT tells the command which attempt it is, from 1.
#[derive(clap::Args)]
#[command(after_help = "Example: gpu-headroom run --batch 256 -- python train.py --bs {batch}")]
pub(crate) struct Args {
    /// The first size to put in place of {batch}
    #[arg(long, value_name = "N")]
    batch: u32,
    /// The smallest size to try
    #[arg(long, value_name = "N", default_value_t = 1)]
    min_batch: u32,
    /// Keep {batch} times {accum} at N, by trying only divisors of N
    #[arg(long, value_name = "N")]
    effective_batch: Option<u32>,
    /// Rerun after any SIGKILL, not only one that the cgroup puts down to lack of memory
    #[arg(long)]
    retry_killed: bool,
    /// Rerun though the environment says that this process is one rank of several
    #[arg(long)]
    alone: bool,
    /// Ignore the size that is remembered for this command and device
    #[arg(long)]
    fresh: bool,
    /// Where sizes are remembered [default: ~/.cache/gpu-headroom/sizes.json]
    #[arg(long, value_name = "FILE", env = "HEADROOM_SIZES_FILE")]
    sizes_file: Option<PathBuf>,
    /// The program and its arguments. No shell is involved
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub(crate) fn run(args: Args) -> anyhow::Result<u8> {
    let mut supervisor = Supervisor::new(args.command, args.batch)
        .min_batch(args.min_batch)
        .effective_batch(args.effective_batch)
        .retry_killed(args.retry_killed)
        .alone(args.alone)
        .fresh(args.fresh);
    if let Some(file) = args.sizes_file.or_else(default_sizes_file) {
        supervisor = supervisor.remember(file, devices()?);
    }
    match supervisor.run(|notice| say(&notice)) {
        Ok(finished) => {
            if finished.interrupted {
                die_of_interrupt();
            }
            Ok(finished.exit_code())
        }
        Err(error) if error.kind() == ErrorKind::Unavailable => {
            let cause = error.source().and_then(|cause| cause.downcast_ref().map(io::Error::kind));
            say(&format_args!("{:#}", anyhow::Error::new(error)));
            // As a shell has it.
            Ok(if cause == Some(io::ErrorKind::NotFound) { 127 } else { 126 })
        }
        Err(error) => Err(error.into()),
    }
}

fn default_sizes_file() -> Option<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(cache.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("gpu-headroom/sizes.json"))
}

/// Describes the devices that the command will see.
fn devices() -> anyhow::Result<String> {
    let backends = gpu_headroom::backends()?;
    let best = backends.iter().find_map(|backend| backend.probe().ok()).unwrap_or_default();
    let models = best.iter().map(|device| format!("{} {}", device.name, device.total_memory));
    // They pick among devices of one model, and among those of a vendor that we do not know.
    let masks = env::vars_os()
        .filter(|(name, _)| name.as_encoded_bytes().ends_with(b"_VISIBLE_DEVICES"))
        .map(|mask| format!("{mask:?}"));
    let mut lines: Vec<_> = models.chain(masks).collect();
    lines.sort();
    Ok(lines.join("\n"))
}

/// A shell goes on with its script after Ctrl-C unless its child died of the signal.
fn die_of_interrupt() {
    // SAFETY: restores the default action and raises the signal; no memory is involved.
    unsafe {
        libc::signal(libc::SIGINT, libc::SIG_DFL);
        libc::raise(libc::SIGINT);
    }
}
