//! Which of the failures in a log is the cause.

use gpu_core::classify::Class;

use crate::{BUG, OOM, progress, verdict};

const PEER: &str = "[rank0]: RuntimeError: Connection closed by peer";
const LAUNCHER: &str = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:";
const WRAPPER: &str = "RuntimeError: run_func_(...) API call failed at runner.cpp, line 131";
const FAULT: &str = "RuntimeError: an illegal memory access was encountered";
const WARNING: &str =
    "W0412 bfc_allocator.cc:291] GPU_0_bfc ran out of memory trying to allocate 1GiB";

#[track_caller]
fn assert_cause(log: &[&str], class: Class, evidence: &str) {
    let verdict = verdict(log.join("\n"));
    assert_eq!((verdict.class, verdict.evidence.as_str()), (class, evidence));
}

#[test]
fn a_cause_wins_over_its_after_effects() {
    assert_cause(&[OOM, PEER, BUG, "Aborted (core dumped)", LAUNCHER], Class::DeviceOom, OOM);
    assert_cause(&[PEER, OOM, LAUNCHER], Class::DeviceOom, OOM);
    assert_cause(&[BUG, PEER, LAUNCHER], Class::Other, BUG);
}

#[test]
fn the_other_ranks_may_go_on_for_long_after_the_cause() {
    let late = "[rank0]: RuntimeError: the process group is gone";
    assert_cause(&[OOM, &progress(5000), PEER, late, LAUNCHER], Class::DeviceOom, OOM);
}

#[test]
fn a_fault_wins_over_a_shortage_unless_it_is_a_peers() {
    assert_cause(&[OOM, FAULT], Class::DeviceLost, FAULT);
    assert_cause(&[FAULT, OOM], Class::DeviceLost, FAULT);
    let (first, peer) = (format!("[rank3]: {OOM}"), format!("[rank1]: {FAULT}"));
    assert_cause(&[&first, &peer], Class::DeviceOom, &first);
}

#[test]
fn a_wrapper_takes_the_class_of_the_line_that_explains_it() {
    assert_cause(&[WRAPPER], Class::SuspectedOom, WRAPPER);
    assert_cause(&[OOM, WRAPPER], Class::DeviceOom, OOM);
    assert_cause(&[BUG, WRAPPER], Class::Other, BUG);
}

#[test]
fn a_failure_that_the_program_outlived_yields_to_the_last() {
    assert_cause(&[OOM, &progress(3), BUG], Class::Other, BUG);
    assert_cause(&[OOM, &"wrote a shard\n".repeat(400), BUG], Class::Other, BUG);
    assert_cause(&[BUG, &progress(3), OOM], Class::DeviceOom, OOM);
}

#[test]
fn a_warning_counts_only_if_nothing_else_explains_the_end() {
    assert_cause(&[WARNING, BUG], Class::Other, BUG);
    assert_cause(&["INFO probe: GPU out of memory at 512 items", BUG], Class::Other, BUG);
    assert_cause(&[WARNING, &progress(1)], Class::Other, "");
    assert_cause(&[WARNING, "Aborted (core dumped)"], Class::DeviceOom, WARNING);
}

#[test]
fn a_shortage_that_the_program_handled_does_not_explain_a_crash() {
    let (handled, crash) = ("GPU out of memory, retrying with 16 items", "Segmentation fault");
    assert_cause(&[handled, crash], Class::Other, crash);
    assert_cause(&[handled, BUG], Class::Other, BUG);
    assert_cause(&[handled, handled, OOM], Class::DeviceOom, OOM);
}

#[test]
fn quoted_source_and_advice_report_nothing() {
    let frame = r#"  File "train.py", line 9, in step"#;
    assert_cause(&[frame, r#"    log("GPU out of memory")"#, BUG], Class::Other, BUG);
    let named = r#"  File "out_of_memory.py", line 9, in oom"#;
    assert_cause(&[named, "    spill()", BUG], Class::Other, BUG);
    assert_eq!(verdict(format!("{named} spill() {OOM}")).class, Class::DeviceOom);
    assert_cause(&["Use --tile to avoid GPU out of memory errors", BUG], Class::Other, BUG);
    assert_eq!(verdict("ensure_capacity hit GPU out of memory").class, Class::DeviceOom);
}

#[test]
fn a_mention_silences_only_its_own_words() {
    assert_eq!(verdict("error: cannot write oom_score_adj").class, Class::Other);
    assert_eq!(verdict("Out of memory: Killed process 7, oom_score_adj:0").class, Class::HostOom);
}

#[test]
fn advice_to_retry_is_no_sign_of_recovery() {
    let advised = "GPU out of memory. Free some before retrying";
    assert_cause(&[advised, "Aborted (core dumped)"], Class::DeviceOom, advised);
}

#[test]
fn a_guess_is_only_a_suspicion() {
    assert_eq!(verdict("the worker died, probably GPU out of memory").class, Class::SuspectedOom);
    assert_eq!(verdict("GPU out of memory, probably a long input").class, Class::DeviceOom);
}

#[test]
fn the_words_nearby_tell_whose_memory_ran_out() {
    assert_eq!(verdict("upload to the GPU\nerror: out of memory").class, Class::DeviceOom);
    assert_eq!(verdict("error: out of memory\n  in gpu/pool.rs").class, Class::DeviceOom);
    assert_eq!(verdict("parse the index\nerror: out of memory").class, Class::HostOom);
    assert_eq!(verdict("GPU 0: out of memory for a pinned buffer").class, Class::HostOom);
}
