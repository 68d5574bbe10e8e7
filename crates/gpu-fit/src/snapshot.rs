//! A replay in the form of a PyTorch memory snapshot, which `explain` reads.

use std::collections::BTreeMap;

use gpu_core::{Error, ErrorKind, Result};
use serde::Serialize;

use crate::answer::limit_on;
use crate::replay::Step;
use crate::{Card, Recording, Replay};

#[derive(Serialize)]
struct Snapshot<'a> {
    segments: Vec<Segment>,
    device_traces: [Vec<Entry<'a>>; 1],
}

#[derive(Clone, Copy, Serialize)]
struct Segment {
    address: u64,
    total_size: u64,
    stream: u16,
}

#[derive(Serialize)]
struct Entry<'a> {
    action: &'static str,
    addr: u64,
    size: u64,
    stream: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    frames: Option<[Frame<'a>; 1]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    device_free: Option<u64>,
}

#[derive(Serialize)]
struct Frame<'a> {
    filename: &'a str,
    line: u32,
    name: &'a str,
}

/// The pickle that `torch.cuda.memory._dump_snapshot` would write after the run on `card`.
pub fn snapshot(recording: &Recording, card: Option<Card>) -> Result<Vec<u8>> {
    let of_block = |action, block: usize, addr| {
        let block = recording.blocks[block];
        let site = recording.sites.get(block.site).filter(|_| action != "free_completed");
        let frames = site
            .map(|site| [Frame { filename: &site.file, line: site.line, name: &site.function }]);
        Entry { action, addr, size: block.bytes, stream: block.stream, frames, device_free: None }
    };
    let (mut entries, mut segments) = (Vec::new(), BTreeMap::new());
    Replay::observed(recording, limit_on(recording, card), |step| {
        entries.push(match step {
            Step::Placed { block, address } => of_block("alloc", block, address),
            Step::Freed { block, address } => of_block("free_completed", block, address),
            Step::Refused { block, device_free } => {
                Entry { device_free: Some(device_free), ..of_block("oom", block, 0) }
            }
            Step::Device(change) => {
                let (addr, stream) = (change.range.start, change.stream);
                let size = change.range.end - addr;
                let segment = Segment { address: addr, total_size: size, stream };
                if change.is_taken {
                    segments.insert(addr, segment);
                } else {
                    cut_out(&mut segments, segment);
                }
                let action = match (recording.settings.expandable_segments, change.is_taken) {
                    (false, true) => "segment_alloc",
                    (false, false) => "segment_free",
                    (true, true) => "segment_map",
                    (true, false) => "segment_unmap",
                };
                Entry { action, addr, size, stream, frames: None, device_free: None }
            }
        });
    });
    let segments = segments.into_values().collect();
    serde_pickle::to_vec(&Snapshot { segments, device_traces: [entries] }, Default::default())
        .map_err(|cause| Error::new(ErrorKind::Other, "cannot write a snapshot").with_source(cause))
}

/// Pages are unmapped in other ranges than they were mapped in.
fn cut_out(segments: &mut BTreeMap<u64, Segment>, gone: Segment) {
    let end = |segment: &Segment| segment.address + segment.total_size;
    let touched: Vec<_> = (segments.range(..end(&gone)).rev().map(|(_, segment)| *segment))
        .take_while(|segment| end(segment) > gone.address)
        .collect();
    for segment in touched {
        segments.remove(&segment.address);
        for (address, end) in [(segment.address, gone.address), (end(&gone), end(&segment))] {
            if address < end {
                segments.insert(address, Segment { address, total_size: end - address, ..segment });
            }
        }
    }
}
