//! Puts a recording through the allocator.

use crate::allocator::{Allocation, Allocator, Change, PAGE};
use crate::{Event, Recording};

/// More than any script could be given: 16 TiB.
pub(crate) const UNLIMITED: u64 = 1 << 44;

/// How a recording fares under a limit on the allocator. Sizes are bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Replay {
    /// Whether every request was served.
    pub completes: bool,
    /// The most that was requested and not yet freed.
    pub peak_live_bytes: u64,
    /// The most that the allocator held.
    pub peak_reserved_bytes: u64,
    pub(crate) events_to_peak: usize,
}

/// What an observer of a replay sees. Blocks are positions in the recording.
pub(crate) enum Step {
    Device(Change),
    Placed { block: usize, address: u64 },
    Freed { block: usize, address: u64 },
    Refused { block: usize, device_free: u64 },
}

impl Replay {
    /// Replays until the end, or until a request fails.
    pub fn under(recording: &Recording, limit: u64) -> Self {
        Self::observed(recording, limit, |_| {})
    }

    /// Replays on a device that never fills.
    pub fn unlimited(recording: &Recording) -> Self {
        Self::under(recording, UNLIMITED)
    }

    /// A limit under which the recording completes, while it fails with 2 MiB less.
    ///
    /// A larger limit changes when the cache is emptied, so one a little above this can still fail.
    pub fn least_limit(recording: &Recording) -> u64 {
        let completes = |pages| Self::under(recording, pages * PAGE).completes;
        let mut enough = Self::unlimited(recording).peak_reserved_bytes / PAGE;
        while enough < UNLIMITED / PAGE && !completes(enough) {
            enough += enough / 16 + 1;
        }
        let mut too_few = required_peak(recording).div_ceil(PAGE).saturating_sub(1).min(enough);
        while enough - too_few > 1 {
            let middle = too_few.midpoint(enough);
            *if completes(middle) { &mut enough } else { &mut too_few } = middle;
        }
        enough * PAGE
    }

    pub(crate) fn observed(recording: &Recording, limit: u64, mut see: impl FnMut(Step)) -> Self {
        let limit = limit.min(UNLIMITED);
        let mut allocator = Allocator::new(recording.settings, limit);
        let mut held: Vec<Option<Allocation>> = recording.blocks.iter().map(|_| None).collect();
        let (mut replay, mut live) = (Self { completes: true, ..Self::default() }, 0);
        for (position, &event) in recording.events.iter().enumerate() {
            let mut step = None;
            match event {
                Event::Alloc(block) => {
                    let request = recording.blocks[block];
                    held[block] = allocator.allocate(request.bytes, request.stream);
                    if let Some(allocation) = &held[block] {
                        live += request.bytes;
                        step = Some(Step::Placed { block, address: allocator.address(allocation) });
                    } else if !request.optional {
                        replay.completes = false;
                        step =
                            Some(Step::Refused { block, device_free: limit - allocator.reserved });
                    }
                }
                Event::Use(block, stream) => {
                    held[block].iter_mut().for_each(|held| allocator.record_stream(held, stream));
                }
                Event::Free(block) => {
                    if let Some(allocation) = held[block].take() {
                        live -= recording.blocks[block].bytes;
                        step = Some(Step::Freed { block, address: allocator.address(&allocation) });
                        allocator.free(allocation);
                    }
                }
                Event::Sync(stream) => allocator.synchronize(stream),
                Event::EmptyCache => allocator.empty_cache(),
            }
            allocator.changes.drain(..).map(Step::Device).chain(step).for_each(&mut see);
            if live > replay.peak_live_bytes {
                (replay.peak_live_bytes, replay.events_to_peak) = (live, position + 1);
            }
            if !replay.completes {
                break;
            }
        }
        Self { peak_reserved_bytes: allocator.peak_reserved, ..replay }
    }
}

/// The peak of the blocks that cannot be done without, which no limit can be below.
fn required_peak(recording: &Recording) -> u64 {
    let required = |block: usize| {
        Some(recording.blocks[block]).filter(|block| !block.optional).map_or(0, |block| block.bytes)
    };
    let (mut live, mut peak) = (0_u64, 0);
    for &event in &recording.events {
        match event {
            Event::Alloc(block) => live += required(block),
            Event::Free(block) => live = live.saturating_sub(required(block)),
            _ => {}
        }
        peak = peak.max(live);
    }
    peak
}
