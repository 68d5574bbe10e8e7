//! `HEADROOM_TRACE`, and `gpu-headroom explain` and `replay` on what it writes.

use std::path::Path;
use std::process::{Command, Output};
use std::{env, fs};

use serde_json::{Value, json};
use tempfile::TempDir;

const MIB: usize = 1 << 20;

fn program(folder: &Path, arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpu-headroom"));
    command.current_dir(folder).args(arguments.split(' ')).output().unwrap()
}

fn json(folder: &Path, arguments: &str) -> Value {
    let output = program(folder, &format!("{arguments} --json"));
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Runs the test called `name` again as a traced program that does `job`, and returns its folder.
fn traced(name: &str, file: &str, job: fn() -> !) -> TempDir {
    if env::var_os("TRACED_CHILD").is_some() {
        job();
    }
    let folder = TempDir::new().unwrap();
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", name]).env("TRACED_CHILD", "1").env("HEADROOM_TRACE", file);
    child.current_dir(&folder).output().unwrap();
    folder
}

fn stream() -> gpu_headroom::Stream {
    let device = gpu_headroom::sim::SimDevice::builder().capacity(1 << 30).build();
    gpu_headroom::Gpu::builder().open_device(device).unwrap().stream().unwrap()
}

#[test]
fn each_pool_is_written_when_the_process_exits() {
    let folder = traced("each_pool_is_written_when_the_process_exits", "run.csv.gz", || {
        let _held = [100, 200].map(|bytes| stream().alloc::<u8>(bytes).unwrap());
        std::process::exit(0)
    });
    for (file, bytes) in [("run.csv.gz", 100), ("run.1.csv.gz", 200)] {
        let report = json(folder.path(), &format!("explain {file}"));
        assert_eq!((&report["peak_live_bytes"], &report["ooms"]), (&json!(bytes), &json!([])));
        assert_eq!(report["lines"][0]["file"], file!());
    }
}

#[test]
fn a_failure_is_written_even_if_the_process_then_dies() {
    let folder = traced("a_failure_is_written_even_if_the_process_then_dies", "run.csv", || {
        let _held = [768 * MIB; 2].map({
            let stream = stream();
            move |bytes| stream.alloc::<u8>(bytes)
        });
        // SAFETY: it ends the process, and runs none of its exit handlers.
        unsafe { libc::_exit(1) }
    });
    json(folder.path(), "explain run.csv --html run.html");
    let report = json(folder.path(), "explain run.csv --html run.html");
    assert_eq!(report["ooms"][0]["size"], 768 * MIB);
    assert_eq!(report["diagnoses"][0]["cause"], "too_big");
    assert!(fs::read_to_string(folder.path().join("run.html")).unwrap().contains("too big"));
}

fn with_rows(rows: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("t.csv"), format!("op,id,bytes,stream\n{rows}")).unwrap();
    folder
}

#[test]
fn replay_reports_every_key() {
    let folder = with_rows("alloc,a,9000000,0\nfree,a,,\n");
    let report = json(folder.path(), "replay t.csv --capacity 4MiB --min-capacity");
    let has = |object: &Value, keys: &str| {
        keys.split_whitespace().for_each(|key| assert!(!object[key].is_null(), "{key}"));
    };
    has(&report, "expandable ops allocs streams peak_live peak_reserved warm_ns_per_pair capacity");
    has(&report, "min_capacity non_monotonic lowest_fit highest_oom exhaustive");
    for (outcome, oom) in [("unlimited", false), ("at_capacity", true), ("at_min_capacity", false)]
    {
        assert_eq!(report[outcome]["oom"], oom);
        has(&report[outcome], "ops_done peak_reserved cache_flushes");
        has(&report[outcome]["calls"], "malloc free create release map unmap set_access reserve");
        has(&report[outcome]["calls"], "refused event_create event_record event_query sync");
    }
    assert_eq!(report["min_capacity"], 10 * MIB);
}

#[test]
fn bad_input_exits_with_2_and_names_the_cause() {
    let (good, bad) = (with_rows("alloc,a,1,0\n"), with_rows("free,a,,\n"));
    for (folder, arguments, cause) in [
        (&bad, "replay t.csv", "t.csv: line 2: id \"a\" is not live"),
        (&good, "replay t.csv --capacity 0", "--capacity must be above 0"),
        (&good, "explain missing.pickle", "missing.pickle: No such file"),
        (&good, "explain t.csv --device 1", "device 1 is not in the file"),
        (&good, "explain t.csv --html ./t.csv", "would overwrite ./t.csv"),
        (&good, "explain --html t.csv other.csv", "would overwrite t.csv"),
        (&good, "explain t.csv --html no/page.html", "cannot write no/page.html"),
    ] {
        let output = program(folder.path(), arguments);
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
    }
}
