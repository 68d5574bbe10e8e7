//! A model of PyTorch's CUDA caching allocator that places every block where it would.
//!
//! The sizes are those of `c10/core/AllocatorConfig.h`.

mod chunks;
mod expandable;

use std::mem;
use std::ops::Range;

use serde::Deserialize;

use self::chunks::{ChunkId, Chunks, Pool, State};

const MIB: u64 = 1 << 20;
/// The driver's unit, and so the step in which a limit matters.
pub(crate) const PAGE: u64 = 2 * MIB;
const ALIGNMENT: u64 = 512;
const LARGEST_SMALL: u64 = MIB;
const SMALL_SEGMENT: u64 = 2 * MIB;
const LARGE_SEGMENT: u64 = 20 * MIB;
/// From this size on, a block gets a segment of its own.
const SMALLEST_ALONE: u64 = 10 * MIB;

/// The options of `PYTORCH_CUDA_ALLOC_CONF` that are modelled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// Segments grow by mapping pages.
    pub expandable_segments: bool,
    /// Cached blocks of this size or more are never split.
    pub max_split_size_mb: Option<u64>,
}

/// A block that the allocator handed out.
pub(crate) struct Allocation {
    chunk: ChunkId,
    /// The other streams that work on it.
    users: Vec<u16>,
}

/// Memory taken from the device, or given back.
pub(crate) struct Change {
    pub(crate) range: Range<u64>,
    pub(crate) stream: u16,
    pub(crate) is_taken: bool,
}

pub(crate) struct Allocator {
    settings: Settings,
    limit: u64,
    chunks: Chunks,
    /// Freed, but waiting for other streams.
    pending: Vec<Allocation>,
    next_address: u64,
    pub(crate) reserved: u64,
    pub(crate) peak_reserved: u64,
    /// Since the owner last emptied it.
    pub(crate) changes: Vec<Change>,
}

impl Allocator {
    pub(crate) fn new(settings: Settings, limit: u64) -> Self {
        Self {
            settings,
            limit,
            chunks: Chunks::default(),
            pending: Vec::new(),
            next_address: 0,
            reserved: 0,
            peak_reserved: 0,
            changes: Vec::new(),
        }
    }

    /// `None` is PyTorch's `OutOfMemoryError`.
    pub(crate) fn allocate(&mut self, bytes: u64, stream: u16) -> Option<Allocation> {
        let bytes = bytes.max(1).next_multiple_of(ALIGNMENT);
        let pool = Pool { is_small: bytes <= LARGEST_SMALL, stream };
        let found = (self.cached(pool, bytes))
            .or_else(|| self.grow(pool, bytes))
            .or_else(|| self.release_oversize(pool, bytes).then(|| self.grow(pool, bytes))?)
            .or_else(|| {
                self.empty_cache();
                self.grow(pool, bytes)
            })?;
        let Range { start, end } = self.chunks[found].range();
        let rest = end - start - bytes;
        let splits = pool.is_small
            || self.settings.expandable_segments
            || (bytes < self.oversize() && rest > LARGEST_SMALL);
        let part = start..if splits { start + bytes } else { end };
        Some(Allocation { chunk: self.chunks.mark(found, part, State::Used), users: Vec::new() })
    }

    pub(crate) fn address(&self, allocation: &Allocation) -> u64 {
        self.chunks[allocation.chunk].address
    }

    pub(crate) fn record_stream(&self, allocation: &mut Allocation, stream: u16) {
        if stream != self.chunks[allocation.chunk].pool.stream {
            allocation.users.push(stream);
        }
    }

    pub(crate) fn free(&mut self, allocation: Allocation) {
        if allocation.users.is_empty() {
            let range = self.chunks[allocation.chunk].range();
            self.chunks.mark(allocation.chunk, range, State::Free);
        } else {
            self.pending.push(allocation);
        }
    }

    /// The work on `stream`, or on every stream, has finished.
    pub(crate) fn synchronize(&mut self, stream: Option<u16>) {
        for mut allocation in mem::take(&mut self.pending) {
            allocation.users.retain(|&user| stream.is_some_and(|done| done != user));
            self.free(allocation);
        }
    }

    pub(crate) fn empty_cache(&mut self) {
        self.synchronize(None);
        for id in self.chunks.all_free() {
            if self.settings.expandable_segments {
                self.unmap(id);
            } else if self.chunks[id].is_whole_segment() {
                self.release(id);
            }
        }
    }

    fn oversize(&self) -> u64 {
        self.settings.max_split_size_mb.map_or(u64::MAX, |mb| mb.saturating_mul(MIB))
    }

    fn cached(&self, pool: Pool, bytes: u64) -> Option<ChunkId> {
        let id = if self.settings.expandable_segments {
            self.least_expandable(pool, bytes)?
        } else {
            self.chunks.free_from(pool, bytes).next()?
        };
        let too_large =
            if bytes < self.oversize() { self.oversize() } else { bytes + LARGE_SEGMENT };
        (self.chunks[id].bytes < too_large).then_some(id)
    }

    /// Takes memory from the device, and returns a free chunk of at least `bytes`.
    fn grow(&mut self, pool: Pool, bytes: u64) -> Option<ChunkId> {
        if self.settings.expandable_segments {
            return self.expand(pool, bytes);
        }
        let segment = match bytes {
            ..=LARGEST_SMALL => SMALL_SEGMENT,
            _ if bytes < SMALLEST_ALONE => LARGE_SEGMENT,
            _ => bytes.next_multiple_of(PAGE),
        };
        let range = self.new_addresses(segment);
        self.take(pool, range.clone())?;
        Some(self.chunks.add_segment(pool, range, State::Free))
    }

    /// Under `max_split_size_mb`, releases just enough unsplit blocks, and says if there were.
    fn release_oversize(&mut self, pool: Pool, bytes: u64) -> bool {
        if self.settings.max_split_size_mb.is_none() || self.settings.expandable_segments {
            return false;
        }
        let mut wanted = bytes.max(self.oversize());
        while wanted > 0 {
            let enough = self.chunks.free_from(pool, bytes.max(self.oversize())).next();
            let largest = || self.chunks.free_from(pool, self.oversize()).next_back();
            let Some(id) = enough.or_else(largest) else { return false };
            if !self.chunks[id].is_whole_segment() {
                return false;
            }
            wanted = wanted.saturating_sub(self.chunks[id].bytes);
            self.release(id);
        }
        true
    }

    fn release(&mut self, id: ChunkId) {
        let chunk = self.chunks.remove(id);
        self.give_back(chunk.pool, chunk.range());
    }

    /// Addresses only rise, so of two equal chunks the older segment's is used first.
    fn new_addresses(&mut self, bytes: u64) -> Range<u64> {
        let start = self.next_address;
        self.next_address += bytes;
        start..self.next_address
    }

    fn take(&mut self, pool: Pool, range: Range<u64>) -> Option<()> {
        self.reserved = Some(self.reserved + (range.end - range.start))
            .filter(|&reserved| reserved <= self.limit)?;
        self.peak_reserved = self.peak_reserved.max(self.reserved);
        self.changes.push(Change { range, stream: pool.stream, is_taken: true });
        Some(())
    }

    fn give_back(&mut self, pool: Pool, range: Range<u64>) {
        self.reserved -= range.end - range.start;
        self.changes.push(Change { range, stream: pool.stream, is_taken: false });
    }
}
