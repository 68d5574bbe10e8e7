//! Runs any program, and again with a smaller batch when that can help.
//!
//! ```no_run
//! use gpu_guard::run::Supervisor;
//!
//! let supervisor = Supervisor::new(["python", "train.py", "--bs", "{batch}"], 256);
//! let finished = supervisor.run(|notice| eprintln!("{notice}"))?;
//! std::process::exit(finished.exit_code().into());
//! # Ok::<(), gpu_core::Error>(())
//! ```

mod attempt;
mod history;
mod host;
mod job;
mod judge;
mod keeper;
mod notice;
mod rank;
mod signals;
mod sizes;
mod srun;
mod stdin;
mod template;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitStatus;

use gpu_classify::Classifier;
use gpu_core::{Error, Result};
use gpu_limits::Limits;

use crate::process::shell_status;
use job::Job;
use notice::Event;
pub use notice::Notice;
pub use template::Size;
use template::{ACCUM, BATCH};

/// A command with `{batch}` in it, and how to rerun it.
#[derive(Clone, Debug)]
#[must_use = "nothing happens until it is run"]
pub struct Supervisor {
    command: Vec<OsString>,
    batch: u32,
    min_batch: u32,
    effective_batch: Option<u32>,
    retry_killed: bool,
    alone: bool,
    /// The file of sizes, and the device that they are for.
    memory: Option<(PathBuf, String)>,
    fresh: bool,
    classifier: Classifier,
    limits: Limits,
}

/// How the last attempt ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finished {
    /// The command's status.
    pub status: ExitStatus,
    /// Its sizes.
    pub size: Size,
    /// How many attempts there were.
    pub attempts: u32,
    /// Whether Ctrl-C was typed and the command died of it. A program that then dies of SIGINT
    /// too stops the shell script that called it.
    pub interrupted: bool,
}

impl Finished {
    /// The status as a shell gives it: 128 plus the number of a fatal signal.
    pub fn exit_code(&self) -> u8 {
        shell_status(self.status) as u8
    }
}

impl Supervisor {
    /// Runs `command`, the program first, with `batch` for each `{batch}`. No shell is involved.
    pub fn new(command: impl IntoIterator<Item = impl Into<OsString>>, batch: u32) -> Self {
        Self {
            command: command.into_iter().map(Into::into).collect(),
            batch,
            min_batch: 1,
            effective_batch: None,
            retry_killed: false,
            alone: false,
            memory: None,
            fresh: false,
            classifier: Classifier::for_program(),
            limits: Limits::find(),
        }
    }

    /// The smallest batch to try. 1 by default.
    pub fn min_batch(self, min_batch: u32) -> Self {
        Self { min_batch, ..self }
    }

    /// Keeps `{batch}` times `{accum}` at this, by trying only its divisors.
    pub fn effective_batch(self, effective_batch: impl Into<Option<u32>>) -> Self {
        Self { effective_batch: effective_batch.into(), ..self }
    }

    /// Whether to rerun after a SIGKILL that the cgroup does not put down to lack of memory.
    pub fn retry_killed(self, retry_killed: bool) -> Self {
        Self { retry_killed, ..self }
    }

    /// Whether to rerun though the environment says that this is one rank of several.
    pub fn alone(self, alone: bool) -> Self {
        Self { alone, ..self }
    }

    /// Keeps the size that worked in `file`, for this command, this folder and `device`, which is
    /// any text that tells the hardware apart.
    pub fn remember(self, file: impl Into<PathBuf>, device: impl Into<String>) -> Self {
        Self { memory: Some((file.into(), device.into())), ..self }
    }

    /// Whether to start at the full size whatever is remembered. The outcome is still stored.
    pub fn fresh(self, fresh: bool) -> Self {
        Self { fresh, ..self }
    }

    /// Replaces [`Classifier::for_program`].
    pub fn classifier(self, classifier: Classifier) -> Self {
        Self { classifier, ..self }
    }

    /// Runs the command until it succeeds or a smaller batch cannot help.
    ///
    /// The command gets this process's stdin, stdout and stderr. SIGINT, SIGTERM, SIGHUP, SIGQUIT,
    /// SIGUSR1 and SIGUSR2 are passed on to it, and stay caught afterwards, so this suits a
    /// program that exits next. If the command cannot start, the error's source is an
    /// [`std::io::Error`] and its kind is [`gpu_core::ErrorKind::Unavailable`]. Output that could
    /// not be passed on, as to a full disk, is an error too.
    pub fn run(&self, mut notify: impl FnMut(Notice<'_>)) -> Result<Finished> {
        let tell = &mut |event: Event<'_>| notify(Notice(event));
        let full = self.full_size(tell)?;
        Job::new(self, full, tell)?.run()
    }

    /// Checks the settings, and gives the largest size that they allow.
    fn full_size(&self, tell: &mut dyn FnMut(Event<'_>)) -> Result<Size> {
        let Self { batch, min_batch, effective_batch, .. } = *self;
        let refuse = |message: &str| Err(Error::invalid_input(message));
        if batch == 0 || min_batch == 0 || effective_batch == Some(0) {
            return refuse("a batch size must be at least 1");
        }
        match (effective_batch, self.mentions(ACCUM)) {
            (None, true) => return refuse("{accum} needs --effective-batch"),
            (Some(_), false) => return refuse("--effective-batch needs {accum} in the command"),
            _ => {}
        }
        let Some(size) = Size::largest(min_batch, batch, effective_batch) else {
            return refuse(&match effective_batch {
                Some(total) => format!("no batch from {min_batch} to {batch} divides {total}"),
                None => format!("the least batch, {min_batch}, is above the batch, {batch}"),
            });
        };
        if !self.mentions(BATCH) {
            tell(Event::NoPlaceholder);
        } else if size.batch != batch {
            tell(Event::Rounded { asked: batch, size });
        }
        Ok(size)
    }

    fn mentions(&self, placeholder: &str) -> bool {
        self.command.iter().any(|word| word.to_string_lossy().contains(placeholder))
    }
}

#[cfg(test)]
mod tests;
