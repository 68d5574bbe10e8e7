//! Finds every phrase in many lines in one pass.
//!
//! This is an Aho-Corasick automaton in which spaces, punctuation and stray bytes leave the state
//! as it is, which the `aho-corasick` crate cannot do. One phrase therefore finds `out of memory`,
//! `OUT_OF_MEMORY` and `OutOfMemory`, at its true place in the line.

/// The column of the bytes that are passed over.
const SKIP: usize = 0;
/// The column of the line feed, which leads back to the first state.
const RESET: usize = 1;
/// The column that holds, in place of a next state, an index into `endings`, or 0.
const ENDING: usize = 2;
/// The bits of a step that tell which [`Keys`] it completes.
const MARKS: u32 = 1 << Keys::All as u32 | 1 << Keys::Urgent as u32;
/// Each step waits for the memory load of the one before, so this many parts of a text are read
/// side by side.
const LANES: usize = 6;

pub(crate) struct Automaton {
    columns: [u8; 256],
    /// A state is the offset of its row.
    table: Vec<u32>,
    /// The keys that end in a state.
    endings: Vec<Vec<usize>>,
}

/// Which keys to report. It is also the bit that marks a step that completes one of them.
#[derive(Clone, Copy)]
pub(crate) enum Keys {
    All = 31,
    Urgent = 30,
}

/// A key that is being added: what is left of it, and the state that the rest follows.
struct Growing<'a> {
    key: usize,
    rest: &'a [u8],
    state: usize,
    marks: u32,
}

impl Automaton {
    /// Keys are not empty and in lower case, with nothing in them that is to be passed over.
    pub(crate) fn new<'a>(keys: &[(&'a [u8], Keys)]) -> Self {
        let mut columns = [SKIP as u8; 256];
        columns[usize::from(b'\n')] = RESET as u8;
        let mut width = ENDING + 1;
        for &byte in b"abcdefghijklmnopqrstuvwxyz0123456789"
            .iter()
            .chain(keys.iter().flat_map(|(key, _)| *key))
        {
            if usize::from(columns[usize::from(byte)]) == SKIP {
                columns[usize::from(byte)] = width as u8;
                columns[usize::from(byte.to_ascii_uppercase())] = width as u8;
                width += 1;
            }
        }
        let mut automaton = Self { columns, table: vec![0; width], endings: vec![Vec::new()] };
        // Growing all keys together puts the shallow states, where most steps go, side by side.
        let start = |(key, &(rest, kind)): (usize, &(&'a [u8], Keys))| Growing {
            key,
            rest,
            state: 0,
            marks: Keys::All.mark() | kind.mark(),
        };
        let mut growing: Vec<_> = keys.iter().enumerate().map(start).collect();
        while !growing.is_empty() {
            automaton.add_level(&mut growing, width);
        }
        // A resource limit counts spare capacity too.
        automaton.table.shrink_to_fit();
        automaton
    }

    /// Takes each key one byte further, and drops those that are complete.
    fn add_level(&mut self, growing: &mut Vec<Growing<'_>>, width: usize) {
        let level = self.table.len();
        // For each new state, its longest proper suffix: where the step to it led until now.
        let mut suffixes = Vec::new();
        for Growing { rest, state, marks, .. } in growing.iter_mut() {
            let cell = *state + self.column(rest[0]);
            *rest = &rest[1..];
            if row(self.table[cell]) < level {
                let new = (level + suffixes.len() * width) as u32;
                suffixes.push(row(self.table[cell]));
                self.table[cell] = new | (self.table[cell] & MARKS);
            }
            self.table[cell] |= if rest.is_empty() { *marks } else { 0 };
            *state = row(self.table[cell]);
        }
        for suffix in suffixes {
            let state = self.table.len();
            self.table.extend_from_within(suffix..suffix + width);
            self.table[state + SKIP] = state as u32;
        }
        for Growing { key, state, .. } in growing.extract_if(.., |key| key.rest.is_empty()) {
            let others = &self.endings[self.table[state + ENDING] as usize];
            self.endings.push([&[key], others.as_slice()].concat());
            self.table[state + ENDING] = self.endings.len() as u32 - 1;
        }
    }

    fn column(&self, byte: u8) -> usize {
        usize::from(self.columns[usize::from(byte)])
    }

    fn step(&self, state: u32, byte: u8) -> u32 {
        self.table[row(state) + self.column(byte)]
    }

    /// Whether `byte` is passed over.
    pub(crate) fn skips(&self, byte: u8) -> bool {
        self.column(byte) == SKIP
    }

    /// The keys that end in `state`, longest first.
    pub(crate) fn keys(&self, state: u32) -> &[usize] {
        &self.endings[self.table[row(state) + ENDING] as usize]
    }

    /// Fills in the state after each byte of `text`. No key spans two lines.
    pub(crate) fn walk(&self, text: &[u8], states: &mut Vec<u32>) {
        states.resize(text.len(), 0);
        let states = states.as_mut_slice();
        let part = text.len() / LANES;
        let mut lanes = [0; LANES];
        for offset in 0..part {
            for (lane, state) in lanes.iter_mut().enumerate() {
                *state = self.step(*state, text[lane * part + offset]);
                states[lane * part + offset] = *state;
            }
        }
        // A lane began blind to what came before it. Each runs on into the next until they agree,
        // and the last one to the end.
        for start in (1..=LANES).map(|lane| lane * part) {
            let mut state = states[..start].last().copied().unwrap_or(0);
            for at in start..text.len() {
                state = self.step(state, text[at]);
                if std::mem::replace(&mut states[at], state) == state && start < LANES * part {
                    break;
                }
            }
        }
    }
}

impl Keys {
    fn mark(self) -> u32 {
        1 << self as u32
    }

    /// Fills in the offsets of those `states` in which such a key ends.
    pub(crate) fn find(self, states: &[u32], found: &mut Vec<usize>) {
        found.clear();
        // They are frequent and unpredictable, so a mask spares a branch for each byte.
        for (block, states) in states.chunks(32).enumerate() {
            let marks =
                states.iter().enumerate().map(|(at, state)| (state >> self as u32 & 1) << at);
            let mut mask = marks.fold(0, |mask, mark| mask | mark);
            while mask != 0 {
                found.push(block * 32 + mask.trailing_zeros() as usize);
                mask &= mask - 1;
            }
        }
    }
}

fn row(state: u32) -> usize {
    (state & !MARKS) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_what_a_plain_search_finds() {
        let keys: [&[u8]; 6] = [b"a", b"ab", b"bab", b"abab", b"bbbbbbb", b"aab"];
        let automaton = Automaton::new(&keys.map(|key| (key, Keys::All)));
        let (mut states, mut ends) = (Vec::new(), Vec::new());
        let mut random = fastrand::Rng::with_seed(5);
        for length in (0..200).cycle().take(1000) {
            let text: Vec<_> = (0..length).map(|_| b"aAbbbb _c\n"[random.usize(..10)]).collect();
            let (mut expected, mut folded) = (Vec::new(), Vec::new());
            for (at, byte) in text.iter().enumerate().filter(|(_, byte)| !b" _".contains(byte)) {
                folded.push(byte.to_ascii_lowercase());
                let ending = (0..keys.len()).filter(|&key| folded.ends_with(keys[key]));
                expected.extend(ending.map(|key| (at, key)));
            }
            automaton.walk(&text, &mut states);
            Keys::All.find(&states, &mut ends);
            let keys_at =
                |&at: &usize| automaton.keys(states[at]).iter().map(move |&key| (at, key));
            let mut found: Vec<_> = ends.iter().flat_map(keys_at).collect();
            found.sort_unstable();
            assert_eq!(found, expected, "in {:?}", String::from_utf8_lossy(&text));
        }
    }
}
