//! Reads a log as users hand it over: compressed, in UTF-16, unfinished, or within a notebook.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use gpu_headroom::{Scanner, Verdict};
use gpu_trace::{decompress, peek};

use super::notebook;

/// The text of the file at `path`, which is stdin for `-`.
pub(super) fn open(path: &Path) -> anyhow::Result<BufReader<impl Read + use<>>> {
    let source: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let (head, source) = peek(source, 4)?;
    ensure!(head != b"PK\x03\x04", "it is a zip archive: pipe it in with `unzip -p`");
    let mut decoder = DecodeReaderBytesBuilder::new();
    let text = decoder.utf8_passthru(true).strip_bom(true).build(decompress(source)?);
    Ok(BufReader::with_capacity(128 << 10, text))
}

/// A log that has been read.
pub(super) struct Log {
    pub(super) scanner: Scanner,
    pub(super) is_empty: bool,
    /// Whether it is compressed and lacks its end, as the log of a killed or running job does.
    pub(super) is_unfinished: bool,
    is_notebook: bool,
}

impl Log {
    pub(super) fn read(scanner: Scanner, mut text: impl BufRead) -> anyhow::Result<Self> {
        let mut log = Self { scanner, is_empty: true, is_unfinished: false, is_notebook: false };
        let mut head = Vec::new();
        let mut outcome = text.by_ref().take(notebook::HEAD).read_to_end(&mut head).map(drop);
        log.is_empty = head.is_empty();
        log.is_notebook = notebook::begins(&head);
        if outcome.is_ok() && log.is_notebook {
            let outputs = notebook::outputs(head.chain(text));
            log.scanner.feed(outputs.context("it is not a whole notebook")?.as_bytes());
            return Ok(log);
        }
        log.scanner.feed(&head);
        outcome = outcome.and_then(|()| io::copy(&mut text, &mut log.scanner).map(drop));
        match outcome {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof && !log.is_empty => {
                log.is_unfinished = true;
            }
            outcome => outcome?,
        }
        Ok(log)
    }

    pub(super) fn verdict(&self) -> Verdict {
        let mut verdict = self.scanner.verdict(None);
        // The lines of a notebook's outputs are not those of its file.
        verdict.line = verdict.line.filter(|_| !self.is_notebook);
        verdict
    }
}
