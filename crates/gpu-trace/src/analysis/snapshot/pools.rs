//! Finds the pool of each block and segment.
//!
//! A snapshot names the pools of its last segments, but only recent ones name those of events.

use std::collections::BTreeMap;

use crate::analysis::ranges::{cut, put};
use crate::analysis::trace::{BlockId, Event, PoolIndex, Range, SHARED, Trace};

/// Undoes the events, so that each is seen beside the private segments of its time. `inherited`
/// are the blocks that are older than all of them.
pub(super) fn assign(trace: &mut Trace, inherited: &[BlockId]) {
    let mut private = BTreeMap::new();
    let segments = trace.last_segments.iter().filter(|segment| segment.pool != SHARED);
    segments.for_each(|segment| put(&mut private, *segment));
    let older = inherited.iter().copied().map(Event::Alloc);
    for event in trace.events.iter().copied().rev().chain(older) {
        match event {
            Event::Alloc(id) => {
                let block = &mut trace.blocks[id as usize];
                block.pool = pool_at(&private, block.address);
            }
            Event::Reserve(index) => {
                let range = &mut trace.ranges[index as usize];
                range.pool = pool_at(&private, range.address);
                cut(&mut private, range);
            }
            Event::Unreserve(index) if trace.range(index).pool != SHARED => {
                put(&mut private, *trace.range(index));
            }
            _ => {}
        }
    }
}

fn pool_at(private: &BTreeMap<u64, Range>, address: u64) -> PoolIndex {
    let before = private.range(..=address).next_back().map(|(_, range)| range);
    before.filter(|range| address < range.end()).map_or(SHARED, |range| range.pool)
}
