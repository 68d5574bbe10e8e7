//! Segments, cut into chunks that know their neighbours.

use std::collections::BTreeSet;
use std::ops::{Index, Range};

pub(super) type ChunkId = usize;

/// Memory is only reused on the stream, and in the size class, that first had it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Pool {
    pub(super) is_small: bool,
    pub(super) stream: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Used,
    Free,
    /// Addresses of an expandable segment that have no memory behind them.
    Unmapped,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Chunk {
    pub(super) pool: Pool,
    pub(super) address: u64,
    pub(super) bytes: u64,
    pub(super) state: State,
    pub(super) before: Option<ChunkId>,
    pub(super) after: Option<ChunkId>,
}

impl Chunk {
    pub(super) fn is_whole_segment(&self) -> bool {
        self.before.is_none() && self.after.is_none()
    }

    pub(super) fn range(&self) -> Range<u64> {
        self.address..self.address + self.bytes
    }
}

#[derive(Default)]
pub(super) struct Chunks {
    all: Vec<Chunk>,
    spare_ids: Vec<ChunkId>,
    /// By size, then address.
    free: BTreeSet<(Pool, u64, u64, ChunkId)>,
    /// By address.
    unmapped: BTreeSet<(Pool, u64, ChunkId)>,
}

impl Index<ChunkId> for Chunks {
    type Output = Chunk;

    fn index(&self, id: ChunkId) -> &Chunk {
        &self.all[id]
    }
}

impl Chunks {
    pub(super) fn add_segment(&mut self, pool: Pool, range: Range<u64>, state: State) -> ChunkId {
        let (address, bytes) = (range.start, range.end - range.start);
        self.add(Chunk { pool, address, bytes, state, before: None, after: None })
    }

    /// The free chunks of at least `bytes`, smallest first.
    pub(super) fn free_from(
        &self,
        pool: Pool,
        bytes: u64,
    ) -> impl DoubleEndedIterator<Item = ChunkId> {
        self.free.range((pool, bytes, 0, 0)..(pool, u64::MAX, 0, 0)).map(|&(.., id)| id)
    }

    pub(super) fn all_free(&self) -> Vec<ChunkId> {
        self.free.iter().map(|&(.., id)| id).collect()
    }

    /// Lowest address first.
    pub(super) fn unmapped(&self, pool: Pool) -> impl Iterator<Item = ChunkId> {
        self.unmapped.range((pool, 0, 0)..(pool, u64::MAX, 0)).map(|&(.., id)| id)
    }

    /// Gives `state` to a part of a chunk, and returns that part, joined to any neighbour that is
    /// idle in the same way.
    pub(super) fn mark(&mut self, id: ChunkId, part: Range<u64>, state: State) -> ChunkId {
        self.unlist(id);
        let whole = self.all[id];
        let (mut before, mut after) = (whole.before, whole.after);
        let (mut start, mut end) = (part.start, part.end);
        if start > whole.address {
            let head = self.add(Chunk { bytes: start - whole.address, ..whole });
            self.link(before, Some(head));
            before = Some(head);
        } else if let Some(joined) = self.remove_if_idle_as(before, state) {
            (start, before) = (joined.address, joined.before);
        }
        if end < whole.range().end {
            let tail = self.add(Chunk { address: end, bytes: whole.range().end - end, ..whole });
            self.link(Some(tail), after);
            after = Some(tail);
        } else if let Some(joined) = self.remove_if_idle_as(after, state) {
            (end, after) = (joined.range().end, joined.after);
        }
        self.all[id] = Chunk { address: start, bytes: end - start, state, ..whole };
        self.link(before, Some(id));
        self.link(Some(id), after);
        self.list(id);
        id
    }

    pub(super) fn remove(&mut self, id: ChunkId) -> Chunk {
        self.unlist(id);
        self.spare_ids.push(id);
        self.all[id]
    }

    fn remove_if_idle_as(&mut self, id: Option<ChunkId>, state: State) -> Option<Chunk> {
        id.filter(|&id| state != State::Used && self.all[id].state == state)
            .map(|id| self.remove(id))
    }

    fn add(&mut self, chunk: Chunk) -> ChunkId {
        let id = self.spare_ids.pop().unwrap_or_else(|| {
            self.all.push(chunk);
            self.all.len() - 1
        });
        self.all[id] = chunk;
        self.list(id);
        id
    }

    fn link(&mut self, first: Option<ChunkId>, second: Option<ChunkId>) {
        if let Some(first) = first {
            self.all[first].after = second;
        }
        if let Some(second) = second {
            self.all[second].before = first;
        }
    }

    fn list(&mut self, id: ChunkId) {
        let Chunk { pool, address, bytes, state, .. } = self.all[id];
        match state {
            State::Used => false,
            State::Free => self.free.insert((pool, bytes, address, id)),
            State::Unmapped => self.unmapped.insert((pool, address, id)),
        };
    }

    fn unlist(&mut self, id: ChunkId) {
        let Chunk { pool, address, bytes, state, .. } = self.all[id];
        match state {
            State::Used => false,
            State::Free => self.free.remove(&(pool, bytes, address, id)),
            State::Unmapped => self.unmapped.remove(&(pool, address, id)),
        };
    }
}
