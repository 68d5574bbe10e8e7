//! Reads one line after another: first what it is, then what its words say.

use gpu_core::classify::{Class, Diagnosis, Verdict};

use crate::advice::{self, advise};
use crate::automaton::Keys;
use crate::format::Weight;
use crate::hits::{Hits, Marker, PREFIX};
use crate::lines::Page;
use crate::outline::{Exception, Outline, Part};
use crate::ranking::{Finding, Kept, Ranking, Tone};
use crate::rulebook::{List, Origin, Rule, Rulebook, Vendor, list};
use crate::sizes::Sizes;
use crate::tokens;

/// How many lines back `near` looks.
const NEAR_LINES: u64 = 5;

/// Where a page comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    /// The log, whose lines have numbers.
    Log,
    /// Other output, or an error's messages.
    Beside,
    /// The exit status, in words.
    Status,
}

#[derive(Clone)]
pub(crate) struct Reader {
    hits: Hits,
    pub(crate) outline: Outline,
    ranking: Ranking,
    buffers: Buffers,
}

/// Kept from one page for the next.
#[derive(Clone, Default)]
struct Buffers {
    states: Vec<u32>,
    urgent: Vec<usize>,
    all: Vec<usize>,
}

impl Reader {
    pub(crate) fn new(book: &Rulebook) -> Self {
        let (outline, ranking, buffers) = Default::default();
        Self { hits: Hits::new(book), outline, ranking, buffers }
    }

    pub(crate) fn read(&mut self, book: &Rulebook, page: &Page, source: Source) {
        let Buffers { mut states, mut urgent, mut all } = std::mem::take(&mut self.buffers);
        book.automaton.walk(&page.text, &mut states);
        Keys::Urgent.find(&states, &mut urgent);
        let mut ahead = urgent.as_slice();
        for (place, number) in &page.lines {
            let (line, states) = (&page.text[place.clone()], &states[place.clone()]);
            let own;
            (own, ahead) = ahead.split_at(ahead.iter().take_while(|&&at| at < place.end).count());
            let is_urgent = |&at: &usize| book.is_urgent(line, states, at - place.start);
            // Most lines are done with here: they report nothing, and follow nothing that did.
            if self.ranking.is_idle() && self.outline.can_skip(line) && !own.iter().any(is_urgent) {
                self.hits.skip();
                continue;
            }
            Keys::All.find(states, &mut all);
            self.hits.read(book, line, states, &all);
            self.judge(book, line, *number, source);
        }
        self.buffers = Buffers { states, urgent, all };
    }

    fn judge(&mut self, book: &Rulebook, line: &[u8], number: u64, source: Source) {
        self.ranking.follow(line, self.hits.has(list::DEVICE));
        let part = self.outline.see(line, &self.hits);
        match &part {
            Part::Source => return,
            Part::Frame(names) => self.hits.markers.retain(|m| !names.contains(&m.place.start)),
            _ => {}
        }
        let best = self.best_rule(book, line);
        let is_known = best.is_some_and(|(rule, _)| book.rules[rule].weight > Weight::Error);
        let exception = match part {
            Part::Exception(exception) => Some(exception),
            Part::Detail(report) if is_known => {
                let start = best.map_or(0, |(_, marker)| self.hits.markers[marker].place.start);
                Some(Exception { start, is_mute: false, report: Some(report) })
            }
            // The type that was thrown may say more than its message will.
            Part::Announcement if is_known => {
                self.outline.chain();
                None
            }
            Part::Frame(_) if best.is_none() => return,
            _ if best.is_none() => return self.ranking.pass(self.hits.has(list::PROGRESS)),
            _ => None,
        };
        let finding = self.finding(book, line, best, exception);
        let number = (source == Source::Log).then_some(number);
        self.ranking.offer(Finding { number, ..finding }, line, source == Source::Status);
    }

    /// The first rule that holds, with the index of its marker.
    fn best_rule(&self, book: &Rulebook, line: &[u8]) -> Option<(usize, usize)> {
        let matches = self.hits.markers.iter().enumerate().filter_map(|(index, marker)| {
            let mut rules = book.entries[marker.entry].rules.iter().copied();
            Some((rules.find(|&rule| self.holds(&book.rules[rule], line, marker))?, index))
        });
        matches.min()
    }

    fn holds(&self, rule: &Rule, line: &[u8], marker: &Marker) -> bool {
        let found = |lists: &[List], lines| lists.iter().any(|&list| self.hits.within(list, lines));
        let met = |lists: &[List], lines| lists.is_empty() || found(lists, lines);
        met(&rule.with, 0)
            && met(&rule.and, 0)
            && met(&rule.near, NEAR_LINES)
            && !found(&rule.unless, 0)
            && !(rule.weight == Weight::Vague && self.is_small_talk(marker))
            // Users know what their own programs print.
            && (rule.origin == Origin::User || self.is_evidence(rule, line, marker))
    }

    fn is_evidence(&self, rule: &Rule, line: &[u8], Marker { place, quoted, .. }: &Marker) -> bool {
        // A rule that only guesses at memory does not do so from a status's name.
        let is_guess = rule.weight == Weight::Error
            && rule.class.is_none_or(|class| class.smaller_batch_can_help());
        let is_name = || {
            tokens::in_name(line, place)
                || (is_guess && !tokens::is_prose(line, place))
                || tokens::is_setting(line, place)
                || tokens::is_listed(line, place)
                || (self.hits.has(list::NAMING) && tokens::could_be_name(line, place))
        };
        !quoted && !tokens::in_path(line, place) && (rule.in_names || !is_name())
    }

    /// Whether the line only informs, with no word of failure.
    fn is_small_talk(&self, marker: &Marker) -> bool {
        marker.informed && !self.hits.has(list::FAILURE)
    }

    fn finding(
        &self,
        book: &Rulebook,
        line: &[u8],
        best: Option<(usize, usize)>,
        exception: Option<Exception>,
    ) -> Finding {
        let matched = best.map(|(rule, marker)| (&book.rules[rule], &self.hits.markers[marker]));
        let (class, weight) = matched
            .map_or((Class::Other, Weight::Error), |(rule, marker)| self.weigh(rule, marker));
        let is_placed = matched.is_some_and(|(rule, _)| rule.class.is_some());
        let report = exception.and_then(|exception| exception.report);
        let marker = matched.map(|(_, marker)| marker);
        Finding {
            rule: best.map(|(rule, _)| rule),
            class,
            unplaced: class == Class::HostOom && !is_placed && !self.hits.has(list::HOST),
            loading: self.hits.has(list::LOADING) || report.is_some_and(|r| r.shows_loading()),
            weight,
            tone: match (exception, marker) {
                // Whatever its message advises, only its prefix can make light of a traceback.
                (Some(Exception { start, report: Some(_), .. }), _) => prefix_tone(&line[..start]),
                (_, Some(marker)) => self.tone(line, marker),
                _ => Tone::Failure,
            },
            exception,
            relays: self.hits.has(list::RELAY) && !self.hits.has(list::OWN_REASON),
            rank: self.hits.rank,
            vendor: self.latest_vendor(book, class),
            marker: marker.map_or(0, |marker| marker.place.start),
            number: None,
        }
    }

    fn weigh(&self, rule: &Rule, marker: &Marker) -> (Class, Weight) {
        let on_device = !self.hits.has(list::HOST) && self.hits.within(list::DEVICE, NEAR_LINES);
        match rule.class.unwrap_or(if on_device { Class::DeviceOom } else { Class::HostOom }) {
            Class::DeviceOom | Class::HostOom if marker.doubted => {
                (Class::SuspectedOom, rule.weight.min(Weight::Symptom))
            }
            class => (class, rule.weight),
        }
    }

    fn tone(&self, line: &[u8], marker: &Marker) -> Tone {
        if self.hits.has(list::SEVERE) {
            Tone::Failure
        } else if self.hits.has(list::RECOVERY) {
            Tone::Recovering
        } else if marker.warned
            || self.is_small_talk(marker)
            || has_level_w(&line[..marker.place.start])
        {
            Tone::Warning
        } else {
            Tone::Failure
        }
    }

    /// The vendor named last. Host memory is no vendor's, unless the line itself names one.
    fn latest_vendor(&self, book: &Rulebook, class: Class) -> Option<usize> {
        let ages = book.vendors.iter().map(|vendor| self.hits.age(vendor.words));
        let named = ages.enumerate().filter_map(|(vendor, age)| Some((vendor, age?)));
        let latest = named.rev().min_by_key(|&(_, age)| age);
        latest.filter(|&(_, age)| class != Class::HostOom || age == 0).map(|(vendor, _)| vendor)
    }

    /// `named`, or the stack that only borrows its words if that showed itself anywhere.
    fn true_vendor(&self, book: &Rulebook, named: &str) -> String {
        let imitates = |vendor: &&Vendor| {
            vendor.imitates.as_deref() == Some(named) && self.hits.age(vendor.words).is_some()
        };
        book.vendors.iter().find(imitates).map_or(named, |vendor| &vendor.name).to_owned()
    }

    pub(crate) fn root_cause(&self) -> Option<&Kept> {
        self.ranking.root_cause()
    }

    pub(crate) fn verdict(&self, book: &Rulebook) -> Verdict {
        let vendor_of = |found: Option<usize>, class| {
            let found = found
                .or_else(|| self.latest_vendor(book, class).filter(|_| class != Class::HostOom));
            found.map(|vendor| book.vendors[vendor].name.as_str())
        };
        let Some(Kept { finding, passage, .. }) = self.root_cause() else {
            let mut verdict = Verdict::new(Class::Other, "unrecognised", "");
            verdict.vendor = vendor_of(None, Class::Other).map(|name| self.true_vendor(book, name));
            let outlived = self.ranking.outlived_shortage();
            verdict.advice = advice::nothing_found(outlived.and_then(|finding| finding.number));
            return verdict;
        };
        let rule = finding.rule.map(|rule| &book.rules[rule]);
        let name = rule.map_or("error", |rule| &rule.name);
        let mut verdict = Verdict::new(finding.class, name, passage.evidence());
        verdict.line = finding.number;
        let is_short = matches!(finding.class, Class::DeviceOom | Class::HostOom);
        let weights = (is_short && finding.loading).then_some(Diagnosis::WeightsDoNotFit);
        verdict.diagnosis = rule.and_then(|rule| rule.diagnosis).or(weights);
        let vendor = rule.and_then(|rule| rule.vendor.as_deref());
        let vendor = vendor.or_else(|| vendor_of(finding.vendor, finding.class));
        verdict.vendor = vendor.map(|name| self.true_vendor(book, name));
        let sizes = if finding.class.smaller_batch_can_help() {
            Sizes::stated(&book.templates, &passage.text())
        } else {
            Sizes::default()
        };
        // A rule's advice is for what it proves, not for what the line only guesses at.
        let proven = rule.filter(|rule| rule.weight == finding.weight);
        advise(&mut verdict, &sizes, proven.and_then(|rule| rule.advice.as_deref()));
        verdict
    }
}

fn prefix_tone(prefix: &[u8]) -> Tone {
    let is_warning = memchr::memmem::find(prefix, b"WARN").is_some() || has_level_w(prefix);
    if is_warning { Tone::Warning } else { Tone::Failure }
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
