//! Under a real Slurm, which `.ci/slurm` starts.

use std::process::Command;
use std::{env, fs};

use crate::{Ended, PRELUDE, Site, eventually};

/// Runs a shell's `line`, in which `$RUN` is the supervisor and `$TASK` is `script` with the prelude.
fn shell(site: &Site, line: &str, script: &str) -> Ended {
    let mut command = Command::new("sh");
    command.args(["-c", line]).current_dir(&site.0);
    command
        .env("RUN", format!("{} run --sizes-file sizes.json", env!("CARGO_BIN_EXE_gpu-headroom")));
    assert!(env::var_os("SLURM_CLUSTER_FOLDER").is_some(), "run this through .ci/slurm");
    site.finish(command.env("TASK", format!("{PRELUDE}{script}")))
}

/// Task 1 runs `failure` at batch 2 once task 0 is under way with `bystander`.
fn two_tasks(flags: &str, bystander: &str, failure: &str) -> Ended {
    let script = format!(
        "[ {{batch}} = 1 ] && exit; [ $SLURM_PROCID = 0 ] && {{ {bystander}; : > ready; idle; }}
         until [ -e ready ]; do sleep 0.01; done; {failure}"
    );
    shell(&Site::new(), &format!(r#"$RUN --batch 2 -- srun -n2 {flags} sh -c "$TASK""#), &script)
}

#[test]
#[ignore = "needs Slurm"]
fn a_step_that_srun_ends_for_one_task_is_rerun() {
    two_tasks("-K", ":", "fits 1").is(0, &[2, 2, 1, 1]);
    two_tasks("-K --quiet --label", ":", "fits 1").is(0, &[2, 2, 1, 1]);
    two_tasks("-W1", "trap '' TERM", "fits 1").is(0, &[2, 2, 1, 1]);
}

#[test]
#[ignore = "needs Slurm"]
fn a_task_that_passes_its_limit_is_rerun() {
    two_tasks("-K --mem=40", ":", "exec tail /dev/zero").is(0, &[2, 2, 1, 1]).says("host_oom");
}

#[test]
#[ignore = "needs Slurm"]
fn a_bug_or_a_cancelled_step_is_not() {
    two_tasks("-K", ":", "echo 'KeyError: 3' >&2; exit 1").is(143, &[2, 2]);
    let cancel = "trap 'exit 1' TERM; complain; scancel $SLURM_JOB_ID; idle";
    assert_eq!(two_tasks("-K", ":", cancel).tried, [2, 2]);
}

#[test]
#[ignore = "needs Slurm"]
fn a_kill_inside_a_step_is_counted() {
    let line = r#"srun --mem=100 $RUN --batch 2 -- sh -c "$TASK""#;
    let ended = shell(&Site::new(), line, "[ {batch} = 1 ] || exec tail /dev/zero");
    assert_eq!(ended.says("finished, but").tried, [2, 1]);
}

#[test]
#[ignore = "needs Slurm"]
fn a_warning_arrives_once_however_it_is_sent() {
    let in_batch = r#"sbatch --wait --wrap 'exec $RUN --batch 1 -- python3 task.py {batch}'"#;
    let in_step = r#"srun $RUN --batch 1 -- python3 task.py {batch}"#;
    for (line, flag) in [(in_step, ""), (in_batch, "--batch"), (in_batch, "--full")] {
        let site = Site::new();
        let program = format!(
            "import os, signal, subprocess
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
subprocess.Popen('scancel -s USR1 {flag} $SLURM_JOB_ID', shell=True)
signal.sigtimedwait([signal.SIGUSR1], 60) and open('warnings', 'a').write('first')
signal.sigtimedwait([signal.SIGUSR1], 1) and open('warnings', 'a').write('second')"
        );
        fs::write(site.path("task.py"), program).unwrap();
        shell(&site, line, "");
        assert_eq!(site.read("warnings"), "first", "{line} {flag}");
    }
}

#[test]
#[ignore = "needs Slurm"]
fn a_shell_of_srun_is_alone_and_the_tasks_that_it_starts_are_not() {
    let site = Site::new();
    let typed = r#"[ $SLURM_PROCID = 0 ] || exit 0
        $RUN --batch 2 --fresh -- sh -c "$TASK"; srun --overlap $RUN --batch 4 -- sh -c "$TASK"; :"#;
    fs::write(site.path("typed"), typed).unwrap();
    let ended = shell(&site, "script -qc 'srun -n2 --pty sh typed' /dev/null >&2", "fits 1");
    assert_eq!(ended.says("refusing").tried, [2, 1, 4, 4]);
}

#[test]
#[ignore = "needs Slurm"]
fn a_requeued_job_goes_on_from_its_size() {
    let site = Site::new();
    let script = "fits 2; [ -n \"$SLURM_RESTART_COUNT\" ] && { : > done; exit; }
                  scontrol requeue $SLURM_JOB_ID; idle";
    let submit = r#"sbatch --parsable --wrap 'exec $RUN --batch 8 -- sh -c "$TASK"'"#;
    let submitted = shell(&site, submit, script);
    // Slurm holds a requeued job back for two minutes, and refuses it within the same second.
    let job = submitted.stdout.trim();
    let slurm =
        |program, words: &[&str]| Command::new(program).args(words).output().unwrap().stdout;
    eventually("the requeue", || slurm("squeue", &["-h", "-j", job, "-o%r"]) == b"BeginTime\n");
    std::thread::sleep(std::time::Duration::from_secs(2));
    slurm("scontrol", &["update", &format!("JobId={job}"), "StartTime=now"]);
    site.await_file("done");
    assert_eq!([submitted.tried, site.tried()].concat(), [8, 4, 2, 2]);
}
