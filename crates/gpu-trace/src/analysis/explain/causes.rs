//! Why each request failed.
//!
//! The memory that was neither live nor free lay in one of four places. If all four together
//! would not have made up the shortfall, the job is too big. Otherwise the fullest is to blame.

use foldhash::HashMap;
use gpu_core::{Error, Result, display_size};
use serde::Serialize;

use super::layout::Layout;
use crate::analysis::stacks::SourceLine;
use crate::analysis::trace::{Block, Books, Event, Failure, Origin, PoolIndex, StreamIndex, Trace};

/// PyTorch rounds every block up to this.
const BLOCK_ROUNDING: u64 = 512;
/// The most that an allocator asks of the device beyond the request: PyTorch's large segment.
const MOST_OVERSHOOT: u64 = 20 << 20;
/// What a driver keeps for itself, which no cure can win back.
const DRIVER_SHARE: u64 = 512 << 20;

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cause {
    /// The live memory and the request would not fit under any allocator.
    TooBig,
    /// Enough was idle, but in pieces that were too small.
    Fragmented,
    /// Enough was idle, but cached for another stream or waiting for its work.
    OtherStream,
    /// Enough was idle, but in a pool that serves only its own graph or `MemPool`.
    PrivatePool,
    /// Another process, or a library with an allocator of its own, held what was lacking.
    HeldOutside,
    /// The device had room, so a limit set on the process refused the request.
    Capped,
}

/// One failure, and where the memory was at that moment. Sizes are bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// Why it failed.
    pub cause: Cause,
    /// The line that asked.
    #[serde(flatten)]
    pub source: SourceLine,
    /// What it asked for.
    pub requested_bytes: u64,
    /// Held by the program, rounding included.
    pub live_bytes: u64,
    /// Idle in the allocator, and open to the stream that asked.
    pub idle_bytes: u64,
    /// Idle in the allocator, but cached for another stream or waiting for its work.
    pub other_streams_bytes: u64,
    /// Idle in the allocator, but in other pools than the one that was asked.
    pub other_pools_bytes: u64,
    /// Known to be held by others. In a snapshot there may be more.
    pub outside_bytes: u64,
    /// Free on the device.
    pub device_free_bytes: u64,
    /// The largest idle piece. It takes a pass over the trace, so only one failure has it.
    #[serde(skip)]
    pub(super) largest_gap: Option<u64>,
}

impl Diagnosis {
    /// All that the process could have held.
    pub(super) fn within_reach(&self) -> u64 {
        let held =
            self.live_bytes + self.idle_bytes + self.other_streams_bytes + self.other_pools_bytes;
        held.saturating_add(self.device_free_bytes)
    }

    /// The live memory and the request.
    pub(super) fn needed(&self) -> u64 {
        self.live_bytes.saturating_add(self.requested_bytes)
    }

    fn new(trace: &Trace, failure: &Failure, usage: Usage) -> Self {
        Self {
            cause: Cause::TooBig,
            source: trace.stacks.line(trace.stacks.get(failure.stack).line).clone(),
            requested_bytes: failure.bytes,
            live_bytes: usage.live,
            idle_bytes: usage.idle,
            other_streams_bytes: usage.other_streams,
            other_pools_bytes: usage.other_pools,
            outside_bytes: 0,
            device_free_bytes: failure.device_free,
            largest_gap: None,
        }
    }

    fn judge(&self) -> Cause {
        let (request, free) = (self.requested_bytes, self.device_free_bytes);
        let had_room = free >= request.saturating_add(MOST_OVERSHOOT);
        // Free memory that looks ample and was refused anyway is no help.
        let lacking = if free >= request { request } else { request - free };
        let places = [
            (if had_room { 0 } else { self.outside_bytes }, Cause::HeldOutside),
            (self.other_pools_bytes, Cause::PrivatePool),
            (self.other_streams_bytes, Cause::OtherStream),
            (self.idle_bytes, Cause::Fragmented),
        ];
        let unused = places.iter().fold(0, |sum: u64, &(bytes, _)| sum.saturating_add(bytes));
        match places.into_iter().max_by_key(|&(bytes, _)| bytes) {
            Some((1.., cause)) if unused >= lacking => cause,
            _ if had_room => Cause::Capped,
            _ => Cause::TooBig,
        }
    }
}

pub(super) fn diagnose(trace: &Trace, peak_reserved: u64) -> Result<Vec<Diagnosis>> {
    let (mut diagnoses, mut positions) = (Vec::new(), Vec::new());
    let mut ledger = Ledger::new(trace);
    let last = trace.events.iter().rposition(|event| matches!(event, Event::Fail(_)));
    for (position, &event) in trace.events[..last.map_or(0, |last| last + 1)].iter().enumerate() {
        ledger.apply(event);
        if let Event::Fail(index) = event {
            diagnoses.push(Diagnosis::new(
                trace,
                &trace.failures[index as usize],
                ledger.usage(index),
            ));
            positions.push(position);
        }
    }

    let ever_within_reach =
        diagnoses.iter().map(Diagnosis::within_reach).fold(peak_reserved, u64::max);
    let capacity = capacity(trace, ever_within_reach)?;
    for (diagnosis, failure) in diagnoses.iter_mut().zip(&trace.failures) {
        let capacity = failure.books.map_or(capacity, |books| books.budget);
        diagnosis.outside_bytes = capacity.saturating_sub(diagnosis.within_reach());
        diagnosis.cause = diagnosis.judge();
    }

    let last_fragmented = diagnoses.iter().rposition(|found| found.cause == Cause::Fragmented);
    if let (Some(index), Origin::Snapshot { .. }) = (last_fragmented, trace.origin) {
        let layout = Layout::after(trace, positions[index]);
        let Failure { stream, pool, .. } = trace.failures[index];
        let own = layout.gaps().filter(|gap| (gap.stream, gap.pool) == (stream, pool));
        diagnoses[index].largest_gap = own.map(|gap| gap.bytes).max();
    }
    Ok(diagnoses)
}

/// A snapshot does not give the device's size, but it is at least what the process once reached.
fn capacity(trace: &Trace, ever_within_reach: u64) -> Result<u64> {
    match trace.device_size {
        None => Ok(ever_within_reach),
        Some(size) if size < ever_within_reach => Err(Error::invalid_input(format!(
            "the device cannot have only {}: the file shows {} on it",
            display_size(size),
            display_size(ever_within_reach)
        ))),
        Some(size) => Ok(ever_within_reach.max(size - DRIVER_SHARE.min(size / 16))),
    }
}

/// What the allocator held, as the stream that asked saw it.
struct Usage {
    live: u64,
    idle: u64,
    other_streams: u64,
    other_pools: u64,
}

#[derive(Clone, Copy, Default)]
struct Account {
    reserved: u64,
    /// In blocks, those that wait for another stream included.
    occupied: u64,
}

/// PyTorch's books, kept from its events.
struct Ledger<'a> {
    trace: &'a Trace,
    /// For each pool, and for each stream within it.
    accounts: HashMap<(PoolIndex, Option<StreamIndex>), Account>,
    all: Account,
    is_retired: Vec<bool>,
    retired: u64,
}

impl<'a> Ledger<'a> {
    fn new(trace: &'a Trace) -> Self {
        let is_retired = vec![false; trace.blocks.len()];
        Self {
            trace,
            accounts: HashMap::default(),
            all: Account::default(),
            is_retired,
            retired: 0,
        }
    }

    fn apply(&mut self, event: Event) {
        let rounded = |block: &Block| block.bytes.next_multiple_of(BLOCK_ROUNDING) as i64;
        let block = |id| {
            let block = self.trace.block(id);
            (block.pool, block.stream, rounded(block))
        };
        let range = |index| {
            let range = self.trace.range(index);
            (range.pool, range.stream, range.bytes as i64)
        };
        let ((pool, stream, bytes), reserved, occupied) = match event {
            Event::Alloc(id) => (block(id), 0, 1),
            Event::Free(id) => (block(id), 0, -1),
            Event::Retire(id) => (block(id), 0, 0),
            Event::Reserve(index) => (range(index), 1, 0),
            Event::Unreserve(index) => (range(index), -1, 0),
            _ => return,
        };
        let book = |account: &mut Account| {
            account.reserved = account.reserved.saturating_add_signed(reserved * bytes);
            account.occupied = account.occupied.saturating_add_signed(occupied * bytes);
        };
        book(&mut self.all);
        book(self.accounts.entry((pool, None)).or_default());
        book(self.accounts.entry((pool, Some(stream))).or_default());
        match event {
            Event::Retire(id) if !self.is_retired[id as usize] => {
                self.is_retired[id as usize] = true;
                self.retired += bytes as u64;
            }
            Event::Free(id) if self.is_retired[id as usize] => self.retired -= bytes as u64,
            _ => {}
        }
    }

    fn usage(&self, failure: u32) -> Usage {
        let failure = &self.trace.failures[failure as usize];
        if let Some(Books { live, cached, pending, .. }) = failure.books {
            return Usage { live, idle: cached, other_streams: pending, other_pools: 0 };
        }
        let idle = |account: &Account| account.reserved.saturating_sub(account.occupied);
        let idle_in = |stream| self.accounts.get(&(failure.pool, stream)).map_or(0, idle);
        let all = idle(&self.all);
        let pool = idle_in(None).min(all);
        let own = idle_in(Some(failure.stream)).min(pool);
        Usage {
            live: self.all.occupied - self.retired,
            idle: own,
            other_streams: pool - own + self.retired,
            other_pools: all - pool,
        }
    }
}
