//! One run of the command: its output and signals passed through, until nothing of it is left.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use gpu_classify::Scanner;

use super::host::{HostEvents, HostWatch};
use super::keeper::Keeper;
use super::signals::Signals;
use super::srun::{Reports, Step};
use crate::process::{BACKLOG_BYTES, Relay, wait};

/// How long a job that was told to end waits for a reader that has stopped reading.
const PATIENCE_WHEN_STOPPING: Duration = Duration::from_secs(1);
/// What a pipe holds by default.
const PIPE_BYTES: usize = 64 << 10;

pub(super) struct Attempt {
    keeper: Keeper,
    /// `None` if it shares the relay of stderr.
    stdout: Option<Output>,
    stderr: Output,
    /// Whether the command is in our process group, where the terminal's signals reach it.
    shares_terminal: bool,
}

/// All that is known of an attempt once it is over.
pub(super) struct Ending {
    pub(super) status: ExitStatus,
    pub(super) scanner: Scanner,
    pub(super) step: Step,
    pub(super) host: HostEvents,
    /// Why some of its output was lost, unless that is because the reader left.
    pub(super) lost_output: Option<io::Error>,
}

impl Attempt {
    pub(super) fn start(mut command: Command, signals: &mut Signals) -> io::Result<Self> {
        let (stdout, stderr) = (io::stdout(), io::stderr());
        let (errors, errors_input) = Relay::to(stderr.as_fd())?;
        let identity = |file| rustix::fs::fstat(file).map(|stat| (stat.st_dev, stat.st_ino));
        // Two outputs that go to one place stay in order only if they share a pipe.
        let stdout = if identity(stdout.as_fd())? == identity(stderr.as_fd())? {
            command.stdout(errors_input.try_clone()?);
            None
        } else {
            let (relay, input) = Relay::to(stdout.as_fd())?;
            command.stdout(input);
            Some(Output::new(relay, None))
        };
        let stderr = Output::new(errors, Some(Reports::default()));
        command.stderr(errors_input);
        // With a terminal the command must stay in our group, to read from it and to stop on
        // Ctrl-Z. Without one it leaves, or a signal to the group would reach it twice.
        let shares_terminal = File::open("/dev/tty").is_ok();
        // These came before there was a command for the terminal to signal. Taken after the start,
        // they could include a Ctrl-C that the command has already had.
        let early = signals.take();
        let keeper = Keeper::spawn(command, !shares_terminal)?;
        early.iter().for_each(|signal| keeper.signal(signal.number));
        Ok(Self { keeper, stdout, stderr, shares_terminal })
    }

    /// Calls `on_stop` once the job has been told to end, however long the command then takes.
    pub(super) fn finish(
        mut self,
        signals: &mut Signals,
        mut scanner: Scanner,
        mut host: HostWatch<'_>,
        on_stop: impl FnOnce(),
    ) -> io::Result<Ending> {
        let mut on_stop = Some(on_stop);
        while !wait([self.keeper.interest()], Some(Duration::ZERO))? {
            let outputs = self.outputs().filter_map(|output| output.relay.interest());
            wait(outputs.chain([signals.interest(), self.keeper.interest()]), Some(host.pause()))?;
            if host.look(self.keeper.command) {
                self.keeper.kill_all();
            }
            self.pass_signals(signals);
            if let Some(on_stop) = on_stop.take_if(|_| signals.stop.is_some()) {
                on_stop();
            }
            // What was printed before an error must be read before it, or would pass for progress.
            let has_errors = wait(self.stderr.relay.interest(), Some(Duration::ZERO))?;
            if let Some(stdout) = &mut self.stdout {
                stdout.catch_up(&mut scanner);
            }
            if has_errors {
                self.stderr.advance(&mut scanner);
            }
        }
        let (status, host) = (self.keeper.status()?, host.finish());
        for output in self.stdout.iter_mut().chain([&mut self.stderr]) {
            output.drain(signals, &mut scanner)?;
        }
        signals.take();
        let step = self.stderr.reports.map(|reports| reports.step).unwrap_or_default();
        let lost_output = self.stdout.and_then(|output| output.error).or(self.stderr.error);
        Ok(Ending { status, scanner, step, host, lost_output })
    }

    fn outputs(&self) -> impl Iterator<Item = &Output> {
        self.stdout.iter().chain([&self.stderr])
    }

    fn pass_signals(&self, signals: &mut Signals) {
        for signal in signals.take() {
            if signal.number == libc::SIGWINCH {
                self.outputs().for_each(|output| output.relay.copy_window_size());
            }
            if signal.from_above {
                self.keeper.signal_once(signal.number);
            } else if !(signal.typed && self.shares_terminal) {
                self.keeper.signal(signal.number);
            }
        }
    }
}

/// One of the command's outputs.
struct Output {
    relay: Relay,
    /// Only stderr has them.
    reports: Option<Reports>,
    error: Option<io::Error>,
}

impl Output {
    fn new(relay: Relay, reports: Option<Reports>) -> Self {
        Self { relay, reports, error: None }
    }

    /// Returns the number of bytes that it read.
    fn advance(&mut self, scanner: &mut Scanner) -> usize {
        let mut count = 0;
        let step = self.relay.advance(|bytes| {
            count = bytes.len();
            match &mut self.reports {
                Some(reports) => {
                    reports.feed(bytes);
                    scanner.feed(bytes);
                }
                None => scanner.feed_stdout(bytes),
            }
        });
        if let Err(error) = step {
            self.error = Some(error).filter(|error| error.kind() != io::ErrorKind::BrokenPipe);
            self.relay.close();
        }
        count
    }

    /// Reads what has been written so far. A terminal gives that in small pieces.
    fn catch_up(&mut self, scanner: &mut Scanner) {
        let mut read = 0;
        while let count @ 1.. = self.advance(scanner) {
            read += count;
            if read >= PIPE_BYTES {
                return;
            }
        }
    }

    /// Passes on the last output. It does not wait for the end of the pipe, which a daemon that
    /// the command has started may hold open for ever.
    fn drain(&mut self, signals: &mut Signals, scanner: &mut Scanner) -> io::Result<()> {
        let mut read = 0;
        loop {
            if self.relay.is_backed_up() {
                signals.take();
                let limit = signals.stop.map(|_| PATIENCE_WHEN_STOPPING);
                let interests = self.relay.interest().into_iter().chain([signals.interest()]);
                if !wait(interests, limit)? && limit.is_some() {
                    return Ok(());
                }
                self.advance(scanner);
            } else if read >= BACKLOG_BYTES {
                return Ok(());
            } else {
                match self.advance(scanner) {
                    0 => return Ok(()),
                    count => read += count,
                }
            }
        }
    }
}
