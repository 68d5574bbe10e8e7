//! The kernel's count of out-of-memory kills, which alone tells one from an operator's `kill -9`.

use std::fs;
use std::path::{Path, PathBuf};

/// Watches the memory cgroup of this process, which its children share.
#[derive(Debug)]
pub(crate) struct OomKills {
    /// The counter's file, and its value at the start. `None` without a memory cgroup.
    start: Option<(PathBuf, u64)>,
}

impl OomKills {
    /// Starts counting. `process` is a folder such as `/proc/self`.
    pub(crate) fn watch(process: &Path) -> Self {
        let read = |name| fs::read(process.join(name)).unwrap_or_default();
        let (groups, mounts) = (read("cgroup"), read("mountinfo"));
        let files = counters(&String::from_utf8_lossy(&groups), &String::from_utf8_lossy(&mounts));
        Self { start: files.into_iter().find_map(|file| count(&file).map(|kills| (file, kills))) }
    }

    /// Whether the kernel has killed a process of the cgroup since the start.
    pub(crate) fn happened(&self) -> bool {
        self.start.as_ref().is_some_and(|(file, before)| count(file) > Some(*before))
    }
}

fn count(file: &Path) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

/// Where the counter may be, nearest first: under version 2, a group without the memory
/// controller is charged to an ancestor.
fn counters(groups: &str, mounts: &str) -> Vec<PathBuf> {
    let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
    let group = |wanted: &dyn Fn(&str) -> bool| {
        groups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            wanted(controllers).then_some(Path::new(path))
        })
    };
    let in_mount = |line: &str| {
        let (mount, filesystem) = line.split_once(" - ")?;
        let (group, file) = match filesystem.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => (group(&str::is_empty)?, "memory.events"),
            ["cgroup", _, options] if has_memory(options) => {
                (group(&has_memory)?, "memory.oom_control")
            }
            _ => return None,
        };
        // A container mounts only its own part of the tree.
        let mut fields = mount.split(' ').skip(3);
        let (root, mount_point) = (fields.next()?, Path::new(fields.next()?));
        let folders = group.strip_prefix(root).ok()?.ancestors();
        Some(folders.map(|folder| mount_point.join(folder).join(file)).collect::<Vec<_>>())
    };
    mounts.lines().filter_map(in_mount).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(groups: &str, mounts: &str, expected: &[&str]) {
        assert_eq!(counters(groups, mounts), Vec::from_iter(expected.iter().map(Path::new)));
    }

    #[test]
    fn version_2_looks_upwards() {
        check(
            "0::/job/step:0\n",
            "29 23 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n",
            &["/cg/job/step:0/memory.events", "/cg/job/memory.events", "/cg/memory.events"],
        );
    }

    #[test]
    fn version_1_in_a_container() {
        check(
            "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n",
            "37 36 0:33 /other /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct\n\
             40 36 0:36 /docker/abc /cg/memory ro - cgroup cgroup rw,memory\n",
            &["/cg/memory/memory.oom_control"],
        );
    }

    #[test]
    fn only_a_new_kill_counts() {
        let folder = tempfile::tempdir().unwrap();
        let write = |name, text: &str| fs::write(folder.path().join(name), text).unwrap();
        assert!(!OomKills::watch(folder.path()).happened());
        write("cgroup", "4:memory:/\n");
        let mount_point = folder.path().display();
        write("mountinfo", &format!("1 1 0:1 / {mount_point} rw - cgroup cgroup rw,memory\n"));
        write("memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 3\n");
        let kills = OomKills::watch(folder.path());
        assert!(!kills.happened());
        write("memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 4\n");
        assert!(kills.happened());
    }
}
