//! Reads the CSV trace format, with the notes that the recorder adds. See docs/traces.md.

use std::io::BufRead;
use std::sync::Arc;

use foldhash::HashMap;
use gpu_core::{Error, Result};

use crate::analysis::fields::{Line, Record, each_line};
use crate::analysis::stacks::{StackId, UNKNOWN};
use crate::analysis::trace::{
    Block, BlockId, Books, Event, Failure, MOST_BYTES, Origin, SHARED, StreamIndex, Trace,
    next_stream,
};
use crate::record::{FORMAT_PREFIX, FORMAT_VERSION, NOTE_PREFIX};

const COLUMNS: [&str; 4] = ["op", "id", "bytes", "stream"];

pub(crate) fn read(input: impl BufRead) -> Result<Trace> {
    let mut parser = Parser::new();
    each_line(input, |line| parser.line(line))?;
    if parser.trace.blocks.is_empty() && parser.trace.failures.is_empty() {
        return Err(bad("the trace has no allocations"));
    }
    parser.trace.streams = parser.streams.len();
    parser.trace.checked()
}

/// Where the header put each of [`COLUMNS`].
#[derive(Clone, Copy)]
struct Header {
    positions: [usize; 4],
    width: usize,
}

impl Header {
    fn parse(record: Record<'_>) -> Result<Self> {
        let mut positions = [0; 4];
        for (position, column) in positions.iter_mut().zip(COLUMNS) {
            let found = record.fields().position(|name| name.eq_ignore_ascii_case(column));
            *position = found.ok_or_else(|| {
                bad(format!(
                    "expected the header op,id,bytes,stream of a trace, or a snapshot pickled with \
                     protocol 2 to 5, but found {}. If this is a log, use `gpu-headroom classify`",
                    excerpt(&record.fields().collect::<Vec<_>>().join(","))
                ))
            })?;
        }
        Ok(Self { positions, width: record.fields().len() })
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

    fn line(&mut self, line: Line<'_>) -> Result<()> {
        match (line, self.header) {
            (Line::Comment(comment), _) => self.comment(comment),
            (Line::Record(record), _) if record.fields().all(|field| field.is_empty()) => Ok(()),
            (Line::Record(record), None) => Header::parse(record).map(|h| self.header = Some(h)),
            (Line::Record(record), Some(Header { positions, width })) => {
                if record.fields().len() != width {
                    return Err(bad(format!(
                        "expected {width} fields, found {}",
                        record.fields().len()
                    )));
                }
                self.row(positions.map(|position| record.field(position)).each_ref().map(|f| &**f))
            }
        }
    }

    fn comment(&mut self, comment: &str) -> Result<()> {
        match (comment.strip_prefix(FORMAT_PREFIX), comment.strip_prefix(NOTE_PREFIX)) {
            (Some(version), _) => self.begin_recording(version),
            (_, Some(note)) if self.trace.origin == Origin::Recording => self.note(note),
            _ => Ok(()),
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
        let block = Block {
            address,
            bytes: size(bytes)?,
            stream: self.stream(stream)?,
            pool: SHARED,
            stack,
        };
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
                self.trace.push_failure(Failure {
                    bytes,
                    stream,
                    pool: SHARED,
                    stack,
                    device_free,
                    books,
                });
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
    // pandas and R write sizes as floats, which hold every one of them exactly.
    let is_size = |bytes: &f64| (0.0..=MOST_BYTES as f64).contains(bytes) && bytes.fract() == 0.0;
    // `3.000` may be three thousand.
    let is_grouped = text.split_once('.').is_some_and(|(_, fraction)| fraction == "000");
    text.parse()
        .ok()
        .filter(|bytes| is_size(bytes) && !is_grouped)
        .map(|bytes| bytes as u64)
        .ok_or_else(|| {
            bad(format!("expected a whole number of bytes up to 2^44, found {}", excerpt(text)))
        })
}

fn excerpt(text: &str) -> String {
    format!("{:?}", text.chars().take(40).collect::<String>())
}

fn bad(cause: impl Into<String>) -> Error {
    Error::invalid_input(cause)
}
