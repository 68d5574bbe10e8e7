//! In real cgroups of version 1, which need root. `.ci/slurm` runs these too.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;

use crate::{Running, Site, eventually};

const HOG: &str = "[ {batch} = 1 ] ||";

/// A child of this process's own group, of 200 MiB and no swap.
struct Group(PathBuf);

impl Group {
    fn new(site: &Site) -> Self {
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap();
        let own = memberships.lines().find_map(|line| line.split_once(":memory:/")).unwrap().1;
        let name = site.0.path().file_name().unwrap();
        let group = Self(Path::new("/sys/fs/cgroup/memory").join(own).join(name));
        fs::create_dir(&group.0).unwrap();
        group.set("memory.limit_in_bytes", "200M");
        let _ = fs::write(group.0.join("memory.memsw.limit_in_bytes"), "200M");
        group
    }

    fn set(&self, name: &str, value: &str) {
        fs::write(self.0.join(name), value).unwrap();
    }

    /// `inner`, started in the group after the shell's `setup`.
    fn holding(&self, site: &Site, setup: &str, inner: &Command) -> Command {
        let mut command = Command::new("unshare");
        let script = format!("set -e; echo $$ > $0/cgroup.procs; {setup}\nexec \"$@\"");
        command.args(["--mount", "sh", "-c", &script]).arg(&self.0);
        command.arg(inner.get_program()).args(inner.get_args()).current_dir(&site.0);
        command.env("HEADROOM_SIZES_FILE", site.path("sizes.json"));
        command
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        eventually("an empty group", || fs::remove_dir(&self.0).is_ok());
    }
}

fn tried(settings: &[(&str, &str)], script: &str) -> Vec<u32> {
    let site = Site::new();
    let group = Group::new(&site);
    settings.iter().for_each(|(name, value)| group.set(name, value));
    site.finish(&mut group.holding(&site, "", &site.script("--batch 2", script))).tried
}

#[test]
#[ignore = "needs root and cgroup v1"]
fn a_kill_is_rerun_whoever_its_victim_was() {
    assert_eq!(tried(&[], &format!("{HOG} exec tail /dev/zero")), [2, 1]);
    assert_eq!(tried(&[], &format!("{HOG} {{ tail /dev/zero; exit 1; }} 2> /dev/null")), [2, 1]);
}

#[test]
#[ignore = "needs root and cgroup v1"]
fn an_operators_kill_after_a_neighbours_is_not() {
    assert_eq!(tried(&[], "tail /dev/zero; sleep 3; kill -9 $$"), [2]);
}

#[test]
#[ignore = "needs root and cgroup v1"]
fn a_group_that_would_stall_for_good_is_rerun() {
    // It grows slowly, since the supervisor of a busy machine may have to wait for a core.
    let growing = "while head -c 4M /dev/zero; do sleep 0.03; done | tail";
    let script = format!("{HOG} setsid --wait sh -c '{growing}'");
    assert_eq!(tried(&[("memory.oom_control", "1")], &script), [2, 1]);
}

#[test]
#[ignore = "needs root and cgroup v1"]
fn a_job_that_was_killed_whole_restarts_smaller_unless_it_was_told_to_end() {
    // Version 1 has no such flag, so the supervisor is shown a folder that has.
    let setup = "m=/sys/fs/cgroup/memory; mount -t tmpfs none $m
                 echo 1 > $m/memory.oom.group; echo 200000000 > $m/memory.limit_in_bytes";
    let script = "[ -e ready ] && exit; trap ': > told' TERM; : > ready; idle";
    for (is_told, restart) in [(false, 4), (true, 8)] {
        let site = Site::new();
        let group = Group::new(&site);
        let mut command = group.holding(&site, setup, &site.script("--batch 8", script));
        let mut running = Running::start(&mut command);
        site.await_file("ready");
        if is_told {
            running.signal(Signal::TERM);
            site.await_file("told");
        }
        running.signal(Signal::KILL);
        running.wait();
        site.finish(&mut command).is(0, &[8, restart]);
    }
}
