//! One run of a supervisor: its attempts, from the first size to the last.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::{env, io};

use gpu_core::classify::{Diagnosis, Verdict};
use gpu_core::{Error, ErrorKind, Result};
use gpu_limits::Brink;

use super::attempt::{Attempt, Ending};
use super::history::{History, Precedent};
use super::host::HostWatch;
use super::judge::{Judgement, batch_makes_no_difference, judge};
use super::notice::Event;
use super::signals::Signals;
use super::stdin::Stdin;
use super::template::{BATCH, Size};
use super::{Finished, Supervisor, rank};

/// Tells the command which attempt it is, counting from 1.
const ATTEMPT_VARIABLE: &str = "HEADROOM_ATTEMPT";

pub(super) struct Job<'a> {
    settings: &'a Supervisor,
    full: Size,
    tell: &'a mut dyn FnMut(Event<'_>),
    /// What shows that this is one rank of several.
    rank: Option<String>,
    signals: Signals,
    stdin: Stdin,
    brink: Option<Brink>,
    history: Option<History>,
    has_warned_of_history: bool,
    failures: Vec<Verdict>,
}

impl<'a> Job<'a> {
    pub(super) fn new(
        settings: &'a Supervisor,
        full: Size,
        tell: &'a mut dyn FnMut(Event<'_>),
    ) -> Result<Self> {
        let rank = rank::evidence().filter(|_| !settings.alone);
        let may_rerun = rank.is_none() && settings.mentions(BATCH);
        let brink = settings.limits.brink().filter(|_| may_rerun);
        // Ranks on different machines could remember different sizes.
        let history = settings.memory.as_ref().filter(|_| may_rerun).map(|(file, device)| {
            let folder = env::current_dir().unwrap_or_default().into_os_string();
            let words = [&folder].into_iter().chain(&settings.command);
            let words = Vec::from_iter(words.map(|word| word.as_encoded_bytes()));
            History::open(file, device, &words, brink.as_ref().is_some_and(Brink::kills_all))
        });
        Ok(Self {
            settings,
            full,
            tell,
            rank,
            signals: Signals::catch().map_err(cannot_supervise)?,
            stdin: Stdin::mark(),
            brink,
            history,
            has_warned_of_history: false,
            failures: Vec::new(),
        })
    }

    pub(super) fn run(mut self) -> Result<Finished> {
        let mut size = self.first_size();
        self.reach(Some(size));
        loop {
            let attempts = self.failures.len() as u32 + 1;
            let ending = self.attempt(size, attempts)?;
            let typed = self.signals.stop.is_some_and(|signal| signal.typed);
            let interrupted = typed && ending.status.signal() == Some(libc::SIGINT);
            let finished = Finished { status: ending.status, size, attempts, interrupted };
            if let Some(error) = ending.lost_output {
                let message = "cannot pass on the command's output";
                return Err(Error::new(ErrorKind::Other, message).with_source(error));
            }
            if ending.status.success() {
                self.succeed(size);
            }
            match self.size_after(&ending, &finished) {
                Some(next) => size = next,
                None => return Ok(finished),
            }
        }
    }

    fn first_size(&mut self) -> Size {
        let Supervisor { fresh, min_batch, effective_batch, .. } = *self.settings;
        let is_requeued = env::var("SLURM_RESTART_COUNT").is_ok_and(|count| count != "0");
        let precedent = self.history.as_mut().and_then(|it| it.precedent(fresh, is_requeued));
        let Some(precedent) = precedent else { return self.full };
        let at_most =
            |batch: u32| Size::largest(min_batch, batch.min(self.full.batch), effective_batch);
        let size = match precedent {
            Precedent::Worked(batch) | Precedent::Reached(batch) => at_most(batch),
            Precedent::Died(batch) => at_most(batch).map(|it| it.smaller(min_batch).unwrap_or(it)),
        };
        let size = size.unwrap_or(self.full);
        if size != self.full {
            (self.tell)(Event::Remembered(size, precedent));
        }
        size
    }

    fn attempt(&mut self, size: Size, number: u32) -> Result<Ending> {
        let mut words = self.settings.command.iter().map(|word| size.fill(word));
        let program = words.next().unwrap_or_default();
        let mut command = Command::new(&program);
        command.args(words).env(ATTEMPT_VARIABLE, number.to_string());
        // With no smaller size to go on with, the command may as well have the last bytes.
        let brink = self.brink.as_ref().filter(|_| size.smaller(self.settings.min_batch).is_some());
        let host = HostWatch::new(&self.settings.limits, brink);
        let risk = |batch| self.history.iter().for_each(|history| history.risk(batch));
        risk(Some(size.batch));
        let attempt = Attempt::start(command, &mut self.signals).map_err(|error| {
            Error::new(ErrorKind::Unavailable, format!("cannot run {program:?}")).with_source(error)
        })?;
        let scanner = self.settings.classifier.scanner();
        // A scheduler that has asked the job to end kills it a little later, whatever its size.
        attempt.finish(&mut self.signals, scanner, host, || risk(None)).map_err(cannot_supervise)
    }

    /// The size of the next attempt, if there is to be one.
    fn size_after(&mut self, ending: &Ending, finished: &Finished) -> Option<Size> {
        let Finished { size, attempts, .. } = *finished;
        let verdict = match judge(ending, self.settings.retry_killed) {
            _ if self.signals.stop.is_some() => return None,
            Judgement::Final => return None,
            Judgement::UnexplainedKill => {
                (self.tell)(Event::UnexplainedKill);
                return None;
            }
            Judgement::TooBig(verdict) => *verdict,
        };
        (self.tell)(Event::Failed { attempt: attempts, size, verdict: &verdict });
        if verdict.diagnosis == Some(Diagnosis::HeldByOthers) {
            self.history.iter_mut().for_each(History::blame_neighbour);
        }
        self.failures.push(verdict);
        let next = self.smaller_size(size);
        self.reach(next);
        self.signals.take();
        let next = next.filter(|_| self.signals.stop.is_none())?;
        let is_rewound = self.stdin.rewind();
        (self.tell)(if is_rewound { Event::Rerunning(next) } else { Event::StdinIsSpent });
        is_rewound.then_some(next)
    }

    /// A size that may work where `size` has failed. If there is none, it says why.
    fn smaller_size(&mut self, size: Size) -> Option<Size> {
        let (first, last) = (self.failures.first()?, self.failures.last()?);
        let refusal = match (&self.rank, size.smaller(self.settings.min_batch)) {
            _ if !last.smaller_batch_can_help() => Event::Hopeless(last),
            (Some(evidence), _) => Event::OneRank(evidence),
            _ if !self.settings.mentions(BATCH) => return None,
            (None, None) => Event::Smallest { size, first },
            _ if batch_makes_no_difference(&self.failures) => Event::NoDifference { size, last },
            (None, next) => return next,
        };
        (self.tell)(refusal);
        None
    }

    fn reach(&mut self, size: Option<Size>) {
        let batch = size.filter(|&size| size != self.full).map(|size| size.batch);
        self.record(|history| history.reach(batch));
    }

    fn succeed(&mut self, size: Size) {
        let is_reduced = size != self.full;
        if is_reduced {
            (self.tell)(Event::Succeeded { asked: self.settings.batch, size });
        }
        self.record(|history| history.succeed(size.batch, is_reduced));
    }

    fn record(&mut self, change: impl FnOnce(&mut History)) {
        let Some(history) = &mut self.history else { return };
        change(history);
        if let Some((file, error)) = history.take_error().filter(|_| !self.has_warned_of_history) {
            self.has_warned_of_history = true;
            (self.tell)(Event::FileUnusable(file, error));
        }
    }
}

fn cannot_supervise(error: io::Error) -> Error {
    Error::new(ErrorKind::Other, "cannot supervise the command").with_source(error)
}
