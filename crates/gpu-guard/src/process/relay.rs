//! Passes a child's output on, a step at a time, without ever blocking its caller for long.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::pty::OpenptFlags;
use rustix::termios::{self, OptionalActions, OutputModes};

const BUFFER_BYTES: usize = 64 << 10;

/// Copies from a pipe or pseudo-terminal to one of our own outputs, through a fixed buffer.
pub(crate) struct Relay {
    /// `None` once every writer has closed it, or we have.
    source: Option<OwnedFd>,
    sink: OwnedFd,
    /// The most that `sink` takes without blocking once it has polled as writable.
    burst: usize,
    buffer: Box<[u8]>,
    unwritten: Range<usize>,
}

impl Relay {
    /// A relay to `sink`, and the end that the child writes to: a terminal if `sink` is one, so
    /// that progress bars and colours stay on.
    pub(crate) fn to(sink: BorrowedFd<'_>) -> io::Result<(Self, OwnedFd)> {
        let (source, input) = Self::ends_like(sink)?;
        let relay = Self::new(source, sink)?;
        relay.copy_window_size();
        Ok((relay, input))
    }

    /// The reading and the writing end of a terminal if `sink` is one, and otherwise of a pipe.
    pub(crate) fn ends_like(sink: BorrowedFd<'_>) -> io::Result<(OwnedFd, OwnedFd)> {
        let pipe = |_| io::pipe().map(|(reader, writer)| (reader.into(), writer.into()));
        terminal_like(sink).or_else(pipe)
    }

    pub(crate) fn new(source: OwnedFd, sink: BorrowedFd<'_>) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&source, true)?;
        let is_file =
            rustix::fs::FileType::from_raw_mode(rustix::fs::fstat(sink)?.st_mode).is_file();
        Ok(Self {
            source: Some(source),
            sink: sink.try_clone_to_owned()?,
            burst: if is_file { BUFFER_BYTES } else { libc::PIPE_BUF },
            buffer: vec![0; BUFFER_BYTES].into(),
            unwritten: 0..0,
        })
    }

    /// Gives the child's terminal the size of ours. Does nothing for a pipe.
    pub(crate) fn copy_window_size(&self) {
        if let (Some(source), Ok(size)) = (&self.source, termios::tcgetwinsize(&self.sink)) {
            let _ = termios::tcsetwinsize(source, size);
        }
    }

    /// What must happen before [`advance`](Self::advance) can do more. `None` at the end.
    pub(crate) fn interest(&self) -> Option<PollFd<'_>> {
        if self.unwritten.is_empty() {
            self.source.as_ref().map(|source| PollFd::new(source, PollFlags::IN))
        } else {
            Some(PollFd::new(&self.sink, PollFlags::OUT))
        }
    }

    /// Moves at most one buffer along, shows `watch` each byte once, and tells whether the source
    /// may hold more. An error is the sink's, and the bytes that it refused are dropped.
    pub(crate) fn advance(&mut self, watch: impl FnOnce(&[u8])) -> io::Result<bool> {
        if self.unwritten.is_empty() {
            let Some(source) = &self.source else { return Ok(false) };
            match rustix::io::read(source, &mut self.buffer[..]) {
                Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
                // A pseudo-terminal ends with an error where a pipe ends with nothing.
                Ok(0) | Err(_) => self.close(),
                Ok(count) => {
                    watch(&self.buffer[..count]);
                    self.unwritten = 0..count;
                }
            }
        }
        self.flush().inspect_err(|_| self.unwritten = 0..0)?;
        Ok(self.source.is_some())
    }

    /// Passes on what has been written so far, though a writer may live on and write for ever.
    /// Gives up on a sink that takes nothing for `patience`; a broken one is skipped.
    pub(crate) fn catch_up(&mut self, patience: Duration, mut watch: impl FnMut(&[u8])) {
        let mut allowance = BACKLOG_BYTES;
        while allowance > 0 {
            let step = self.advance(|bytes| {
                allowance = allowance.saturating_sub(bytes.len());
                watch(bytes);
            });
            let stalled = || !matches!(wait(self.interest(), Some(patience)), Ok(true));
            if matches!(step, Ok(false)) || (self.is_backed_up() && stalled()) {
                break;
            }
        }
    }

    /// Whether bytes are waiting for the sink.
    pub(crate) fn is_backed_up(&self) -> bool {
        !self.unwritten.is_empty()
    }

    /// Stops reading, so that the child's next write fails as it does on any closed pipe.
    pub(crate) fn close(&mut self) {
        self.source = None;
    }

    fn flush(&mut self) -> io::Result<()> {
        while self.is_backed_up() && wait(self.interest(), Some(Duration::ZERO))? {
            let bytes = &self.buffer[self.unwritten.clone()];
            match rustix::io::write(&self.sink, &bytes[..bytes.len().min(self.burst)]) {
                Ok(count) => self.unwritten.start += count,
                Err(Errno::AGAIN | Errno::INTR) => break,
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }
}

/// The most that a pipe can hold, unless root has raised the limit.
pub(crate) const BACKLOG_BYTES: usize = 1 << 20;

/// Sleeps until one of `interests` is ready, and tells whether one is. A signal ends it early.
pub(crate) fn wait<'a>(
    interests: impl IntoIterator<Item = PollFd<'a>>,
    limit: Option<Duration>,
) -> io::Result<bool> {
    let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
    match rustix::event::poll(&mut Vec::from_iter(interests), limit.as_ref()) {
        Ok(ready) => Ok(ready > 0),
        Err(Errno::INTR) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}

/// Both ends of a new pseudo-terminal, ours first, with the settings of `real`.
fn terminal_like(real: BorrowedFd<'_>) -> io::Result<(OwnedFd, OwnedFd)> {
    let mut settings = termios::tcgetattr(real)?;
    // The real terminal translates line ends, and once is enough.
    settings.output_modes.remove(OutputModes::OPOST);
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&ours)?;
    let name = rustix::pty::ptsname(&ours, Vec::new())?;
    let theirs = rustix::fs::open(name, flags.into(), rustix::fs::Mode::empty())?;
    termios::tcsetattr(theirs.as_fd(), OptionalActions::Now, &settings)?;
    Ok((ours, theirs))
}
