//! The signals that the supervisor catches on the command's behalf.

use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::{io, iter};

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use rustix::event::{PollFd, PollFlags};
use rustix::process::getppid;
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::keeper::parent_of;

/// The signals by which someone asks a job to end.
pub(super) const STOPS: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];

#[derive(Clone, Copy, Debug)]
pub(super) struct Caught {
    pub(super) number: i32,
    /// Typed at the terminal, which sends it to every process of the job.
    pub(super) typed: bool,
    /// Sent by an ancestor such as slurmstepd or systemd, which may send it to every process too.
    pub(super) from_above: bool,
}

pub(super) struct Signals {
    delivery: SignalDelivery<UnixStream, WithRawSiginfo>,
    /// The first request to end the job.
    pub(super) stop: Option<Caught>,
}

impl Signals {
    pub(super) fn catch() -> io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        // Catching one that `nohup` has set to be ignored would turn it back on for the command.
        let wanted = STOPS.into_iter().chain([SIGUSR1, SIGUSR2, SIGWINCH]);
        let wanted = wanted.filter(|&signal| !is_ignored(signal));
        let delivery = SignalDelivery::with_pipe(reader, writer, WithRawSiginfo, wanted)?;
        Ok(Self { delivery, stop: None })
    }

    pub(super) fn interest(&self) -> PollFd<'_> {
        PollFd::new(self.delivery.get_read(), PollFlags::IN)
    }

    /// The signals that have arrived since the last call.
    pub(super) fn take(&mut self) -> Vec<Caught> {
        let caught = Vec::from_iter(self.delivery.pending().map(|info| Caught {
            number: info.si_signo,
            typed: info.si_code == libc::SI_KERNEL && matches!(info.si_signo, SIGINT | SIGQUIT),
            // SAFETY: `kill` fills in the sender, and the field is a plain number.
            from_above: info.si_code == libc::SI_USER && is_ancestor(unsafe { info.si_pid() }),
        }));
        self.stop = self.stop.or(caught.iter().copied().find(|one| STOPS.contains(&one.number)));
        caught
    }
}

/// A sender outside our container has the id 0.
fn is_ancestor(sender: i32) -> bool {
    let Ok(proc) = File::open("/proc") else { return false };
    let mut ancestors = iter::successors(getppid(), |id| parent_of(proc.as_fd(), id.as_raw_pid()));
    sender == 0 || ancestors.any(|id| id.as_raw_pid() == sender)
}

fn is_ignored(signal: i32) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action the call only fills `action`, for which zeroes are valid too.
    unsafe {
        libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}
