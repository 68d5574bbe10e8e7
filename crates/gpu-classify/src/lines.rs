//! Cuts output into clean lines of bounded length, however it arrives.

use std::ops::Range;

use memchr::{memchr2, memchr2_iter};

use crate::records;

/// A longer line is read in pieces of this size.
const MAX_LINE: usize = 16 << 10;
/// Pieces overlap by this much, so that a message is whole in one of them.
const OVERLAP: usize = 1 << 10;
/// A page is passed on once it has this many bytes, so that its search stays in the cache.
const PAGE: usize = 4 << 10;
const ESCAPE: u8 = 0x1b;

/// Whole lines, to be searched together.
#[derive(Clone, Default)]
pub(crate) struct Page {
    /// The lines, with a line feed after each.
    pub(crate) text: Vec<u8>,
    /// Where each line is in `text`, and its number in the output.
    pub(crate) lines: Vec<(Range<usize>, u64)>,
}

#[derive(Clone, Default)]
pub(crate) struct Lines {
    unfinished: Vec<u8>,
    page: Page,
    line_feeds: u64,
}

impl Lines {
    /// Calls `visit` with all the lines that `bytes` complete.
    ///
    /// A carriage return ends a line too, since progress bars redraw with it, but is not counted.
    pub(crate) fn feed(&mut self, bytes: &[u8], visit: &mut impl FnMut(&Page)) {
        let mut start = 0;
        for end in memchr2_iter(b'\n', b'\r', bytes) {
            let line = &bytes[start..end];
            if self.unfinished.is_empty() && line.len() < MAX_LINE {
                self.page.add(line, self.line_feeds + 1);
            } else {
                self.hold(line, visit);
                self.flush(visit);
            }
            if self.page.text.len() >= PAGE {
                self.page.turn(visit);
            }
            self.line_feeds += u64::from(bytes[end] == b'\n');
            start = end + 1;
        }
        self.hold(&bytes[start..], visit);
        self.page.turn(visit);
    }

    /// Ends the unfinished line.
    pub(crate) fn flush(&mut self, visit: &mut impl FnMut(&Page)) {
        self.page.add(&self.unfinished, self.line_feeds + 1);
        self.page.turn(visit);
        self.unfinished.clear();
    }

    fn hold(&mut self, mut bytes: &[u8], visit: &mut impl FnMut(&Page)) {
        while let Some((piece, rest)) = bytes.split_at_checked(MAX_LINE - self.unfinished.len()) {
            self.unfinished.extend_from_slice(piece);
            self.page.add(&self.unfinished, self.line_feeds + 1);
            self.page.turn(visit);
            self.unfinished.drain(..MAX_LINE - OVERLAP);
            bytes = rest;
        }
        self.unfinished.extend_from_slice(bytes);
    }
}

impl Page {
    fn add(&mut self, line: &[u8], number: u64) {
        match records::unfold(line) {
            Some(text) => {
                text.split(['\n', '\r']).for_each(|part| self.push(part.as_bytes(), number))
            }
            None => self.push(line, number),
        }
    }

    /// Adds `line` without its colours, cursor movements and NUL bytes, if anything is left.
    fn push(&mut self, mut line: &[u8], number: u64) {
        let start = self.text.len();
        while let Some(at) = memchr2(ESCAPE, 0, line) {
            self.text.extend_from_slice(&line[..at]);
            line = match &line[at..] {
                [ESCAPE, b'[', sequence @ ..] => {
                    let last = sequence.iter().position(|byte| !(0x20..0x40).contains(byte));
                    last.map_or(&[], |last| &sequence[last + 1..])
                }
                [ESCAPE, b'(', _, rest @ ..] => rest,
                _ => &line[at + 1..],
            };
        }
        self.text.extend_from_slice(line);
        if self.text.len() > start {
            self.lines.push((start..self.text.len(), number));
            self.text.push(b'\n');
        }
    }

    fn turn(&mut self, visit: &mut impl FnMut(&Self)) {
        visit(self);
        self.text.clear();
        self.lines.clear();
    }
}
