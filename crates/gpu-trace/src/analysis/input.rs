//! Tells the kinds of input apart by their first bytes, whatever the file is called.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read};
use std::path::Path;

use flate2::read::MultiGzDecoder;
use gpu_core::{Error, Result};

use crate::analysis::pickle::Pickle;
use crate::analysis::trace::Trace;
use crate::analysis::{rows, snapshot};

pub(crate) const HOW_TO_RECORD: &str = "call torch.cuda.memory._record_memory_history() before \
    the work and torch.cuda.memory._dump_snapshot(PATH) after it (torch_npu.npu.memory on Ascend)";

/// Reads a CSV trace or a PyTorch snapshot, plain or gzipped: one trace for each device in use,
/// in order of their numbers. There is at least one.
pub fn read(input: impl Read) -> Result<Vec<Trace>> {
    let (head, input) = peek(input)?;
    if head.starts_with(b"\x1f\x8b") {
        read_plain(&mut MultiGzDecoder::new(input))
    } else {
        read_plain(&mut { input })
    }
}

fn read_plain(input: &mut dyn Read) -> Result<Vec<Trace>> {
    let (head, input) = peek(input)?;
    let input = BufReader::with_capacity(1 << 16, input);
    match head[..] {
        [] => Err(Error::invalid_input("the file is empty")),
        [b'P', b'K', 3, 4, ..] => {
            Err(checkpoint("a zip archive, as torch.save writes; unzip any other first"))
        }
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Err(checkpoint("a safetensors file")),
        [b'G', b'G', b'U', b'F', ..] => Err(checkpoint("a GGUF file")),
        [0x80, ..] => snapshot::read(&Pickle::read(input)?),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
            Err(Error::invalid_input("the file is UTF-16 text: save it as UTF-8"))
        }
        [b'{' | b'[', ..] => Err(Error::invalid_input(format!(
            "this is JSON, not a trace or a pickled memory snapshot. To make one, {HOW_TO_RECORD}"
        ))),
        _ => Ok(vec![rows::read(input)?]),
    }
}

/// The first few bytes, and a reader that still starts with them.
fn peek(mut input: impl Read) -> Result<(Vec<u8>, impl Read)> {
    let mut head = Vec::new();
    input.by_ref().take(9).read_to_end(&mut head).map_err(unreadable)?;
    Ok((head.clone(), Cursor::new(head).chain(input)))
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
