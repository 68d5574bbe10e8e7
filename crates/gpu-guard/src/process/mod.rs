//! What every supervisor of a child process needs.

mod relay;

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;

use gpu_core::classify::{Class, Diagnosis, Verdict};
use gpu_limits::Limits;
use rustix::process::{self, Pid, Signal};

pub(crate) use relay::{BACKLOG_BYTES, Relay, wait};

/// Watches for out-of-memory kills in the cgroup of this process, which its children share.
#[derive(Debug)]
pub(crate) struct OomKills {
    limits: Limits,
    before: Option<u64>,
}

impl OomKills {
    /// Starts counting. `process` is a folder such as `/proc/self`.
    pub(crate) fn watch(process: &Path) -> Self {
        let limits = Limits::under(process.parent().unwrap_or(process));
        Self { before: limits.oom_kills(), limits }
    }

    /// Whether the kernel has killed a process of the cgroup since the start.
    pub(crate) fn happened(&self) -> bool {
        self.limits.oom_kills() > self.before
    }
}

/// Has the kernel kill this process when the thread of `parent` that forked it ends. It makes
/// only system calls, so it may run between a fork and an exec.
pub(crate) fn die_with(parent: Pid) -> io::Result<()> {
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    if process::getppid() == Some(parent) { Ok(()) } else { Err(rustix::io::Errno::SRCH.into()) }
}

/// The status as a shell gives it: 128 plus the number of a fatal signal.
pub(crate) fn shell_status(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
}

/// Whether SIGKILL ended the process, or one of its own whose end it reports.
pub(crate) fn was_killed(status: ExitStatus, verdict: &Verdict) -> bool {
    shell_status(status) == 128 + libc::SIGKILL || verdict.diagnosis == Some(Diagnosis::Killed)
}

/// The verdict on a kill that the cgroup has counted.
pub(crate) fn oom_kill_verdict() -> Verdict {
    let evidence = "killed, and the cgroup records an out-of-memory kill";
    let mut verdict = Verdict::new(Class::HostOom, "cgroup-oom-kill", evidence);
    verdict.advice = "Use a smaller batch, or raise the job's limit on host memory.".into();
    verdict
}

/// Appends `bytes`, keeping only the last `limit`.
pub(crate) fn keep_tail(tail: &mut std::collections::VecDeque<u8>, bytes: &[u8], limit: usize) {
    tail.extend(&bytes[bytes.len().saturating_sub(limit)..]);
    tail.drain(..tail.len().saturating_sub(limit));
}
