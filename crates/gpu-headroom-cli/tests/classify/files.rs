//! Logs as users hand them over.

use std::fs;
use std::io::Write;

use serde_json::{Value, json};

use crate::{LOG, classify, verdicts};

fn verdict(file: impl AsRef<[u8]>) -> Value {
    verdicts(&classify(&["--json"], file)).remove(0)
}

/// `LOG` in each format that is read.
fn compressed() -> [Vec<u8>; 4] {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    let mut bzip2 = bzip2::write::BzEncoder::new(Vec::new(), Default::default());
    let mut xz =
        lzma_rust2::XzWriter::new(Vec::new(), lzma_rust2::XzOptions::with_preset(0)).unwrap();
    let mut zstd = zstd::Encoder::new(Vec::new(), 0).unwrap();
    zstd.include_checksum(true).unwrap();
    for encoder in [&mut gzip as &mut dyn Write, &mut bzip2, &mut xz, &mut zstd] {
        encoder.write_all(LOG.as_bytes()).and_then(|()| encoder.flush()).unwrap();
    }
    [gzip.finish(), bzip2.finish(), xz.finish(), zstd.finish()].map(Result::unwrap)
}

#[test]
fn a_log_in_utf_16_or_compressed_reads_the_same() {
    let utf16 = format!("\u{feff}{LOG}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let plain = verdict(LOG);
    assert_eq!(plain["requested_bytes"], 2u64 << 30);
    for file in compressed().into_iter().chain([utf16]) {
        assert_eq!(verdict(file), plain);
    }
}

#[test]
fn a_compressed_log_that_lacks_its_end_is_read_with_a_warning() {
    for file in compressed() {
        let output = classify(&[], &file[..file.len() - 3]);
        assert!(String::from_utf8_lossy(&output.stdout).contains("device_oom"), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains("cut short"), "{output:?}");
    }
}

#[test]
fn among_the_logs_of_a_job_the_cause_is_found() {
    let folder = tempfile::tempdir().unwrap();
    let logs = ["step 7", "RuntimeError: Connection closed by peer", LOG, ""];
    let paths = [0, 1, 2, 3].map(|rank| format!("{}/rank{rank}.log", folder.path().display()));
    paths.iter().zip(logs).for_each(|(path, log)| fs::write(path, log).unwrap());
    let arguments: Vec<_> = paths.iter().map(String::as_str).chain(["--json"]).collect();
    let job = verdicts(&classify(&arguments, "")).remove(0);
    assert_eq!([&job["class"], &job["file"]], ["device_oom", &paths[2]]);
    assert_eq!([&job["files"][1]["rule"], &job["files"][1]["file"]], ["peer-failed", &paths[1]]);
}

#[test]
fn a_notebook_is_judged_by_the_last_error_that_ran() {
    let cell = |count, name, value| {
        let picture = json!({ "data": { "text/plain": ["CUDA out of memory"] } });
        let error = json!({ "ename": name, "evalue": value, "traceback": [] });
        let source = ["# CUDA out of memory"];
        json!({ "execution_count": count, "source": source, "outputs": [picture, error] })
    };
    for (count, evidence) in [(1, "RuntimeError: CUDA out of memory"), (3, "NameError: no 'cfg'")] {
        let cells =
            [cell(count, "NameError", "no 'cfg'"), cell(2, "RuntimeError", "CUDA out of memory")];
        let found = verdict(format!("{:#}", json!({ "cells": cells })));
        assert_eq!((&found["evidence"], &found["line"]), (&json!(evidence), &Value::Null));
    }
}
