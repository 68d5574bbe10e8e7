//! The layouts of cgroups that machines and containers have, as folders of plain files.

use std::fs;

use gpu_limits::{Limits, Room};
use tempfile::TempDir;

const MACHINE: Room = Room { free: 6 << 30, total: 8 << 30 };
const V1: &str = "cgroup cgroup rw,memory";
const V2: &str = "cgroup2 cgroup2 rw,nsdelegate";
const NO_LIMIT: &str = "9223372036854771712\n";

struct Machine(TempDir);

impl Machine {
    /// Each mount is a root and a filesystem. All are mounted on one folder, which holds `files`.
    fn new(membership: &str, mounts: &[(&str, &str)], files: &[(&str, &str)]) -> Self {
        let machine = Self(tempfile::tempdir().unwrap());
        let point = machine.0.path().join("mount");
        let mounts = mounts.iter().map(|(root, filesystem)| {
            format!("2 1 0:3 {root} {} rw shared:4 - {filesystem}\n", point.display())
        });
        machine.write("../self/mountinfo", &mounts.collect::<String>());
        machine.write("../self/cgroup", membership);
        machine.write("../meminfo", "MemTotal: 8388608 kB\nMemAvailable: 6291456 kB\n");
        machine.write("../vmstat", "oom_kill 77\n");
        files.iter().for_each(|(name, text)| machine.write(name, text));
        machine
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.0.path().join("mount").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn limits(&self) -> Limits {
        Limits::under(self.0.path())
    }
}

#[test]
fn an_ancestor_limits_a_v2_group_and_cache_is_not_in_use() {
    let files = [
        ("pod/job/step:0/cgroup.procs", ""),
        ("pod/job/memory.max", "7900\n"),
        ("pod/job/memory.high", "max\n"),
        ("pod/job/memory.current", "100\n"),
        ("pod/job/memory.events", "oom 9\noom_kill 2\noom_group_kill 0\n"),
        ("pod/memory.max", "9000\n"),
        ("pod/memory.high", "8000\n"),
        ("pod/memory.current", "750\n"),
        ("pod/memory.stat", "anon 400\ninactive_file 200\nactive_file 100\nslab_reclaimable 50\n"),
    ];
    let machine = Machine::new("0::/pod/job/step:0\n", &[("/", V2)], &files);
    let limits = machine.limits();
    assert_eq!(limits.fatal().unwrap(), Room { free: 7600, total: 8000 });
    assert_eq!(limits.oom_kills(), Some(2));
    let gauge = limits.gauge().unwrap();
    machine.write("pod/memory.current", "1750\n");
    assert_eq!(gauge.used(), Some(1400));
    assert!(gauge.file().ends_with("pod/memory.stat"));
}

#[test]
fn a_v1_container_sees_its_own_group_at_the_mount_point() {
    let files = [
        ("job/memory.limit_in_bytes", NO_LIMIT),
        ("job/memory.usage_in_bytes", "1\n"),
        ("job/memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 3\n"),
        ("memory.limit_in_bytes", "5000\n"),
        ("memory.usage_in_bytes", "900\n"),
        ("memory.stat", "inactive_file 1\ntotal_inactive_file 300\n"),
    ];
    let membership = "5:cpu:/other\n4:memory:/docker/abc/job\n0::/\n";
    let machine = Machine::new(membership, &[("/docker/abc", V1), ("/", V2)], &files);
    assert_eq!(machine.limits().all_fatal().unwrap(), [Room { free: 4400, total: 5000 }, MACHINE]);
    assert_eq!(machine.limits().oom_kills(), Some(3));
}

#[test]
fn a_hidden_v1_ancestor_limits() {
    let files = [
        ("memory.limit_in_bytes", NO_LIMIT),
        ("memory.usage_in_bytes", "900\n"),
        ("memory.stat", "hierarchical_memory_limit 3000\n"),
    ];
    // The second mount covers the first.
    let machine = Machine::new("4:memory:/job/task\n", &[("/", V1), ("/job/task", V1)], &files);
    assert_eq!(machine.limits().fatal().unwrap(), Room { free: 2100, total: 3000 });
}

#[test]
fn a_namespace_entered_after_the_mount_still_has_its_kills_counted() {
    let id = format!("1\n{}\n", std::process::id());
    let files = [
        ("memory.oom_control", "oom_kill 0\n"),
        ("task_0/cgroup.procs", "2\n"),
        ("task_0/memory.oom_control", "oom_kill 1\n"),
        ("task_1/cgroup.procs", &id),
        ("task_1/memory.oom_control", "oom_kill 5\n"),
    ];
    assert_eq!(Machine::new("4:memory:/\n", &[("/..", V1)], &files).limits().oom_kills(), Some(5));
}

#[test]
fn a_mount_whose_root_does_not_match_is_taken_for_the_group() {
    let machine = Machine::new("0::/\n", &[("/other", V2)], &[("memory.events", "oom_kill 4\n")]);
    assert_eq!(machine.limits().oom_kills(), Some(4));
}

#[test]
fn a_brink_is_a_limit_that_takes_more_than_one_victim() {
    const GIB: u64 = 1 << 30;
    let brink = |group: &str, more: &[(&str, &str)]| {
        let files = [("job.scope/memory.max", "34359738368"), ("job.scope/memory.current", "0")];
        let events = [("job.scope/memory.events", ""), ("job.scope/task/memory.events", "")];
        let files = [&files, &events, more].concat();
        let machine = Machine::new(&format!("0::/{group}\n"), &[("/", V2)], &files);
        machine.limits().brink().map(|brink| (brink.distance() / GIB, brink.kills_all()))
    };
    let (task, whole) = ("job.scope/task", ("job.scope/task/memory.oom.group", "1"));
    assert_eq!(brink(task, &[]), None);
    assert_eq!(brink(task, &[("memory.oom.group", "1")]), None);
    assert_eq!(brink(task, &[whole]), Some((31, true)));
    assert_eq!(brink("job.scope", &[]), Some((31, true)));
    assert_eq!(brink(task, &[("job.scope/memory.high", "8589934592")]), Some((8, false)));
    let swap = ("../meminfo", "SwapFree: 4194304 kB\n");
    assert_eq!(brink(task, &[whole, swap]), Some((35, true)));
    let none = [("job.scope/memory.swap.max", "0"), ("job.scope/memory.swap.current", "0")];
    assert_eq!(brink(task, &[whole, swap, none[0], none[1]]), Some((31, true)));
}

#[test]
fn without_cgroups_only_the_machine_limits() {
    let limits = Machine::new("", &[("/", "tmpfs tmpfs rw")], &[]);
    assert_eq!(limits.limits().all_fatal().unwrap(), [MACHINE]);
    assert_eq!(limits.limits().gauge().unwrap().used(), Some(2 << 30));
    assert_eq!(limits.limits().oom_kills(), Some(77));
}

#[test]
fn without_proc_there_is_an_error() {
    let error = Limits::under("/nonexistent".as_ref()).fatal().unwrap_err();
    assert_eq!(error.to_string(), "cannot read /nonexistent/meminfo");
}
