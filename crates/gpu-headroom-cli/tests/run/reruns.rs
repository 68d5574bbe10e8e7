//! What is rerun, at which size, and with what status.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::process::Command;

use crate::Site;

#[test]
fn lack_of_memory_halves_the_batch_and_says_so() {
    let ended = Site::new().run("--batch 64", "fits 20; echo attempt $HEADROOM_ATTEMPT");
    let ended = ended.is(0, &[64, 32, 16]).says("the batch changed from 64 to 16");
    assert_eq!(ended.stdout, "attempt 3\n");
}

#[test]
fn a_cpp_program_that_aborts_on_bad_alloc_finishes() {
    let site = Site::new();
    let source = "#include <cstdlib>\n#include <vector>\n\
                  int main(int, char** v) { std::vector<char>().reserve(std::atol(v[1]) << 24); }";
    fs::write(site.path("main.cpp"), source).unwrap();
    assert!(Command::new("c++").arg("main.cpp").current_dir(&site.0).status().unwrap().success());
    let ended = site.run("--batch 64", "ulimit -c 0; ulimit -v 200000; exec ./a.out {batch}");
    ended.is(0, &[64, 32, 16, 8]).says("terminate called").says("host_oom");
}

#[test]
fn the_cause_may_be_on_stdout() {
    Site::new().run("--batch 4", "fits 2 2>&1").is(0, &[4, 2]);
}

#[test]
fn a_bug_runs_once_and_its_status_is_ours() {
    let site = Site::new();
    let ended = site.run("--batch 8", "echo 'ValueError: shapes differ' >&2; exit 42").is(42, &[8]);
    assert_eq!(ended.stderr, "ValueError: shapes differ\n");
    site.run("--batch 8", "ulimit -c 0; kill -SEGV $$").is(139, &[8]);
    site.run("--batch 8", "ulimit -c 0; kill -ABRT $$").is(134, &[8]);
}

#[test]
fn success_is_believed_whatever_was_printed() {
    Site::new().run("--batch 8", "complain").is(0, &[8]);
}

#[test]
fn it_gives_up_at_the_least_batch() {
    let ended = Site::new().run("--batch 16 --min-batch 3", "complain; exit 7");
    ended.is(7, &[16, 8, 4, 3]).says("giving up");
}

#[test]
fn a_suspicion_that_persists_stays_a_suspicion() {
    let script = "echo 'run_func_(...) API call failed at model_container_runner.cpp' >&2; exit 1";
    Site::new().run("--batch 2", script).is(1, &[2, 1]).says("suspected, but not proven");
}

#[test]
fn the_effective_batch_stays_constant() {
    let ended = Site::new().run("--batch 64 --effective-batch 90", "echo {batch}x{accum}; fits 9");
    let ended = ended.is(0, &[45, 18, 9]).says("64 does not divide");
    assert_eq!(ended.stdout, "45x2\n18x5\n9x10\n");
    assert!(!ended.stderr.contains("changed"));
}

#[test]
fn bad_usage_runs_nothing() {
    let site = Site::new();
    site.run("--batch 0", "").is(2, &[]).says("at least 1");
    site.run("--batch lots", "").is(2, &[]).says("lots");
    site.run("--batch 4 --min-batch 8", "").is(2, &[]).says("above");
    site.run("--batch 4", ": {accum}").is(2, &[]).says("needs --effective-batch");
    site.run("--batch 4 --effective-batch 8", "").is(2, &[]).says("needs {accum}");
    site.finish(&mut site.supervisor("--batch 4")).is(2, &[]).says("COMMAND");
}

#[test]
fn a_command_that_cannot_start_has_the_status_of_a_shell() {
    let site = Site::new();
    fs::write(site.path("data"), "").unwrap();
    let run = |program| site.finish(site.supervisor("--batch 4").args([program, "{batch}"]));
    run("no-such-program").is(127, &[]).says("no-such-program");
    run("./data").is(126, &[]).says("Permission denied");
}

#[test]
fn a_command_without_the_placeholder_runs_once() {
    let site = Site::new();
    let script = "echo 0 >> tried; echo 'memory allocation of 4096 bytes failed'; exit 1";
    site.finish(site.supervisor("--batch 4").args(["sh", "-c", script]))
        .is(1, &[0])
        .says("no {batch}");
}

#[test]
fn no_shell_reads_the_arguments() {
    let site = Site::new();
    let words = ["printf", "[%s]", "$HOME; *", "", "--batch={batch}", "{\"a\": {batch}}", "--"];
    let ended = site.finish(site.supervisor("--batch 4").args(words));
    assert_eq!(ended.stdout, "[$HOME; *][][--batch=4][{\"a\": 4}][--]");
}

#[test]
fn a_file_on_stdin_is_rewound_to_where_it_was() {
    let site = Site::new();
    fs::write(site.path("input"), "header\none\ntwo\n").unwrap();
    let mut input = File::open(site.path("input")).unwrap();
    input.read_exact(&mut [0; 7]).unwrap();
    let ended =
        site.finish(site.script("--batch 2", "read line; fits 1; echo $line; cat").stdin(input));
    assert_eq!(ended.is(0, &[2, 1]).stdout, "one\ntwo\n");
}

#[test]
fn a_pipe_on_stdin_prevents_a_rerun_once_it_has_been_read() {
    let site = Site::new();
    // The command refills the pipe itself, as a busy writer would.
    let run = |script: &str| {
        let (reader, mut writer) = io::pipe().unwrap();
        writer.write_all(b"one\n").unwrap();
        site.finish(site.script("--batch 2", script).stdin(reader).stdout(writer))
    };
    run("fits 1; read line").is(0, &[2, 1]);
    let script = "read line; echo two > /proc/self/fd/0; fits 1";
    run(script).is(1, &[2]).says("would get only the rest");
    run(script).is(0, &[1]);
}

/// A script that fails as PyTorch does above `fits`, with these figures in GiB.
pub(crate) fn torch(fits: u32, requested: &str, allocated: &str, free: &str) -> String {
    format!(
        "[ {{batch}} -le {fits} ] || ! echo \"torch.OutOfMemoryError: CUDA out of memory. Tried \
         to allocate {requested}.00 GiB. GPU 0 has a total capacity of 80.00 GiB of which \
         {free}.00 GiB is free. Of the allocated memory {allocated}.00 GiB is allocated by \
         PyTorch, and 0 bytes is reserved by PyTorch but unallocated.\" >&2"
    )
}

#[test]
fn it_gives_up_once_a_smaller_batch_changes_nothing() {
    let run = |script: String| Site::new().run("--batch 64", &script);
    run(torch(0, "2", "78", "1")).is(1, &[64, 32, 16]).says("changes nothing");
    run(torch(0, "100", "{batch}", "1")).is(1, &[64, 32, 16]).says("changes nothing");
    run(torch(4, "2", "$((74 + HEADROOM_ATTEMPT))", "1")).is(0, &[64, 32, 16, 8, 4]);
    run(torch(4, "{batch}0", "2", "1")).is(0, &[64, 32, 16, 8, 4]);
}

#[test]
fn one_rank_of_several_is_not_rerun() {
    let site = Site::new();
    let run = |variables: &[(&str, &str)]| {
        site.finish(site.script("--batch 4 --fresh", "fits 2").envs(variables.iter().copied()))
    };
    run(&[("RANK", "1"), ("WORLD_SIZE", "4")]).is(1, &[4]).says("Wrap the launcher");
    run(&[("OMPI_COMM_WORLD_RANK", "0"), ("OMPI_COMM_WORLD_SIZE", "2")]).is(1, &[4]);
    run(&[("RANK", "0"), ("LOCAL_RANK", "0"), ("WORLD_SIZE", "1")]).is(0, &[4, 2]);
    // A batch script, which may wrap the whole `srun`.
    run(&[("SLURM_PROCID", "0"), ("SLURM_NTASKS", "8")]).is(0, &[4, 2]);
    // Kubeflow's pods, before torchrun has started their ranks.
    run(&[("RANK", "0"), ("WORLD_SIZE", "8"), ("PET_NNODES", "1")]).is(0, &[4, 2]);
    run(&[("RANK", "0"), ("WORLD_SIZE", "8"), ("PET_NNODES", "1:2")]).is(1, &[4]);
    run(&[("RANK", "0"), ("LOCAL_RANK", "0"), ("WORLD_SIZE", "8"), ("PET_NNODES", "1")])
        .is(1, &[4]);
    let mut alone = site.script("--batch 4 --fresh --alone", "fits 2");
    site.finish(alone.env("LOCAL_RANK", "1")).is(0, &[4, 2]);
}

/// One rank runs out of memory. The other's complaint and the launcher's summary come after it.
#[test]
fn a_whole_launcher_is_rerun_on_the_cause_in_one_rank() {
    let script = "[ {batch} -le 2 ] && exit
        (echo '[rank1]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB') >&2
        (echo '[rank0]: RuntimeError: Connection closed by peer [127.0.0.1]:4242') >&2
        echo 'W0101 api.py:897] Sending process 7 closing signal SIGTERM' >&2
        echo 'W0101 api.py:916] Unable to shutdown process 7 via 15, forcefully exiting via 9' >&2
        echo 'torch.distributed.elastic.multiprocessing.errors.ChildFailedError:' >&2
        exit 1";
    Site::new().run("--batch 4", script).is(0, &[4, 2]).says("device_oom");
}

#[test]
fn srun_is_rerun_when_it_ended_a_step_for_a_failed_task() {
    const FAILED: &str = "srun: error: node1: task 1: Exited with exit code 1";
    const ENDS: &str = "srun: launch/slurm: _step_signal: Terminating StepId=2.0";
    const ABORTED: &str =
        "srun: Job step aborted: Waiting up to 32 seconds for job step to finish.";
    let tried = |reports: &[&str], status: u8| {
        let reports = reports.join("\n");
        let script =
            format!("[ {{batch}} = 1 ] && exit; complain; echo '{reports}' >&2; exit {status}");
        Site::new().run("--batch 2", &script).tried
    };
    assert_eq!(tried(&[FAILED, ENDS, "srun: error: node1: task 0: Terminated"], 143), [2, 1]);
    assert_eq!(tried(&[FAILED, ENDS, ABORTED, "srun: error: node1: task 0: Killed"], 137), [2, 1]);
    assert_eq!(tried(&["srun: error: node1: tasks 0-3: Aborted (core dumped)", ENDS], 143), [2, 1]);
    assert_eq!(tried(&[FAILED, ABORTED], 143), [2]);
    assert_eq!(tried(&[ABORTED, FAILED, ENDS], 1), [2]);
    assert_eq!(tried(&["srun: error: node1: task 1: Killed", ENDS], 143), [2]);
}

#[test]
fn a_users_rule_decides_a_rerun() {
    let site = Site::new();
    let rule = "[[rule]]\nname = 'tiles'\nclass = 'device_oom'\nany = ['no tile is left']";
    fs::write(site.path("rules.toml"), rule).unwrap();
    let mut command = site.script("--batch 2", "[ {batch} = 1 ] || ! echo 'no tile is left'");
    site.finish(&mut command).is(1, &[2]);
    site.finish(command.env("HEADROOM_RULES", "rules.toml")).is(0, &[2, 1]);
}

#[test]
fn a_sigkill_is_rerun_only_by_opt_in() {
    let site = Site::new();
    let script = "[ {batch} -le 2 ] || { complain; kill -9 $$; }";
    site.run("--batch 4", script).is(137, &[4]).says("--retry-killed");
    site.run("--batch 4 --retry-killed", script).is(0, &[4, 2]);
}

#[test]
fn so_is_a_sigkill_that_a_launcher_reports() {
    let site = Site::new();
    for report in ["exit 137", "echo 'traceback : Signal 9 (SIGKILL) received by PID 7'; exit 1"] {
        let script = format!("[ {{batch}} -le 2 ] || {{ {report}; }}");
        assert_eq!(site.run("--batch 4", &script).says("--retry-killed").tried, [4]);
        site.run("--batch 4 --retry-killed", &script).is(0, &[4, 2]);
    }
}
