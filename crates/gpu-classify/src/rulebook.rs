//! Rules files joined into one automaton.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use gpu_core::classify::{Class, Diagnosis};

use crate::automaton::{Automaton, Keys};
use crate::format::{RuleEntry, RulesFile, Weight};
use crate::phrase::Phrase;
use crate::sizes::Template;

/// The index of a list of phrases.
pub(crate) type List = usize;

/// The lists that mean something to the engine itself. `rules/words.toml` explains each.
pub(crate) mod list {
    macro_rules! numbered {
        ($($constant:ident $name:literal)*) => {
            #[expect(non_camel_case_types, clippy::upper_case_acronyms)]
            enum Number { $($constant),* }
            $(pub(crate) const $constant: super::List = Number::$constant as super::List;)*
            pub(super) const NAMES: &[&str] = &[$($name),*];
        };
    }

    numbered! {
        TRACEBACK "traceback" FRAME "frame" CHAIN "chain" ASIDE "aside" ABORT "abort"
        RELAY "relay" OWN_REASON "own-reason" PROGRESS "progress" RANK "rank"
        LOADING "loading" LOADING_CODE "loading-code" RUNNING_CODE "running-code"
        SAMPLE "sample" SAMPLE_LINE "sample-line" QUOTING "quoting" NAMING "naming"
        HEDGE "hedge" DOUBT "doubt" MENTION "mention"
        WARNING "warning" INFO "info" SEVERE "severe" RECOVERY "recovery" FAILURE "failure"
        DEVICE "device" HOST "host" EVERYDAY "everyday" WRAPPED "wrapped"
        PAST_32_BITS "past-32-bits" CAUSES "causes"
    }
}

/// Whose rules they are. On one line, the later of these wins a tie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Origin {
    Neutral,
    Backend,
    User,
}

pub(crate) struct Rule {
    pub(crate) name: String,
    /// `None` for a lack of memory that may be the host's or the device's.
    pub(crate) class: Option<Class>,
    pub(crate) diagnosis: Option<Diagnosis>,
    pub(crate) weight: Weight,
    pub(crate) vendor: Option<String>,
    pub(crate) advice: Option<String>,
    pub(crate) origin: Origin,
    /// Whether its phrases count within longer names and settings too.
    pub(crate) in_names: bool,
    any: Vec<List>,
    pub(crate) with: Vec<List>,
    pub(crate) and: Vec<List>,
    pub(crate) near: Vec<List>,
    pub(crate) unless: Vec<List>,
}

pub(crate) struct Vendor {
    pub(crate) name: String,
    pub(crate) words: List,
    pub(crate) imitates: Option<String>,
}

/// A phrase, with all that follows from finding it.
pub(crate) struct Entry {
    pub(crate) phrase: Phrase,
    pub(crate) lists: Vec<List>,
    /// The rules that it sets off, best first.
    pub(crate) rules: Vec<usize>,
    /// Whether a line that has it must be read, even when nothing has failed yet.
    is_urgent: bool,
}

pub(crate) struct Rulebook {
    pub(crate) automaton: Automaton,
    /// By the index of their keys in the automaton.
    pub(crate) entries: Vec<Entry>,
    /// Of the rules that match one line, the first wins.
    pub(crate) rules: Vec<Rule>,
    pub(crate) vendors: Vec<Vendor>,
    pub(crate) templates: Vec<Template>,
    pub(crate) lists: usize,
}

impl Rulebook {
    /// Whether an urgent phrase really ends at `at` in `line`, whose `states` complete its key.
    pub(crate) fn is_urgent(&self, line: &[u8], states: &[u32], at: usize) -> bool {
        let mut entries = self.automaton.keys(states[at]).iter().map(|&key| &self.entries[key]);
        entries.any(|entry| {
            entry.is_urgent && entry.phrase.confirm(&self.automaton, line, at + 1).is_some()
        })
    }
}

pub(crate) struct Builder {
    named: BTreeMap<String, List>,
    lists: Vec<Vec<Phrase>>,
    rules: Vec<Rule>,
    vendors: Vec<Vendor>,
    templates: Vec<Template>,
}

impl Builder {
    pub(crate) fn new() -> Self {
        Self {
            named: list::NAMES.iter().map(ToString::to_string).zip(0..).collect(),
            lists: vec![Vec::new(); list::NAMES.len()],
            rules: Vec::new(),
            vendors: Vec::new(),
            templates: Vec::new(),
        }
    }

    /// Adds a file, which may use the lists of those before it.
    pub(crate) fn add(&mut self, text: &str, origin: Origin) -> Result<(), String> {
        let file: RulesFile = toml::from_str(text).map_err(|error| error.to_string())?;
        for (name, phrases) in file.words {
            let list = self.named(name);
            self.extend(list, &phrases)?;
        }
        for (name, vendor) in file.vendors {
            let words = self.named(format!("vendors.{name}"));
            self.extend(words, &vendor.words)?;
            self.extend(list::DEVICE, &vendor.words)?;
            self.vendors.push(Vendor { name, words, imitates: vendor.imitates });
        }
        for (figure, templates) in file.sizes {
            for template in templates {
                self.templates.push(Template::parse(figure, &template)?);
            }
        }
        for mut entry in file.rules {
            let name = entry.name.clone();
            entry.vendor = entry.vendor.or_else(|| file.vendor.clone());
            self.rule(entry, origin).map_err(|cause| format!("in the rule {name:?}: {cause}"))?;
        }
        Ok(())
    }

    fn named(&mut self, name: String) -> List {
        *self.named.entry(name).or_insert_with(|| {
            self.lists.push(Vec::new());
            self.lists.len() - 1
        })
    }

    fn extend(&mut self, list: List, phrases: &[String]) -> Result<(), String> {
        for phrase in phrases {
            self.lists[list].push(Phrase::parse(phrase)?);
        }
        Ok(())
    }

    /// The lists that `items` name with `@`, and a new one for the phrases among them.
    fn condition(&mut self, items: Vec<String>) -> Result<Vec<List>, String> {
        let (names, phrases): (Vec<_>, Vec<_>) =
            items.into_iter().partition(|i| i.starts_with('@'));
        let find = |name: &String| {
            self.named.get(&name[1..]).copied().ok_or_else(|| format!("there is no list {name}"))
        };
        let mut lists = names.iter().map(find).collect::<Result<Vec<_>, _>>()?;
        if !phrases.is_empty() {
            lists.push(self.lists.len());
            self.lists.push(Vec::new());
            self.extend(self.lists.len() - 1, &phrases)?;
        }
        Ok(lists)
    }

    fn rule(&mut self, entry: RuleEntry, origin: Origin) -> Result<(), String> {
        if entry.name.trim().is_empty() {
            return Err("it needs a name".into());
        }
        if entry.any.is_empty() {
            return Err("`any` needs at least one phrase".into());
        }
        let usual =
            if entry.class == Some(Class::SuspectedOom) { Weight::Symptom } else { Weight::Cause };
        let rule = Rule {
            name: entry.name,
            class: entry.class,
            diagnosis: entry.diagnosis,
            weight: entry.weight.unwrap_or(usual),
            vendor: entry.vendor,
            advice: entry.advice,
            origin,
            in_names: entry.in_names,
            any: self.condition(entry.any)?,
            with: self.condition(entry.with)?,
            and: self.condition(entry.and)?,
            near: self.condition(entry.near)?,
            unless: self.condition(entry.unless)?,
        };
        self.rules.push(rule);
        Ok(())
    }

    pub(crate) fn finish(self) -> Rulebook {
        let Self { lists, mut rules, vendors, templates, .. } = self;
        rules.sort_by_key(|rule| {
            let narrow = [&rule.with, &rule.and, &rule.near].iter().any(|lists| !lists.is_empty());
            let placed = rule.class.is_some();
            Reverse((rule.origin == Origin::User, rule.weight, placed, narrow, rule.origin))
        });
        let mut set_off = vec![Vec::new(); lists.len()];
        for (index, rule) in rules.iter().enumerate() {
            rule.any.iter().for_each(|&list| set_off[list].push(index));
        }
        let mut entries = Vec::new();
        let mut known = HashMap::new();
        for (list, phrases) in lists.iter().enumerate() {
            for phrase in phrases {
                let index = *known.entry(phrase).or_insert_with(|| {
                    let (phrase, lists, rules) = (phrase.clone(), vec![], vec![]);
                    entries.push(Entry { phrase, lists, rules, is_urgent: false });
                    entries.len() - 1
                });
                entries[index].lists.push(list);
                entries[index].rules.extend(&set_off[list]);
                entries[index].rules.sort_unstable();
            }
        }
        // These lists are consulted from later lines. The others matter only beside a marker.
        let mut lasting =
            vec![list::DEVICE, list::TRACEBACK, list::FRAME, list::CHAIN, list::ASIDE, list::ABORT];
        lasting.extend(rules.iter().flat_map(|rule| &rule.near));
        for entry in &mut entries {
            entry.is_urgent =
                !entry.rules.is_empty() || entry.lists.iter().any(|list| lasting.contains(list));
        }
        let kind = |entry: &Entry| if entry.is_urgent { Keys::Urgent } else { Keys::All };
        let keys: Vec<_> =
            entries.iter().map(|entry| (entry.phrase.key.as_slice(), kind(entry))).collect();
        let automaton = Automaton::new(&keys);
        Rulebook { automaton, entries, rules, vendors, templates, lists: lists.len() }
    }
}
