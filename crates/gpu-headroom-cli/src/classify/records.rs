//! The records of `--jsonl`.

use std::io::{BufRead, Read};

use anyhow::{Context, ensure};
use gpu_headroom::display_size;
use serde::Deserialize;
use serde_json::value::RawValue;

/// The longest line, which has to be held whole.
const MAX_RECORD: u64 = 16 << 20;

#[derive(Deserialize)]
#[serde(expecting = "an object with a `text`")]
pub(super) struct Record {
    /// Bytes, since Python writes a log's stray ones as lone surrogates, which a string refuses.
    #[serde(with = "serde_bytes")]
    pub(super) text: Option<Vec<u8>>,
    /// As it was written, so that no number is rounded.
    pub(super) id: Option<Box<RawValue>>,
}

pub(super) fn read(mut input: impl BufRead) -> impl Iterator<Item = anyhow::Result<Record>> {
    let (mut line, mut number) = (Vec::new(), 0_u64);
    let mut next = move || {
        loop {
            line.clear();
            number += 1;
            let length = input.by_ref().take(MAX_RECORD + 1).read_until(b'\n', &mut line)? as u64;
            ensure!(
                length <= MAX_RECORD,
                "line {number} is longer than {}; classify a log of that size without --jsonl",
                display_size(MAX_RECORD)
            );
            if length == 0 {
                return Ok(None);
            }
            if !line.trim_ascii().is_empty() {
                zero_nonfinite_numbers(&mut line);
                return serde_json::from_slice(&line)
                    .map(Some)
                    .with_context(|| format!("line {number} is not a JSON object with a `text`"));
            }
        }
    };
    std::iter::from_fn(move || next().transpose())
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. Such a value is never used here.
fn zero_nonfinite_numbers(json: &mut [u8]) {
    let (mut at, mut in_string) = (0, false);
    while let Some(&byte) = json.get(at) {
        let word = [&b"NaN"[..], b"Infinity"].into_iter().find(|word| json[at..].starts_with(word));
        if let Some(word) = word.filter(|_| !in_string) {
            json[at..at + word.len()].copy_from_slice(&b"0       "[..word.len()]);
        }
        in_string ^= byte == b'"';
        at += if byte == b'\\' { 2 } else { 1 };
    }
}
