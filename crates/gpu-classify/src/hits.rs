//! The phrases that one line really says, and when each list of them was last seen.

use std::ops::Range;

use crate::rulebook::{Entry, List, Rulebook, list};
use crate::tokens::{self, Lead};

/// How many bytes a hedge such as "to avoid" reaches.
const HEDGE_REACH: usize = 56;
/// How many bytes a doubt such as "possibly" reaches.
const DOUBT_REACH: usize = 96;
/// How far into a line its prefix, with the level and the rank, can go.
pub(crate) const PREFIX: usize = 64;
/// No list was seen at line 0, which is this far before the first.
const LONG_AGO: u64 = 1 << 32;

#[derive(Clone)]
struct Hit {
    entry: usize,
    place: Range<usize>,
}

/// A phrase that can set a rule off, with what stands before it on its line.
#[derive(Clone)]
pub(crate) struct Marker {
    pub(crate) entry: usize,
    pub(crate) place: Range<usize>,
    pub(crate) doubted: bool,
    pub(crate) warned: bool,
    pub(crate) informed: bool,
    /// Whether it is quoted as data or as source code.
    pub(crate) quoted: bool,
}

#[derive(Clone)]
pub(crate) struct Hits {
    /// Counts the lines read.
    now: u64,
    /// For each list, the last line that had one of its phrases.
    seen: Vec<u64>,
    pub(crate) markers: Vec<Marker>,
    /// The number by which the line names its process.
    pub(crate) rank: Option<u32>,
    found: Vec<Hit>,
    /// The parts of the line that are data, in order.
    data: Vec<Range<usize>>,
}

impl Hits {
    pub(crate) fn new(book: &Rulebook) -> Self {
        let (markers, found, data) = Default::default();
        Self { now: LONG_AGO, seen: vec![0; book.lists], markers, rank: None, found, data }
    }

    /// Moves on to a line that is not looked at.
    pub(crate) fn skip(&mut self) {
        self.now += 1;
    }

    /// Moves on to `line`. `ends` are the offsets at which its `states` complete a key.
    pub(crate) fn read(&mut self, book: &Rulebook, line: &[u8], states: &[u32], ends: &[usize]) {
        self.now += 1;
        self.found.clear();
        for &at in ends {
            for &entry in book.automaton.keys(states[at]) {
                let start = book.entries[entry].phrase.confirm(&book.automaton, line, at + 1);
                let place = start.map(|start| start..at + 1);
                let place = place.filter(|place| !tokens::is_encoded(line, place));
                self.found.extend(place.map(|place| Hit { entry, place }));
            }
        }
        self.find_data(book, line);
        self.note(book, line);
    }

    /// Whether `list` had a phrase on this line or on one of so many `lines` before it.
    pub(crate) fn within(&self, list: List, lines: u64) -> bool {
        self.now - self.seen[list] <= lines
    }

    pub(crate) fn has(&self, list: List) -> bool {
        self.within(list, 0)
    }

    /// How many lines ago `list` had a phrase, if it ever did.
    pub(crate) fn age(&self, list: List) -> Option<u64> {
        (self.seen[list] > 0).then(|| self.now - self.seen[list])
    }

    /// Finds samples, quoted source code, and what an exception such as `KeyError` quotes.
    fn find_data(&mut self, book: &Rulebook, line: &[u8]) {
        self.data.clear();
        let ends_of = |list| {
            let listed = move |hit: &&Hit| book.entries[hit.entry].lists.contains(&list);
            self.found.iter().filter(listed).map(|hit| hit.place.end)
        };
        if let Some(end) = ends_of(list::SAMPLE_LINE).next() {
            return self.data.push(end..line.len());
        }
        let (quoting, mut labels) =
            (ends_of(list::QUOTING).next(), ends_of(list::SAMPLE).peekable());
        for quotation in tokens::quotations(line) {
            let label = std::iter::from_fn(|| labels.next_if(|&end| end <= quotation.start)).last();
            let is_sample = label.is_some_and(|end| {
                line[end..quotation.start].iter().all(|byte| b"0123456789 :='\"[]#".contains(byte))
            });
            let is_data = match tokens::lead(line, &quotation) {
                Lead::Call => true,
                Lead::Error => false,
                Lead::Other => is_sample || quoting.is_some_and(|end| end <= quotation.start),
            };
            self.data.extend(is_data.then_some(quotation));
        }
    }

    fn is_data(&self, place: &Range<usize>) -> bool {
        let next = self.data.partition_point(|data| data.end <= place.start);
        self.data.get(next).is_some_and(|data| data.start < place.end)
    }

    fn note(&mut self, book: &Rulebook, line: &[u8]) {
        self.markers.clear();
        self.rank = None;
        let (mut hedge_end, mut doubt_end) = (None, None);
        let (mut warned, mut informed, mut mention_end) = (false, false, 0);
        let reports = self.found.iter().any(|hit| !book.entries[hit.entry].rules.is_empty());
        for Hit { entry: index, place } in &self.found {
            let (entry, quoted) = (&book.entries[*index], self.is_data(place));
            let hedged = || hedge_end.is_some_and(|at| hedges(line, at, place.start));
            if !entry.rules.is_empty() && place.start >= mention_end && !hedged() {
                let doubted = doubt_end.is_some_and(|at| place.start < at + DOUBT_REACH);
                let (entry, place) = (*index, place.clone());
                self.markers.push(Marker { entry, place, doubted, warned, informed, quoted });
            }
            if is_idle_word(entry, line, place, reports, quoted) {
                continue;
            }
            for &list in &entry.lists {
                self.seen[list] = self.now;
                match list {
                    _ if quoted => {}
                    list::HEDGE => hedge_end = Some(place.end),
                    list::DOUBT => doubt_end = Some(place.end),
                    list::MENTION => {
                        while self.markers.pop_if(|m| m.place.end > place.start).is_some() {}
                        mention_end = place.end;
                    }
                    list::WARNING => warned |= !tokens::in_path(line, place),
                    list::INFO => informed |= !tokens::in_path(line, place),
                    list::RANK if place.end < PREFIX => {
                        self.rank = self.rank.or_else(|| leading_number(&line[place.end..]));
                    }
                    _ => {}
                }
            }
        }
        if reports && tokens::has_wrapped_number(line) {
            self.seen[list::WRAPPED] = self.now;
        }
        if reports && tokens::has_count_past_32_bits(line) {
            self.seen[list::PAST_32_BITS] = self.now;
        }
    }
}

/// Whether a word for a device or a vendor says nothing about where the program runs. `reports`
/// is whether its line may report a failure.
fn is_idle_word(
    entry: &Entry,
    line: &[u8],
    place: &Range<usize>,
    reports: bool,
    quoted: bool,
) -> bool {
    let is_everyday =
        || entry.lists.contains(&list::EVERYDAY) && !line[place.end..].starts_with(b"::");
    entry.lists.contains(&list::DEVICE)
        && (quoted
            || (!reports && tokens::is_setting(line, place))
            || (is_everyday() && (!reports || tokens::in_path(line, place))))
}

/// Whether a hedge that ends at `hedge_end` is in the same clause as the marker at `marker`.
fn hedges(line: &[u8], hedge_end: usize, marker: usize) -> bool {
    let ends_clause = |pair: &[u8]| matches!(pair, [b'.' | b':' | b';' | b'!' | b']' | b')', b' ']);
    match line.get(hedge_end..marker) {
        // In `ensure_capacity`, `raiseOnError` or `ImportError` it is part of a name.
        None | Some([] | [b'_' | b'A'..=b'Z', ..]) => false,
        Some(between) => between.len() <= HEDGE_REACH && !between.windows(2).any(ends_clause),
    }
}

fn leading_number(text: &[u8]) -> Option<u32> {
    let digits = text.iter().skip_while(|byte| !byte.is_ascii_digit());
    digits.take_while(|byte| byte.is_ascii_digit()).try_fold(0u32, |number, digit| {
        number.checked_mul(10)?.checked_add(u32::from(digit - b'0'))
    })
}
