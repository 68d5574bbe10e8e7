//! Limits that a supervisor must not let its children reach.

use std::path::{Path, PathBuf};

use crate::cgroup::Group;
use crate::fields::Fields;

/// The limits at which the kernel would not just kill one process.
///
/// It kills a whole group under `memory.oom.group`, which Kubernetes sets, and systemd stops a
/// unit in which it has killed. Above `memory.high`, or with the killer turned off, processes
/// stall for good.
#[derive(Clone, Debug)]
pub struct Brink {
    proc: PathBuf,
    groups: Vec<Group>,
    /// Each such limit, as an index into `groups` and the usage to stop at.
    edges: Vec<(usize, u64)>,
    kills_all: bool,
}

impl Brink {
    pub(crate) fn find(proc: &Path, groups: &[Group]) -> Option<Self> {
        let (mut edges, mut kills_all, mut dies_whole) = (Vec::new(), false, false);
        for (index, group) in groups.iter().enumerate() {
            // The kernel looks for the flag from its victim up to the group that ran out.
            dies_whole |= group.dies_whole();
            let is_lethal = dies_whole || (index == 0 && group.is_systemd_unit());
            if let Some(limit) = group.hard_limit().filter(|_| is_lethal || group.never_kills()) {
                edges.push((index, limit - margin(limit)));
                kills_all |= is_lethal;
            }
            edges.extend(group.throttle().map(|limit| (index, limit)));
        }
        let groups = groups.to_vec();
        (!edges.is_empty()).then(|| Self { proc: proc.into(), groups, edges, kills_all })
    }

    /// How many more bytes may be touched, swap included. At 0 there is just time to kill a child.
    pub fn distance(&self) -> u64 {
        let free_swap = Fields::read(&self.proc.join("meminfo")).kibibytes("SwapFree:");
        let swap = match free_swap {
            None | Some(0) => 0,
            Some(free) => self.groups.iter().filter_map(Group::spare_swap).fold(free, u64::min),
        };
        // In a group that is full, even opening a file fails.
        let distances = self.edges.iter().map(|&(index, edge)| {
            self.groups[index].used().map_or(0, |used| (edge + swap).saturating_sub(used))
        });
        distances.fold(u64::MAX, u64::min)
    }

    /// Whether going over it would kill the supervisor too.
    pub fn kills_all(&self) -> bool {
        self.kills_all
    }
}

/// What a child can touch between two readings and its death, with more cores in a larger group.
fn margin(limit: u64) -> u64 {
    (limit / 32).clamp(32 << 20, 1 << 30).min(limit / 4)
}
