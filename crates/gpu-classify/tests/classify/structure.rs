//! The failure that ended the program is found by the structure of the log.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use gpu_core::classify::{Class, Diagnosis, Failure};

use crate::{BUG, NEUTRAL, OOM, progress, verdict};

const HANDLING: &str = "During handling of the above exception, another exception occurred:";
const NATIVE: &str = "pool.cc:88] GPU out of memory, 3 GiB requested";

/// A traceback through `functions`, outermost first.
fn through(functions: &[&str], exception: &str) -> String {
    let frame = |name| format!("  File \"job.py\", line 9, in {name}\n    work()\n    ^^^^^^\n");
    let frames: String = functions.iter().map(frame).collect();
    format!("Traceback (most recent call last):\n{frames}{exception}")
}

fn uncaught(exception: &str) -> String {
    through(&["<module>", "main"], exception)
}

fn prefixed(prefix: &str, text: &str) -> String {
    text.lines().map(|line| format!("{prefix}{line}\n")).collect()
}

#[track_caller]
fn assert_evidence(log: &[&str], evidence: &str) {
    let found = verdict(log.join("\n")).evidence;
    assert!(found.ends_with(evidence) && found.is_empty() == evidence.is_empty(), "{found:?}");
}

#[test]
fn the_last_traceback_is_judged() {
    assert_evidence(&[NATIVE, "using 9 items", &uncaught(BUG)], BUG);
    assert_evidence(&[&through(&["probe"], OOM), &uncaught(BUG)], BUG);
    assert_evidence(&[&through(&["probe"], BUG), &uncaught(OOM)], OOM);
    assert_evidence(&[NATIVE, &uncaught("shards.Corrupt: 3 of 9")], "shards.Corrupt: 3 of 9");
    assert_evidence(&[&uncaught(BUG), "epilog: few jobs are short of memory"], BUG);
}

#[test]
fn its_chain_is_judged_with_it() {
    assert_evidence(&[&through(&["step"], OOM), HANDLING, &uncaught(BUG)], OOM);
    let killed = "RuntimeError: a loader is killed by signal: Killed.";
    assert_evidence(&[&uncaught(BUG), HANDLING, &uncaught(killed)], killed);
}

#[test]
fn an_exception_that_only_passes_a_failure_on_is_explained_by_it() {
    for exception in ["ValueError: Failed to create a context", "AssertionError", "queue.Empty"] {
        assert_evidence(&[NATIVE, &uncaught(exception)], NATIVE);
    }
    let own = "OSError: failed to open a.json: no such file";
    assert_evidence(&[NATIVE, &uncaught(own)], own);
}

#[test]
fn a_side_thread_or_another_rank_does_not_hide_the_cause() {
    for lead in ["Exception ignored in: <function Loader.__del__>", "Exception in thread pin:"] {
        assert_evidence(&[&uncaught(OOM), lead, &through(&["run"], BUG)], OOM);
    }
    let [first, second] = [("[rank1]: ", OOM), ("[rank0]: ", BUG)];
    let [first, second] = [first, second].map(|(rank, error)| prefixed(rank, &uncaught(error)));
    assert_evidence(&[&first, &second], OOM);
    assert_evidence(&[&first, &uncaught(BUG)], OOM);
}

#[test]
fn the_exception_is_the_evidence_and_not_its_banner() {
    let banner =
        "spawn.ProcessRaisedException: \n-- Process 1 terminated with the following error:";
    assert_evidence(&[banner, &uncaught(BUG)], BUG);
    let glibc = "ImportError: /lib64/libc.so.6: version `GLIBC_2.32' not found";
    assert_evidence(&[glibc], glibc);
    let wrapper = uncaught("torch.OutOfMemoryError: Caught OutOfMemoryError in replica 0.");
    let original = format!("{wrapper}\nOriginal {}", through(&["call"; 20], OOM));
    assert_eq!(verdict(original).requested_bytes, Some(2 << 30));
}

#[test]
fn an_exception_with_no_message_is_found_after_a_prefix() {
    assert_eq!(verdict(prefixed("[rank0]: ", &uncaught("MemoryError"))).class, Class::HostOom);
}

#[test]
fn a_panic_or_an_abort_ends_the_program_too() {
    let panic = "thread 'main' panicked at src/main.rs:4:5:";
    assert_evidence(&[NATIVE, panic, "the row is empty"], "the row is empty");
    let abort = "terminate called after throwing an instance of 'std::out_of_range'";
    assert_evidence(&[NATIVE, abort, "  what():  map::at", "Aborted"], "map::at");
    let abort = "terminate called after throwing an instance of 'std::bad_alloc'";
    assert_evidence(&[abort, "  what():  tile 7", "Aborted"], abort);
}

#[test]
fn a_message_goes_on_over_indented_lines_and_its_causes() {
    let (panic, cause) = ("thread 'main' panicked at src/main.rs:4:5:", "not enough memory left");
    let indented = format!("    {cause}");
    assert_evidence(&[panic, "Validation Error\n\nCaused by:\n    in a buffer", &indented], cause);
    let python = uncaught(&format!("RuntimeError: a bad pass\n{indented}"));
    assert_evidence(&[&prefixed("[rank0]: ", &python)], cause);
    // Output that was held back, and the user's own values.
    assert_evidence(&[panic, "a bad pass", "totals:", &indented], "a bad pass");
    assert_evidence(&[&uncaught("ValueError: rows differ"), &indented], "rows differ");
}

#[test]
fn source_is_passed_over_as_each_tool_shows_it() {
    let (header, code) = ("Traceback (most recent call last)", "hint = GPU_OUT_OF_MEMORY");
    for source in [
        format!("{header}:\n  File \"a.py\", line 1, in f\n    f(\n    {code})\nAssertionError"),
        format!("{header}\nCell In[3], line 2\n      1 {code}\n----> 2 f()\nAssertionError"),
        format!("╭─ {header} ─╮\n│ ❱ 2 {code} │\n╰──╯\nAssertionError"),
        format!("____ test_step ____\n    {code}\n>   assert x\nE   AssertionError"),
    ] {
        assert_evidence(&[&source], "AssertionError");
    }
}

#[test]
fn a_failure_that_was_outlived_explains_no_end() {
    let class = |log: &[&str], raw| {
        let log = log.join("\n");
        let failure = Failure::default().with_stderr(log.as_bytes());
        NEUTRAL.verdict(&failure.with_status(ExitStatus::from_raw(raw))).class
    };
    for status in [1 << 8, 11] {
        assert_eq!(class(&[&uncaught(OOM), &progress(50)], status), Class::Other);
        assert_eq!(class(&[NATIVE, &progress(9)], status), Class::Other);
    }
    assert_eq!(class(&[NATIVE, &progress(50), "EOFError: ran out of input"], 1 << 8), Class::Other);
    let advice = verdict(format!("{NATIVE}\n{}", progress(50))).advice;
    assert!(advice.contains("on line 1, but the program went on"), "{advice}");
}

#[test]
fn late_output_does_not_show_that_it_was() {
    assert_evidence(&[&uncaught(OOM), &progress(10)], OOM);
    assert_evidence(&[&through(&["_run_module_as_main"], OOM), &progress(300)], OOM);
    let launcher = "srun: error: n1: task 0: Exited with exit code 1";
    assert_evidence(&[&uncaught(OOM), launcher, &progress(5000)], OOM);
}

#[test]
fn an_error_at_hand_owes_nothing_to_what_stderr_held() {
    let error = Box::<dyn std::error::Error>::from(BUG);
    let failure = Failure::default().with_error(&*error).with_stderr(OOM.as_bytes());
    assert_eq!(NEUTRAL.verdict(&failure).evidence, BUG);
}

#[test]
fn the_frames_tell_that_the_weights_do_not_fit() {
    let diagnosis = |functions| verdict(through(functions, OOM)).diagnosis;
    assert_eq!(diagnosis(&["main", "from_pretrained"]), Some(Diagnosis::WeightsDoNotFit));
    assert_eq!(diagnosis(&["main", "forward", "set_module_tensor_to_device"]), None);
    let moved = uncaught(OOM).replace("work()", "param_applied = fn(param)");
    assert_eq!(verdict(moved).diagnosis, Some(Diagnosis::WeightsDoNotFit));
}

#[test]
fn a_json_log_reads_as_the_plain_one() {
    let record = serde_json::json!({ "level": "ERROR", "exc_info": uncaught("MemoryError") });
    let found = verdict(format!("{{\"step\": 1}}\n{record}"));
    assert_eq!((found.class, found.line), (Class::HostOom, Some(2)));
    assert_evidence(&[r#"{"log":"Killed\n","stream":"stderr"}"#], "Killed");
    assert_evidence(&[r#"{"msg":"loaded","prompt":"is my GPU out of memory?"}"#], "");
    let warning = r#"{"level":"warn","msg":"GPU out of memory"}"#;
    assert_evidence(&[warning, r#"{"msg":"train","step":7}"#], "");
}
