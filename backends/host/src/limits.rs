//! How much more memory the kernel will let this process use.

use std::fs;
use std::path::{Path, PathBuf};

use gpu_core::{Error, ErrorKind, Result};
use rustix::process::{Resource, getrlimit};

/// One bound on the process's memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Limit {
    pub(crate) total: u64,
    used: u64,
}

/// Kept free for the program's own heap, stacks and page tables.
const LEAST_MARGIN: u64 = 32 << 20;

impl Limit {
    fn room(self, margin: u64) -> u64 {
        self.total.saturating_sub(self.used).saturating_sub(margin)
    }
}

/// The limits at one moment.
pub(crate) struct Reading {
    /// The machine and the cgroups, which count memory once it is touched.
    pub(crate) resident: Vec<Limit>,
    /// Resource limits, which count memory once it is mapped.
    pub(crate) mapped: Vec<Limit>,
    /// The process's resident anonymous memory.
    pub(crate) anonymous: u64,
}

impl Reading {
    /// How much more may be touched. Passing these limits ends in a kill, so the margin is wide.
    pub(crate) fn room_to_touch(&self) -> u64 {
        let room = |limit: &Limit| limit.room((limit.total / 16).clamp(LEAST_MARGIN, 1 << 30));
        self.resident.iter().map(room).fold(u64::MAX, u64::min)
    }

    /// How much more may be mapped. Passing these limits is only an error.
    pub(crate) fn room_to_map(&self) -> u64 {
        self.mapped.iter().map(|limit| limit.room(LEAST_MARGIN)).fold(u64::MAX, u64::min)
    }
}

/// What a version of cgroups calls things.
struct Dialect {
    limits: &'static [&'static str],
    usage: &'static str,
    /// File pages, which the kernel drops before it kills.
    cache: [&'static str; 2],
}

const V1: Dialect = Dialect {
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    cache: ["total_active_file", "total_inactive_file"],
};

const V2: Dialect = Dialect {
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    cache: ["active_file", "inactive_file"],
};

/// Where the limits are written.
pub(crate) struct Sources {
    proc: PathBuf,
    cgroups: Vec<(PathBuf, &'static Dialect)>,
}

impl Sources {
    /// Finds the process's memory cgroup and those of its ancestors that are visible.
    pub(crate) fn find(proc: &Path) -> Self {
        let memberships = read(&proc.join("self/cgroup"));
        let mounts = read(&proc.join("self/mountinfo"));
        let cgroups = mounts.lines().filter_map(|mount| cgroups_under(mount, &memberships));
        Self { proc: proc.into(), cgroups: cgroups.flatten().collect() }
    }

    pub(crate) fn read(&self) -> Result<Reading> {
        let machine = self.machine().ok_or_else(|| {
            let path = self.proc.join("meminfo");
            Error::new(ErrorKind::Unavailable, format!("cannot read {}", path.display()))
        })?;
        let cgroups = self.cgroups.iter().filter_map(|(at, dialect)| cgroup(at, dialect));
        let status = read(&self.proc.join("self/status"));
        let resource = |(resource, key)| {
            Some(Limit { total: getrlimit(resource).current?, used: kibibytes(&status, key)? })
        };
        let resources = [(Resource::As, "VmSize:"), (Resource::Data, "VmData:")];
        Ok(Reading {
            resident: cgroups.chain([machine]).collect(),
            mapped: resources.into_iter().filter_map(resource).collect(),
            anonymous: kibibytes(&status, "RssAnon:").unwrap_or(u64::MAX),
        })
    }

    fn machine(&self) -> Option<Limit> {
        let meminfo = read(&self.proc.join("meminfo"));
        let total = kibibytes(&meminfo, "MemTotal:")?;
        Some(Limit { total, used: total.saturating_sub(kibibytes(&meminfo, "MemAvailable:")?) })
    }
}

pub(crate) fn addresses_are_limited() -> bool {
    getrlimit(Resource::As).current.is_some()
}

/// The folders from the process's cgroup up to the mount point, if this line of `mountinfo` is a
/// hierarchy that can limit memory.
fn cgroups_under(mount: &str, memberships: &str) -> Option<Vec<(PathBuf, &'static Dialect)>> {
    let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
    let (place, filesystem) = mount.split_once(" - ")?;
    let (dialect, is_v2) = match filesystem.split(' ').collect::<Vec<_>>()[..] {
        ["cgroup2", ..] => (&V2, true),
        ["cgroup", _, options] if has_memory(options) => (&V1, false),
        _ => return None,
    };
    let own = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        if is_v2 { controllers.is_empty() } else { has_memory(controllers) }.then_some(path)
    })?;
    let mut paths = place.split(' ').skip(3);
    let (root, point) = (paths.next()?, Path::new(paths.next()?));
    // A container may see its own cgroup as the mount, under a name that does not match.
    let below = Path::new(own).strip_prefix(root).unwrap_or(Path::new(""));
    Some(below.ancestors().map(|ancestor| (point.join(ancestor), dialect)).collect())
}

fn cgroup(folder: &Path, dialect: &Dialect) -> Option<Limit> {
    // Version 2 writes "max" for no limit, and version 1 a number near 2^63.
    let number = |file: &str| read(&folder.join(file)).trim().parse().ok().filter(|&n| n < 1 << 62);
    let total: u64 = dialect.limits.iter().copied().filter_map(number).min()?;
    let stat = read(&folder.join("memory.stat"));
    let cache = dialect.cache.iter().filter_map(|key| field(&stat, key)).sum();
    Some(Limit { total, used: number(dialect.usage)?.saturating_sub(cache) })
}

/// A file that is absent sets no limit.
fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let rest = line.strip_prefix(key)?.strip_prefix([' ', '\t'])?;
        rest.split_whitespace().next()?.parse().ok()
    })
}

fn kibibytes(text: &str, key: &str) -> Option<u64> {
    field(text, key).map(|count| count << 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MACHINE: Limit = Limit { total: 8 << 30, used: 2 << 30 };

    /// The resident limits of a machine whose cgroup mount holds `files`.
    fn limits(membership: &str, root: &str, kind: &str, files: &[(&str, &str)]) -> Vec<Limit> {
        let proc = tempfile::tempdir().unwrap();
        let point = proc.path().join("mount");
        let write = |path: PathBuf, text: &str| {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        let mounts = format!(
            "1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:3 {root} {} rw shared:4 - {kind}\n",
            point.display()
        );
        write(proc.path().join("self/mountinfo"), &mounts);
        write(proc.path().join("self/cgroup"), membership);
        write(proc.path().join("meminfo"), "MemTotal: 8388608 kB\nMemAvailable: 6291456 kB\n");
        files.iter().for_each(|(name, text)| write(point.join(name), text));
        Sources::find(proc.path()).read().unwrap().resident
    }

    #[test]
    fn an_ancestor_limits_a_v2_cgroup_and_file_cache_is_not_in_use() {
        let files = [
            ("pod/job/memory.max", "max\n"),
            ("pod/job/memory.current", "100\n"),
            ("pod/memory.max", "9000\n"),
            ("pod/memory.high", "8000\n"),
            ("pod/memory.current", "700\n"),
            ("pod/memory.stat", "anon 400\ninactive_file 200\nactive_file 100\n"),
        ];
        let found = limits("0::/pod/job\n", "/", "cgroup2 cgroup2 rw", &files);
        assert_eq!(found, [Limit { total: 8000, used: 400 }, MACHINE]);
    }

    #[test]
    fn a_v1_container_sees_its_own_cgroup_at_the_mount_point() {
        let files = [
            ("job/memory.limit_in_bytes", "9223372036854771712\n"),
            ("job/memory.usage_in_bytes", "1\n"),
            ("memory.limit_in_bytes", "5000\n"),
            ("memory.usage_in_bytes", "900\n"),
            ("memory.stat", "inactive_file 1\ntotal_inactive_file 300\n"),
        ];
        let membership = "5:cpu:/other\n4:memory:/docker/abc/job\n0::/\n";
        let found = limits(membership, "/docker/abc", "cgroup cgroup rw,memory", &files);
        assert_eq!(found, [Limit { total: 5000, used: 600 }, MACHINE]);
    }

    #[test]
    fn without_cgroups_only_the_machine_limits() {
        assert_eq!(limits("", "/", "tmpfs tmpfs rw", &[]), [MACHINE]);
    }
}
