//! The allocator, the answer and the search, on made-up recordings.

mod allocator;
mod answer;
mod search;

use gpu_fit::{Block, Event, Recording};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

fn allocate(recording: &mut Recording, block: Block) -> usize {
    recording.events.push(Event::Alloc(recording.blocks.len()));
    recording.blocks.push(block);
    recording.blocks.len() - 1
}

fn block(bytes: u64) -> Block {
    Block { bytes, ..Block::default() }
}

/// Blocks of these sizes, all live at once.
fn holding(sizes: &[u64]) -> Recording {
    let mut recording = Recording { passes: 1, ..Recording::default() };
    for &bytes in sizes {
        allocate(&mut recording, block(bytes));
    }
    recording
}
