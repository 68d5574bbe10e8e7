//! The signals that the supervisor catches on the command's behalf.

use std::io;
use std::mem::MaybeUninit;
use std::os::unix::net::UnixStream;

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use rustix::event::{PollFd, PollFlags};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

/// The signals by which someone asks a job to end.
pub(super) const STOPS: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];

#[derive(Clone, Copy, Debug)]
pub(super) struct Caught {
    pub(super) number: i32,
    /// Typed at the terminal, which sends it to every process of the job.
    pub(super) typed: bool,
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
        }));
        self.stop = self.stop.or(caught.iter().copied().find(|one| STOPS.contains(&one.number)));
        caught
    }
}

fn is_ignored(signal: i32) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action the call only fills `action`, for which zeroes are valid too.
    unsafe {
        libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}
