//! A small process between the supervisor and the command, which outlives both.
//!
//! The kernel can kill a child when its parent dies, but not the grandchildren, and launchers put
//! their ranks in sessions of their own, out of reach of a signal to the group. The keeper adopts
//! every orphan of the command, and ends them all when the command fails or the supervisor's end
//! of their socket closes. It signals only its own children, whose ids cannot have been reused.
//!
//! It is forked and never executes a program, so its code must not allocate, lock or panic.

use std::io::{self, Read, Write};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{Mode, OFlags, RawDir};
use rustix::net::SendFlags;
use rustix::process::{self, Pid, Signal, WaitOptions};

/// How long leftovers get to end by themselves: a `tee` may still be writing the last lines.
const LINGER: Duration = Duration::from_millis(300);
/// How long they get between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(5);
/// Nothing announces an adoption, so the keeper looks this often while it ends leftovers.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// How long a signal that is sent to every process may take from the supervisor to the keeper.
const BROADCAST: Duration = Duration::from_millis(500);
/// How long the supervisor of a busy machine may take to report such a signal.
const REPORT: Duration = Duration::from_secs(10);
/// Added to a signal's number: the command has had it already if the keeper gets it too.
const UNLESS_BROADCAST: u8 = 0x80;

/// The supervisor's handle. Dropping it kills every process of the command.
pub(super) struct Keeper {
    process: Child,
    line: UnixStream,
    /// The command's own process. Its id may be reused once it has ended.
    pub(super) command: Option<Pid>,
}

impl Keeper {
    /// Starts `command` under a keeper, in our process group or in one of its own.
    pub(super) fn spawn(mut command: Command, own_group: bool) -> io::Result<Self> {
        let (mut line, far_end) = UnixStream::pair()?;
        // SAFETY: `split` makes only system calls, as the child of a fork must.
        unsafe { command.pre_exec(move || split(far_end.as_fd(), own_group)) };
        let process = command.spawn()?;
        drop(command);
        let mut id = [0; 4];
        let command =
            line.read_exact(&mut id).ok().and_then(|()| Pid::from_raw(i32::from_ne_bytes(id)));
        Ok(Self { process, line, command })
    }

    /// Sends the command a signal, unless it has ended.
    pub(super) fn signal(&self, signal: i32) {
        let _ = rustix::net::send(&self.line, &[signal as u8], SendFlags::NOSIGNAL);
    }

    /// As [`signal`](Self::signal), unless its sender turns out to have signalled every process.
    pub(super) fn signal_once(&self, signal: i32) {
        self.signal(signal | i32::from(UNLESS_BROADCAST));
    }

    /// Kills every process of the command, with no grace.
    pub(super) fn kill_all(&self) {
        self.signal(libc::SIGKILL);
        let _ = self.line.shutdown(Shutdown::Write);
    }

    /// Ready once the command has ended and its leftovers have been dealt with.
    pub(super) fn interest(&self) -> PollFd<'_> {
        PollFd::new(&self.line, PollFlags::IN)
    }

    /// Waits for the command's status. If the keeper was killed, so was the command.
    pub(super) fn status(&mut self) -> io::Result<ExitStatus> {
        let mut raw = [0; 4];
        match self.line.read_exact(&mut raw) {
            Ok(()) => Ok(ExitStatus::from_raw(i32::from_ne_bytes(raw))),
            Err(_) => self.process.wait(),
        }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let _ = self.line.shutdown(Shutdown::Both);
        let _ = self.process.wait();
    }
}

/// Forks. Returns in the process that becomes the command, and never in the keeper.
fn split(line: BorrowedFd<'_>, own_group: bool) -> io::Result<()> {
    let keeper = process::getpid();
    process::set_child_subreaper(Some(keeper))?;
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read, and this process has one thread.
    let (signals, forked) = unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        // Ignored, it would make the kernel discard the command's status.
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        let signals = libc::signalfd(-1, all.as_ptr(), libc::SFD_CLOEXEC | libc::SFD_NONBLOCK);
        if signals < 0 {
            return Err(io::Error::last_os_error());
        }
        (OwnedFd::from_raw_fd(signals), libc::fork())
    };
    if forked < 0 {
        return Err(io::Error::last_os_error());
    }
    if let Some(command) = Pid::from_raw(forked) {
        Watch { line, signals, command, own_group, status: None, heard: [None; 32] }.keep();
        // SAFETY: leaves without running the supervisor's exit handlers.
        unsafe { libc::_exit(0) }
    }
    if own_group {
        process::setpgid(None, None)?;
    }
    // SAFETY: `before` was filled above.
    unsafe { libc::sigprocmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    crate::process::die_with(keeper)
}

/// The keeper's own state.
struct Watch<'a> {
    line: BorrowedFd<'a>,
    signals: OwnedFd,
    command: Pid,
    own_group: bool,
    status: Option<i32>,
    /// When each signal last reached the keeper itself.
    heard: [Option<Instant>; 32],
}

/// The supervisor has died, or has dropped its handle.
struct Abandoned;

impl Watch<'_> {
    fn keep(mut self) {
        // Out of the group, it survives a `kill -9` of the whole job and can clean up after it.
        let _ = process::setsid();
        let _ = rustix::thread::set_name(c"headroom-keeper");
        let _ = rustix::io::write(self.line, &self.command.as_raw_pid().to_ne_bytes());
        self.close_other_files();
        if self.supervise().is_err() || self.status != Some(0) {
            // A child that has become another user cannot be killed, and is not waited for.
            while self.reap() && signal_children(Signal::KILL, |_| true) {
                self.listen(&TICK);
            }
        }
        if let Some(status) = self.status {
            let _ = rustix::io::write(self.line, &status.to_ne_bytes());
        }
    }

    fn supervise(&mut self) -> Result<(), Abandoned> {
        while self.reap() && self.status.is_none() {
            self.sleep(None)?;
        }
        let ended = Instant::now();
        while self.reap() && ended.elapsed() < LINGER {
            self.sleep(Some(&TICK))?;
        }
        // A second SIGTERM would interrupt the checkpoint that the first one started.
        let mut told = [None; 1024];
        while self.status != Some(0) && self.reap() && ended.elapsed() < LINGER + GRACE {
            signal_children(Signal::TERM, |child| {
                let slot = told.iter_mut().find(|slot| slot.is_none_or(|known| known == child));
                slot.is_some_and(|slot| slot.replace(child).is_none())
            });
            self.sleep(Some(&TICK))?;
        }
        Ok(())
    }

    /// Collects the children that have ended, and tells whether any is left.
    fn reap(&mut self) -> bool {
        loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((child, status))) if child == self.command => {
                    self.status.get_or_insert(status.as_raw());
                }
                Ok(Some(_)) => {}
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }

    /// Sleeps until a child ends or the supervisor speaks, and passes its signal on.
    fn sleep(&mut self, limit: Option<&Timespec>) -> Result<(), Abandoned> {
        let mut ready = [self.line, self.signals.as_fd()]
            .map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN));
        let _ = rustix::event::poll(&mut ready, limit);
        let has_spoken = !ready[0].revents().is_empty();
        self.listen(&Timespec::default());
        if !has_spoken {
            return Ok(());
        }
        let mut number = [0];
        let Ok(1) = rustix::io::read(self.line, &mut number) else { return Err(Abandoned) };
        let (is_doubtful, number) =
            (number[0] & UNLESS_BROADCAST != 0, number[0] & !UNLESS_BROADCAST);
        if is_doubtful && self.hears(number) {
            return Ok(());
        }
        if let (Some(signal), None) = (Signal::from_named_raw(number.into()), self.status) {
            // A terminal sends the first three to the whole job, and shell scripts count on that.
            let to_group =
                matches!(signal, Signal::INT | Signal::QUIT | Signal::HUP | Signal::KILL);
            let _ = if self.own_group && to_group {
                process::kill_process_group(self.command, signal)
            } else {
                process::kill_process(self.command, signal)
            };
        }
        Ok(())
    }

    /// Whether the keeper has just had this signal itself, or gets it in a moment.
    fn hears(&mut self, number: u8) -> bool {
        let asked = Instant::now();
        while asked.elapsed() < BROADCAST {
            let heard = self.heard.get_mut(usize::from(number)).and_then(Option::take);
            if heard.is_some_and(|time| asked.saturating_duration_since(time) < REPORT) {
                return true;
            }
            self.listen(&TICK);
        }
        false
    }

    /// Waits for signals to the keeper itself, and notes them.
    fn listen(&mut self, limit: &Timespec) {
        let _ = rustix::event::poll(&mut [PollFd::new(&self.signals, PollFlags::IN)], Some(limit));
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        while rustix::io::read(&self.signals, &mut info).is_ok() {
            let [a, b, c, d, ..] = info;
            if let Some(slot) = self.heard.get_mut(u32::from_ne_bytes([a, b, c, d]) as usize) {
                *slot = Some(Instant::now());
            }
        }
    }

    /// Lets go of what was inherited, so that no pipe is kept open from here.
    fn close_other_files(&self) {
        let kept = [self.line.as_raw_fd(), self.signals.as_raw_fd()];
        let listed = for_each_number(c"/proc/self/fd", |listing, file| {
            if !kept.contains(&file) && file != listing.as_raw_fd() {
                // SAFETY: the owners of these descriptors never run again in this process.
                unsafe { libc::close(file) };
            }
        });
        if listed.is_err() {
            // SAFETY: as above.
            (0..1024).filter(|file| !kept.contains(file)).for_each(|file| unsafe {
                libc::close(file);
            });
        }
    }
}

/// Signals each child of this process that `wanted` picks, and tells whether any was reached.
fn signal_children(signal: Signal, mut wanted: impl FnMut(Pid) -> bool) -> bool {
    let (me, mut reached) = (process::getpid(), false);
    let _ = for_each_number(c"/proc", |proc, id| {
        if let Some(child) = Pid::from_raw(id)
            && parent_of(proc, id) == Some(me)
            && wanted(child)
        {
            reached |= process::kill_process(child, signal).is_ok();
        }
    });
    reached
}

pub(super) fn parent_of(proc: BorrowedFd<'_>, id: i32) -> Option<Pid> {
    let (mut path, mut stat) = ([0; 32], [0; 256]);
    write!(&mut path[..], "{id}/stat").ok()?;
    let path = std::ffi::CStr::from_bytes_until_nul(&path).ok()?;
    let file = rustix::fs::openat(proc, path, OFlags::RDONLY, Mode::empty()).ok()?;
    rustix::io::read(file, &mut stat).ok()?;
    // "id (name) state parent ...", where the name may hold any byte.
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    Pid::from_raw(str::from_utf8(after_name).ok()?.split(' ').nth(2)?.parse().ok()?)
}

/// Visits the entries of `folder` whose names are numbers.
fn for_each_number(
    folder: &std::ffi::CStr,
    mut visit: impl FnMut(BorrowedFd<'_>, i32),
) -> rustix::io::Result<()> {
    let folder = rustix::fs::open(folder, OFlags::RDONLY | OFlags::DIRECTORY, Mode::empty())?;
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(&folder, &mut buffer);
    while let Some(entry) = entries.next() {
        if let Ok(Ok(number)) = entry?.file_name().to_str().map(str::parse) {
            visit(folder.as_fd(), number);
        }
    }
    Ok(())
}
