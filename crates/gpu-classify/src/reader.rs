//! Applies the rules to one line after another.

use gpu_core::classify::{Class, Verdict};
use memchr::memmem;

use crate::advice::advise;
use crate::automaton::Keys;
use crate::format::Weight;
use crate::lines::Page;
use crate::ranking::{Finding, Ranking, Tone};
use crate::rulebook::{
    DEVICE, DOUBT, FAILURE, FRAME, HEDGE, HOST, INFO, List, MENTION, PROGRESS, RANK, RECOVERY,
    Rule, Rulebook, SEVERE, Vendor, WARNING,
};
use crate::sizes::Sizes;

/// How many lines back `near` looks.
const NEAR_LINES: u64 = 5;
/// How many bytes a hedge such as "to avoid" reaches.
const HEDGE_REACH: usize = 56;
/// How many bytes a doubt such as "possibly" reaches.
const DOUBT_REACH: usize = 96;
/// How far into a line its prefix, with the level and the rank, can go.
const PREFIX: usize = 64;

pub(crate) const UNRECOGNISED: &str = "unrecognised";

#[derive(Clone)]
pub(crate) struct Reader {
    /// Counts the lines read. It starts high, so that the 0 in `seen` is near no line.
    now: u64,
    /// For each list, the last line that had one of its phrases.
    seen: Vec<u64>,
    /// The column at which the line before named a frame of a Python traceback.
    frame: Option<usize>,
    pub(crate) ranking: Ranking,
    buffers: Buffers,
    markers: Vec<Marker>,
}

/// Kept from one page for the next.
#[derive(Clone, Default)]
struct Buffers {
    states: Vec<u32>,
    urgent: Vec<usize>,
    all: Vec<usize>,
}

/// A phrase that can set a rule off, with what stands before it on its line.
#[derive(Clone, Copy)]
struct Marker {
    entry: usize,
    start: usize,
    end: usize,
    doubted: bool,
    warned: bool,
    informed: bool,
}

impl Reader {
    pub(crate) fn new(book: &Rulebook) -> Self {
        Self {
            now: NEAR_LINES + 1,
            seen: vec![0; book.lists],
            frame: None,
            ranking: Ranking::default(),
            buffers: Buffers::default(),
            markers: Vec::new(),
        }
    }

    /// `numbered` is false for text that is not part of the log.
    pub(crate) fn read(&mut self, book: &Rulebook, page: &Page, numbered: bool) {
        let Buffers { mut states, mut urgent, mut all } = std::mem::take(&mut self.buffers);
        book.automaton.walk(&page.text, &mut states);
        Keys::Urgent.find(&states, &mut urgent);
        let mut ahead = urgent.as_slice();
        for (place, number) in &page.lines {
            let (line, states) = (&page.text[place.clone()], &states[place.clone()]);
            let own;
            (own, ahead) = ahead.split_at(ahead.iter().take_while(|&&at| at < place.end).count());
            self.now += 1;
            // Most lines are done with here: they report nothing, and follow nothing that did.
            if self.ranking.is_idle() && self.frame.is_none() {
                if own.is_empty() {
                    continue;
                }
                self.note_phrases(book, line, states, own.iter().map(|at| at - place.start));
                if self.markers.is_empty() && !self.on_line(FRAME) {
                    continue;
                }
            }
            Keys::All.find(states, &mut all);
            let rank_at = self.note_phrases(book, line, states, all.iter().copied());
            self.judge(book, line, rank_at, numbered.then_some(*number));
        }
        self.buffers = Buffers { states, urgent, all };
    }

    fn judge(&mut self, book: &Rulebook, line: &[u8], rank_at: Option<usize>, number: Option<u64>) {
        let frame = self.on_line(FRAME).then(|| memmem::find(line, b"File \"")).flatten();
        // A traceback quotes source code, indented under the name of its frame.
        let quoted = std::mem::replace(&mut self.frame, frame)
            .is_some_and(|column| line.get(column..column + 2) == Some(b"  "));
        self.ranking.follow(line, self.on_line(DEVICE));
        if quoted {
            return;
        }
        if let Some(start) = frame {
            let names = start..frame_end(line, start);
            self.markers.retain(|marker| !names.contains(&marker.start));
        }
        match self.best_rule(book) {
            Some((index, marker)) => {
                let rule = &book.rules[index];
                let (class, weight) = self.class_and_weight(rule, marker);
                let finding = Finding {
                    rule: index,
                    class,
                    unplaced: rule.class.is_none()
                        && class == Class::HostOom
                        && !self.on_line(HOST),
                    weight,
                    tone: self.tone(line, marker),
                    rank: rank_at.and_then(|at| leading_number(&line[at..])),
                    vendor: self.latest_vendor(book, class),
                    marker: marker.start,
                    number,
                };
                self.ranking.offer(finding, line);
            }
            None if self.on_line(FRAME) => {}
            None => self.ranking.pass(self.on_line(PROGRESS)),
        }
    }

    /// Notes the lists and the markers that `line` has, and returns where it gives its rank.
    /// `ends` are the offsets at which its `states` complete a key.
    fn note_phrases(
        &mut self,
        book: &Rulebook,
        line: &[u8],
        states: &[u32],
        ends: impl Iterator<Item = usize>,
    ) -> Option<usize> {
        self.markers.clear();
        let (mut hedge_end, mut doubt_end, mut rank_at) = (None, None, None);
        let (mut warned, mut informed, mut mention_end) = (false, false, 0);
        let keys_at =
            |at: usize| book.automaton.keys(states[at]).iter().map(move |&key| (key, at + 1));
        for (index, end) in ends.flat_map(keys_at) {
            let entry = &book.entries[index];
            let Some(start) = entry.phrase.confirm(&book.automaton, line, end) else { continue };
            let hedged = || hedge_end.is_some_and(|at| hedges(line, at, start));
            if !entry.rules.is_empty() && start >= mention_end && !hedged() {
                self.markers.push(Marker {
                    entry: index,
                    start,
                    end,
                    doubted: doubt_end.is_some_and(|at| start < at + DOUBT_REACH),
                    warned,
                    informed,
                });
            }
            for &list in &entry.lists {
                self.seen[list] = self.now;
                match list {
                    HEDGE => hedge_end = Some(end),
                    DOUBT => doubt_end = Some(end),
                    MENTION => {
                        while self.markers.pop_if(|marker| marker.end > start).is_some() {}
                        mention_end = end;
                    }
                    WARNING => warned = true,
                    INFO => informed = true,
                    RANK if end < PREFIX => rank_at = rank_at.or(Some(end)),
                    _ => {}
                }
            }
        }
        rank_at
    }

    /// Whether `list` had a phrase on this line or on one of so many `lines` before it.
    fn within(&self, list: List, lines: u64) -> bool {
        self.now - self.seen[list] <= lines
    }

    fn on_line(&self, list: List) -> bool {
        self.within(list, 0)
    }

    fn best_rule(&self, book: &Rulebook) -> Option<(usize, Marker)> {
        let matches = self.markers.iter().filter_map(|&marker| {
            let mut rules = book.entries[marker.entry].rules.iter();
            rules.find(|&&rule| self.holds(&book.rules[rule], marker)).map(|&rule| (rule, marker))
        });
        matches.min_by_key(|(rule, _)| *rule)
    }

    fn holds(&self, rule: &Rule, marker: Marker) -> bool {
        let found = |lists: &[List], lines| lists.iter().any(|&list| self.within(list, lines));
        let met = |lists: &[List], lines| lists.is_empty() || found(lists, lines);
        met(&rule.with, 0)
            && met(&rule.and, 0)
            && met(&rule.near, NEAR_LINES)
            && !found(&rule.unless, 0)
            && !(rule.weight == Weight::Vague && self.is_small_talk(marker))
    }

    /// Whether the line only informs, with no word of failure.
    fn is_small_talk(&self, marker: Marker) -> bool {
        marker.informed && !self.on_line(FAILURE)
    }

    fn class_and_weight(&self, rule: &Rule, marker: Marker) -> (Class, Weight) {
        let on_device = !self.on_line(HOST) && self.within(DEVICE, NEAR_LINES);
        match rule.class.unwrap_or(if on_device { Class::DeviceOom } else { Class::HostOom }) {
            Class::DeviceOom | Class::HostOom if marker.doubted => {
                (Class::SuspectedOom, rule.weight.min(Weight::Symptom))
            }
            class => (class, rule.weight),
        }
    }

    fn tone(&self, line: &[u8], marker: Marker) -> Tone {
        if self.on_line(SEVERE) {
            Tone::Failure
        } else if self.on_line(RECOVERY) {
            Tone::Recovering
        } else if marker.warned || self.is_small_talk(marker) || has_level_w(&line[..marker.start])
        {
            Tone::Warning
        } else {
            Tone::Failure
        }
    }

    /// The vendor named last. Host memory is no vendor's, unless the line itself names one.
    fn latest_vendor(&self, book: &Rulebook, class: Class) -> Option<usize> {
        let since = if class == Class::HostOom { self.now } else { 1 };
        let seen = |&vendor: &usize| self.seen[book.vendors[vendor].words];
        (0..book.vendors.len()).filter(|vendor| seen(vendor) >= since).max_by_key(seen)
    }

    /// `named`, or the stack that only borrows its words if that showed itself anywhere.
    fn true_vendor(&self, book: &Rulebook, named: &str) -> String {
        let imitator = |v: &&Vendor| v.imitates.as_deref() == Some(named) && self.seen[v.words] > 0;
        book.vendors.iter().find(imitator).map_or(named, |vendor| &vendor.name).to_owned()
    }

    /// The weight of the root cause so far.
    pub(crate) fn weight(&self) -> Option<Weight> {
        self.ranking.root_cause().map(|kept| kept.finding.weight)
    }

    pub(crate) fn verdict(&self, book: &Rulebook) -> Verdict {
        let vendor_of = |found: Option<usize>, class| {
            let found = found
                .or_else(|| self.latest_vendor(book, class).filter(|_| class != Class::HostOom));
            found.map(|vendor| book.vendors[vendor].name.as_str())
        };
        let Some(kept) = self.ranking.root_cause() else {
            let mut verdict = Verdict::new(Class::Other, UNRECOGNISED, "");
            verdict.vendor = vendor_of(None, Class::Other).map(|name| self.true_vendor(book, name));
            verdict.advice = crate::advice::NOTHING_FOUND.into();
            return verdict;
        };
        let (finding, rule) = (&kept.finding, &book.rules[kept.finding.rule]);
        let mut verdict = Verdict::new(finding.class, &rule.name, kept.evidence());
        verdict.line = finding.number;
        let vendor = rule.vendor.as_deref().or_else(|| vendor_of(finding.vendor, finding.class));
        verdict.vendor = vendor.map(|name| self.true_vendor(book, name));
        let sizes = if finding.class.smaller_batch_can_help() {
            Sizes::stated(&book.templates, &kept.passage())
        } else {
            Sizes::default()
        };
        // A rule's advice is for what it proves, not for what the line only guesses at.
        let advice = rule.advice.as_deref().filter(|_| finding.weight == rule.weight);
        advise(&mut verdict, &sizes, advice);
        verdict
    }
}

/// The end of the `File "oom.py", line 7, in on_oom` at `start`, whose names report nothing.
fn frame_end(line: &[u8], start: usize) -> usize {
    let Some(at) = memmem::find(&line[start..], b", in ") else { return start };
    let function = start + at + b", in ".len();
    memchr::memchr(b' ', &line[function..]).map_or(line.len(), |length| function + length)
}

/// Whether a hedge that ends at `hedge_end` is in the same clause as the marker at `marker`.
fn hedges(line: &[u8], hedge_end: usize, marker: usize) -> bool {
    let ends_clause = |pair: &[u8]| matches!(pair, [b'.' | b':' | b';' | b'!' | b']' | b')', b' ']);
    match line.get(hedge_end..marker) {
        // In `ensure_capacity` or `raiseOnError` it is part of a name.
        None | Some([b'_' | b'A'..=b'Z', ..]) => false,
        Some(between) => between.len() <= HEDGE_REACH && !between.windows(2).any(ends_clause),
    }
}

/// Whether a prefix has a one-letter warning level: `W0412 `, `[W412 `, `[W]`, `[W:` or `: W `.
fn has_level_w(prefix: &[u8]) -> bool {
    memchr::memchr_iter(b'W', &prefix[..prefix.len().min(PREFIX)]).any(|at| {
        matches!(
            prefix.split_at(at),
            ([] | [.., b'[' | b':' | b' '], [b'W', b'0'..=b'1', b'0'..=b'9', b'0'..=b'9', ..])
                | ([.., b'['], [b'W', b'0'..=b'9' | b' ' | b']' | b':', ..])
                | ([] | [.., b':', b' '], [b'W', b' ', ..])
        )
    })
}

fn leading_number(text: &[u8]) -> Option<u32> {
    let digits = text.iter().skip_while(|byte| !byte.is_ascii_digit());
    digits.take_while(|byte| byte.is_ascii_digit()).try_fold(0u32, |number, digit| {
        number.checked_mul(10)?.checked_add(u32::from(digit - b'0'))
    })
}
