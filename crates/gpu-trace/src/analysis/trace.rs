//! One device's memory history, whichever kind of file it came from.

use std::sync::Arc;

use gpu_core::{Error, Result};

use crate::analysis::stacks::{LineId, StackId, Stacks};

/// The largest block, and the size of the "unlimited" device: 16 TiB.
pub(crate) const MOST_BYTES: u64 = 1 << 44;

/// An index into [`Trace::blocks`].
pub(crate) type BlockId = u32;
/// A stream, numbered from 0 in order of appearance.
pub(crate) type StreamIndex = u16;

/// One of PyTorch's pools. Those of graphs and `MemPool`s are private: they serve nobody else.
pub(crate) type PoolIndex = u16;
/// The pool that serves everyone.
pub(crate) const SHARED: PoolIndex = 0;

/// What a program did with one device's memory.
#[derive(Clone, Debug)]
pub struct Trace {
    pub(crate) device: usize,
    pub(crate) origin: Origin,
    pub(crate) events: Vec<Event>,
    /// How many leading events only restore what was there when recording began.
    pub(crate) prologue: usize,
    /// Whether the file shows that earlier events were recorded and then dropped.
    pub(crate) is_truncated: bool,
    pub(crate) blocks: Vec<Block>,
    pub(crate) failures: Vec<Failure>,
    /// The ranges that `Reserve` and `Unreserve` name.
    pub(crate) ranges: Vec<Range>,
    /// What the allocator held after the last event, where the file says so.
    pub(crate) last_segments: Vec<Range>,
    pub(crate) streams: usize,
    /// The device's memory, if the user has said.
    pub(crate) device_size: Option<u64>,
    pub(crate) stacks: Arc<Stacks>,
}

/// The kind of file, which decides what a trace can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// Sizes and order only.
    Rows,
    /// Our recorder: also call sites, addresses, reserved totals and failures.
    Recording,
    /// PyTorch: also call stacks and segments.
    Snapshot { expandable: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    Alloc(BlockId),
    Use(BlockId, StreamIndex),
    /// The program let go of the block, but another stream still works on it.
    Retire(BlockId),
    Free(BlockId),
    Sync(StreamIndex),
    SyncAll,
    /// The allocator took `ranges[_]` from the device.
    Reserve(u32),
    /// The allocator gave `ranges[_]` back.
    Unreserve(u32),
    /// The request `failures[_]` was refused.
    Fail(u32),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Block {
    pub(crate) address: u64,
    pub(crate) bytes: u64,
    pub(crate) stream: StreamIndex,
    pub(crate) pool: PoolIndex,
    pub(crate) stack: StackId,
}

impl Block {
    pub(crate) fn end(&self) -> u64 {
        self.address.saturating_add(self.bytes)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Range {
    pub(crate) address: u64,
    pub(crate) bytes: u64,
    pub(crate) stream: StreamIndex,
    pub(crate) pool: PoolIndex,
}

impl Range {
    pub(crate) fn end(&self) -> u64 {
        self.address.saturating_add(self.bytes)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Failure {
    pub(crate) bytes: u64,
    pub(crate) stream: StreamIndex,
    pub(crate) pool: PoolIndex,
    pub(crate) stack: StackId,
    /// What more the allocator could have taken from the device.
    pub(crate) device_free: u64,
    /// Our pool states its books. For PyTorch they follow from the events.
    pub(crate) books: Option<Books>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Books {
    pub(crate) budget: u64,
    pub(crate) live: u64,
    pub(crate) cached: u64,
    pub(crate) pending: u64,
}

impl Trace {
    pub(crate) fn new(device: usize, origin: Origin) -> Self {
        Self {
            device,
            origin,
            events: Vec::new(),
            prologue: 0,
            is_truncated: false,
            blocks: Vec::new(),
            failures: Vec::new(),
            ranges: Vec::new(),
            last_segments: Vec::new(),
            streams: 0,
            device_size: None,
            stacks: Arc::new(Stacks::new()),
        }
    }

    /// The device's number in the program that was traced.
    pub fn device(&self) -> usize {
        self.device
    }

    /// Says how much memory the device has. A snapshot does not, and the figure shows how much
    /// was held outside PyTorch when a request failed.
    #[must_use]
    pub fn with_device_size(self, bytes: u64) -> Self {
        Self { device_size: Some(bytes), ..self }
    }

    /// Whether anything is known beyond the state at one moment.
    pub(crate) fn has_history(&self) -> bool {
        self.events.len() > self.prologue
    }

    /// The blocks that are live after the first `events`.
    pub(crate) fn live_after(&self, events: usize) -> impl Iterator<Item = &Block> {
        let mut is_live = vec![false; self.blocks.len()];
        for event in &self.events[..events] {
            if let Event::Alloc(id) | Event::Free(id) = *event {
                is_live[id as usize] = matches!(event, Event::Alloc(_));
            }
        }
        self.blocks.iter().zip(is_live).filter_map(|(block, is_live)| is_live.then_some(block))
    }

    /// The source line that a block is charged to.
    pub(crate) fn line_of(&self, block: &Block) -> LineId {
        self.stacks.get(block.stack).line
    }

    pub(crate) fn block(&self, id: BlockId) -> &Block {
        &self.blocks[id as usize]
    }

    pub(crate) fn range(&self, index: u32) -> &Range {
        &self.ranges[index as usize]
    }

    pub(crate) fn add_block(&mut self, block: Block) -> BlockId {
        self.blocks.push(block);
        (self.blocks.len() - 1) as BlockId
    }

    pub(crate) fn add_range(&mut self, range: Range) -> u32 {
        self.ranges.push(range);
        (self.ranges.len() - 1) as u32
    }

    pub(crate) fn push_failure(&mut self, failure: Failure) {
        self.events.push(Event::Fail(self.failures.len() as u32));
        self.failures.push(failure);
    }

    /// Notes a change in the reserved total, for an allocator that does not say where.
    pub(crate) fn push_reserved(&mut self, before: u64, now: u64) {
        if before != now {
            let range = self.add_range(Range { bytes: before.abs_diff(now), ..Range::default() });
            let change = if now > before { Event::Reserve } else { Event::Unreserve };
            self.events.push(change(range));
        }
    }

    /// Refuses figures so large that later sums could overflow.
    pub(crate) fn checked(self) -> Result<Self> {
        let (mut live, mut reserved) = (0, 0_u64);
        for event in &self.events {
            match *event {
                Event::Alloc(id) => live += self.block(id).bytes,
                Event::Free(id) => live -= self.block(id).bytes,
                Event::Reserve(index) => reserved += self.range(index).bytes,
                Event::Unreserve(index) => reserved -= reserved.min(self.range(index).bytes),
                _ => {}
            }
            if live.max(reserved) > MOST_BYTES {
                return Err(Error::invalid_input("the trace needs more than 16 TiB"));
            }
        }
        Ok(self)
    }
}

/// The number of the stream that comes after `count` others.
pub(crate) fn next_stream(count: usize) -> Result<StreamIndex> {
    count.try_into().map_err(|_| Error::invalid_input("there are more than 65,536 streams"))
}
