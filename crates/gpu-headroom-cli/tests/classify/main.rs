//! `gpu-headroom classify`, with every backend's rules.

mod files;

use std::io::{Seek, Write};
use std::process::{Command, Output};

use gpu_headroom::Class;
use serde_json::{Value, json};

const LOG: &str = "step 7\r\nRuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB\r\n";

fn command(arguments: &[&str], stdin: impl AsRef<[u8]>) -> Command {
    let mut input = tempfile::tempfile().unwrap();
    input.write_all(stdin.as_ref()).and_then(|()| input.rewind()).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpu-headroom"));
    command.arg("classify").args(arguments).stdin(input).env_remove("HEADROOM_RULES");
    command
}

fn classify(arguments: &[&str], stdin: impl AsRef<[u8]>) -> Output {
    command(arguments, stdin).output().unwrap()
}

fn verdicts(output: &Output) -> Vec<Value> {
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    let lines = str::from_utf8(&output.stdout).unwrap().lines();
    lines.map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn classify_each<'a>(texts: impl IntoIterator<Item = &'a str>) -> Vec<Value> {
    let records: String =
        texts.into_iter().map(|text| format!("{}\n", json!({"text": text}))).collect();
    verdicts(&classify(&["--jsonl"], records))
}

#[test]
fn each_library_is_understood() {
    let (mut class, mut cases) = (Class::Other, Vec::new());
    for paragraph in include_str!("messages.txt").trim_end().split("\n\n").skip(1) {
        if let Ok(heading) = paragraph.trim_matches(['[', ']']).parse() {
            class = heading;
            continue;
        }
        let (text, bytes) = paragraph.split_once("\n=> ").unwrap_or((paragraph, ""));
        cases.push((text, json!([class.name(), bytes.parse::<u64>().ok()])));
    }
    let verdicts = classify_each(cases.iter().map(|(text, _)| *text));
    assert_eq!(verdicts.len(), cases.len());
    let wrong: Vec<_> = (cases.iter().zip(&verdicts))
        .filter(|((_, expected), v)| *expected != json!([v["class"], v["requested_bytes"]]))
        .map(|((text, expected), verdict)| format!("{text}\nexpected {expected}, got {verdict}"))
        .collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n\n"));
}

#[test]
fn the_vendor_is_the_stack_that_failed() {
    let (texts, vendors): (Vec<_>, Vec<_>) = [
        ("cudaMalloc failed: out of memory", "cuda"),
        ("found 2 ROCm devices\ncudaMalloc failed: out of memory", "rocm"),
        ("torch.OutOfMemoryError: NPU out of memory", "ascend"),
        ("RuntimeError: MPS backend out of memory", "other"),
        ("using cuda:0\nMemoryError", "none"),
        ("the climbers ascend, hip to hip\nCUDA out of memory", "cuda"),
        ("use_npu=False\nCUDA out of memory", "cuda"),
    ]
    .into_iter()
    .unzip();
    let verdicts = classify_each(texts);
    assert_eq!(verdicts.iter().map(|verdict| &verdict["vendor"]).collect::<Vec<_>>(), vendors);
}

#[test]
fn a_person_is_shown_the_verdict_the_line_and_what_to_do() {
    let shown = String::from_utf8(classify(&[], LOG).stdout).unwrap();
    for part in ["device_oom", "line 2    RuntimeError: CUDA out", "GiB requested", "smaller batch"]
    {
        assert!(shown.contains(part), "{shown}");
    }
}

#[test]
fn records_keep_their_ids_and_may_have_blank_lines_between() {
    let records =
        "\u{feff}{\"id\":7,\"text\":\"\\udcff MemoryError\"}\r\n\r\n{\"text\":\"\",\"more\":1}";
    let verdicts = verdicts(&classify(&["--jsonl"], records));
    let found: Vec<_> = verdicts.iter().map(|v| json!([v["id"], v["class"], v["retry"]])).collect();
    assert_eq!(found, [json!([7, "host_oom", true]), json!([null, "other", false])]);
}

#[test]
fn records_are_read_as_python_writes_them() {
    let id = "1267650600228229401496703205377";
    let records = format!(
        "{{\"id\": {id}, \"loss\": [NaN, -Infinity], \"text\": \"KeyError: \\\"NaN\\\"\"}}\n\
         {{\"text\": null}}"
    );
    let output = classify(&["--jsonl"], records);
    assert!(output.stdout.starts_with(format!("{{\"id\":{id},").as_bytes()), "{output:?}");
    let evidence: Vec<_> = verdicts(&output).iter().map(|v| v["evidence"].clone()).collect();
    assert_eq!(evidence, ["KeyError: \"NaN\"", ""]);
}

#[test]
fn a_full_disk_is_not_blamed_on_the_input() {
    let full = std::fs::File::create("/dev/full").unwrap();
    let output = command(&["--jsonl"], "{\"text\":\"\"}").stdout(full).output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot write"), "{output:?}");
}

#[test]
fn help_that_cannot_be_written_is_an_error() {
    let full = std::fs::File::create("/dev/full").unwrap();
    assert_eq!(command(&["--help"], "").stdout(full).status().unwrap().code(), Some(2));
    assert_eq!(command(&["--help"], "").output().unwrap().status.code(), Some(0));
}

#[test]
fn rules_come_from_a_flag_or_the_environment() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let rules = "[[rule]]\nname = 'ours'\nclass = 'too_large'\nany = ['too many tiles']\n\
        advice = \"\\u001b[2J\"";
    std::fs::write(&file, rules).unwrap();
    let path = file.path().to_str().unwrap();
    let by_flag = classify(&["--json", "--rules", path], "too many tiles");
    let by_variable = command(&["--json"], "too many tiles").env("HEADROOM_RULES", path).output();
    for output in [by_flag, by_variable.unwrap()] {
        assert_eq!(verdicts(&output)[0]["rule"], "ours");
    }
    assert!(!classify(&["--rules", path], "too many tiles").stdout.contains(&0x1b));
}

#[test]
fn an_empty_log_is_pointed_out() {
    let output = classify(&["--json"], "");
    assert!(output.status.success() && String::from_utf8_lossy(&output.stderr).contains("empty"));
}

#[test]
fn bad_input_exits_with_2_and_names_the_cause() {
    let cases: [(&[&str], &[u8], &str); 6] = [
        (&[], b"PK\x03\x04", "zip archive"),
        (&[], b"{\"cells\": [{\"cell_type\"", "not a whole notebook"),
        (&["no-such.log"], b"", "cannot read no-such.log"),
        (&["--rules", "no-such.toml"], b"", "no-such.toml"),
        (&["--jsonl"], b"{\"text\":\"\"}\n{\"log\":\"\"}", "line 2"),
        (&[], b"\x1f\x8b\x08\0\0\0\0\0", "cannot read stdin"),
    ];
    for (arguments, stdin, cause) in cases {
        let output = classify(arguments, stdin);
        assert_eq!(output.status.code(), Some(2), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
    }
}
