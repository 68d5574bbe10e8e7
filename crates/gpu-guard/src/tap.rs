//! Shows a process what its own native code has written to stderr, without hiding any of it.
//!
//! Some libraries print the cause of a failure and return an error that says nothing. A thread
//! cannot relay that text: after an abort it would die with the last message unwritten. So stderr
//! goes through a second process, which outlives this one.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::net::SendFlags;

use crate::process::{Relay, keep_tail, wait};
use crate::worker::wire::{read_frame, write_frame};

/// How much of the latest output is kept.
const KEPT_BYTES: usize = 256 << 10;
/// How long the real stderr may hold up an answer.
const PATIENCE: Duration = Duration::from_secs(1);

/// While this lives, the process's stderr is a pipe to a relay process.
///
/// Taps that overlap must be dropped in the reverse order of their making.
#[derive(Debug)]
pub struct StderrTap {
    original: OwnedFd,
    pipe: io::PipeWriter,
    line: UnixStream,
    is_paused: bool,
}

impl StderrTap {
    /// Starts `relay`, a program that calls [`serve`], and sends stderr through it.
    pub fn start(mut relay: Command) -> io::Result<Self> {
        let original = io::stderr().as_fd().try_clone_to_owned()?;
        let ((source, pipe), (line, far_end)) = (io::pipe()?, UnixStream::pair()?);
        // In a group of its own, it is still there for the traceback after Ctrl-C.
        relay.stdin(source).stdout(OwnedFd::from(far_end)).stderr(original.try_clone()?);
        let mut process = relay.process_group(0).spawn()?;
        std::thread::Builder::new().name("headroom-tap".into()).spawn(move || process.wait())?;
        rustix::stdio::dup2_stderr(&pipe)?;
        Ok(Self { original, pipe, line, is_paused: false })
    }

    /// The real stderr, for output such as a progress bar that needs a terminal.
    pub fn original(&self) -> impl AsFd {
        &self.original
    }

    /// The last 256 KiB of what was written since the previous call. If nothing was, this takes
    /// two system calls and does not wait for the relay.
    pub fn take(&mut self) -> io::Result<Vec<u8>> {
        // The relay sends a byte before it first reads, so in this order no output is missed.
        if rustix::io::ioctl_fionread(&self.pipe)? == 0 && !is_readable(&self.line)? {
            return Ok(Vec::new());
        }
        rustix::net::send(&self.line, &[0], SendFlags::NOSIGNAL)?;
        self.line.read_exact(&mut [0])?;
        read_frame(&self.line)
    }

    /// Gives the process its real stderr back, and keeps the relay for [`resume`](Self::resume).
    pub fn pause(&mut self) -> io::Result<()> {
        if !std::mem::replace(&mut self.is_paused, true) {
            // Waits for the relay to catch up, so that later output cannot overtake it.
            let caught_up = self.take();
            rustix::stdio::dup2_stderr(&self.original)?;
            caught_up?;
        }
        Ok(())
    }

    /// Sends stderr through the relay again, and tells whether it did. It does not if stderr has
    /// been redirected meanwhile, since the relay still writes to the old one.
    pub fn resume(&mut self) -> io::Result<bool> {
        let (now, then) = (rustix::fs::fstat(io::stderr())?, rustix::fs::fstat(&self.original)?);
        if (now.st_dev, now.st_ino) == (then.st_dev, then.st_ino) {
            rustix::stdio::dup2_stderr(&self.pipe)?;
            self.is_paused = false;
        }
        Ok(!self.is_paused)
    }
}

impl Drop for StderrTap {
    fn drop(&mut self) {
        let _ = self.pause();
    }
}

/// The relay process's whole life. It returns once nothing can write to the pipe any more.
pub fn serve() -> io::Result<()> {
    let mut relay = Relay::new(io::stdin().as_fd().try_clone_to_owned()?, io::stderr().as_fd())?;
    let mut line = Some(UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?));
    let (mut kept, mut has_told) = (VecDeque::new(), false);
    while let Some(output) = relay.interest() {
        wait(line.iter().map(|line| PollFd::new(line, PollFlags::IN)).chain([output]), None)?;
        // The tapped process may have died. What it wrote is still passed on.
        line = line.filter(|mut line| {
            std::mem::replace(&mut has_told, true) || line.write_all(&[0]).is_ok()
        });
        let watch = |bytes: &[u8]| keep_tail(&mut kept, bytes, KEPT_BYTES);
        if line.as_ref().map(is_readable).transpose()? == Some(true) {
            relay.catch_up(PATIENCE, watch);
            line = line.filter(|mut line| {
                line.read_exact(&mut [0]).is_ok()
                    && write_frame(line, &[kept.make_contiguous()]).is_ok()
            });
            (kept, has_told) = Default::default();
        } else {
            let _ = relay.advance(watch);
        }
    }
    Ok(())
}

fn is_readable(line: &UnixStream) -> io::Result<bool> {
    wait([PollFd::new(line, PollFlags::IN)], Some(Duration::ZERO))
}
