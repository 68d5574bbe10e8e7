//! Gives a rerun the input that the first attempt had, or finds that it cannot.

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::fs::{FileType, SeekFrom};
use rustix::io::ioctl_fionread;

/// The command inherits stdin itself: a copy made here would take input that is meant for others.
pub(super) enum Stdin {
    File {
        start: u64,
    },
    Stream {
        reads: Option<OwnedFd>,
        waiting: u64,
    },
    /// A terminal or another device, which has no start to go back to.
    Endless,
}

impl Stdin {
    pub(super) fn mark() -> Self {
        let kind = rustix::fs::fstat(io::stdin()).map(|stat| FileType::from_raw_mode(stat.st_mode));
        match (kind, rustix::fs::tell(io::stdin())) {
            (Ok(FileType::RegularFile | FileType::BlockDevice), Ok(start)) => Self::File { start },
            (Ok(FileType::Fifo | FileType::Socket), _) => {
                Self::Stream { reads: watch_reads().ok(), waiting: waiting() }
            }
            _ => Self::Endless,
        }
    }

    /// Puts it back as it was when it was marked, and tells whether it could.
    pub(super) fn rewind(&self) -> bool {
        match self {
            Self::File { start } => rustix::fs::seek(io::stdin(), SeekFrom::Start(*start)).is_ok(),
            Self::Stream { reads, waiting: before } => {
                let is_unread =
                    reads.as_ref().is_some_and(|events| ioctl_fionread(events) == Ok(0));
                // `recv` raises no event, nor does `splice` before Linux 6.5.
                is_unread && waiting() >= *before
            }
            Self::Endless => true,
        }
    }
}

/// A queue that gets an event once any process has read a byte.
fn watch_reads() -> rustix::io::Result<OwnedFd> {
    let events = inotify::init(CreateFlags::CLOEXEC)?;
    inotify::add_watch(&events, "/proc/self/fd/0", WatchFlags::ACCESS)?;
    Ok(events)
}

fn waiting() -> u64 {
    ioctl_fionread(io::stdin()).unwrap_or(0)
}
