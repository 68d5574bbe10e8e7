//! `xtask conformance` and `xtask stress`, on every backend that is registered.

use std::process::{Command, Output};

use serde_json::{Value, json};
use stand_in_launcher::StandIn;

/// `xtask`, kept from any real device, so that every machine gives the same results.
fn xtask(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_xtask"));
    command.args(arguments.split(' ').filter(|&word| word != "--stand-in")).arg("--stand-in");
    command
}

/// `xtask` on a CUDA driver that takes the process down when a capture begins.
fn on_a_crashing_driver(arguments: &str) -> Command {
    let mut command = xtask(arguments);
    command.args(["--backend", "cuda"]).env("HEADROOM_STAND_IN_ABORT_ON_CAPTURE", "1");
    command
}

/// Both streams of a command that must exit with `code`.
fn printed(command: &mut Command, code: i32) -> (String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(status.code(), Some(code), "{stdout}{stderr}");
    (stdout, stderr)
}

fn report(command: &mut Command, code: i32) -> Value {
    serde_json::from_str(&printed(command.arg("--json"), code).0).unwrap()
}

/// The report's entries, once it is known that each backend has one and names its driver truly.
/// OpenCL has no stand-in, and `.ci/opencl` runs it on a real driver.
fn each_backend(report: &Value) -> Vec<&Value> {
    let entries = report["backends"].as_array().unwrap();
    for backend in gpu_headroom::backends().unwrap() {
        let entry = entries.iter().find(|entry| entry["name"] == backend.name()).unwrap();
        let driver = if StandIn::exists_for(backend.name()) { "stand-in" } else { "none" };
        assert!(entry["driver"] == driver || backend.name() == "opencl", "{entry}");
    }
    entries.iter().filter(|entry| entry["name"] != "opencl").collect()
}

/// `.ci/conformance` runs all the cases.
#[test]
fn every_backend_passes_a_short_run() {
    let mut command = xtask("conformance registry:: copies:: failure_3 loss:: capture::");
    for entry in each_backend(&report(&mut command, 0)) {
        assert!(entry["failed"] == 0 && entry["passed"].as_u64() >= Some(20), "{entry}");
    }
}

#[test]
fn every_backend_survives_a_round_of_each_kind() {
    for seed in [2, 3] {
        let report = report(&mut xtask(&format!("stress --ops 4000 --seed {seed}")), 0);
        assert!(report["violations"] == 0 && report["faults"].as_u64() > Some(0), "{report}");
        for entry in each_backend(&report) {
            assert!(entry["ops"] == 4000 && entry["comparisons"].as_u64() > Some(0), "{entry}");
        }
    }
}

#[test]
fn a_crash_fails_one_case_in_the_table_and_in_junit() {
    let junit = tempfile::NamedTempFile::new().unwrap();
    let mut command = on_a_crashing_driver("conformance an_empty_graph a_stream_runs_in_order");
    let (table, _) = printed(command.arg("--junit").arg(junit.path()), 1);
    let row = |case| table.lines().find(|line| line.contains(case)).unwrap();
    assert!(row("case").contains("cuda (stand-in)"), "{table}");
    assert!(row("an_empty_graph").contains("FAILED"), "{table}");
    assert!(row("a_stream_runs_in_order").contains("| ok"), "{table}");
    assert!(
        table.contains("1 passed, 1 failed, 0 skipped") && table.contains("SIGABRT"),
        "{table}"
    );

    let xml = std::fs::read_to_string(junit).unwrap();
    assert_eq!([xml.matches("<testcase ").count(), xml.matches("<failure").count()], [2, 1]);
}

#[test]
fn a_process_that_passes_its_time_limit_fails() {
    let (text, _) = printed(&mut xtask("stress --backend sim --timeout 0.001 --ops 50000"), 1);
    assert!(text.contains("no result within 1ms"), "{text}");
}

#[test]
fn a_skip_is_not_a_pass() {
    let mut command = xtask("conformance --backend host each_device_has_its_own_pool");
    let entry = &report(&mut command, 0)["backends"][0];
    assert_eq!(json!([entry["passed"], entry["failed"], entry["skipped"]]), json!([0, 0, 1]));
}

#[test]
fn a_violation_prints_the_command_that_repeats_it() {
    let (first, _) = printed(&mut on_a_crashing_driver("stress --seed 4 --ops 20000"), 1);
    let (_, again) = first.split_once("to reproduce: cargo xtask ").unwrap();
    let (second, _) = printed(&mut on_a_crashing_driver(again.trim()), 1);
    assert_eq!(first, second);
}

#[test]
fn bad_usage_names_its_cause() {
    for (arguments, cause) in [
        ("conformance --backend voodoo", "voodoo"),
        ("conformance no_such_case", "no_such_case"),
        ("conformance --backend sim --device 9", "no device 9"),
        ("conformance --junit /no/such/folder.xml", "/no/such/folder.xml"),
        ("stress --ops 0", "--ops"),
    ] {
        let (_, complaint) = printed(&mut xtask(arguments), 2);
        assert!(complaint.contains(cause), "{arguments}: {complaint}");
    }
}
