//! The file of sizes that worked.

use std::fs;
use std::process::Stdio;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::reruns::torch;
use crate::{Running, Site};

const SCRIPT: &str = "fits ${FITS:-2} # token=secret";

fn stored(site: &Site) -> Value {
    serde_json::from_str(&site.read("sizes.json")).unwrap()
}

/// A site that remembers batch 2 for `SCRIPT`.
fn after_one_run() -> Site {
    let site = Site::new();
    site.run("--batch 8", SCRIPT).is(0, &[8, 4, 2]);
    site
}

#[test]
fn the_next_run_starts_at_the_size_that_worked() {
    let site = after_one_run();
    site.run("--batch 8", SCRIPT).is(0, &[2]).says("remembered").says("changed from 8 to 2");
    site.run("--batch 1", SCRIPT).is(0, &[1]);
    site.run("--batch 8", SCRIPT).is(0, &[2]);
    assert_eq!(stored(&site)["version"], 1);
    assert!(!site.read("sizes.json").contains("secret"));
}

#[test]
fn another_command_or_device_starts_afresh() {
    let site = after_one_run();
    site.run("--batch 8", "fits 4").is(0, &[8, 4]);
    let mut elsewhere = site.script("--batch 8", SCRIPT);
    site.finish(elsewhere.env("CUDA_VISIBLE_DEVICES", "3")).is(0, &[8, 4, 2]);
}

#[test]
fn a_flag_ignores_it_and_the_outcome_replaces_it() {
    let site = after_one_run();
    site.finish(site.script("--batch 8 --fresh", SCRIPT).env("FITS", "4")).is(0, &[8, 4]);
    site.finish(site.script("--batch 8", SCRIPT).env("FITS", "8")).is(0, &[4]);
    site.finish(site.script("--batch 8 --fresh", SCRIPT).env("FITS", "8")).is(0, &[8]);
    assert_eq!(stored(&site)["sizes"], json!({}));
}

#[test]
fn a_size_that_ran_out_too_is_not_remembered() {
    let site = Site::new();
    site.run("--batch 4", "fits 0").is(1, &[4, 2, 1]);
    assert_eq!(stored(&site)["sizes"], json!({}));
}

#[test]
fn a_restarted_job_goes_on_from_the_size_that_it_had_reached() {
    for signal in [Signal::TERM, Signal::KILL] {
        let site = Site::new();
        let script = "fits 2; [ -e ready ] && exit; : > ready; idle";
        let mut running = Running::start(&mut site.script("--batch 8", script));
        site.await_file("ready");
        running.signal(signal);
        running.wait();
        assert_eq!(site.tried(), [8, 4, 2]);
        let mut requeued = site.script("--batch 8 --fresh", script);
        requeued.env("CUDA_VISIBLE_DEVICES", "3").env("SLURM_RESTART_COUNT", "1");
        site.finish(&mut requeued).is(0, &[2]).says("unfinished");
        site.run("--batch 8", script).is(0, &[8, 4, 2]);
    }
}

#[test]
fn a_size_that_a_neighbour_forced_lasts_only_until_the_job_is_done() {
    let site = Site::new();
    let script = format!("{} || exit; test -e done", torch(4, "2", "10", "1"));
    site.run("--batch 8", &script).is(1, &[8, 4]);
    fs::write(site.path("done"), "").unwrap();
    site.run("--batch 8", &script).is(0, &[4]);
    site.run("--batch 8", &script).is(0, &[8, 4]);
}

#[test]
fn a_lock_that_is_never_released_does_not_hold_the_job() {
    let site = Site::new();
    let lock = fs::File::create(site.path("sizes.json.lock")).unwrap();
    lock.lock().unwrap();
    assert!(Running::start(&mut site.script("--batch 4", SCRIPT)).wait().success());
    site.tried();
    site.run("--batch 4", SCRIPT).is(0, &[2]);
}

#[test]
fn an_entry_expires_after_a_week() {
    let site = after_one_run();
    let age = |days: u64| {
        let mut file = stored(&site);
        for entry in file["sizes"].as_object_mut().unwrap().values_mut() {
            entry["saved_at"] = json!(entry["saved_at"].as_u64().unwrap() - days * 86_400);
        }
        fs::write(site.path("sizes.json"), file.to_string()).unwrap();
    };
    age(6);
    site.run("--batch 8", SCRIPT).is(0, &[2]);
    age(2);
    site.run("--batch 8", SCRIPT).is(0, &[8, 4, 2]);
}

#[test]
fn a_damaged_file_is_a_warning_and_is_replaced() {
    let zero = r#"{"version": 1, "sizes": {"a": {"batch": 0, "saved_at": 1}}}"#;
    for damage in ["", "{\"version\": 1, \"siz", "\0\0\0", "[]", zero] {
        let site = Site::new();
        fs::write(site.path("sizes.json"), damage).unwrap();
        site.run("--batch 4", SCRIPT).is(0, &[4, 2]).says("warning").says("damaged");
        site.run("--batch 4", SCRIPT).is(0, &[2]);
    }
}

#[test]
fn a_file_that_an_editor_saved_is_read() {
    let site = after_one_run();
    let edited = format!("\u{feff}{}\r\n\r\n", site.read("sizes.json").replace('\n', "\r\n"));
    fs::write(site.path("sizes.json"), edited).unwrap();
    site.run("--batch 8", SCRIPT).is(0, &[2]);
}

#[test]
fn a_file_of_another_version_is_left_alone() {
    let (site, newer) = (Site::new(), r#"{"version": 2, "sizes": []}"#);
    fs::write(site.path("sizes.json"), newer).unwrap();
    site.run("--batch 4", SCRIPT).is(0, &[4, 2]).says("version 2");
    assert_eq!(site.read("sizes.json"), newer);
}

#[test]
fn a_file_that_cannot_be_written_is_a_warning() {
    let site = Site::new();
    site.run("--batch 4 --sizes-file tried/sizes.json", SCRIPT).is(0, &[4, 2]).says("warning");
    site.run("--batch 4 --sizes-file .", SCRIPT).is(0, &[4, 2]).says("not a regular file");
}

#[test]
fn parallel_runs_lose_no_entry() {
    let site = Site::new();
    let start = |n| {
        Running::start(site.script("--batch 2", &format!("fits 1 # {n}")).stderr(Stdio::null()))
    };
    let runs: Vec<_> = (0..8).map(start).collect();
    assert!(runs.into_iter().all(|mut run| run.wait().success()));
    assert_eq!(stored(&site)["sizes"].as_object().unwrap().len(), 8);
}
