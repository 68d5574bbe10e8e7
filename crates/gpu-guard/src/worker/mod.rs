//! A long-lived child process that answers requests, and is replaced when it dies.
//!
//! Requests and replies are plain bytes, so the child can be written in any language that can
//! call [`Parent`]. [`Isolated`](crate::Isolated) is the typed runner for a Rust step. A
//! worker only calls and reports. What follows from a death is its job's and its sizer's to say.

mod child;
mod error;
pub(crate) mod wire;

use std::collections::VecDeque;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use gpu_classify::{Classifier, Scanner};
use gpu_core::classify::{Class, Verdict};
use gpu_core::policy::{BatchShape, Death, Headroom, Outcome};
use gpu_limits::Limits;

use crate::process::{OomKills, keep_tail, oom_kill_verdict, was_killed};
use child::{Child, Silence};
use error::Details;
pub use error::{Fate, WorkerError};
use wire::{Complaint, FAILURE, READY, REPLY};
pub use wire::{Parent, Readings};

/// How much of a dead worker's stderr its error quotes.
const QUOTED_BYTES: usize = 2048;
/// With no time limit set, a call hangs if it takes this long, and ten times what was expected.
const LEAST_TIME_LIMIT: Duration = Duration::from_secs(600);
const TIMES_EXPECTED: f64 = 10.0;

/// The parent's handle on a worker. The process starts with the first call, and ends when this
/// is dropped or the parent dies.
///
/// Its stdout is the parent's. Its stderr is passed on during calls, and read for causes.
pub struct Worker {
    command: Box<dyn FnMut() -> Command + Send>,
    classifier: Classifier,
    time_limit: Option<Duration>,
    start_limit: Duration,
    pub(crate) max_restarts: u32,
    child: Option<Child>,
    oom_kills: Option<OomKills>,
    limits: Limits,
    outcome: Outcome,
    /// The worker's latest reading, and the host's free memory when that arrived.
    room: Option<(Headroom, u64)>,
    seconds_a_token: f64,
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
            time_limit: None,
            start_limit: Duration::from_secs(600),
            max_restarts: 5,
            child: None,
            oom_kills: None,
            limits: Limits::find(),
            outcome: Outcome::default(),
            room: None,
            seconds_a_token: 0.0,
        }
    }

    /// How long one call may take. `Duration::MAX` is no limit. By default it is ten minutes, or
    /// ten times what the last call leads one to expect, whichever is longer.
    #[must_use]
    pub fn time_limit(self, time_limit: Duration) -> Self {
        Self { time_limit: Some(time_limit), ..self }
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

    /// Ends the process. The next call starts another.
    pub fn end(&mut self) {
        self.child = None;
    }

    /// What was measured of the last call, and whether the process survived it.
    pub fn outcome(&self) -> Outcome {
        self.outcome
    }

    /// The room that the worker last reported, less what others have taken of the host since.
    pub fn room(&self) -> Option<Headroom> {
        let (room, free_then) = self.room?;
        let taken = free_then.saturating_sub(self.host_free());
        Some(room.with_fatal(room.fatal.map(|fatal| fatal.saturating_sub(taken))))
    }

    /// Sends the `request` for a batch of this `shape` and waits for the reply, first starting the
    /// process if there is none.
    ///
    /// `keep_waiting` is asked every 50 ms or so. Ctrl-C does not reach the worker, so this is
    /// where a program that catches it gives up.
    pub fn call(
        &mut self,
        request: &[u8],
        shape: BatchShape,
        mut keep_waiting: impl FnMut() -> bool,
    ) -> Result<Vec<u8>, WorkerError> {
        self.outcome = Outcome::default();
        if self.child.is_none() {
            self.oom_kills = Some(OomKills::watch(Path::new("/proc/self")));
            self.exchange(None, self.start_limit, &mut keep_waiting).inspect_err(|_| {
                (self.child, self.outcome.death) = (None, Some(Death::WhileStarting));
            })?;
        }
        let tokens = shape.padded().max(1) as f64;
        let expected = Duration::try_from_secs_f64(TIMES_EXPECTED * self.seconds_a_token * tokens);
        let scaled = expected.unwrap_or(Duration::MAX).max(LEAST_TIME_LIMIT);
        let reply =
            self.exchange(Some(request), self.time_limit.unwrap_or(scaled), &mut keep_waiting);
        let rate = self.outcome.elapsed.as_secs_f64() / tokens;
        match &reply {
            Ok(_) => self.seconds_a_token = rate,
            Err(error) => {
                self.outcome.death = self.was_lost_to(error).then_some(Death::WhileRunning);
                if matches!(error.fate(), Fate::TimedOut(_)) && self.seconds_a_token == 0.0 {
                    // With nothing measured yet, the call may only have been slow.
                    self.seconds_a_token = rate;
                }
            }
        }
        reply
    }

    /// Whether a new process may fare better. Not so if this one exited for a bug, as by a panic.
    fn was_lost_to(&self, error: &WorkerError) -> bool {
        let class = error.verdict().class;
        match error.fate() {
            Fate::Cancelled | Fate::Unusable => false,
            _ if self.child.is_some() || class == Class::Unsupported => false,
            Fate::Died(status) => status.signal().is_some() || class != Class::Other,
            _ => true,
        }
    }

    fn host_free(&self) -> u64 {
        self.limits.fatal().map_or(0, |room| room.free)
    }

    /// With no request, starts the process and waits until it is ready.
    fn exchange(
        &mut self,
        request: Option<&[u8]>,
        limit: Duration,
        keep_waiting: &mut dyn FnMut() -> bool,
    ) -> Result<Vec<u8>, WorkerError> {
        let while_starting = request.is_none();
        let expected = if while_starting { READY } else { REPLY };
        let mut child = match self.child.take() {
            Some(child) => child,
            None => Child::spawn((self.command)()).map_err(|error| unusable(error, true))?,
        };
        let (mut heard, start) = (Heard::default(), Instant::now());
        let watch = &mut |bytes: &[u8]| heard.add(&self.classifier, bytes);
        let answer = child.exchange(request, limit, keep_waiting, watch);
        if !while_starting {
            self.outcome.elapsed = start.elapsed();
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
        let kind = frame.pop();
        if let Some(readings) = Readings::split_from(&mut frame) {
            self.outcome = readings.add_to(self.outcome);
            self.room = readings.room().map(|room| (room, self.host_free())).or(self.room);
        }
        let outcome = match kind {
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
        let verdict = complaint.verdict().unwrap_or_else(|| {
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
