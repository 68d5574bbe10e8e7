//! `gpu-headroom classify`, with every backend's rules.

use std::io::{Read, Seek, Write};
use std::process::{Command, Output};

use flate2::Compression;
use flate2::read::GzEncoder;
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
fn a_log_in_utf_16_or_gzipped_reads_the_same() {
    let utf16: Vec<_> =
        format!("\u{feff}{LOG}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let plain = verdicts(&classify(&["--json"], LOG));
    assert_eq!(plain[0]["requested_bytes"], 2u64 << 30);
    assert_eq!(verdicts(&classify(&["--json"], utf16)), plain);
    let mut gzipped = Vec::new();
    GzEncoder::new(LOG.as_bytes(), Compression::fast()).read_to_end(&mut gzipped).unwrap();
    assert_eq!(verdicts(&classify(&["--json"], gzipped)), plain);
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
fn rules_come_from_a_flag_or_the_environment() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let rules = "[[rule]]\nname = 'ours'\nclass = 'too_large'\nany = ['too many tiles']";
    std::fs::write(&file, rules).unwrap();
    let path = file.path().to_str().unwrap();
    let by_flag = classify(&["--json", "--rules", path], "too many tiles");
    let by_variable = command(&["--json"], "too many tiles").env("HEADROOM_RULES", path).output();
    for output in [by_flag, by_variable.unwrap()] {
        assert_eq!(verdicts(&output)[0]["rule"], "ours");
    }
}

#[test]
fn an_empty_log_is_pointed_out() {
    let output = classify(&["--json"], "");
    assert!(output.status.success() && String::from_utf8_lossy(&output.stderr).contains("empty"));
}

#[test]
fn bad_input_exits_with_2_and_names_the_cause() {
    let cases: [(&[&str], &[u8], &str); 4] = [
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
