//! Cuts output into clean lines of bounded length, however it arrives.

use memchr::{memchr2, memchr2_iter};

/// A longer line is read in pieces of this size.
const MAX_LINE: usize = 16 << 10;
/// Pieces overlap by this much, so that a message is whole in one of them.
const OVERLAP: usize = 1 << 10;
const ESCAPE: u8 = 0x1b;

#[derive(Clone, Default)]
pub(crate) struct Lines {
    unfinished: Vec<u8>,
    cleaned: Vec<u8>,
    line_feeds: u64,
}

impl Lines {
    /// Calls `visit` with each line that `bytes` complete, and its number.
    ///
    /// A carriage return ends a line too, since progress bars redraw with it, but is not counted.
    pub(crate) fn feed(&mut self, bytes: &[u8], visit: &mut impl FnMut(&[u8], u64)) {
        let mut start = 0;
        for end in memchr2_iter(b'\n', b'\r', bytes) {
            let line = &bytes[start..end];
            if self.unfinished.is_empty() && line.len() < MAX_LINE {
                emit(line, self.line_feeds, &mut self.cleaned, visit);
            } else {
                self.hold(line, visit);
                self.flush(visit);
            }
            self.line_feeds += u64::from(bytes[end] == b'\n');
            start = end + 1;
        }
        self.hold(&bytes[start..], visit);
    }

    /// Ends the unfinished line.
    pub(crate) fn flush(&mut self, visit: &mut impl FnMut(&[u8], u64)) {
        emit(&self.unfinished, self.line_feeds, &mut self.cleaned, visit);
        self.unfinished.clear();
    }

    fn hold(&mut self, mut bytes: &[u8], visit: &mut impl FnMut(&[u8], u64)) {
        while let Some((piece, rest)) = bytes.split_at_checked(MAX_LINE - self.unfinished.len()) {
            self.unfinished.extend_from_slice(piece);
            emit(&self.unfinished, self.line_feeds, &mut self.cleaned, visit);
            self.unfinished.drain(..MAX_LINE - OVERLAP);
            bytes = rest;
        }
        self.unfinished.extend_from_slice(bytes);
    }
}

fn emit(line: &[u8], line_feeds: u64, cleaned: &mut Vec<u8>, visit: &mut impl FnMut(&[u8], u64)) {
    let line = clean(line, cleaned);
    if !line.is_empty() {
        visit(line, line_feeds + 1);
    }
}

/// `line` without colours, cursor movements and NUL bytes.
fn clean<'a>(mut line: &'a [u8], cleaned: &'a mut Vec<u8>) -> &'a [u8] {
    if memchr2(ESCAPE, 0, line).is_none() {
        return line;
    }
    cleaned.clear();
    while let Some(at) = memchr2(ESCAPE, 0, line) {
        cleaned.extend_from_slice(&line[..at]);
        line = match &line[at..] {
            [ESCAPE, b'[', sequence @ ..] => {
                let last = sequence.iter().position(|byte| !(0x20..0x40).contains(byte));
                last.map_or(&[], |last| &sequence[last + 1..])
            }
            [ESCAPE, b'(', _, rest @ ..] => rest,
            _ => &line[at + 1..],
        };
    }
    cleaned.extend_from_slice(line);
    cleaned
}
