//! `expandable_segments:True`: a segment is a long range of addresses, mapped page by page.

use std::iter;

use super::chunks::{ChunkId, Pool, State};
use super::{Allocator, LARGE_SEGMENT, SMALL_SEGMENT};

fn page_of(pool: Pool) -> u64 {
    if pool.is_small { SMALL_SEGMENT } else { LARGE_SEGMENT }
}

impl Allocator {
    /// The best fit, where a chunk counts with the unmapped addresses that it could grow into.
    pub(super) fn least_expandable(&self, pool: Pool, bytes: u64) -> Option<ChunkId> {
        let reach = |id: ChunkId| {
            let after = self.chunks[id].after.map(|after| self.chunks[after]);
            let gap = after.filter(|after| after.state == State::Unmapped);
            self.chunks[id].bytes + gap.map_or(0, |gap| gap.bytes)
        };
        let mut candidates = self.chunks.free_from(pool, bytes).peekable();
        let mut best = candidates.next()?;
        while let Some(next) = candidates.next_if(|&next| reach(next) < reach(best)) {
            best = next;
        }
        Some(best)
    }

    /// Maps pages at the lowest address that has room for `bytes`.
    pub(super) fn expand(&mut self, pool: Pool, bytes: u64) -> Option<ChunkId> {
        let mut id = self.lowest_room(pool, bytes).unwrap_or_else(|| self.add_segment(pool, bytes));
        if self.chunks[id].state == State::Unmapped {
            id = self.map(id, bytes)?;
        }
        while self.chunks[id].bytes < bytes {
            id = self.map(self.chunks[id].after?, bytes - self.chunks[id].bytes)?;
        }
        Some(id)
    }

    /// Gives back the whole pages within a free chunk.
    pub(super) fn unmap(&mut self, id: ChunkId) {
        let (pool, range) = (self.chunks[id].pool, self.chunks[id].range());
        let page = page_of(pool);
        let pages = range.start.next_multiple_of(page)..range.end / page * page;
        if !pages.is_empty() {
            self.give_back(pool, pages.clone());
            let id = self.chunks.mark(id, pages, State::Unmapped);
            if self.chunks[id].is_whole_segment() {
                self.chunks.remove(id);
            }
        }
    }

    fn lowest_room(&self, pool: Pool, bytes: u64) -> Option<ChunkId> {
        let is_idle = |id: &ChunkId| self.chunks[*id].state != State::Used;
        let gaps = self.chunks.unmapped(pool);
        gaps.map(|gap| self.chunks[gap].before.filter(is_idle).unwrap_or(gap)).find(|&first| {
            let run = iter::successors(Some(first), |&id| self.chunks[id].after.filter(is_idle));
            run.map(|id| self.chunks[id].bytes).sum::<u64>() >= bytes
        })
    }

    /// PyTorch reserves addresses for an eighth more than the device holds.
    fn add_segment(&mut self, pool: Pool, bytes: u64) -> ChunkId {
        let length = bytes.max(self.limit + self.limit / 8).next_multiple_of(page_of(pool));
        self.next_address = self.next_address.next_multiple_of(page_of(pool));
        let range = self.new_addresses(length);
        self.chunks.add_segment(pool, range, State::Unmapped)
    }

    /// Maps the start of a gap: enough for `bytes`, or all of it.
    fn map(&mut self, gap: ChunkId, bytes: u64) -> Option<ChunkId> {
        let chunk = self.chunks[gap];
        let length = bytes.next_multiple_of(page_of(chunk.pool)).min(chunk.bytes);
        let pages = chunk.address..chunk.address + length;
        self.take(chunk.pool, pages.clone())?;
        Some(self.chunks.mark(gap, pages, State::Free))
    }
}
