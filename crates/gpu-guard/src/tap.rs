//! Shows a process what its own native code has written to stderr, without hiding any of it.
//!
//! Some libraries print the cause of a failure and return an error that says nothing. A thread
//! cannot relay that text: after an abort it would die with the last message unwritten. So stderr
//! goes through a second process, which outlives this one.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::io::ioctl_fionread;
use rustix::net::SendFlags;
use rustix::termios;

use crate::process::{Relay, keep_tail, wait};
use crate::worker::wire::{read_frame, write_frame};

/// How much of the latest output is kept.
const KEPT_BYTES: usize = 256 << 10;
/// The default stack would count against the program's limit on memory.
const STACK_BYTES: usize = 256 << 10;
/// How long the real stderr may hold up an answer.
const PATIENCE: Duration = Duration::from_secs(1);

/// While this lives, the process's stderr goes through a relay process. A terminal stays one.
///
/// Taps that overlap must be dropped in the reverse order of their making.
#[derive(Debug)]
pub struct StderrTap {
    original: OwnedFd,
    pipe: OwnedFd,
    is_terminal: bool,
    line: UnixStream,
    relay: Option<Child>,
    is_paused: bool,
}

impl StderrTap {
    /// Starts `relay`, a program that calls [`serve`], and sends stderr through it.
    pub fn start(mut relay: Command) -> io::Result<Self> {
        let original = io::stderr().as_fd().try_clone_to_owned()?;
        let ((source, pipe), (line, far_end)) =
            (Relay::ends_like(original.as_fd())?, UnixStream::pair()?);
        // In a group of its own, it is still there for the traceback after Ctrl-C.
        relay.stdin(source).stdout(OwnedFd::from(far_end)).stderr(original.try_clone()?);
        let relay = Some(with_signals_blocked(|| relay.process_group(0).spawn())?);
        let is_terminal = termios::isatty(&pipe);
        let mut tap = Self { original, pipe, is_terminal, line, relay, is_paused: true };
        tap.resume()?;
        Ok(tap)
    }

    /// The real stderr, for output such as a progress bar that needs a terminal.
    pub fn original(&self) -> impl AsFd {
        &self.original
    }

    /// The last 256 KiB of what was written since the previous call. If nothing was, this takes
    /// two system calls and does not wait for the relay.
    pub fn take(&mut self) -> io::Result<Vec<u8>> {
        // The relay sends a byte before it first reads, so in this order no output is missed.
        // A terminal does not say what it holds.
        if !self.is_terminal && ioctl_fionread(&self.pipe)? == 0 && !is_readable(&self.line)? {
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
            // If the program has redirected its stderr meanwhile, that stands.
            if is_stderr(&self.pipe)? {
                rustix::stdio::dup2_stderr(&self.original)?;
            }
            caught_up?;
        }
        Ok(())
    }

    /// Sends stderr through the relay again, and tells whether it did. It does not if stderr has
    /// been redirected meanwhile, since the relay still writes to the old one.
    pub fn resume(&mut self) -> io::Result<bool> {
        if is_stderr(&self.original)? {
            if let Ok(size) = termios::tcgetwinsize(&self.original) {
                termios::tcsetwinsize(&self.pipe, size)?;
            }
            rustix::stdio::dup2_stderr(&self.pipe)?;
            self.is_paused = false;
        }
        Ok(!self.is_paused)
    }
}

impl Drop for StderrTap {
    fn drop(&mut self) {
        let _ = self.pause();
        // It lives on for as long as any child that has inherited the pipe.
        if let Some(mut relay) = self.relay.take() {
            let reaper = thread::Builder::new().name("headroom-tap".into()).stack_size(STACK_BYTES);
            let _ = reaper.spawn(move || relay.wait());
        }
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

/// A scheduler signals every process of a job. The relay inherits this thread's mask, and so is
/// still there while the program's handler has its say. It ends when its last writer does.
fn with_signals_blocked<V>(spawn: impl FnOnce() -> V) -> V {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the first call fills the set that the second reads, and only this thread is affected.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), before.as_mut_ptr());
    }
    let spawned = spawn();
    // SAFETY: the call above has filled this set.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    spawned
}

fn is_stderr(file: &OwnedFd) -> io::Result<bool> {
    let (stderr, file) = (rustix::fs::fstat(io::stderr())?, rustix::fs::fstat(file)?);
    Ok((stderr.st_dev, stderr.st_ino) == (file.st_dev, file.st_ino))
}

fn is_readable(line: &UnixStream) -> io::Result<bool> {
    wait([PollFd::new(line, PollFlags::IN)], Some(Duration::ZERO))
}
