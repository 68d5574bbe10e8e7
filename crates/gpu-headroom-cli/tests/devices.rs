//! `devices` and `completions`. What `devices` says of a vendor's driver is tested with its backend.

use std::process::Command;

use serde_json::Value;

fn output_of(arguments: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_gpu-headroom")).args(arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn every_backend_has_devices_or_a_reason() {
    let report: Value = serde_json::from_str(&output_of(&["devices", "--json"])).unwrap();
    let backends = report["backends"].as_array().unwrap();
    let mut names: Vec<_> = backends.iter().map(|row| row["name"].as_str().unwrap()).collect();
    names.sort_unstable();
    assert_eq!(names, ["ascend", "cuda", "host", "opencl", "rocm", "sim"]);

    let table = output_of(&["devices"]);
    for row in backends {
        let has_devices = !row["devices"].as_array().unwrap().is_empty();
        assert_eq!(row["available"], has_devices);
        assert_eq!(row["reason"].is_null(), has_devices);
        assert!(table.contains(row["reason"].as_str().or(row["name"].as_str()).unwrap()));
    }
}

#[test]
fn completions_know_the_flags() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(output_of(&["completions", shell]).contains("min-capacity"));
    }
}
