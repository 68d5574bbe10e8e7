//! The command plays the kernel here: it writes the files of a made-up cgroup.

use std::fs;

use tempfile::TempDir;

use super::*;

const V1: [&str; 3] = ["4:memory:/", "cgroup none rw,memory", "memory.oom_control"];
const V2: [&str; 3] = ["0::/", "cgroup2 none rw", "memory.events"];

struct Cgroup(TempDir, &'static str);

impl Cgroup {
    fn new([group, filesystem, counter]: [&'static str; 3], files: &[(&str, &str)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
        fs::create_dir(folder.path().join("self")).unwrap();
        write("self/cgroup", group);
        let point = folder.path().display();
        write("self/mountinfo", &format!("1 1 0:1 / {point} rw - {filesystem}\n"));
        write(counter, "oom_kill 0\n");
        write("memory.current", "0");
        files.iter().for_each(|(name, text)| write(name, text));
        Self(folder, counter)
    }

    /// Runs `script` from batch 16, and gives the last batch and its status.
    fn run(&self, script: &str) -> (u32, u8) {
        let (folder, counter) = (self.0.path().to_str().unwrap(), self.1);
        let prelude = format!(
            "cd $0; : {{batch}}; count() {{ echo oom_kill $HEADROOM_ATTEMPT > {counter}; }}\n"
        );
        let supervisor = Supervisor::new(["sh", "-c", &(prelude + script), folder], 16);
        let supervisor = Supervisor { limits: Limits::under(self.0.path()), ..supervisor };
        // A notice comes between any two attempts, when a dead command's memory is free again.
        let free = |_: Notice<'_>| fs::write(self.0.path().join("memory.current"), "0").unwrap();
        let finished = supervisor.alone(true).run(free).unwrap();
        (finished.size.batch, finished.exit_code())
    }
}

#[test]
fn a_kill_is_rerun_only_while_the_cgroup_counts_it() {
    for version in [V1, V2] {
        // Held up after counting, the command would seem to have outlived the kill.
        let script = "[ {batch} -gt 4 ] && count; exit 137";
        assert_eq!(Cgroup::new(version, &[]).run(script), (4, 137));
    }
}

#[test]
fn any_failure_after_a_counted_kill_is_rerun() {
    let script = "[ {batch} = 4 ] || { count; echo 'BrokenProcessPool' >&2; exit 1; }";
    assert_eq!(Cgroup::new(V2, &[]).run(script), (4, 0));
}

#[test]
fn a_kill_that_the_command_outlived_does_not_explain_a_later_one() {
    assert_eq!(Cgroup::new(V2, &[]).run("count; sleep 3; kill -9 $$"), (16, 137));
}

#[test]
fn the_command_is_killed_before_a_limit_that_would_end_or_stall_the_job() {
    let whole = [("memory.max", "1000000000"), ("memory.oom.group", "1")];
    for files in [&whole[..], &[("memory.high", "980000000")]] {
        let script = "[ {batch} = 4 ] && exit; echo 990000000 > memory.current; sleep 60";
        assert_eq!(Cgroup::new(V2, files).run(script), (4, 0));
    }
}

#[test]
fn an_ordinary_limit_is_left_to_the_kernel() {
    let files = [("memory.max", "1000000000")];
    assert_eq!(Cgroup::new(V2, &files).run("echo 999999999 > memory.current; sleep 0.3"), (16, 0));
}
