//! `gpu-headroom fit`, with a shell in the place of Python. The Python package tests real dry runs.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::TempDir;

const GIB: u64 = 1 << 30;

/// Is given the package, the plan, a script and a batch. The script sets `$outcome`.
const PYTHON: &str = r#"#!/bin/sh
batch=$4
. "./$3"
printf %s "$outcome" >"$(printf %s "$2" | sed 's/.*"outcome":"\([^"]*\)".*/\1/')"
"#;

/// 4 GiB of weights, and 1 GiB for each row.
const TRAINING: &str = r#"echo loss 1.0
outcome='{"recorded": {
    "blocks": [[4294967296, 0, 0, "weights", false], ['$((batch << 30))', 0, 1, "activations", false]],
    "events": [{"alloc": 0}, {"alloc": 1}, {"free": 1}],
    "sites": [{"file": "<b>.py", "line": 3, "function": "f"}, {"file": "a.py", "line": 9, "function": "g"}],
    "settings": {}, "memory_fraction": null, "passes": 1, "is_complete": false,
    "guesses": [{"at": "a.py:10", "what": "a loss"}], "unseen": []}}'
"#;

struct Project(TempDir);

impl Project {
    fn new(script: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let python = folder.path().join("python");
        // Another test's child would inherit a descriptor of ours, and make the file busy.
        let mut write = Command::new("sh");
        write.args(["-c", r#"printf %s "$0" >"$1""#, PYTHON]).arg(&python).status().unwrap();
        fs::set_permissions(python, fs::Permissions::from_mode(0o755)).unwrap();
        fs::write(folder.path().join("train"), script).unwrap();
        fs::create_dir(folder.path().join("tmp")).unwrap();
        Self(folder)
    }

    fn run(&self, arguments: &str) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gpu-headroom"));
        command.current_dir(&self.0).env("TMPDIR", self.0.path().join("tmp"));
        command.arg("fit").args(arguments.split(' ')).output().unwrap()
    }

    fn text(&self, arguments: &str) -> String {
        let output = self.run(&format!("--unconfined {arguments}"));
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn error(&self, arguments: &str) -> String {
        let output = self.run(&format!("--unconfined {arguments}"));
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(2), &b""[..]), "{arguments}");
        String::from_utf8(output.stderr).unwrap()
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }
}

#[test]
fn json_has_the_fixed_keys_and_nothing_of_the_scripts() {
    let project = Project::new(TRAINING);
    let text = project.text("--json --verbose --memory 24GiB -- ./python train {batch}");
    let answer: Value = serde_json::from_str(&text).unwrap();
    assert_eq!((&answer["largest_batch"], &answer["fits"]), (&json!(19), &json!(true)));
    for key in ["peak_live_bytes", "peak_reserved_bytes", "needed_bytes"] {
        assert_eq!(answer[key], 23 * GIB, "{key}");
    }
    let outside = ["library_bytes", "context_bytes"].map(|key| answer[key].as_u64().unwrap());
    assert_eq!(answer["available_bytes"], 24 * GIB - outside[0] - outside[1]);
    assert_eq!(answer["guesses"], json!([{"at": "a.py:10", "what": "a loss"}]));
    assert_eq!(fs::read_dir(project.0.path().join("tmp")).unwrap().count(), 0);
}

#[test]
fn a_run_that_does_not_fit_is_told_what_would() {
    let text = Project::new(TRAINING).text("--card 4090 --batch 30 -- ./python train {batch}");
    for words in [
        "Does not fit RTX-4090 of 23.5 GiB at batch 30: it needs 34.0 GiB",
        "only as far as the script ran",
        "The largest batch is 19.",
        "The smallest card that fits is A100-40GB.",
        "30.0 GiB  activations      a.py:9",
        "a.py:10: a loss",
    ] {
        assert!(text.contains(words), "{words} in {text}");
    }
}

#[test]
fn the_page_shows_the_failure_and_keeps_names_as_text() {
    let project = Project::new(TRAINING);
    project.text("--card T4 --html page.html -- ./python train 30");
    let page = project.read("page.html");
    assert!(page.contains("Failures") && page.contains("a.py:9"));
    assert!(page.contains("&lt;b&gt;.py") && !page.contains("<b>.py"));
}

#[test]
fn bad_usage_names_the_cause() {
    let project = Project::new(TRAINING);
    for (arguments, cause) in [
        ("--card A100 -- ./python train", "A100-80GB"),
        ("--card T4 --memory 1G -- ./python train", "cannot be used with"),
        ("--batch 4 -- ./python train", "--batch needs {batch}"),
        ("-- ./python train {batch}", "{batch} needs --batch"),
        ("-- torchrun train", "--ranks"),
        ("-- ./python -m torch.distributed.run train", "--ranks"),
        ("-- ./python -c pass", "python SCRIPT"),
        ("-- ./python3.99 train", "cannot run"),
        ("--html train -- ./python train", "would overwrite"),
        ("--html no/page.html -- ./python train", "no such folder"),
    ] {
        let error = project.error(arguments);
        assert!(error.contains(cause), "{arguments}: {error}");
    }
}

#[test]
fn a_refusal_or_a_death_gives_no_figure() {
    let refused = Project::new(r#"outcome='{"refused": "a.py:1: cannot model it"}'"#);
    assert!(refused.error("-- ./python train").contains("a.py:1: cannot model it"));
    let error = Project::new("echo last words; kill -9 $$").error("-- ./python train");
    assert!(error.contains("SIGKILL") && error.contains("| last words"), "{error}");
}

#[test]
fn native_code_cannot_write_to_the_users_files() {
    let project = Project::new(&format!("(echo 1.0 >kept); (: >new); rm kept\n{TRAINING}"));
    fs::write(project.0.path().join("kept"), "real").unwrap();
    let output = project.run("-- ./python train 1");
    let has_no_landlock = String::from_utf8_lossy(&output.stderr).contains("no Landlock");
    assert!(output.status.success() || has_no_landlock, "{output:?}");
    assert_eq!(project.read("kept"), "real");
    assert!(!project.0.path().join("new").exists());
}
