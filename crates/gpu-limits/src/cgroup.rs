//! The files of one memory cgroup.

use std::path::PathBuf;

use crate::Room;
use crate::fields::Fields;

/// What a version of cgroups calls things.
#[derive(Debug)]
pub(crate) struct Dialect {
    limit: &'static str,
    throttle: Option<&'static str>,
    usage: &'static str,
    /// The keys of `memory.stat` for what the kernel drops before it kills.
    cache: &'static [&'static str],
    events: &'static str,
    /// The limit on swap and its usage. Version 1 counts memory in both.
    swap: [&'static str; 2],
}

pub(crate) const V1: Dialect = Dialect {
    limit: "memory.limit_in_bytes",
    throttle: None,
    usage: "memory.usage_in_bytes",
    cache: &["total_active_file", "total_inactive_file"],
    events: "memory.oom_control",
    swap: ["memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes"],
};

pub(crate) const V2: Dialect = Dialect {
    limit: "memory.max",
    throttle: Some("memory.high"),
    usage: "memory.current",
    cache: &["active_file", "inactive_file", "slab_reclaimable"],
    events: "memory.events",
    swap: ["memory.swap.max", "memory.swap.current"],
};

/// For no limit, version 1 writes a number near 2^63, and version 2 writes "max".
const UNLIMITED: u64 = 1 << 62;

#[derive(Clone, Debug)]
pub(crate) struct Group {
    pub(crate) folder: PathBuf,
    dialect: &'static Dialect,
    /// The limit of ancestors that the mount hides.
    inherited: Option<u64>,
}

impl Group {
    pub(crate) fn new(folder: PathBuf, dialect: &'static Dialect) -> Self {
        Self { folder, dialect, inherited: None }
    }

    /// Makes the outermost visible group answer for those above it.
    pub(crate) fn inherit(&mut self) {
        let tightest = self.file("memory.stat").get("hierarchical_memory_limit");
        self.inherited = tightest.filter(|&bytes| bytes < self.limit().unwrap_or(UNLIMITED));
    }

    /// `None` if the group sets no limit.
    pub(crate) fn room(&self) -> Option<Room> {
        Some(Room::new(self.limit()?, self.used()?))
    }

    pub(crate) fn used(&self) -> Option<u64> {
        let stat = self.file("memory.stat");
        let cache = self.dialect.cache.iter().filter_map(|key| stat.get(key));
        Some(cache.fold(self.file(self.dialect.usage).number()?, u64::saturating_sub))
    }

    pub(crate) fn oom_kills(&self) -> Option<u64> {
        self.file(self.dialect.events).get("oom_kill")
    }

    pub(crate) fn hard_limit(&self) -> Option<u64> {
        self.inherited.or_else(|| self.bound(self.dialect.limit))
    }

    pub(crate) fn throttle(&self) -> Option<u64> {
        self.bound(self.dialect.throttle?)
    }

    /// `None` if the group does not limit swap.
    pub(crate) fn spare_swap(&self) -> Option<u64> {
        let spare = |[limit, usage]: [&str; 2]| {
            Some(self.bound(limit)?.saturating_sub(self.file(usage).number()?))
        };
        let counted_too = spare([V1.limit, V1.usage]).unwrap_or(0);
        Some(spare(self.dialect.swap)?.saturating_sub(counted_too))
    }

    pub(crate) fn dies_whole(&self) -> bool {
        self.file("memory.oom.group").number() == Some(1)
    }

    pub(crate) fn never_kills(&self) -> bool {
        self.file(self.dialect.events).get("oom_kill_disable") == Some(1)
    }

    /// A unit's `OOMPolicy` cannot be read here. It needs version 2, and is `stop` by default.
    pub(crate) fn is_systemd_unit(&self) -> bool {
        let is_unit = self.folder.extension().is_some_and(|it| it == "service" || it == "scope");
        is_unit && self.folder.join(V2.events).exists()
    }

    fn limit(&self) -> Option<u64> {
        self.hard_limit().into_iter().chain(self.throttle()).min()
    }

    fn bound(&self, name: &str) -> Option<u64> {
        self.file(name).number().filter(|&bytes| bytes < UNLIMITED)
    }

    fn file(&self, name: &str) -> Fields {
        Fields::read(&self.folder.join(name))
    }
}
