//! Watches the host's memory during an attempt.

use std::fs;
use std::time::{Duration, Instant};

use gpu_limits::{Brink, Limits};
use rustix::process::Pid;

const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// Faster than many threads touch new pages, in bytes a second.
const FASTEST_GROWTH: f64 = 32e9;
/// How long a launcher may take to fail after it has lost a process: torchrun waits 30 seconds.
const RECENT: Duration = Duration::from_secs(60);

pub(super) struct HostWatch<'a> {
    limits: &'a Limits,
    brink: Option<&'a Brink>,
    due: Instant,
    kills: Option<u64>,
    last_kill: Option<Instant>,
    /// The count of kills that the command's own process is known to have outlived.
    outlived: Option<u64>,
    reached_brink: bool,
}

/// What the watch saw.
#[derive(Clone, Copy, Debug)]
pub(super) struct HostEvents {
    pub(super) reached_brink: bool,
    /// The kernel killed some process of the cgroup shortly before the end.
    pub(super) recent_kill: bool,
    /// It killed one at the very time that the command's own process ended.
    pub(super) final_kill: bool,
}

impl<'a> HostWatch<'a> {
    pub(super) fn new(limits: &'a Limits, brink: Option<&'a Brink>) -> Self {
        // If others have filled the group already, no size would get past the first reading.
        let brink = brink.filter(|brink| brink.distance() > 0);
        let (kills, due) = (limits.oom_kills(), Instant::now());
        Self { limits, brink, due, kills, last_kill: None, outlived: kills, reached_brink: false }
    }

    /// The time until the next [`look`](Self::look) is due.
    pub(super) fn pause(&self) -> Duration {
        self.due.saturating_duration_since(Instant::now())
    }

    /// Takes a reading if one is due, and tells whether `command` must be killed now.
    pub(super) fn look(&mut self, command: Option<Pid>) -> bool {
        if !self.pause().is_zero() {
            return false;
        }
        // The kernel counts a kill before it sends the signal, so go by the last reading's count.
        if self.kills > self.outlived && command.is_some_and(is_unharmed) {
            self.outlived = self.kills;
        }
        self.count_kills();
        let distance = self.brink.map_or(u64::MAX, Brink::distance);
        let time_left = Duration::from_secs_f64(distance as f64 / FASTEST_GROWTH);
        self.due = Instant::now() + time_left.clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        if distance == 0 {
            (self.brink, self.reached_brink) = (None, true);
        }
        distance == 0
    }

    pub(super) fn finish(mut self) -> HostEvents {
        self.count_kills();
        HostEvents {
            reached_brink: self.reached_brink,
            recent_kill: self.last_kill.is_some_and(|time| time.elapsed() < RECENT),
            final_kill: self.kills > self.outlived,
        }
    }

    fn count_kills(&mut self) {
        let kills = self.limits.oom_kills();
        if kills > self.kills {
            (self.kills, self.last_kill) = (kills, Some(Instant::now()));
        }
    }
}

/// A killed process can take many seconds to free its memory, and has SIGKILL pending meanwhile.
fn is_unharmed(process: Pid) -> bool {
    let status = fs::read(format!("/proc/{process}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let pending = status.lines().find_map(|line| line.strip_prefix("ShdPnd:"));
    let pending = pending.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    pending.is_some_and(|mask| mask & (1 << (libc::SIGKILL - 1)) == 0)
}
