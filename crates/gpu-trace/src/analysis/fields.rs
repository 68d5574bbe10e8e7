//! Cuts a trace into comments and CSV records.
//!
//! A recording's notes are comments, which the `csv` crate would drop, so this drives its core.

use std::borrow::Cow;
use std::io::BufRead;

use csv_core::{ReadRecordResult, ReaderBuilder};
use gpu_core::{Error, Result};

use crate::analysis::input::unreadable;

const LONGEST_LINE: usize = 64 << 10;

pub(super) enum Line<'a> {
    /// With its `#`.
    Comment(&'a str),
    Record(Record<'a>),
}

#[derive(Clone, Copy)]
pub(super) struct Record<'a> {
    text: &'a [u8],
    ends: &'a [usize],
}

impl<'a> Record<'a> {
    pub(super) fn fields(self) -> impl ExactSizeIterator<Item = Cow<'a, str>> {
        (0..self.ends.len()).map(move |index| self.field(index))
    }

    pub(super) fn field(self, index: usize) -> Cow<'a, str> {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        String::from_utf8_lossy(self.text[start..self.ends[index]].trim_ascii())
    }
}

/// Calls `visit` with each line that is not blank. An error gets the line's number.
pub(super) fn each_line(
    input: impl BufRead,
    mut visit: impl FnMut(Line<'_>) -> Result<()>,
) -> Result<()> {
    let mut reader = Reader {
        input,
        parser: None,
        line: Vec::new(),
        number: 0,
        text: vec![0; LONGEST_LINE],
        ends: vec![0; LONGEST_LINE],
    };
    loop {
        let number = reader.number + 1;
        match reader.visit_next(&mut visit) {
            Ok(true) => {}
            Ok(false) => return Ok(()),
            Err(cause) => return Err(Error::invalid_input(format!("line {number}: {cause}"))),
        }
    }
}

struct Reader<R> {
    input: R,
    /// Made at the first record, which shows the separator.
    parser: Option<csv_core::Reader>,
    line: Vec<u8>,
    number: u64,
    text: Vec<u8>,
    ends: Vec<usize>,
}

impl<R: BufRead> Reader<R> {
    /// Reads a line and ends it with a line feed, unless the file is over.
    fn read_line(&mut self) -> Result<bool> {
        self.line.clear();
        self.number += 1;
        loop {
            let ahead = self.input.fill_buf().map_err(unreadable)?;
            let end = ahead.iter().position(|byte| matches!(byte, b'\r' | b'\n'));
            let (length, ending) = (end.unwrap_or(ahead.len()), end.map(|end| ahead[end]));
            self.line.extend_from_slice(&ahead[..length]);
            self.input.consume(length + usize::from(end.is_some()));
            if self.line.len() >= LONGEST_LINE {
                return Err(too_long());
            }
            if ending == Some(b'\r')
                && self.input.fill_buf().map_err(unreadable)?.starts_with(b"\n")
            {
                self.input.consume(1);
            }
            if ending.is_some() || length == 0 {
                self.line.push(b'\n');
                return Ok(ending.is_some() || self.line.len() > 1);
            }
        }
    }

    fn visit_next(&mut self, visit: &mut impl FnMut(Line<'_>) -> Result<()>) -> Result<bool> {
        if !self.read_line()? {
            return Ok(false);
        }
        match self.line.trim_ascii() {
            [] => {}
            [b'#', ..] | [b'"', b'#', ..] => {
                // A spreadsheet pads short lines with separators, and quotes those that have one.
                let comment = String::from_utf8_lossy(&self.line);
                visit(Line::Comment(comment.trim().trim_matches([',', ';', '\t', '"'])))?;
            }
            _ => {
                let (length, fields) = self.parse()?;
                visit(Line::Record(Record {
                    text: &self.text[..length],
                    ends: &self.ends[..fields],
                }))?;
            }
        }
        Ok(true)
    }

    /// Parses the record that begins on this line. Returns how many bytes and fields it has.
    fn parse(&mut self) -> Result<(usize, usize)> {
        let (mut length, mut fields) = (0, 0);
        loop {
            let parser = self.parser.get_or_insert_with(|| {
                let separator = self.line.iter().find(|byte| b",;\t".contains(byte));
                ReaderBuilder::new().delimiter(separator.copied().unwrap_or(b',')).build()
            });
            let (text, ends) = (&mut self.text[length..], &mut self.ends[fields..]);
            let (result, _, written, ended) = parser.read_record(&self.line, text, ends);
            (length, fields) = (length + written, fields + ended);
            match result {
                ReadRecordResult::Record => return Ok((length, fields)),
                ReadRecordResult::InputEmpty if self.read_line()? => {}
                ReadRecordResult::InputEmpty => {
                    return Err(Error::invalid_input("a quote is never closed"));
                }
                _ => return Err(too_long()),
            }
        }
    }
}

fn too_long() -> Error {
    Error::invalid_input("the line is longer than 64 KiB")
}
