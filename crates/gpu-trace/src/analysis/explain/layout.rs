//! Where the blocks lay, and the gaps between them, at one moment.

use std::collections::BTreeMap;

use super::timeline::Totals;
use crate::analysis::ranges::{cut, put};
use crate::analysis::stacks::LineId;
use crate::analysis::trace::{Block, Event, Origin, PoolIndex, Range, StreamIndex, Trace};

/// A block, or a gap.
#[derive(Clone, Copy, Debug)]
pub(super) struct Piece {
    pub(super) bytes: u64,
    /// `None` in a gap.
    pub(super) line: Option<LineId>,
    pub(super) stream: StreamIndex,
    pub(super) pool: PoolIndex,
    pub(super) starts_segment: bool,
}

/// Every segment's pieces, in order of address.
#[derive(Clone, Debug)]
pub(super) struct Layout {
    pub(super) pieces: Vec<Piece>,
}

impl Layout {
    /// The layout after the first `events`.
    pub(super) fn after(trace: &Trace, events: usize) -> Self {
        let mut blocks: Vec<_> = trace.live_after(events).collect();
        blocks.sort_unstable_by_key(|block| block.address);
        let segments = match trace.origin {
            Origin::Snapshot { expandable } => rewind_segments(trace, events, expandable),
            Origin::Rows | Origin::Recording => runs_of(&blocks, trace, events),
        };
        let (mut pieces, mut blocks) = (Vec::new(), blocks.into_iter().peekable());
        for segment in segments {
            let mut next = segment.address;
            let mut extend_to = |end: u64, line| {
                if end > next {
                    let (Range { stream, pool, .. }, starts_segment) =
                        (segment, next == segment.address);
                    pieces.push(Piece { bytes: end - next, line, stream, pool, starts_segment });
                    next = end;
                }
            };
            while let Some(block) = blocks.next_if(|block| block.address < segment.end()) {
                extend_to(block.address, None);
                extend_to(block.end().min(segment.end()), Some(trace.line_of(block)));
            }
            extend_to(segment.end(), None);
        }
        Self { pieces }
    }

    pub(super) fn gaps(&self) -> impl Iterator<Item = &Piece> {
        self.pieces.iter().filter(|piece| piece.line.is_none())
    }

    pub(super) fn segments(&self) -> usize {
        self.pieces.iter().filter(|piece| piece.starts_segment).count()
    }
}

/// A snapshot has the segments at its end, so earlier ones are found by undoing events.
fn rewind_segments(trace: &Trace, events: usize, expandable: bool) -> Vec<Range> {
    let mut segments = BTreeMap::new();
    trace.last_segments.iter().for_each(|segment| put(&mut segments, *segment));
    for event in trace.events[events..].iter().rev() {
        match *event {
            Event::Reserve(index) => cut(&mut segments, trace.range(index)),
            Event::Unreserve(index) => put(&mut segments, *trace.range(index)),
            _ => {}
        }
    }
    let mut segments: Vec<_> = segments.into_values().collect();
    segments.dedup_by(|next, last| {
        let is_mapped_on = expandable
            && last.end() == next.address
            && (last.stream, last.pool) == (next.stream, next.pool);
        if is_mapped_on {
            last.bytes = next.end() - last.address;
        }
        is_mapped_on
    });
    segments
}

/// Our pool does not record its segments. Neighbours are taken to share one if the pool's idle
/// memory could fill the gap between them.
fn runs_of(blocks: &[&Block], trace: &Trace, events: usize) -> Vec<Range> {
    let mut totals = Totals::default();
    trace.events[..events].iter().for_each(|&event| totals.apply(trace, event));
    let mut idle = totals.reserved.saturating_sub(totals.live);
    let mut runs = Vec::<Range>::new();
    for block in blocks {
        match runs.last_mut().map(|run| (block.address.saturating_sub(run.end()), run)) {
            Some((gap, run)) if gap <= idle => {
                idle -= gap;
                run.bytes = run.bytes.max(block.end() - run.address);
            }
            _ => runs.push(Range {
                address: block.address,
                bytes: block.bytes,
                stream: block.stream,
                pool: block.pool,
            }),
        }
    }
    runs
}
