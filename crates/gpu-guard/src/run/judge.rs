//! Decides what an attempt's end means.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use gpu_core::classify::{Class, Diagnosis, Verdict};

use super::attempt::Ending;
use super::signals::STOPS;
use super::srun::Step;
use crate::process::{oom_kill_verdict, shell_status, was_killed};

const HOST_ADVICE: &str = "Use a smaller batch, or raise the job's limit on host memory.";
/// One repeat may be chance, since messages round their figures.
const ALIKE_FAILURES: usize = 3;

pub(super) enum Judgement {
    /// It succeeded, was told to end, or failed for a reason other than its size.
    Final,
    /// A SIGKILL that may have been an operator's.
    UnexplainedKill,
    TooBig(Box<Verdict>),
}

pub(super) fn judge(ending: &Ending, retry_killed: bool) -> Judgement {
    let Ending { host, .. } = ending;
    let status = match ending.step {
        _ if ending.status.success() => return Judgement::Final,
        Step::Cancelled => return Judgement::Final,
        Step::Failed(first) | Step::Terminated(first) if is_sruns_doing(ending.status) => first,
        _ => ending.status,
    };
    let verdict = ending.scanner.verdict(Some(status));
    let verdict = if host.reached_brink {
        ours(Class::HostOom, "cgroup-brink", "killed at the cgroup's limit, to save the job")
    } else if was_stopped(status) {
        return Judgement::Final;
    } else if was_killed(status, &verdict) {
        // What the command printed before a kill does not count, since it survived that.
        let was_the_victim = ending.status.signal() == Some(libc::SIGKILL);
        match if was_the_victim { host.final_kill } else { host.recent_kill } {
            true => oom_kill_verdict(),
            false if retry_killed => ours(Class::SuspectedOom, "killed", "SIGKILL"),
            false => return Judgement::UnexplainedKill,
        }
    } else if verdict.class.smaller_batch_can_help() {
        verdict
    } else if host.recent_kill {
        let evidence = "the cgroup records an out-of-memory kill shortly before";
        ours(Class::SuspectedOom, "cgroup-oom-kill", evidence)
    } else {
        return Judgement::Final;
    };
    Judgement::TooBig(Box::new(verdict))
}

/// Whether the figures of the last failures show that the batch has no part in them.
pub(super) fn batch_makes_no_difference(failures: &[Verdict]) -> bool {
    // The request alone says little: a full device refuses the same small one at any size.
    let figures = |verdict: &Verdict| {
        let never_fits = verdict.diagnosis == Some(Diagnosis::NeverFits);
        let held = if never_fits { Some(0) } else { verdict.allocated_bytes };
        verdict.requested_bytes.zip(held)
    };
    failures.last_chunk::<ALIKE_FAILURES>().is_some_and(|[first, rest @ ..]| {
        figures(first).is_some() && rest.iter().all(|other| figures(other) == figures(first))
    })
}

fn ours(class: Class, rule: &str, evidence: &str) -> Verdict {
    let mut verdict = Verdict::new(class, rule, evidence);
    verdict.advice = HOST_ADVICE.into();
    verdict
}

/// Whether this is what srun exits with after it has ended a step's tasks.
fn is_sruns_doing(status: ExitStatus) -> bool {
    status.code().is_some_and(|code| matches!(code - 128, libc::SIGTERM | libc::SIGKILL))
}

/// Whether the command was told to end without our knowing, or its reader has gone.
fn was_stopped(status: ExitStatus) -> bool {
    let signal = shell_status(status) - 128;
    STOPS.contains(&signal) || signal == libc::SIGPIPE
}
