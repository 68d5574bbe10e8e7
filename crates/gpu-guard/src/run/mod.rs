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
mod keeper;
mod notice;
mod rank;
mod signals;
mod sizes;
mod template;

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use gpu_classify::Classifier;
use gpu_core::classify::{Class, Verdict};
use gpu_core::{Error, ErrorKind, Result};
use rustix::fs::FileType;

use crate::process::{OomKills, oom_kill_verdict, shell_status, was_killed};
use attempt::Attempt;
use notice::Event;
pub use notice::Notice;
use signals::{STOPS, Signals};
use sizes::Remembered;
pub use template::Size;
use template::{ACCUM, BATCH};

/// Tells the command which attempt it is, counting from 1.
const ATTEMPT_VARIABLE: &str = "HEADROOM_ATTEMPT";

/// A command with `{batch}` in it, and how to rerun it.
#[derive(Clone, Debug)]
#[must_use = "nothing happens until it is run"]
pub struct Supervisor {
    command: Vec<OsString>,
    batch: u32,
    min_batch: u32,
    effective_batch: Option<u32>,
    retry_killed: bool,
    /// The file of sizes, and the device that they are for.
    memory: Option<(PathBuf, String)>,
    fresh: bool,
    classifier: Classifier,
    /// Where this process's cgroup is described.
    process: PathBuf,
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
            memory: None,
            fresh: false,
            classifier: Classifier::for_program(),
            process: "/proc/self".into(),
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
    /// [`io::Error`] and its kind is [`ErrorKind::Unavailable`].
    pub fn run(&self, mut notify: impl FnMut(Notice<'_>)) -> Result<Finished> {
        let tell = &mut |event: Event<'_>| notify(Notice(event));
        let full = self.full_size(tell)?;
        let rank = rank::evidence();
        // Ranks on different machines could remember different sizes.
        let remembered = self.entry().filter(|_| rank.is_none() && self.mentions(BATCH));
        let known = remembered.as_ref().and_then(|entry| {
            entry.get().map_err(|error| tell(Event::FileUnusable(&entry.file, error))).ok()
        });
        let start = self.start_size(full, known.flatten(), tell);
        let finished = self.attempts(start, rank.as_deref(), tell)?;
        if !finished.status.success() {
            return Ok(finished);
        }
        let size = finished.size;
        if size != full {
            tell(Event::Succeeded { asked: self.batch, size });
        }
        // An entry that was merely used is not renewed, so that it expires.
        let is_stale = known.is_none_or(|known| known.is_some_and(|batch| batch < size.batch));
        if let Some(entry) = remembered.filter(|_| size != start || is_stale)
            && let Err(error) = entry.set((size != start).then_some(size.batch))
            && known.is_some()
        {
            tell(Event::FileUnusable(&entry.file, error));
        }
        Ok(finished)
    }

    fn attempts(
        &self,
        mut size: Size,
        rank: Option<&str>,
        tell: &mut dyn FnMut(Event<'_>),
    ) -> Result<Finished> {
        let mut signals = Signals::catch().map_err(cannot_supervise)?;
        let (mut attempts, mut first) = (0, None);
        loop {
            attempts += 1;
            let oom_kills = OomKills::watch(&self.process);
            let mut scanner = self.classifier.scanner();
            let attempt = self.start(size, attempts, &mut signals)?;
            let status = attempt.finish(&mut signals, &mut scanner).map_err(cannot_supervise)?;
            let typed = signals.stop.is_some_and(|signal| signal.typed);
            let interrupted = typed && status.signal() == Some(libc::SIGINT);
            let finished = Finished { status, size, attempts, interrupted };
            if status.success() || signals.stop.is_some() || was_stopped(status) {
                return Ok(finished);
            }
            let Some(verdict) = self.judge(status, scanner.verdict(Some(status)), &oom_kills)
            else {
                tell(Event::UnexplainedKill);
                return Ok(finished);
            };
            if !verdict.class.smaller_batch_can_help() {
                return Ok(finished);
            }
            tell(Event::Failed { attempt: attempts, size, verdict: &verdict });
            let next = self.next_size(size, first.get_or_insert(verdict), rank, tell);
            signals.take();
            match next.filter(|_| signals.stop.is_none()) {
                Some(next) => size = next,
                None => return Ok(finished),
            }
        }
    }

    fn start(&self, size: Size, attempt: u32, signals: &mut Signals) -> Result<Attempt> {
        let mut words = self.command.iter().map(|word| size.fill(word));
        let program = words.next().unwrap_or_default();
        let mut command = Command::new(&program);
        command.args(words).env(ATTEMPT_VARIABLE, attempt.to_string());
        Attempt::start(command, signals).map_err(|error| {
            Error::new(ErrorKind::Unavailable, format!("cannot run {program:?}")).with_source(error)
        })
    }

    /// The verdict to act on, or `None` for a kill that may have been an operator's. What the
    /// command printed before such a kill does not count, since it survived that.
    fn judge(&self, status: ExitStatus, verdict: Verdict, kills: &OomKills) -> Option<Verdict> {
        if !was_killed(status, &verdict) {
            Some(verdict)
        } else if kills.happened() {
            Some(oom_kill_verdict())
        } else {
            self.retry_killed.then(|| Verdict::new(Class::SuspectedOom, "killed", "SIGKILL"))
        }
    }

    fn next_size(
        &self,
        size: Size,
        first: &Verdict,
        rank: Option<&str>,
        tell: &mut dyn FnMut(Event<'_>),
    ) -> Option<Size> {
        match (rank, size.smaller(self.min_batch)) {
            (Some(evidence), _) => tell(Event::OneRank(evidence)),
            _ if !self.mentions(BATCH) => {}
            (None, None) => tell(Event::Smallest { size, first }),
            (None, Some(next)) => {
                tell(Event::Rerunning(next));
                if stdin_holds_data() {
                    tell(Event::StdinIsSpent);
                }
                return Some(next);
            }
        }
        None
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

    fn start_size(&self, full: Size, known: Option<u32>, tell: &mut dyn FnMut(Event<'_>)) -> Size {
        known
            .filter(|&batch| batch < full.batch && !self.fresh)
            .and_then(|batch| Size::largest(self.min_batch, batch, self.effective_batch))
            .inspect(|&size| tell(Event::Remembered(size)))
            .unwrap_or(full)
    }

    fn entry(&self) -> Option<Remembered> {
        let (file, device) = self.memory.as_ref()?;
        let folder = std::env::current_dir().unwrap_or_default().into_os_string();
        let words = [&folder].into_iter().chain(&self.command).map(|word| word.as_encoded_bytes());
        Some(Remembered::new(file, [device.as_bytes()].into_iter().chain(words)))
    }

    fn mentions(&self, placeholder: &str) -> bool {
        self.command.iter().any(|word| word.to_string_lossy().contains(placeholder))
    }
}

/// Whether the command was told to end without our knowing, or its reader has gone.
fn was_stopped(status: ExitStatus) -> bool {
    let signal = shell_status(status) - 128;
    STOPS.contains(&signal) || signal == libc::SIGPIPE
}

fn stdin_holds_data() -> bool {
    rustix::fs::fstat(io::stdin()).is_ok_and(|stat| {
        matches!(FileType::from_raw_mode(stat.st_mode), FileType::Fifo | FileType::RegularFile)
    })
}

fn cannot_supervise(error: io::Error) -> Error {
    Error::new(ErrorKind::Other, "cannot supervise the command").with_source(error)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The command plays the kernel: it counts a kill in a made-up cgroup, then dies of one.
    #[test]
    fn a_kill_is_rerun_only_while_the_cgroup_counts_it() {
        let versions = [
            ("0::/job", "cgroup2 none rw", "memory.events"),
            ("4:memory:/job", "cgroup none rw,memory", "memory.oom_control"),
        ];
        for (group, filesystem, counter) in versions {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().to_str().unwrap();
            let write = |name, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
            write("cgroup", group);
            write("mountinfo", &format!("1 1 0:1 / {path} rw - {filesystem}\n"));
            write(counter, "oom 0\noom_kill 0\n");
            let script = "[ {batch} -gt 4 ] && echo oom_kill $HEADROOM_ATTEMPT > $0/$1; kill -9 $$";
            let supervisor = Supervisor::new(["sh", "-c", script, path, counter], 16);
            let finished = Supervisor { process: path.into(), ..supervisor }.run(|_| ()).unwrap();
            assert_eq!((finished.attempts, finished.size.batch, finished.exit_code()), (3, 4, 137));
        }
    }
}
