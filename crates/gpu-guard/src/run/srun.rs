//! Reads from srun's own lines what ended a step.
//!
//! With `-K`, `-W` or a site's `KillOnBadExit`, srun ends the other tasks once one has failed, and
//! exits with their signal. Its status is then that of a step which someone has cancelled.

use std::ffi::CStr;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

/// srun's lines are short, apart from lists of tasks.
const LONGEST_LINE: usize = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Step {
    /// Nothing was reported, as for any command that is not srun.
    #[default]
    Unreported,
    /// This was the first task to fail.
    Failed(ExitStatus),
    /// srun then ended the others.
    Terminated(ExitStatus),
    /// A user or the scheduler ended it.
    Cancelled,
}

#[derive(Default)]
pub(super) struct Reports {
    line: Vec<u8>,
    pub(super) step: Step,
}

impl Reports {
    pub(super) fn feed(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|&byte| matches!(byte, b'\n' | b'\r')) {
            let room = LONGEST_LINE - self.line.len();
            self.line.extend(&piece[..piece.len().min(room)]);
            if matches!(piece.last(), Some(b'\n' | b'\r')) {
                self.step = self.step.after(&String::from_utf8_lossy(&self.line));
                self.line.clear();
            }
        }
    }
}

impl Step {
    fn after(self, line: &str) -> Self {
        // It may follow a task's unfinished line, such as a progress bar.
        let report = line.split_once("srun: ").map_or("", |(_, report)| report.trim_end());
        let terminates = report.contains("Terminating ") || report.starts_with("First task exited");
        match self {
            Self::Failed(status) if terminates => Self::Terminated(status),
            Self::Unreported | Self::Failed(_) if report.starts_with("Job step aborted") => {
                Self::Cancelled
            }
            Self::Unreported if line.contains("*** STEP ") && line.contains(" CANCELLED AT ") => {
                Self::Cancelled
            }
            Self::Unreported => failed_task(report).map_or(self, Self::Failed),
            _ => self,
        }
    }
}

/// The status in a report such as `error: node7: tasks 0-3: Exited with exit code 1`.
fn failed_task(report: &str) -> Option<ExitStatus> {
    let (_, reason) = report.strip_prefix("error: ")?.split_once(": task")?.1.split_once(": ")?;
    let reason = reason.trim_end_matches(" (core dumped)");
    let raw = match reason.strip_prefix("Exited with exit code ") {
        Some(code) => i32::from(code.parse::<u8>().ok()?) << 8,
        None if reason == "Out Of Memory" => 1 << 8,
        None => (1..32).find(|&signal| describes(reason, signal))?,
    };
    Some(ExitStatus::from_raw(raw))
}

fn describes(words: &str, signal: i32) -> bool {
    // SAFETY: for a standard signal the C library returns a constant string.
    unsafe { CStr::from_ptr(libc::strsignal(signal)) }.to_bytes() == words.as_bytes()
}
