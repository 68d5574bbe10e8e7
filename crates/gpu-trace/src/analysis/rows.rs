//! Reads the CSV trace format, with the notes that the recorder adds. See docs/traces.md.

use std::io::{BufRead, Read};
use std::sync::Arc;

use foldhash::HashMap;
use gpu_core::{Error, Result};

use crate::analysis::input::unreadable;
use crate::analysis::stacks::{StackId, UNKNOWN};
use crate::analysis::trace::{
    Block, BlockId, Books, Event, Failure, MOST_BYTES, Origin, StreamIndex, Trace, next_stream,
};
use crate::record::{FORMAT_PREFIX, FORMAT_VERSION, NOTE_PREFIX};

const COLUMNS: [&str; 4] = ["op", "id", "bytes", "stream"];
const LONGEST_LINE: usize = 64 << 10;

pub(crate) fn read(mut input: impl BufRead) -> Result<Trace> {
    let mut parser = Parser::new();
    let mut line = Vec::new();
    for number in 1_u64.. {
        line.clear();
        let mut limited = (&mut input).take(LONGEST_LINE as u64);
        if limited.read_until(b'\n', &mut line).map_err(unreadable)? == 0 {
            break;
        }
        let text = String::from_utf8_lossy(&line);
        let text = text.trim_start_matches('\u{feff}').trim_matches(is_padding);
        let parsed = match line.len() {
            _ if text.contains('\r') => Err(bad("lines end in CR alone: save with LF or CRLF")),
            LONGEST_LINE => Err(bad("the line is longer than 64 KiB")),
            _ => parser.line(text),
        };
        parsed.map_err(|cause| bad(format!("line {number}: {cause}")))?;
    }
    if parser.trace.blocks.is_empty() && parser.trace.failures.is_empty() {
        return Err(bad("the trace has no allocations"));
    }
    parser.trace.streams = parser.streams.len();
    parser.trace.checked()
}

/// Where the header put each of [`COLUMNS`].
#[derive(Clone, Copy)]
struct Header {
    separator: char,
    positions: [usize; 4],
    width: usize,
}

impl Header {
    fn parse(line: &str) -> Result<Self> {
        let separator = line.chars().find(|c| ",;\t".contains(*c)).unwrap_or(',');
        let names: Vec<_> = line.split(separator).map(unquote).collect();
        let mut positions = [0; 4];
        for (position, column) in positions.iter_mut().zip(COLUMNS) {
            *position = names
                .iter()
                .position(|name| name.eq_ignore_ascii_case(column))
                .ok_or_else(|| {
                    bad(format!(
                        "expected the header op,id,bytes,stream of a trace, or a snapshot pickled \
                         with protocol 2 to 5, but found {}",
                        excerpt(line)
                    ))
                })?;
        }
        Ok(Self { separator, positions, width: names.len() })
    }

    fn split<'a>(&self, line: &'a str) -> Result<[&'a str; 4]> {
        let (mut fields, mut width) = ([""; 4], 0);
        for field in line.split(self.separator) {
            if let Some(column) = self.positions.iter().position(|&position| position == width) {
                fields[column] = unquote(field);
            }
            width += 1;
        }
        if width != self.width {
            return Err(bad(format!("expected {} fields, found {width}", self.width)));
        }
        Ok(fields)
    }
}

struct Parser {
    trace: Trace,
    header: Option<Header>,
    live: HashMap<Box<str>, BlockId>,
    streams: HashMap<Box<str>, StreamIndex>,
    sites: HashMap<u64, StackId>,
    /// The call site and address that a note gave for the next `alloc`.
    placement: Option<(StackId, u64)>,
    reserved: u64,
}

impl Parser {
    fn new() -> Self {
        Self {
            trace: Trace::new(0, Origin::Rows),
            header: None,
            live: HashMap::default(),
            streams: HashMap::default(),
            sites: HashMap::default(),
            placement: None,
            reserved: 0,
        }
    }

    fn line(&mut self, line: &str) -> Result<()> {
        // A spreadsheet pads short lines with separators.
        let remark = unquote(line).trim_end_matches([',', ';', '\t', '"', ' ']);
        if let Some(version) = remark.strip_prefix(FORMAT_PREFIX) {
            return self.begin_recording(version);
        }
        if let (Origin::Recording, Some(note)) =
            (self.trace.origin, remark.strip_prefix(NOTE_PREFIX))
        {
            return self.note(note);
        }
        if remark.starts_with('#') || remark.is_empty() {
            return Ok(());
        }
        match self.header {
            Some(header) => self.row(header.split(line)?),
            None => Header::parse(line).map(|header| self.header = Some(header)),
        }
    }

    fn row(&mut self, [op, id, bytes, stream]: [&str; 4]) -> Result<()> {
        let is = |name: &str| op.eq_ignore_ascii_case(name);
        let not_live = || bad(format!("id {} is not live", excerpt(id)));
        let event = if is("alloc") {
            Event::Alloc(self.alloc(id, bytes, stream)?)
        } else if is("free") {
            Event::Free(self.live.remove(id).ok_or_else(not_live)?)
        } else if is("use") {
            Event::Use(*self.live.get(id).ok_or_else(not_live)?, self.stream(stream)?)
        } else if is("sync") {
            if stream.is_empty() { Event::SyncAll } else { Event::Sync(self.stream(stream)?) }
        } else {
            return Err(bad(format!(
                "unknown op {}: expected alloc, use, free or sync",
                excerpt(op)
            )));
        };
        self.trace.events.push(event);
        Ok(())
    }

    fn alloc(&mut self, id: &str, bytes: &str, stream: &str) -> Result<BlockId> {
        if id.is_empty() {
            return Err(bad("missing id"));
        }
        let (stack, address) = self.placement.take().unwrap_or((UNKNOWN, 0));
        let block = Block { address, bytes: size(bytes)?, stream: self.stream(stream)?, stack };
        let block = self.trace.add_block(block);
        match self.live.insert(id.into(), block) {
            None => Ok(block),
            Some(_) => Err(bad(format!("id {} is already live", excerpt(id)))),
        }
    }

    fn stream(&mut self, name: &str) -> Result<StreamIndex> {
        if name.is_empty() {
            return Err(bad("missing stream"));
        }
        if let Some(&known) = self.streams.get(name) {
            return Ok(known);
        }
        let index = next_stream(self.streams.len())?;
        self.streams.insert(name.into(), index);
        Ok(index)
    }

    fn begin_recording(&mut self, version: &str) -> Result<()> {
        if version.parse() != Ok(FORMAT_VERSION) {
            let version = excerpt(version);
            return Err(bad(format!(
                "the recording is in format {version}, and this version reads format {FORMAT_VERSION}"
            )));
        }
        self.trace.origin = Origin::Recording;
        Ok(())
    }

    /// Unknown notes and extra fields are skipped, so that the format can grow.
    fn note(&mut self, note: &str) -> Result<()> {
        let (kind, rest) = note.split_once(',').unwrap_or((note, ""));
        let mut fields = rest.split(',');
        let mut field = || fields.next().unwrap_or("").trim();
        match kind {
            "device" => self.trace.device = number(field())? as usize,
            "start" => self.trace.prologue = self.trace.events.len(),
            "site" => {
                let (site, line) = (number(field())?, number(field())?);
                let file = rest.splitn(3, ',').nth(2).unwrap_or("").trim();
                self.sites.insert(site, Arc::make_mut(&mut self.trace.stacks).add_site(file, line));
            }
            "at" => self.placement = Some((self.site(field())?, number(field())?)),
            "reserved" => {
                let before = std::mem::replace(&mut self.reserved, size(field())?);
                self.trace.push_reserved(before, self.reserved);
            }
            "oom" => {
                let (stack, stream) = (self.site(field())?, self.stream(field())?);
                let (bytes, device_free, budget) =
                    (number(field())?, number(field())?, number(field())?);
                let (live, cached, pending) = (size(field())?, size(field())?, size(field())?);
                let books = Some(Books { budget, live, cached, pending });
                self.trace.push_failure(Failure { bytes, stream, stack, device_free, books });
            }
            _ if kind.contains([';', '\t', '"']) => {
                return Err(bad("a recording's notes must keep their commas, and have no quotes"));
            }
            _ => {}
        }
        Ok(())
    }

    fn site(&self, site: &str) -> Result<StackId> {
        let known = self.sites.get(&number(site)?).copied();
        known.ok_or_else(|| bad(format!("site {site} is not declared")))
    }
}

fn number(text: &str) -> Result<u64> {
    text.parse().map_err(|_| bad(format!("expected a whole number, found {}", excerpt(text))))
}

fn size(text: &str) -> Result<u64> {
    // pandas writes a column that has empty cells as floats.
    text.strip_suffix(".0")
        .unwrap_or(text)
        .parse()
        .ok()
        .filter(|&bytes| bytes <= MOST_BYTES)
        .ok_or_else(|| {
            bad(format!("expected a whole number of bytes up to 2^44, found {}", excerpt(text)))
        })
}

/// A tab may be the separator, so it is not padding.
fn is_padding(c: char) -> bool {
    c.is_whitespace() && c != '\t'
}

fn unquote(field: &str) -> &str {
    field.trim_matches(|c: char| c == '"' || c.is_whitespace())
}

fn excerpt(text: &str) -> String {
    format!("{:?}", text.chars().take(40).collect::<String>())
}

fn bad(cause: impl Into<String>) -> Error {
    Error::invalid_input(cause)
}
