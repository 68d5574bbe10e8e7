//! What each source line held.

use std::cmp::Reverse;

use serde::Serialize;

use crate::analysis::stacks::{LineId, SourceLine};
use crate::analysis::trace::{Event, Trace};

/// The memory charged to one source line: the innermost one in the user's own code.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LineUse {
    /// Where it is.
    #[serde(flatten)]
    pub source: SourceLine,
    /// The bytes that it held when live memory peaked.
    pub at_peak_bytes: u64,
    /// The blocks that it held then.
    pub at_peak_blocks: u64,
    /// The most bytes that it held at any time.
    pub most_bytes: u64,
    /// The bytes that it held after the last event.
    pub end_bytes: u64,
    /// How many blocks it allocated.
    pub allocations: u64,
    #[serde(skip)]
    pub(super) id: LineId,
}

pub(super) fn tabulate(trace: &Trace, events_to_peak: usize) -> Vec<LineUse> {
    let unused = |id| LineUse {
        source: trace.stacks.line(id).clone(),
        at_peak_bytes: 0,
        at_peak_blocks: 0,
        most_bytes: 0,
        end_bytes: 0,
        allocations: 0,
        id,
    };
    let mut lines: Vec<_> = (0..trace.stacks.line_count() as LineId).map(unused).collect();
    for &event in &trace.events {
        let (Event::Alloc(id) | Event::Free(id)) = event else { continue };
        let block = trace.block(id);
        let line = &mut lines[trace.line_of(block) as usize];
        if let Event::Alloc(_) = event {
            line.allocations += 1;
            line.end_bytes += block.bytes;
            line.most_bytes = line.most_bytes.max(line.end_bytes);
        } else {
            line.end_bytes -= block.bytes;
        }
    }
    for block in trace.live_after(events_to_peak) {
        let line = &mut lines[trace.line_of(block) as usize];
        line.at_peak_bytes += block.bytes;
        line.at_peak_blocks += 1;
    }
    lines.retain(|line| line.allocations > 0);
    lines.sort_by_key(|line| Reverse((line.at_peak_bytes, line.most_bytes)));
    lines
}
