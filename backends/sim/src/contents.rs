//! What device memory holds, stored as runs so that only copied-in data takes room.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

/// What memory reads as until it is written. Not zero, so that relying on it shows.
const UNWRITTEN: u8 = 0xA5;

#[derive(Clone)]
struct Run {
    len: u64,
    data: Data,
}

#[derive(Clone)]
enum Data {
    Uniform(u8),
    Shared { bytes: Arc<[u8]>, offset: usize },
}

impl Run {
    fn part(&self, skip: u64, len: u64) -> Self {
        let mut data = self.data.clone();
        if let Data::Shared { offset, .. } = &mut data {
            *offset += skip as usize;
        }
        Self { len, data }
    }
}

/// Disjoint runs by their first address.
#[derive(Default)]
pub(crate) struct Contents(BTreeMap<u64, Run>);

impl Contents {
    pub(crate) fn fill(&mut self, range: Range<u64>, value: u8) {
        self.put(range, Data::Uniform(value));
    }

    pub(crate) fn write(&mut self, address: u64, bytes: &[u8]) {
        let data = Data::Shared { bytes: bytes.into(), offset: 0 };
        self.put(address..address + bytes.len() as u64, data);
    }

    pub(crate) fn read(&self, address: u64, out: &mut [u8]) {
        out.fill(UNWRITTEN);
        for (at, run) in self.within(address..address + out.len() as u64) {
            let out = &mut out[at as usize..][..run.len as usize];
            match run.data {
                Data::Uniform(value) => out.fill(value),
                Data::Shared { bytes, offset } => {
                    out.copy_from_slice(&bytes[offset..][..out.len()])
                }
            }
        }
    }

    pub(crate) fn copy(&mut self, to: u64, from: Range<u64>) {
        let runs: Vec<_> = self.within(from.clone()).map(|(at, run)| (to + at, run)).collect();
        self.forget(to..to + (from.end - from.start));
        self.0.extend(runs);
    }

    pub(crate) fn forget(&mut self, range: Range<u64>) {
        self.split_at(range.start);
        self.split_at(range.end);
        self.0.extract_if(range, |_, _| true).for_each(drop);
    }

    fn put(&mut self, range: Range<u64>, data: Data) {
        self.forget(range.clone());
        self.0.insert(range.start, Run { len: range.end - range.start, data });
    }

    fn split_at(&mut self, address: u64) {
        let Some((&start, run)) = self.0.range_mut(..address).next_back() else { return };
        let head = address - start;
        if head < run.len {
            let tail = run.part(head, run.len - head);
            run.len = head;
            self.0.insert(address, tail);
        }
    }

    /// The parts of runs that lie in `range`, each with its offset from the start of it.
    fn within(&self, range: Range<u64>) -> impl Iterator<Item = (u64, Run)> {
        let before = self.0.range(..range.start).next_back();
        before.into_iter().chain(self.0.range(range.clone())).filter_map(move |(&at, run)| {
            let (start, end) = (at.max(range.start), range.end.min(at + run.len));
            (start < end).then(|| (start - range.start, run.part(start - at, end - start)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_behave_as_a_plain_array() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut contents, mut model) = (Contents::default(), [UNWRITTEN; 256]);
        for _ in 0..5000 {
            let len = rng.usize(1..64);
            let (at, other) = (rng.usize(..=256 - len), rng.usize(..=256 - len));
            let (range, value) = (at as u64..(at + len) as u64, rng.u8(..));
            match rng.u8(..4) {
                0 => {
                    contents.fill(range, value);
                    model[at..at + len].fill(value);
                }
                1 => {
                    rng.fill(&mut model[at..at + len]);
                    contents.write(at as u64, &model[at..at + len]);
                }
                2 => {
                    contents.copy(other as u64, range);
                    model.copy_within(at..at + len, other);
                }
                _ => {
                    contents.forget(range);
                    model[at..at + len].fill(UNWRITTEN);
                }
            }
            let mut seen = vec![0; len];
            contents.read(other as u64, &mut seen);
            assert_eq!(seen, model[other..other + len]);
        }
    }
}
