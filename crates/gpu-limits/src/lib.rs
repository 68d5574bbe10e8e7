//! The limits that Linux puts on this process's memory.
//!
//! There are two kinds. The machine and the cgroups, of version 1 or 2, count memory once it is
//! touched, and passing them is *fatal*. Resource limits count it once it is mapped, and *refuse*.
//!
//! ```
//! let limits = gpu_limits::Limits::find();
//! let room = limits.fatal()?;
//! println!("{} of {} bytes may still be touched", room.free, room.total);
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! Version 2 says nothing of groups above the mount, so a limit there is missed. Version 1 gives
//! such a limit, but not what others use of it.

mod brink;
mod cgroup;
mod fields;
mod mounts;

use std::io;
use std::path::{Path, PathBuf};

use rustix::process::{Resource, getrlimit};

pub use brink::Brink;
use cgroup::Group;
use fields::Fields;

/// One limit at one moment, in bytes. No margin is taken off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    /// What may still be taken.
    pub free: u64,
    /// The limit.
    pub total: u64,
}

impl Room {
    fn new(total: u64, used: u64) -> Self {
        Self { free: total.saturating_sub(used), total }
    }

    /// What is taken.
    pub fn used(self) -> u64 {
        self.total.saturating_sub(self.free)
    }
}

/// Where the limits are written. Finding that takes far longer than reading them, so keep it.
///
/// It holds no file open, so it outlives a fork. It does not follow a move to another cgroup.
#[derive(Clone, Debug)]
pub struct Limits {
    proc: PathBuf,
    /// The process's own group first, then its visible ancestors.
    groups: Vec<Group>,
}

impl Limits {
    /// The limits of this process.
    pub fn find() -> Self {
        Self::under(Path::new("/proc"))
    }

    /// As [`find`](Self::find), with another folder in the place of `/proc`.
    pub fn under(proc: &Path) -> Self {
        Self { proc: proc.into(), groups: mounts::memory_groups(&proc.join("self")) }
    }

    /// The fatal limit that leaves the least room.
    ///
    /// What children and neighbours hold counts as used, and cache that the kernel can drop does
    /// not. `memory.high` counts as fatal, since a process above it hardly moves.
    pub fn fatal(&self) -> io::Result<Room> {
        Ok(self.tightest()?.0)
    }

    /// Every fatal limit: the innermost cgroup's first, and the machine's last.
    pub fn all_fatal(&self) -> io::Result<Vec<Room>> {
        Ok(self.groups.iter().filter_map(Group::room).chain([machine(&self.proc)?]).collect())
    }

    /// The resource limit that leaves the least room, if one is set.
    pub fn refusing(&self) -> Option<Room> {
        let room = |(resource, key)| {
            let total = getrlimit(resource).current?;
            Some(Room::new(total, self.status().kibibytes(key)?))
        };
        let resources = [(Resource::As, "VmSize:"), (Resource::Data, "VmData:")];
        resources.into_iter().filter_map(room).min_by_key(|room| room.free)
    }

    /// A gauge on the limit that [`fatal`](Self::fatal) gives now.
    pub fn gauge(&self) -> io::Result<Gauge> {
        Ok(Gauge(match self.tightest()?.1 {
            Some(group) => Gauged::Group(group.clone()),
            None => Gauged::Machine(self.proc.clone()),
        }))
    }

    /// How many processes of this cgroup the kernel has killed for lack of memory. Outside any
    /// cgroup it is the machine's count. A rise alone tells such a kill from a `kill -9`.
    pub fn oom_kills(&self) -> Option<u64> {
        // Under version 2, a group without the memory controller is charged to an ancestor.
        let in_group = self.groups.iter().find_map(Group::oom_kills);
        in_group.or_else(|| Fields::read(&self.proc.join("vmstat")).get("oom_kill"))
    }

    /// The limits that would stall this process, or kill it for a child's fault, if there are any.
    pub fn brink(&self) -> Option<Brink> {
        Brink::find(&self.proc, &self.groups)
    }

    /// This process's resident memory that no file backs, in bytes.
    pub fn anonymous(&self) -> Option<u64> {
        self.status().kibibytes("RssAnon:")
    }

    fn tightest(&self) -> io::Result<(Room, Option<&Group>)> {
        let machine = (machine(&self.proc)?, None);
        let groups = self.groups.iter().filter_map(|group| Some((group.room()?, Some(group))));
        Ok(groups.fold(machine, |a, b| if b.0.free < a.0.free { b } else { a }))
    }

    fn status(&self) -> Fields {
        Fields::read(&self.proc.join("self/status"))
    }
}

/// Reads what is used of one fatal limit, cheaply enough to sample it while work runs.
#[derive(Clone, Debug)]
pub struct Gauge(Gauged);

#[derive(Clone, Debug)]
enum Gauged {
    Group(Group),
    Machine(PathBuf),
}

impl Gauge {
    /// The bytes in use now, counted as [`Limits::fatal`] counts them.
    pub fn used(&self) -> Option<u64> {
        match &self.0 {
            Gauged::Group(group) => group.used(),
            Gauged::Machine(proc) => machine(proc).ok().map(Room::used),
        }
    }

    /// A readable file that all processes under this limit see as one, so they can meet by locks.
    pub fn file(&self) -> PathBuf {
        match &self.0 {
            Gauged::Group(group) => group.folder.join("memory.stat"),
            Gauged::Machine(proc) => proc.join("meminfo"),
        }
    }
}

fn machine(proc: &Path) -> io::Result<Room> {
    let path = proc.join("meminfo");
    let meminfo = Fields::read(&path);
    match (meminfo.kibibytes("MemAvailable:"), meminfo.kibibytes("MemTotal:")) {
        (Some(free), Some(total)) => Ok(Room { free: free.min(total), total }),
        _ => Err(io::Error::other(format!("cannot read {}", path.display()))),
    }
}
