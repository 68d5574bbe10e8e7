//! Where to end a batch of items that differ in length.

use gpu_core::policy::{BatchShape, Items};

use super::timings::Cost;

/// The batch that would fit is divided into this many blocks, and cuts fall between blocks.
const BLOCKS: usize = 24;
/// How many such batches a plan looks at.
const HORIZON: usize = 3;

/// The longest prefix that fits, at least one item. `capacity` never rises with length.
pub(super) fn longest_prefix(lengths: &[usize], capacity: impl Fn(usize) -> usize) -> BatchShape {
    let first = lengths.first().copied().unwrap_or(1);
    let candidates = &lengths[..capacity(first).min(lengths.len())];
    // Each item that is longer than all before it, as the batch that would end with it.
    let mut records = vec![BatchShape::new(1, first)];
    let mut longest = first;
    for (at, &length) in candidates.iter().enumerate() {
        if length > longest {
            longest = length;
            records.push(BatchShape::new(at + 1, length));
        }
    }
    let fitting = records.partition_point(|batch| batch.size <= capacity(batch.longest)).max(1);
    let last = records[fitting - 1];
    let end = records.get(fitting).map_or(candidates.len(), |next| next.size - 1);
    BatchShape::new(end.min(capacity(last.longest)).max(last.size), last.longest)
}

/// The size, up to `fitting`, that starts the quickest way through the items ahead.
pub(super) fn cheapest(
    ahead: &Items<'_>,
    fitting: usize,
    cost: Cost,
    capacity: impl Fn(usize) -> usize + Copy,
) -> usize {
    let lengths = &ahead.lengths[..ahead.lengths.len().min(fitting.saturating_mul(HORIZON))];
    if fitting == 1 || lengths.iter().all(|&length| length == lengths[0]) {
        return fitting;
    }
    let is_whole_job = ahead.remaining == Some(lengths.len());
    let size = plan(&blocks(lengths, fitting, capacity), fitting, cost, is_whole_job);
    if fitting > BLOCKS && size * 6 <= fitting {
        // The blocks were too coarse for so early a cut.
        return cheapest(ahead, size * 3, cost, capacity);
    }
    size
}

/// Consecutive items, which a plan keeps together.
struct Block {
    start: usize,
    end: usize,
    longest: usize,
    capacity: usize,
}

fn blocks(lengths: &[usize], fitting: usize, capacity: impl Fn(usize) -> usize) -> Vec<Block> {
    let count = BLOCKS.min(fitting);
    let edge = |block: usize| (block * fitting / count).min(lengths.len());
    let ranges = (0..).map(|block| (edge(block), edge(block + 1)));
    let block = |(start, end)| {
        let longest = *lengths.get(start..end)?.iter().max()?;
        Some(Block { start, end, longest, capacity: capacity(longest) })
    };
    ranges.map_while(block).collect()
}

/// Finds the quickest split of the blocks into batches, and returns the size of its first.
fn plan(blocks: &[Block], fitting: usize, cost: Cost, is_whole_job: bool) -> usize {
    // From each block on: the least time for the rest, and the first batch of that split.
    let mut best = vec![(0.0, fitting); blocks.len() + 1];
    for (from, first) in blocks.iter().enumerate().rev() {
        best[from].0 = f64::INFINITY;
        let (mut longest, mut capacity) = (0, if from == 0 { fitting } else { usize::MAX });
        for (to, last) in blocks.iter().enumerate().skip(from) {
            (longest, capacity) = (longest.max(last.longest), capacity.min(last.capacity));
            let size = last.end - first.start;
            // A batch may end inside its last block. Charging pro rata stands for that.
            let mut calls = (size as f64 / capacity as f64).max(1.0);
            if to > from && size > capacity && (from == 0 || last.start - first.start >= capacity) {
                break;
            }
            if to + 1 == blocks.len() && !is_whole_job {
                // The horizon cuts this batch short, so the items past it share its call.
                calls = size as f64 / capacity.min(fitting) as f64;
            }
            let time = calls * cost.per_call
                + cost.per_unit * size as f64 * longest as f64
                + best[to + 1].0;
            if time <= best[from].0 {
                best[from] = (time, size);
            }
        }
    }
    best[0].1
}
