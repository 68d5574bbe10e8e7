//! Plays a script through the pool that users get, on a simulated device.

use std::sync::Arc;

use gpu_core::pool::PoolOptions;
use gpu_core::{Buffer, Context, ErrorKind, Result, Stream};
use gpu_headroom_sim::{Progress, SimDevice};
use gpu_pool::Pool;

use crate::analysis::trace::{Event, MOST_BYTES, StreamIndex, Trace};

/// The pool's search grows with the streams and with their unfinished work. These bound both for
/// an estimate. No real device runs more queues side by side, or falls further behind.
const MOST_STREAMS: usize = 64;
const MOST_UNFINISHED_USES: u32 = 512;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Plays exactly what the program did.
    Measure,
    /// Makes each failed request too and frees it at once, and takes linear time to play.
    Estimate,
}

/// One step. Blocks are named by slots that are reused, so that a replay's own memory stays small.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Op {
    Alloc {
        slot: u32,
        stream: StreamIndex,
        bytes: u64,
    },
    Use {
        slot: u32,
        stream: StreamIndex,
    },
    Free {
        slot: u32,
    },
    Sync {
        stream: StreamIndex,
    },
    SyncAll,
    /// A `Sync` that the trace does not have.
    CatchUp {
        stream: StreamIndex,
    },
}

/// A trace with only what the program itself did.
#[derive(Clone, Debug, Default)]
pub(crate) struct Script {
    pub(crate) ops: Vec<Op>,
    pub(crate) allocs: u64,
    pub(crate) streams: usize,
    pub(crate) peak_live: u64,
    slots: u32,
}

impl Script {
    pub(crate) fn new(trace: &Trace, purpose: Purpose) -> Self {
        let is_estimate = purpose == Purpose::Estimate;
        let streams = if is_estimate { trace.streams.min(MOST_STREAMS) } else { trace.streams };
        let queue = |stream: StreamIndex| (usize::from(stream) % streams) as StreamIndex;
        let mut script = Self { streams, ..Self::default() };
        let mut unfinished = vec![0; streams];
        let (mut slot_of, mut spare, mut live) = (vec![0; trace.blocks.len()], Vec::new(), 0);
        for event in &trace.events {
            let op = match *event {
                Event::Alloc(id) => {
                    let block = trace.block(id);
                    slot_of[id as usize] =
                        script.alloc(block.bytes, queue(block.stream), live, spare.pop());
                    live += block.bytes;
                    continue;
                }
                Event::Fail(index) if is_estimate => {
                    let failure = &trace.failures[index as usize];
                    let slot = script.alloc(
                        failure.bytes.min(MOST_BYTES + 1),
                        queue(failure.stream),
                        live,
                        spare.pop(),
                    );
                    Op::Free { slot }
                }
                Event::Free(id) => {
                    live -= trace.block(id).bytes;
                    Op::Free { slot: slot_of[id as usize] }
                }
                Event::Use(id, stream) => {
                    Op::Use { slot: slot_of[id as usize], stream: queue(stream) }
                }
                Event::Sync(stream) => Op::Sync { stream: queue(stream) },
                Event::SyncAll => Op::SyncAll,
                _ => continue,
            };
            script.ops.push(op);
            match op {
                Op::Free { slot } => spare.push(slot),
                Op::Use { stream, .. } if is_estimate => {
                    let uses = &mut unfinished[usize::from(stream)];
                    *uses = (*uses + 1) % MOST_UNFINISHED_USES;
                    script.ops.extend((*uses == 0).then_some(Op::CatchUp { stream }));
                }
                Op::Sync { stream } => unfinished[usize::from(stream)] = 0,
                Op::SyncAll if is_estimate => unfinished.fill(0),
                _ => {}
            }
        }
        script
    }

    fn alloc(&mut self, bytes: u64, stream: StreamIndex, live: u64, spare: Option<u32>) -> u32 {
        let slot = spare.unwrap_or(self.slots);
        self.slots = self.slots.max(slot + 1);
        self.allocs += 1;
        self.peak_live = self.peak_live.max(live + bytes);
        self.ops.push(Op::Alloc { slot, stream, bytes });
        slot
    }
}

pub(crate) struct Player<'a> {
    script: &'a Script,
    buffers: Vec<Option<Buffer>>,
    streams: Vec<Stream>,
    pub(crate) context: Context,
    pub(crate) sim: Arc<SimDevice>,
}

impl<'a> Player<'a> {
    pub(crate) fn new(script: &'a Script, capacity: u64, options: &PoolOptions) -> Result<Self> {
        let sim = SimDevice::builder().capacity(capacity).progress(Progress::Manual);
        let sim = sim.free_completes_all(true).build();
        let context = Context::new(Arc::new(Pool::new(sim.clone(), options)?));
        let streams = (0..script.streams).map(|_| context.stream()).collect::<Result<_>>()?;
        let buffers = (0..script.slots).map(|_| None).collect();
        Ok(Self { script, buffers, streams, context, sim })
    }

    /// Returns how many ops were done before memory ran out: all of them, if it did not.
    pub(crate) fn play(&mut self) -> Result<usize> {
        for (done, &op) in self.script.ops.iter().enumerate() {
            if let Err(error) = self.step(op) {
                return if error.kind() == ErrorKind::OutOfMemory { Ok(done) } else { Err(error) };
            }
        }
        Ok(self.script.ops.len())
    }

    #[inline(always)]
    fn step(&mut self, op: Op) -> Result<()> {
        match op {
            Op::Alloc { slot, stream, bytes } => {
                let vacant = &mut self.buffers[slot as usize];
                let buffer = self.streams[usize::from(stream)].alloc(bytes as usize)?;
                // There is nothing to drop. Unlike assigning, this builds the buffer in place.
                std::mem::forget(vacant.replace(buffer));
            }
            Op::Use { slot, stream } => {
                if let Some(buffer) = &self.buffers[slot as usize] {
                    buffer.record_use(&self.streams[usize::from(stream)])?;
                }
            }
            Op::Free { slot } => self.buffers[slot as usize] = None,
            // The device finishes by itself, so the pool has to find that out.
            Op::Sync { stream } | Op::CatchUp { stream } => {
                self.sim.complete(self.streams[usize::from(stream)].raw())
            }
            Op::SyncAll => self.sim.complete_all(),
        }
        Ok(())
    }

    /// Plays one op, and returns the address of the block if it allocates one.
    pub(crate) fn place(&mut self, op: Op) -> Result<Option<u64>> {
        self.step(op)?;
        let Op::Alloc { slot, .. } = op else { return Ok(None) };
        let buffer = self.buffers[slot as usize].as_ref();
        buffer.map(|buffer| buffer.address(buffer.stream())).transpose()
    }

    /// Frees what the script left live, and lets the device finish.
    pub(crate) fn clear(&mut self) {
        self.buffers.fill_with(|| None);
        self.sim.complete_all();
    }
}
