//! Finds every phrase in a line in one pass.
//!
//! This is an Aho-Corasick automaton in which spaces, punctuation and stray bytes leave the state
//! as it is. One phrase therefore finds `out of memory`, `OUT_OF_MEMORY` and `OutOfMemory`, and
//! the text is never copied to normalise it. The `aho-corasick` crate cannot pass over bytes.

use std::collections::VecDeque;

/// The column of the bytes that are passed over.
const SKIP: usize = 0;
/// The column that holds, in place of a next state, an index into `endings`, or 0.
const ENDING: usize = 1;

pub(crate) struct Automaton {
    columns: [u8; 256],
    /// A state is the offset of its row.
    table: Vec<u32>,
    /// The keys that end in a state.
    endings: Vec<Vec<usize>>,
}

/// A place where keys end.
#[derive(Clone, Copy, Default)]
pub(crate) struct Hit {
    end: u32,
    ending: u32,
}

impl Automaton {
    /// Keys are in lower case, with nothing in them that is to be passed over.
    pub(crate) fn new(keys: &[&[u8]]) -> Self {
        let mut columns = [SKIP as u8; 256];
        let mut width = ENDING + 1;
        for &byte in b"abcdefghijklmnopqrstuvwxyz0123456789".iter().chain(keys.concat().iter()) {
            if usize::from(columns[usize::from(byte)]) == SKIP {
                columns[usize::from(byte)] = width as u8;
                columns[usize::from(byte.to_ascii_uppercase())] = width as u8;
                width += 1;
            }
        }
        let mut automaton = Self { columns, table: vec![0; width], endings: vec![Vec::new()] };
        for (index, key) in keys.iter().enumerate() {
            automaton.insert(index, key, width);
        }
        automaton.link(width);
        automaton
    }

    fn insert(&mut self, index: usize, key: &[u8], width: usize) {
        let mut state = 0;
        for &byte in key {
            let cell = state + self.column(byte);
            if self.table[cell] == 0 {
                self.table[cell] = self.table.len() as u32;
                self.table.resize(self.table.len() + width, 0);
            }
            state = self.table[cell] as usize;
        }
        if self.table[state + ENDING] == 0 {
            self.table[state + ENDING] = self.endings.len() as u32;
            self.endings.push(Vec::new());
        }
        self.endings[self.table[state + ENDING] as usize].push(index);
    }

    /// Completes each row from that of its longest proper suffix, shallow states first.
    fn link(&mut self, width: usize) {
        let first = self.table[..width].iter().filter(|&&state| state != 0);
        let mut queue: VecDeque<_> = first.map(|&state| (state as usize, 0)).collect();
        while let Some((state, suffix)) = queue.pop_front() {
            let (table, endings) = (self.table.as_mut_slice(), &mut self.endings);
            table[state + SKIP] = state as u32;
            match (table[state + ENDING], table[suffix + ENDING]) {
                (0, inherited) => table[state + ENDING] = inherited,
                (own, inherited) => {
                    let inherited = endings[inherited as usize].clone();
                    endings[own as usize].extend(inherited);
                }
            }
            for column in ENDING + 1..width {
                match (table[state + column], table[suffix + column]) {
                    (0, fallback) => table[state + column] = fallback,
                    (child, fallback) => queue.push_back((child as usize, fallback as usize)),
                }
            }
        }
    }

    fn column(&self, byte: u8) -> usize {
        usize::from(self.columns[usize::from(byte)])
    }

    /// Whether `byte` is passed over.
    pub(crate) fn skips(&self, byte: u8) -> bool {
        self.column(byte) == SKIP
    }

    /// Each key in `line` with the offset just past it, from left to right.
    pub(crate) fn find<'a>(
        &'a self,
        line: &[u8],
        hits: &'a mut Vec<Hit>,
    ) -> impl Iterator<Item = (usize, usize)> + use<'a> {
        if hits.len() < line.len() {
            hits.resize(line.len(), Hit::default());
        }
        let (mut state, mut count) = (0, 0);
        // Hits are frequent and unpredictable, so they are noted without a branch.
        for (at, &byte) in line.iter().enumerate() {
            let column = self.column(byte);
            state = self.table[state + column] as usize;
            let ending = self.table[state + ENDING];
            hits[count] = Hit { end: at as u32 + 1, ending };
            count += usize::from((ending != 0) & (column != SKIP));
        }
        hits[..count].iter().flat_map(|hit| {
            self.endings[hit.ending as usize].iter().map(|&key| (key, hit.end as usize))
        })
    }
}
