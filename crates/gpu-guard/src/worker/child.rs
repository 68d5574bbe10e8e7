//! One life of a worker process.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{self, Command, ExitStatus};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::SendFlags;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};

use super::wire::Incoming;
use crate::process::{Relay, die_with, wait};

/// How often a waiting parent looks for a death that no closed socket has announced.
const TICK: Duration = Duration::from_millis(50);
/// How long a worker gets to exit once its line has closed.
const GRACE: Duration = Duration::from_secs(2);
/// How long a killed one gets. A process that is stuck in a driver may never go.
const GRACE_AFTER_KILL: Duration = Duration::from_secs(30);
/// How long our own stderr may refuse the worker's.
const STDERR_PATIENCE: Duration = Duration::from_secs(1);

/// Why no frame came.
pub(super) enum Silence {
    Died,
    TimedOut,
    Cancelled,
}

pub(super) struct Child {
    process: process::Child,
    socket: UnixStream,
    stderr: Relay,
    has_ended: bool,
    /// Keeps alive the thread that forked, whose end would kill the process.
    _parent_thread: mpsc::Sender<()>,
}

impl Child {
    pub(super) fn spawn(mut command: Command) -> io::Result<Self> {
        let (socket, far_end) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        let (stderr, stderr_input) = Relay::to(io::stderr().as_fd())?;
        command.stdin(OwnedFd::from(far_end)).stderr(stderr_input).process_group(0);
        let parent = rustix::process::getpid();
        // SAFETY: `die_with` makes only system calls, as the child of a fork must.
        unsafe { command.pre_exec(move || die_with(parent)) };
        let ((spawned, result), (_parent_thread, dropped)) = (mpsc::channel(), mpsc::channel());
        thread::Builder::new().name("headroom-worker".into()).spawn(move || {
            let _ = spawned.send(command.spawn());
            drop(command);
            let _ = dropped.recv();
        })?;
        let process = result.recv().map_err(io::Error::other)??;
        // Otherwise the kernel kills whichever is larger, and that may be the parent.
        let _ = std::fs::write(format!("/proc/{}/oom_score_adj", process.id()), "1000");
        Ok(Self { process, socket, stderr, has_ended: false, _parent_thread })
    }

    pub(super) fn id(&self) -> u32 {
        self.process.id()
    }

    /// Sends `request`, if there is one, and waits for a frame. Meanwhile it passes stderr on and
    /// shows it to `watch`, all that was written before the frame included.
    pub(super) fn exchange(
        &mut self,
        request: Option<&[u8]>,
        limit: Duration,
        keep_waiting: &mut dyn FnMut() -> bool,
        watch: &mut dyn FnMut(&[u8]),
    ) -> Result<Vec<u8>, Silence> {
        let header = request.map(|body| (body.len() as u64).to_le_bytes());
        let mut unsent = [header.as_ref().map_or(&[][..], |h| h), request.unwrap_or_default()];
        let (mut incoming, start) = (Incoming::default(), Instant::now());
        let mut next_check = TICK;
        loop {
            let is_due = start.elapsed() >= next_check;
            // Looked up before reading, so that a reply which came just before the death counts.
            let is_dead = is_due && self.is_dead();
            let sent = self.send(&mut unsent);
            match incoming.read(&self.socket) {
                Ok(frame) => {
                    self.stderr.catch_up(STDERR_PATIENCE, watch);
                    return Ok(frame);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && !is_dead => {}
                Err(_) => return Err(Silence::Died),
            }
            if start.elapsed() >= limit {
                return Err(Silence::TimedOut);
            }
            if is_due {
                keep_waiting().then_some(()).ok_or(Silence::Cancelled)?;
                next_check = start.elapsed() + TICK;
            }
            let flags = if sent { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT };
            let socket = PollFd::new(&self.socket, flags);
            let _ = wait(self.stderr.interest().into_iter().chain([socket]), Some(TICK));
            // The worker should not die because our stderr has closed.
            let _ = self.stderr.advance(&mut *watch);
        }
    }

    /// Sends what the socket takes, and tells whether there is nothing left to try.
    fn send(&self, unsent: &mut [&[u8]]) -> bool {
        for part in unsent {
            while !part.is_empty() {
                match rustix::net::send(&self.socket, part, SendFlags::NOSIGNAL) {
                    Ok(count) => *part = &part[count..],
                    Err(errno) => return !matches!(errno, Errno::AGAIN | Errno::INTR),
                }
            }
        }
        true
    }

    /// Ends the process and its group, and gives its status unless it is stuck in the kernel.
    pub(super) fn end(&mut self, gently: bool, watch: &mut dyn FnMut(&[u8])) -> Option<ExitStatus> {
        if !std::mem::replace(&mut self.has_ended, true) {
            if gently {
                let _ = self.socket.shutdown(Shutdown::Both);
                self.await_death(GRACE, watch);
            }
            // It has not been collected yet, so its id cannot have passed to another group.
            let _ = rustix::process::kill_process_group(self.pid(), Signal::KILL);
            let _ = self.process.kill();
            self.await_death(GRACE_AFTER_KILL, watch);
            self.stderr.catch_up(STDERR_PATIENCE, watch);
        }
        self.process.try_wait().ok().flatten()
    }

    fn await_death(&mut self, limit: Duration, watch: &mut dyn FnMut(&[u8])) {
        let start = Instant::now();
        while !self.is_dead() && start.elapsed() < limit {
            let pause = start.elapsed().clamp(Duration::from_micros(200), TICK);
            let _ = wait(self.stderr.interest(), Some(pause));
            let _ = self.stderr.advance(&mut *watch);
        }
    }

    fn is_dead(&self) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        !matches!(rustix::process::waitid(WaitId::Pid(self.pid()), options), Ok(None))
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.process)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.end(true, &mut |_| ());
    }
}
