//! A long-lived child process that answers requests, and is replaced when it dies.
//!
//! Requests and replies are plain bytes, so the child can be written in any language that can
//! call [`Parent`]. [`Isolated`](crate::Isolated) is the typed driver for a Rust step. Another
//! driver passes each attempt of its [`Job`] to [`Worker::call`], and each error to
//! [`Worker::recover`].

mod child;
mod error;
pub(crate) mod wire;

use std::collections::VecDeque;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use gpu_batch::job::{Attempt, Fault, Job};
use gpu_batch::{JobError, Stop};
use gpu_classify::{Classifier, Scanner};
use gpu_core::classify::{Class, Verdict};
use gpu_core::policy::Outcome;

use crate::process::{OomKills, keep_tail, oom_kill_verdict, was_killed};
use child::{Child, Silence};
use error::Details;
pub use error::{Fate, WorkerError};
pub use wire::Parent;
use wire::{Complaint, FAILURE, READY, REPLY};

/// How much of a dead worker's stderr its error quotes.
const QUOTED_BYTES: usize = 2048;

/// The parent's handle on a worker. The process starts with the first call, and ends when this
/// is dropped or the parent dies.
///
/// Its stdout is the parent's. Its stderr is passed on during calls, and read for causes.
pub struct Worker {
    command: Box<dyn FnMut() -> Command + Send>,
    classifier: Classifier,
    time_limit: Duration,
    start_limit: Duration,
    max_restarts: u32,
    child: Option<Child>,
    oom_kills: Option<OomKills>,
    last_call: Duration,
    /// Since the last reply: the restarts that count, and the smallest batch that did not fit.
    restarts: u32,
    smallest_failed: Option<usize>,
}

/// What the worker has written to stderr during one exchange.
#[derive(Default)]
struct Heard {
    /// Made when it is needed, since most calls are silent.
    scanner: Option<Scanner>,
    tail: VecDeque<u8>,
}

impl Heard {
    fn add(&mut self, classifier: &Classifier, bytes: &[u8]) {
        self.scanner.get_or_insert_with(|| classifier.scanner()).feed(bytes);
        keep_tail(&mut self.tail, bytes, QUOTED_BYTES);
    }
}

impl Worker {
    /// A worker that `command` starts, as often as needed. Its stdin and stderr are replaced.
    pub fn new(command: impl FnMut() -> Command + Send + 'static) -> Self {
        Self {
            command: Box::new(command),
            classifier: Classifier::for_program(),
            time_limit: Duration::from_secs(600),
            start_limit: Duration::from_secs(600),
            max_restarts: 5,
            child: None,
            oom_kills: None,
            last_call: Duration::ZERO,
            restarts: 0,
            smallest_failed: None,
        }
    }

    /// How long one call may take. Ten minutes by default; `Duration::MAX` is no limit.
    #[must_use]
    pub fn time_limit(self, time_limit: Duration) -> Self {
        Self { time_limit, ..self }
    }

    /// How long the process may take to ask for its first request. Ten minutes by default.
    #[must_use]
    pub fn start_limit(self, start_limit: Duration) -> Self {
        Self { start_limit, ..self }
    }

    /// How many restarts in a row may bring no reply. 5 by default. One that follows lack of
    /// memory in a smaller batch than before is progress, and does not count.
    #[must_use]
    pub fn max_restarts(self, max_restarts: u32) -> Self {
        Self { max_restarts, ..self }
    }

    /// Replaces [`Classifier::for_program`].
    #[must_use]
    pub fn classifier(self, classifier: Classifier) -> Self {
        Self { classifier, ..self }
    }

    /// The id of the process, while there is one.
    pub fn id(&self) -> Option<u32> {
        self.child.as_ref().map(Child::id)
    }

    /// How long the last call took, without any start of the process.
    pub fn last_call(&self) -> Duration {
        self.last_call
    }

    /// Sends `request` and waits for the reply, first starting the process if there is none.
    ///
    /// `keep_waiting` is asked every 50 ms or so. Ctrl-C does not reach the worker, so this is
    /// where a program that catches it gives up.
    pub fn call(
        &mut self,
        request: &[u8],
        mut keep_waiting: impl FnMut() -> bool,
    ) -> Result<Vec<u8>, WorkerError> {
        self.last_call = Duration::ZERO;
        if self.child.is_none() {
            self.oom_kills = Some(OomKills::watch(Path::new("/proc/self")));
            self.exchange(None, &mut keep_waiting).inspect_err(|_| self.child = None)?;
        }
        let reply = self.exchange(Some(request), &mut keep_waiting)?;
        (self.restarts, self.smallest_failed) = (0, None);
        Ok(reply)
    }

    /// Hands a failed `attempt` back to its `job`: to run smaller, to run again as it is in a new
    /// process, or to end the job. Fails once restarts have brought no progress.
    pub fn recover<T, R, E>(
        &mut self,
        job: &mut Job<T, R, E>,
        attempt: Attempt<T>,
        error: WorkerError,
    ) -> Result<(), JobError<E>> {
        self.recover_as(job, attempt, error, Fault::outside)
    }

    /// As [`recover`](Self::recover), with the fault that `blame` makes of the error.
    pub(crate) fn recover_as<T, R, E>(
        &mut self,
        job: &mut Job<T, R, E>,
        attempt: Attempt<T>,
        mut error: WorkerError,
        blame: fn(WorkerError, Option<Verdict>) -> Fault<E>,
    ) -> Result<(), JobError<E>> {
        let size = attempt.items().len();
        let remedy = self.remedy(&error, size);
        if remedy == Remedy::Shrink && matches!(error.fate(), Fate::TimedOut(_)) {
            error.0.verdict.class = Class::TooLarge;
        }
        let is_progress = remedy == Remedy::Shrink
            && !matches!(error.fate(), Fate::TimedOut(_))
            && self.smallest_failed.replace(size).is_none_or(|before| size < before);
        let verdict = error.verdict().clone();
        let fault = blame(error, Some(verdict));
        if self.child.is_none() && !is_progress {
            self.restarts += 1;
        }
        let stop = match remedy {
            Remedy::None => Stop::Failed,
            _ if self.restarts > self.max_restarts => {
                Stop::GaveUp { reason: "restarting the worker brought no progress" }
            }
            Remedy::Shrink => {
                let _release = job.failed(attempt, fault, Outcome::new(self.last_call));
                return Ok(());
            }
            Remedy::Repeat => {
                tracing::warn!(?fault, "restarting the worker");
                job.put_back(attempt);
                // A device that is being reset, or a dead worker's memory, needs a moment.
                let repeats = self.restarts.saturating_sub(1).min(10);
                std::thread::sleep(Duration::from_millis(50) * repeats * repeats);
                return Ok(());
            }
        };
        (self.restarts, self.smallest_failed) = (0, None);
        Err(JobError::new(stop, Some(fault), job.report().clone()))
    }

    fn remedy(&self, error: &WorkerError, size: usize) -> Remedy {
        let Details { fate, verdict, while_starting, .. } = &*error.0;
        let (class, is_again) = (verdict.class, self.restarts > 0);
        let is_unexplained_kill =
            |status| class == Class::SuspectedOom && was_killed(status, verdict);
        match *fate {
            Fate::Cancelled | Fate::Unusable => Remedy::None,
            _ if class == Class::Unsupported => Remedy::None,
            _ if class == Class::DeviceLost => Remedy::Repeat,
            // One hang or unexplained kill is chance. A second may be the batch's doing.
            Fate::TimedOut(_) if is_again && size > 1 && !while_starting => Remedy::Shrink,
            Fate::TimedOut(_) => Remedy::Repeat,
            Fate::Died(status) if is_unexplained_kill(status) && !is_again => Remedy::Repeat,
            _ if class.smaller_batch_can_help() && *while_starting => Remedy::Repeat,
            _ if class.smaller_batch_can_help() => Remedy::Shrink,
            Fate::Died(status) if status.signal().is_some() => Remedy::Repeat,
            // An error or an exit of its own accord, such as a panic: a bug runs once.
            _ => Remedy::None,
        }
    }

    /// With no request, starts the process and waits until it is ready.
    fn exchange(
        &mut self,
        request: Option<&[u8]>,
        keep_waiting: &mut dyn FnMut() -> bool,
    ) -> Result<Vec<u8>, WorkerError> {
        let while_starting = request.is_none();
        let (expected, limit) =
            if while_starting { (READY, self.start_limit) } else { (REPLY, self.time_limit) };
        let mut child = match self.child.take() {
            Some(child) => child,
            None => Child::spawn((self.command)()).map_err(|error| unusable(error, true))?,
        };
        let (mut heard, start) = (Heard::default(), Instant::now());
        let watch = &mut |bytes: &[u8]| heard.add(&self.classifier, bytes);
        let answer = child.exchange(request, limit, keep_waiting, watch);
        if !while_starting {
            self.last_call = start.elapsed();
        }
        let mut frame = match answer {
            Ok(frame) => frame,
            Err(silence) => {
                let fate = match (child.end(matches!(silence, Silence::Died), watch), silence) {
                    (_, Silence::Cancelled) => Fate::Cancelled,
                    (Some(status), Silence::Died) => Fate::Died(status),
                    _ => Fate::TimedOut(limit),
                };
                return Err(self.autopsy(fate, heard, while_starting));
            }
        };
        let outcome = match frame.pop() {
            Some(kind) if kind == expected => Ok(frame),
            Some(FAILURE) => Err(self.complaint(&frame, heard, while_starting)),
            _ => return Err(unusable("it broke the protocol", while_starting)),
        };
        // Only a new process gets a new context on the device.
        let is_lost = matches!(&outcome, Err(error) if error.verdict().class == Class::DeviceLost);
        self.child = (!is_lost).then_some(child);
        outcome
    }

    fn complaint(&self, frame: &[u8], heard: Heard, while_starting: bool) -> WorkerError {
        let mut complaint: Complaint = match rmp_serde::from_slice(frame) {
            Ok(complaint) => complaint,
            Err(error) => return unusable(error, while_starting),
        };
        let verdict = complaint.definite_verdict().unwrap_or_else(|| {
            let mut scanner = heard.scanner.unwrap_or_else(|| self.classifier.scanner());
            scanner.feed(format!("\n{}\n", complaint.message).as_bytes());
            scanner.verdict(Some(ExitStatusExt::from_raw(0)))
        });
        let Complaint { message, detail, .. } = complaint;
        let fate = Fate::Complained;
        WorkerError(Box::new(Details { fate, message, detail, verdict, while_starting }))
    }

    fn autopsy(&self, fate: Fate, mut heard: Heard, while_starting: bool) -> WorkerError {
        let verdict = match fate {
            Fate::Died(status) => {
                let scanner = heard.scanner.unwrap_or_else(|| self.classifier.scanner());
                let verdict = scanner.verdict(Some(status));
                let by_kernel = self.oom_kills.as_ref().is_some_and(OomKills::happened);
                if by_kernel && was_killed(status, &verdict) { oom_kill_verdict() } else { verdict }
            }
            Fate::TimedOut(limit) => {
                Verdict::new(Class::Other, "time-limit", format!("no answer within {limit:?}"))
            }
            _ => Verdict::new(Class::Other, "cancelled", ""),
        };
        let message = String::from_utf8_lossy(heard.tail.make_contiguous()).trim().to_owned();
        WorkerError(Box::new(Details {
            fate,
            message,
            detail: Vec::new(),
            verdict,
            while_starting,
        }))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Remedy {
    /// The job picks a smaller batch.
    Shrink,
    /// The same batch runs in a new process.
    Repeat,
    None,
}

fn unusable(why: impl ToString, while_starting: bool) -> WorkerError {
    let (fate, message) = (Fate::Unusable, why.to_string());
    let verdict = Verdict::new(Class::Other, "worker-unusable", &message);
    WorkerError(Box::new(Details { fate, message, detail: Vec::new(), verdict, while_starting }))
}

impl std::fmt::Debug for Worker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Worker").field("id", &self.id()).finish_non_exhaustive()
    }
}
