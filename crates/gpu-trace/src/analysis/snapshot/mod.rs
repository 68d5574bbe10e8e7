//! Turns a PyTorch memory snapshot into a trace for each device.
//!
//! A snapshot holds the segments as they were at the end, and the events that led there, which may
//! start in mid-run. The keys are those that `torch/csrc/cuda/memory_snapshot.cpp` writes.

mod frames;
mod pools;

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;
use gpu_core::{Error, Result};

use self::frames::StackReader;
use crate::analysis::input::HOW_TO_RECORD;
use crate::analysis::pickle::{Pickle, Value};
use crate::analysis::stacks::{EARLIER, UNKNOWN};
use crate::analysis::trace::{
    Block, BlockId, Event, Failure, MOST_BYTES, Origin, PoolIndex, Range, SHARED, StreamIndex,
    Trace, next_stream,
};

/// A longer list of events is taken for real work without a look.
const MOST_MARKERS: usize = 64;

/// A device's share of the snapshot.
#[derive(Default)]
struct Parts<'a> {
    segments: Vec<Value<'a>>,
    events: Option<Value<'a>>,
}

impl<'a> Parts<'a> {
    fn events(&self) -> impl Iterator<Item = Value<'a>> + use<'a> {
        self.events.and_then(Value::items).into_iter().flatten()
    }

    /// How many events and blocks there are.
    fn len(&self) -> usize {
        let lists = self.segments.iter().map(|segment| segment.get("blocks")).chain([self.events]);
        lists.filter_map(|list| Some(list?.items()?.len())).sum()
    }
}

pub(crate) fn read(pickle: &Pickle) -> Result<Vec<Trace>> {
    let (mut stacks, mut allowance) = (StackReader::new(pickle), pickle.references());
    let mut traces = Vec::new();
    for (device, parts) in by_device(pickle.root())? {
        // Lists that are used again and again could make a small file stand for an endless one.
        allowance = allowance.checked_sub(parts.len()).ok_or_else(|| {
            Error::invalid_input("the pickle repeats its lists past the limit of its own length")
        })?;
        traces.push(Converter::new(device, &mut stacks).convert(&parts)?);
    }
    if traces.is_empty() {
        return Err(Error::invalid_input(format!(
            "the snapshot has no segments and no history. To record one, {HOW_TO_RECORD}"
        )));
    }
    let stacks = Arc::new(stacks.stacks);
    Ok(traces.into_iter().map(|trace| Trace { stacks: Arc::clone(&stacks), ..trace }).collect())
}

fn by_device(root: Value<'_>) -> Result<BTreeMap<usize, Parts<'_>>> {
    // `torch.cuda.memory_snapshot()` gives the list of segments alone.
    let is_segment = |value: Value<'_>| value.get("total_size").is_some();
    let is_bare = root.items().is_some_and(|mut items| items.next().is_none_or(is_segment));
    let segments = if is_bare { Some(root) } else { root.get("segments") };
    let segments = segments.and_then(Value::items).ok_or_else(|| {
        Error::invalid_input(format!(
            "the pickle has no list of \"segments\", so it is not a memory snapshot. \
             To make one, {HOW_TO_RECORD}"
        ))
    })?;

    let mut devices = BTreeMap::<usize, Parts<'_>>::new();
    for segment in segments {
        let device = segment.get("device").and_then(Value::int).unwrap_or(0).max(0);
        devices.entry(device as usize).or_default().segments.push(segment);
    }
    for (device, events) in list(root, "device_traces").enumerate() {
        let count = events.items().map(|events| events.len()).ok_or_else(|| {
            Error::invalid_input("\"device_traces\" should hold a list of events for each device")
        })?;
        // Taking a snapshot leaves a marker on idle devices too.
        let is_marker = |event| text(event, "action") == "snapshot";
        if count > MOST_MARKERS || !events.items().into_iter().flatten().all(is_marker) {
            devices.entry(device).or_default().events = Some(events);
        }
    }
    Ok(devices)
}

struct Converter<'a, 'p> {
    trace: Trace,
    stacks: &'a mut StackReader<'p>,
    streams: HashMap<i64, StreamIndex>,
    pools: HashMap<(i64, i64), PoolIndex>,
    live: HashMap<u64, BlockId>,
    /// Blocks that were allocated before the first event.
    inherited: Vec<BlockId>,
}

impl<'a, 'p> Converter<'a, 'p> {
    fn new(device: usize, stacks: &'a mut StackReader<'p>) -> Self {
        let trace = Trace::new(device, Origin::Snapshot { expandable: false });
        Self {
            trace,
            stacks,
            streams: HashMap::default(),
            pools: HashMap::from_iter([((0, 0), SHARED)]),
            live: HashMap::default(),
            inherited: Vec::new(),
        }
    }

    fn convert(mut self, parts: &Parts<'p>) -> Result<Trace> {
        let device = self.trace.device;
        let at = |what, index, cause| {
            Error::invalid_input(format!("{what} {index} of device {device}: {cause}"))
        };
        for (index, event) in parts.events().enumerate() {
            self.event(event).map_err(|cause| at("event", index, cause))?;
        }
        for (index, &segment) in parts.segments.iter().enumerate() {
            self.segment(segment).map_err(|cause| at("segment", index, cause))?;
        }
        self.trace.streams = self.streams.len();
        // Only a block that was allocated while recording has frames.
        let has_frames = |&id: &BlockId| !matches!(self.trace.block(id).stack, UNKNOWN | EARLIER);
        // With no frames to go by, one lone event is still what `_record_memory_history(True)` keeps.
        let is_lone = parts.events().take(2).count() == 1 && !self.inherited.is_empty();
        self.trace.is_truncated = is_lone || self.inherited.iter().any(has_frames);
        pools::assign(&mut self.trace, &self.inherited);
        self.write_prologue();
        self.trace.checked()
    }

    fn event(&mut self, event: Value<'p>) -> Result<()> {
        let next = match text(event, "action") {
            "alloc" => {
                let block = self.block(event, word(event, "addr")?, size(event, "size")?)?;
                // Two blocks cannot share an address, so the first one's free was not recorded.
                let earlier = self.live.insert(self.trace.block(block).address, block);
                self.trace.events.extend(earlier.map(Event::Free));
                Event::Alloc(block)
            }
            "free_requested" => Event::Retire(self.freed_block(event)?),
            "free_completed" | "free" => {
                let block = self.freed_block(event)?;
                self.live.remove(&self.trace.block(block).address);
                self.trace.events.pop_if(|last| *last == Event::Retire(block));
                Event::Free(block)
            }
            "segment_alloc" => Event::Reserve(self.range(event)?),
            "segment_free" => Event::Unreserve(self.range(event)?),
            "segment_map" => {
                self.trace.origin = Origin::Snapshot { expandable: true };
                Event::Reserve(self.range(event)?)
            }
            "segment_unmap" => Event::Unreserve(self.range(event)?),
            "oom" => return self.failure(event),
            "" => return Err(Error::invalid_input("it has no \"action\"")),
            _ => return Ok(()),
        };
        self.trace.events.push(next);
        Ok(())
    }

    fn failure(&mut self, event: Value<'p>) -> Result<()> {
        let failure = Failure {
            bytes: word(event, "size")?,
            stream: self.stream(event)?,
            pool: self.pool(event, "pool_id")?,
            stack: self.stacks.of(event),
            device_free: word(event, "device_free").unwrap_or(0),
            books: None,
        };
        self.trace.push_failure(failure);
        Ok(())
    }

    /// The block that a free names, which may be older than the recording.
    fn freed_block(&mut self, event: Value<'p>) -> Result<BlockId> {
        let address = word(event, "addr")?;
        if let Some(&block) = self.live.get(&address) {
            return Ok(block);
        }
        // A free's own frames may be those of the code that freed it.
        let (bytes, stream) = (size(event, "size")?, self.stream(event)?);
        let block =
            self.trace.add_block(Block { address, bytes, stream, pool: SHARED, stack: EARLIER });
        self.live.insert(address, block);
        self.inherited.push(block);
        Ok(block)
    }

    fn block(&mut self, event: Value<'p>, address: u64, bytes: u64) -> Result<BlockId> {
        let (stream, stack) = (self.stream(event)?, self.stacks.of(event));
        Ok(self.trace.add_block(Block { address, bytes, stream, pool: SHARED, stack }))
    }

    fn range(&mut self, event: Value<'p>) -> Result<u32> {
        let (address, bytes) = (word(event, "addr")?, size(event, "size")?);
        let (stream, pool) = (self.stream(event)?, self.pool(event, "pool_id")?);
        Ok(self.trace.add_range(Range { address, bytes, stream, pool }))
    }

    fn segment(&mut self, segment: Value<'p>) -> Result<()> {
        let (mut next, stream) = (word(segment, "address")?, self.stream(segment)?);
        let (bytes, pool) = (size(segment, "total_size")?, self.pool(segment, "segment_pool_id")?);
        self.trace.last_segments.push(Range { address: next, bytes, stream, pool });
        if segment.get("is_expandable").and_then(Value::int) == Some(1) {
            self.trace.origin = Origin::Snapshot { expandable: true };
        }
        for block in list(segment, "blocks") {
            // The older layout has no block addresses, and keeps sizes and frames in a history.
            let (address, rounded) = (next, size(block, "size")?);
            next = next.saturating_add(rounded);
            if text(block, "state") == "inactive" {
                continue;
            }
            let address = block.get("address").and_then(Value::int).map_or(address, |at| at as u64);
            let origin = list(block, "history").next().unwrap_or(block);
            let stack = self.stacks.of(origin);
            if let Some(&known) = self.live.get(&address) {
                // Recording may keep stacks for blocks, and none for events.
                let known = &mut self.trace.blocks[known as usize].stack;
                *known = if matches!(*known, UNKNOWN | EARLIER) { stack } else { *known };
                continue;
            }
            let is_older = stack == UNKNOWN && !self.trace.events.is_empty();
            let stack = if is_older { EARLIER } else { stack };
            let requested = [(block, "requested_size"), (origin, "real_size")];
            let bytes =
                requested.iter().find_map(|&(from, key)| from.get(key).map(|_| size(from, key)));
            let bytes = bytes.transpose()?.unwrap_or(rounded);
            self.inherited.push(self.trace.add_block(Block {
                address,
                bytes,
                stream,
                pool: SHARED,
                stack,
            }));
        }
        Ok(())
    }

    fn stream(&mut self, holder: Value<'p>) -> Result<StreamIndex> {
        let (handle, count) = (holder.get("stream").and_then(Value::int), self.streams.len());
        match self.streams.entry(handle.unwrap_or(0)) {
            Entry::Occupied(known) => Ok(*known.get()),
            Entry::Vacant(new) => Ok(*new.insert(next_stream(count)?)),
        }
    }

    fn pool(&mut self, holder: Value<'p>, key: &str) -> Result<PoolIndex> {
        let mut parts = list(holder, key).map(|part| part.int().unwrap_or(0));
        let id = (parts.next().unwrap_or(0), parts.next().unwrap_or(0));
        let next = self.pools.len().try_into();
        let next = next.map_err(|_| Error::invalid_input("there are more than 65,535 pools"))?;
        Ok(*self.pools.entry(id).or_insert(next))
    }

    /// Puts what was there before the first event in front of it.
    fn write_prologue(&mut self) {
        let trace = &mut self.trace;
        let mut reserved = BTreeMap::<_, i128>::new();
        let mut count = |range: &Range, sign| {
            *reserved.entry((range.stream, range.pool)).or_default() +=
                sign * i128::from(range.bytes)
        };
        trace.last_segments.iter().for_each(|segment| count(segment, 1));
        for event in &trace.events {
            match *event {
                Event::Reserve(index) => count(trace.range(index), -1),
                Event::Unreserve(index) => count(trace.range(index), 1),
                _ => {}
            }
        }
        // The total stays right even if events and segments disagree on a stream.
        let mut left = reserved.values().sum::<i128>().clamp(0, (MOST_BYTES + 1).into()) as u64;
        let mut prologue = Vec::new();
        for ((stream, pool), bytes) in reserved {
            let bytes = bytes.clamp(0, left.into()) as u64;
            left -= bytes;
            prologue.push(Event::Reserve(trace.add_range(Range {
                address: 0,
                bytes,
                stream,
                pool,
            })));
        }
        self.inherited.sort_by_key(|&block| trace.block(block).address);
        prologue.extend(self.inherited.iter().copied().map(Event::Alloc));
        trace.prologue = prologue.len();
        trace.events.splice(..0, prologue);
    }
}

fn list<'p>(holder: Value<'p>, key: &str) -> impl Iterator<Item = Value<'p>> + use<'p> {
    holder.get(key).and_then(Value::items).into_iter().flatten()
}

fn text<'p>(holder: Value<'p>, key: &str) -> &'p str {
    holder.get(key).and_then(Value::text).unwrap_or("")
}

/// Any 64 bits. PyTorch's C++ pickler writes the upper half of the range as negative numbers.
fn word(holder: Value<'_>, key: &str) -> Result<u64> {
    let bits = holder.get(key).and_then(Value::int).map(|int| int as u64);
    bits.ok_or_else(|| Error::invalid_input(format!("{key:?} is missing, or not a whole number")))
}

fn size(holder: Value<'_>, key: &str) -> Result<u64> {
    match word(holder, key)? {
        bytes @ ..=MOST_BYTES => Ok(bytes),
        _ => Err(Error::invalid_input(format!("{key:?} is not a size between 0 and 16 TiB"))),
    }
}
