//! Tells the kinds of input apart by their first bytes, whatever the file is called.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use base64::prelude::BASE64_STANDARD;
use base64::read::DecoderReader;
use encoding_rs_io::DecodeReaderBytesBuilder;
use gpu_core::{Error, Result};

use crate::analysis::compression::{decompress, peek};
use crate::analysis::pickle::Pickle;
use crate::analysis::trace::Trace;
use crate::analysis::{rows, snapshot};

const BUFFER: usize = 1 << 16;
const HEAD: u64 = 64;

pub(crate) const HOW_TO_RECORD: &str = "call torch.cuda.memory._record_memory_history() before \
    the work and torch.cuda.memory._dump_snapshot(PATH) after it (torch_npu.npu.memory on Ascend)";

/// Reads a CSV trace, a PyTorch snapshot or the page that `torch.cuda._memory_viz` makes of one,
/// plain or compressed: one trace for each device in use, in order of their numbers. There is at
/// least one.
pub fn read(input: impl Read) -> Result<Vec<Trace>> {
    let (head, input) =
        decompress(input).and_then(|input| peek(input, HEAD)).map_err(unreadable)?;
    match (&head[..], head.trim_ascii_start()) {
        ([], _) => Err(Error::invalid_input("the file is empty")),
        ([b'P', b'K', 3, 4, ..], _) => {
            Err(checkpoint("a zip archive, as torch.save writes; unzip any other first"))
        }
        ([_, _, _, _, 0, 0, 0, 0, b'{', ..], _) => Err(checkpoint("a safetensors file")),
        ([b'G', b'G', b'U', b'F', ..], _) => Err(checkpoint("a GGUF file")),
        ([0x80, ..], _) => read_snapshot(input),
        (_, [b'<', ..]) => read_page(BufReader::with_capacity(BUFFER, input)),
        (_, [b'{', ..] | [b'[', b'{' | b'\n' | b'\r' | b']', ..]) => {
            Err(Error::invalid_input(format!(
                "this is JSON, as the profiler writes, not a trace or a pickled memory snapshot. \
             To make one, {HOW_TO_RECORD}"
            )))
        }
        _ => {
            let text = DecodeReaderBytesBuilder::new().strip_bom(true).build(input);
            Ok(vec![rows::read(BufReader::with_capacity(BUFFER, text))?])
        }
    }
}

fn read_snapshot(input: impl Read) -> Result<Vec<Trace>> {
    snapshot::read(&Pickle::read(BufReader::with_capacity(BUFFER, input))?)
}

/// The page holds its pickle as `"base64": "..."`.
fn read_page(page: impl BufRead) -> Result<Vec<Trace>> {
    let mut between_quotes = page.split(b'"');
    while let Some(text) = between_quotes.next() {
        if text.map_err(unreadable)? == b"base64"
            && let Some(encoded) = between_quotes.nth(1).transpose().map_err(unreadable)?
        {
            return read_snapshot(DecoderReader::new(encoded.as_slice(), &BASE64_STANDARD));
        }
    }
    Err(Error::invalid_input(format!(
        "this is a web page with no memory snapshot in it. To make one, {HOW_TO_RECORD}"
    )))
}

pub(crate) fn checkpoint(evidence: &str) -> Error {
    Error::invalid_input(format!(
        "this looks like a model checkpoint ({evidence}), not a memory snapshot. \
         To make a snapshot, {HOW_TO_RECORD}"
    ))
}

pub(crate) fn unreadable(cause: io::Error) -> Error {
    Error::invalid_input(match cause.kind() {
        io::ErrorKind::UnexpectedEof => {
            "the file is truncated: it was cut short while being written or copied".into()
        }
        _ => cause.to_string(),
    })
}

impl Trace {
    /// Reads a file with [`read`], and takes the device that [`choose`](Self::choose) prefers.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::choose(read(File::open(path).map_err(unreadable)?)?, None)
    }

    /// Takes `device` from a file's traces. By default, that is the first device that ran out of
    /// memory, or else the first.
    pub fn choose(mut traces: Vec<Self>, device: Option<usize>) -> Result<Self> {
        let position = match device {
            Some(device) => traces.iter().position(|trace| trace.device == device),
            None => (0..traces.len()).min_by_key(|&index| traces[index].failures.is_empty()),
        };
        position.map(|position| traces.swap_remove(position)).ok_or_else(|| {
            let in_use: Vec<_> = traces.iter().map(|trace| trace.device.to_string()).collect();
            let (device, in_use) = (device.unwrap_or(0), in_use.join(", "));
            Error::invalid_input(format!("device {device} is not in the file, which has {in_use}"))
        })
    }
}
