//! One run of the command: its output and signals passed through, until nothing of it is left.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use gpu_classify::Scanner;

use super::keeper::Keeper;
use super::signals::Signals;
use crate::process::{BACKLOG_BYTES, Relay, wait};

/// How long a job that was told to end waits for a reader that has stopped reading.
const PATIENCE_WHEN_STOPPING: Duration = Duration::from_secs(1);

/// One of the command's outputs, and how the scanner is fed with it.
type Output = (Relay, fn(&mut Scanner, &[u8]));

pub(super) struct Attempt {
    keeper: Keeper,
    outputs: Vec<Output>,
    /// Whether the command is in our process group, where the terminal's signals reach it.
    shares_terminal: bool,
}

impl Attempt {
    pub(super) fn start(mut command: Command, signals: &mut Signals) -> io::Result<Self> {
        let (stdout, stderr) = (io::stdout(), io::stderr());
        let (errors, errors_input) = Relay::to(stderr.as_fd())?;
        let mut outputs: Vec<Output> = vec![(errors, Scanner::feed)];
        let identity = |file| rustix::fs::fstat(file).map(|stat| (stat.st_dev, stat.st_ino));
        // Two outputs that go to one place stay in order only if they share a pipe.
        if identity(stdout.as_fd())? == identity(stderr.as_fd())? {
            command.stdout(errors_input.try_clone()?);
        } else {
            let (relay, input) = Relay::to(stdout.as_fd())?;
            outputs.insert(0, (relay, Scanner::feed_stdout));
            command.stdout(input);
        }
        command.stderr(errors_input);
        // With a terminal the command must stay in our group, to read from it and to stop on
        // Ctrl-Z. Without one it leaves, or a signal to the group would reach it twice.
        let shares_terminal = File::open("/dev/tty").is_ok();
        // These came before there was a command for the terminal to signal. Taken after the start,
        // they could include a Ctrl-C that the command has already had.
        let early = signals.take();
        let keeper = Keeper::spawn(command, !shares_terminal)?;
        early.iter().for_each(|signal| keeper.signal(signal.number));
        Ok(Self { keeper, outputs, shares_terminal })
    }

    pub(super) fn finish(
        mut self,
        signals: &mut Signals,
        scanner: &mut Scanner,
    ) -> io::Result<ExitStatus> {
        while !wait([self.keeper.interest()], Some(Duration::ZERO))? {
            let outputs = self.outputs.iter().filter_map(|(relay, _)| relay.interest());
            wait(outputs.chain([signals.interest(), self.keeper.interest()]), None)?;
            self.pass_signals(signals);
            for output in &mut self.outputs {
                advance(output, scanner);
            }
        }
        let status = self.keeper.status()?;
        self.outputs.iter_mut().try_for_each(|output| drain(output, signals, scanner))?;
        signals.take();
        Ok(status)
    }

    fn pass_signals(&self, signals: &mut Signals) {
        for signal in signals.take() {
            if signal.number == libc::SIGWINCH {
                self.outputs.iter().for_each(|(relay, _)| relay.copy_window_size());
            }
            if !(signal.typed && self.shares_terminal) {
                self.keeper.signal(signal.number);
            }
        }
    }
}

/// Returns the number of bytes that it read.
fn advance((relay, feed): &mut Output, scanner: &mut Scanner) -> usize {
    let mut count = 0;
    let step = relay.advance(|bytes| {
        count = bytes.len();
        feed(scanner, bytes);
    });
    if let Err(error) = step {
        if error.kind() != io::ErrorKind::BrokenPipe {
            tracing::warn!(%error, "could not pass on the command's output");
        }
        relay.close();
    }
    count
}

/// Passes on the last output. It does not wait for the end of the pipe, which a daemon that the
/// command has started may hold open for ever.
fn drain(output: &mut Output, signals: &mut Signals, scanner: &mut Scanner) -> io::Result<()> {
    let mut read = 0;
    loop {
        if output.0.is_backed_up() {
            signals.take();
            let limit = signals.stop.map(|_| PATIENCE_WHEN_STOPPING);
            let interests = output.0.interest().into_iter().chain([signals.interest()]);
            if !wait(interests, limit)? && limit.is_some() {
                return Ok(());
            }
            advance(output, scanner);
        } else if read >= BACKLOG_BYTES {
            return Ok(());
        } else {
            match advance(output, scanner) {
                0 => return Ok(()),
                count => read += count,
            }
        }
    }
}
