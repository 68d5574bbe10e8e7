//! Follows the structure of a log: tracebacks with their frames, source and exceptions, chains of
//! them, panics and aborts. Launchers put a prefix before each line, so nothing here counts on
//! where a line starts.

use std::ops::Range;

use memchr::memmem;

use crate::hits::Hits;
use crate::rulebook::list;

/// Other output may cut into a traceback. This many lines of it in a row end the traceback.
const MOST_STRAYS: u8 = 8;
/// How many lines before a traceback may introduce it.
const LEAD_LINES: u64 = 3;
const EXCEPTION_ENDINGS: [&[u8]; 3] = [b"Error", b"Exception", b"Interrupt"];

/// What a line is.
pub(crate) enum Part {
    Prose,
    /// It names a file and a function at this place.
    Frame(Range<usize>),
    /// Quoted code.
    Source,
    /// A panic or an abort, whose message is on the next line.
    Announcement,
    Exception(Exception),
    /// More of the message of the exception that ended this report.
    Detail(Report),
}

#[derive(Clone, Copy)]
pub(crate) struct Exception {
    /// Where its type starts.
    pub(crate) start: usize,
    /// Whether the line gives no message, or only leads up to one.
    pub(crate) is_mute: bool,
    /// The traceback, panic or abort that it ends, if the log has one.
    pub(crate) report: Option<Report>,
}

/// What a traceback shows, apart from its exception.
#[derive(Clone, Copy, Default)]
pub(crate) struct Report {
    /// It goes on from the one before: that was its cause, or was being handled.
    pub(crate) is_chained: bool,
    /// It is of a side thread or a destructor, and so did not end the program.
    pub(crate) is_aside: bool,
    pub(crate) reach: Reach,
    is_loading: bool,
    is_running: bool,
}

/// How far up an exception came.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    /// Not to the top, so something caught it.
    #[default]
    Inner,
    Top,
    /// To the top of `python -m`, which flushes stdout only after it has printed the traceback.
    TopOfModule,
}

impl Report {
    /// Whether it was raised while a model was loaded, and not within a pass through one.
    pub(crate) fn shows_loading(&self) -> bool {
        self.is_loading && !self.is_running
    }
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Prose,
    /// In a traceback, whose last frame had its `File` at `column`.
    Frames {
        column: Option<usize>,
        strays: u8,
    },
    /// In pytest's listing of a failed test.
    Listing,
    Announced,
    /// In the message of an exception whose type began at `margin`.
    Message {
        margin: usize,
        /// It quotes the user's values, and until it gives its causes, the rest may be more of them.
        is_quoting: bool,
    },
    /// In the messages of an error that the caller holds.
    Held,
}

#[derive(Clone, Default)]
pub(crate) struct Outline {
    state: State,
    report: Report,
}

impl Outline {
    /// Whether `line` can be left unseen, given that it has no phrase that matters.
    pub(crate) fn can_skip(&self, line: &[u8]) -> bool {
        matches!(self.state, State::Prose) && !heads_listing(line)
    }

    /// The lines from here on are the messages of one error, innermost cause first.
    pub(crate) fn hold(&mut self) {
        *self = Self { state: State::Held, report: Report::default() };
    }

    /// The exception that comes next belongs with the line just seen.
    pub(crate) fn chain(&mut self) {
        self.report.is_chained = true;
    }

    pub(crate) fn see(&mut self, line: &[u8], hits: &Hits) -> Part {
        let is_held = matches!(self.state, State::Held);
        let frame = hits.has(list::FRAME).then(|| memmem::find(line, b"File \"")).flatten();
        let part = match (self.state, frame) {
            (_, Some(column)) => self.frame(line, column, hits),
            _ if hits.has(list::TRACEBACK) => {
                self.begin(hits);
                // IPython names the exception here, and shows only those that ended a cell.
                if memmem::find(line, b"Error  ").is_some() {
                    self.report.reach = Reach::Top;
                }
                Part::Prose
            }
            (State::Frames { column, strays }, _) => self.in_traceback(line, column, strays, hits),
            (State::Listing, _) if matches!(line, [b' ' | b'>', ..]) => Part::Source,
            (State::Announced, _) => self.end(0, line),
            (State::Message { margin, is_quoting }, _) => {
                self.in_message(line, margin, is_quoting, hits)
            }
            _ => self.outside(line, hits),
        };
        if let (Part::Frame(_) | Part::Source, State::Frames { .. }) = (&part, self.state) {
            self.report.is_loading |= hits.has(list::LOADING_CODE);
            self.report.is_running |= hits.has(list::RUNNING_CODE);
        }
        match (self.state, &part) {
            (State::Prose, _) if is_held => self.state = State::Held,
            (State::Prose, &Part::Exception(Exception { start, report: Some(_), .. })) => {
                self.state = State::Message { margin: start, is_quoting: hits.has(list::QUOTING) }
            }
            _ => {}
        }
        part
    }

    fn begin(&mut self, hits: &Hits) {
        let is_chained = hits.within(list::CHAIN, LEAD_LINES) || matches!(self.state, State::Held);
        let is_aside = hits.within(list::ASIDE, LEAD_LINES) || (is_chained && self.report.is_aside);
        self.report = Report { is_chained, is_aside, ..Report::default() };
        self.state = State::Frames { column: None, strays: 0 };
    }

    fn frame(&mut self, line: &[u8], column: usize, hits: &Hits) -> Part {
        if !matches!(self.state, State::Frames { .. }) {
            self.begin(hits);
        }
        let function = memmem::find(&line[column..], b", in ").map(|at| column + at + 5);
        let names = function.map_or(column..column, |start| {
            column..memchr::memchr(b' ', &line[start..]).map_or(line.len(), |length| start + length)
        });
        if let State::Frames { column: None, .. } = self.state {
            self.report.reach = match function.map(|start| &line[start..names.end]) {
                Some(b"<module>") => Reach::Top,
                Some(b"_run_module_as_main") => Reach::TopOfModule,
                _ => Reach::Inner,
            };
        }
        self.state = State::Frames { column: Some(column), strays: 0 };
        Part::Frame(names)
    }

    fn in_traceback(
        &mut self,
        line: &[u8],
        column: Option<usize>,
        strays: u8,
        hits: &Hits,
    ) -> Part {
        let is_indented = column.is_some_and(|at| line.get(at..at + 2) == Some(b"  "));
        if (is_indented && strays == 0) || (column.is_none() && is_numbered(line)) {
            self.state = State::Frames { column, strays: 0 };
            return Part::Source;
        }
        let margin = column.map_or(0, |column| column.saturating_sub(2));
        if let Some((start, end)) = named_exception(line).or_else(|| class_at(line, margin)) {
            return self.end(start, &line[end..]);
        }
        let is_over = strays >= MOST_STRAYS;
        self.state =
            if is_over { State::Prose } else { State::Frames { column, strays: strays + 1 } };
        // IPython's frames have many forms, and all name a function in this way.
        if column.is_none() && memmem::find(line, b" in ").is_some() {
            self.report.is_loading |= hits.has(list::LOADING_CODE);
            self.report.is_running |= hits.has(list::RUNNING_CODE);
        }
        Part::Prose
    }

    /// A line at the margin may be other output, which a buffer held back until the end.
    fn in_message(&mut self, line: &[u8], margin: usize, is_quoting: bool, hits: &Hits) -> Part {
        let is_indented = line.get(margin..margin + 2) == Some(b"  ") || line.starts_with(b"\t");
        if is_indented || line.trim_ascii_end().len() <= margin || hits.has(list::CAUSES) {
            let is_quoting = is_quoting && !hits.has(list::CAUSES);
            self.state = State::Message { margin, is_quoting };
            let detail = Part::Detail(Report { is_chained: true, ..self.report });
            return if is_quoting { Part::Prose } else { detail };
        }
        self.state = State::Prose;
        self.outside(line, hits)
    }

    fn outside(&mut self, line: &[u8], hits: &Hits) -> Part {
        if heads_listing(line) {
            self.state = State::Listing;
            return Part::Source;
        }
        if hits.has(list::ABORT) {
            self.report = Report { reach: Reach::Top, ..Report::default() };
            // Rust before 1.73 gave the message on this line.
            if memmem::find(line, b" at '").is_some() {
                return self.end(0, line);
            }
            self.state = State::Announced;
            return Part::Announcement;
        }
        let is_prefix =
            |text: &[u8]| matches!(text.trim_ascii(), [] | b"E" | [.., b']' | b':' | b')' | b'|']);
        match (named_exception(line), self.state) {
            (Some((start, end)), State::Held) => {
                let part = self.end(start, &line[end..]);
                self.chain();
                part
            }
            (Some((start, end)), _) if is_prefix(&line[..start]) => {
                self.state = State::Prose;
                Part::Exception(Exception { start, is_mute: is_mute(&line[end..]), report: None })
            }
            (_, State::Listing) if line.starts_with(b"---") || line.starts_with(b"===") => {
                self.state = State::Prose;
                Part::Prose
            }
            _ => Part::Prose,
        }
    }

    fn end(&mut self, start: usize, message: &[u8]) -> Part {
        self.state = State::Prose;
        Part::Exception(Exception { start, is_mute: is_mute(message), report: Some(self.report) })
    }
}

fn is_mute(message: &[u8]) -> bool {
    matches!(message.trim_ascii_end(), [] | [.., b':'])
}

fn in_class_name(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'.')
}

/// Whether `rest`, which follows the name of a class, is what follows that of an exception.
fn begins_message(rest: &[u8]) -> bool {
    matches!(rest.trim_ascii_end(), [] | [b':'] | [b':', b' ', ..])
}

/// The start and the end of the first name such as `pkg.ParseError` that heads a message.
fn named_exception(line: &[u8]) -> Option<(usize, usize)> {
    let ends = memchr::memchr_iter(b':', line).chain([line.trim_ascii_end().len()]);
    ends.filter(|&end| begins_message(&line[end..])).find_map(|end| {
        let length = line[..end].iter().rev().take_while(|byte| in_class_name(byte)).count();
        let name = &line[end - length..end];
        let is_exception = EXCEPTION_ENDINGS.iter().any(|ending| name.ends_with(ending));
        (is_exception && name != b"Error").then_some((end - length, end))
    })
}

/// The same for any name such as `queue.Empty` or `StopIteration` that starts at `margin`.
fn class_at(line: &[u8], margin: usize) -> Option<(usize, usize)> {
    let text = line.get(margin..)?;
    let (name, rest) = text.split_at(text.iter().take_while(|byte| in_class_name(byte)).count());
    let is_compound = name.windows(2).any(|pair| matches!(pair, [b'.' | b'a'..=b'z', b'A'..=b'Z']));
    (is_compound && begins_message(rest)).then_some((margin, margin + name.len()))
}

/// Whether it is a line of source as IPython and Rich show them: `---> 12 x = f()`, `│ 12 …`.
fn is_numbered(line: &[u8]) -> bool {
    let text = &line[line.iter().take_while(|byte| b" ->".contains(byte)).count()..];
    let digits = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
    (digits > 0 && matches!(text[digits..], [] | [b' ', ..])) || text.starts_with("│".as_bytes())
}

/// Whether it is pytest's `____ test_name ____`.
fn heads_listing(line: &[u8]) -> bool {
    line.starts_with(b"__") && line.ends_with(b"__") && memmem::find(line, b"test").is_some()
}
