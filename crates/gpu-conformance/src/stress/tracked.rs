//! Buffers that know what they should hold, and that nothing else may be where they are.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use gpu_core::{Buffer, Result, Stream, Transfer};
use parking_lot::Mutex;

use crate::check::{Check, ensure};
use crate::rig::extent;

/// Only this much at each end of a buffer is followed, so that an operation on a large one costs
/// no more than on a small one. [`Ranges`] answers for the middle.
const WINDOW: usize = 64;

/// The ends of every live range, by its start.
#[derive(Default)]
pub(super) struct Ranges(Mutex<BTreeMap<u64, u64>>);

/// Keeps a range in [`Ranges`]. It must drop before the memory is freed.
pub(super) struct Claim {
    ranges: Arc<Ranges>,
    start: u64,
}

impl Ranges {
    pub(super) fn claim(self: &Arc<Self>, (start, bytes): (u64, u64)) -> Check<Claim> {
        let (mut live, end) = (self.0.lock(), start + bytes.max(1));
        if let Some((other, &other_end)) = live.range(..end).next_back() {
            ensure!(other_end <= start, "{start:#x}..{end:#x} overlaps {other:#x}..{other_end:#x}");
        }
        live.insert(start, end);
        Ok(Claim { ranges: Arc::clone(self), start })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.ranges.0.lock().remove(&self.start);
    }
}

#[derive(Clone, Copy)]
pub(super) enum End {
    Head,
    Tail,
}

impl End {
    pub(super) fn any(rng: &mut fastrand::Rng) -> Self {
        if rng.bool() { Self::Head } else { Self::Tail }
    }
}

/// What a window should hold. `None` was never written, or a write of it failed.
pub(super) type Expected = Vec<Option<u8>>;

pub(super) struct Tracked {
    _claim: Option<Claim>,
    pub(super) buffer: Buffer,
    pub(super) expected: [Expected; 2],
}

impl Tracked {
    pub(super) fn new(buffer: Buffer, ranges: &Arc<Ranges>) -> Check<Self> {
        let (extent, len) = (extent(&buffer)?, buffer.len());
        let alignment = buffer.stream().context().info().alignment;
        ensure!(extent.0 % alignment == 0, "{buffer:?} is not aligned to {alignment}");
        let claim = (len > 0).then(|| ranges.claim(extent)).transpose()?;
        let expected = [len.div_ceil(2), len / 2].map(|half| vec![None; half.min(WINDOW)]);
        Ok(Self { _claim: claim, buffer, expected })
    }

    fn expected(&mut self, end: End) -> &mut Expected {
        &mut self.expected[end as usize]
    }

    pub(super) fn window(&self, end: End) -> Range<usize> {
        let (len, width) = (self.buffer.len(), self.expected[end as usize].len());
        match end {
            End::Head => 0..width,
            End::Tail => len - width..len,
        }
    }

    pub(super) fn fill(&mut self, end: End, value: u8, on: &Stream) -> Result<()> {
        let queued = on.fill(self.buffer.slice_mut(self.window(end))?, value);
        self.expected(end).fill(queued.is_ok().then_some(value));
        queued
    }

    pub(super) fn fill_all(&mut self, value: u8, on: &Stream) -> Result<()> {
        let queued = on.fill(&mut self.buffer, value);
        self.expected.iter_mut().for_each(|end| end.fill(queued.is_ok().then_some(value)));
        queued
    }

    /// Uploads other bytes for each `seed`, and lets go of the transfer.
    pub(super) fn write(&mut self, end: End, seed: u8, on: &Stream) -> Result<()> {
        let window = self.window(end);
        let bytes: Vec<_> = (0..window.len() as u8).map(|at| seed.wrapping_add(at)).collect();
        let queued = on.write(&bytes, self.buffer.slice_mut(window)?);
        *self.expected(end) = bytes.iter().map(|&byte| queued.is_ok().then_some(byte)).collect();
        queued
    }

    /// Copies as much of one window as the other has room for.
    pub(super) fn copy(&mut self, to: End, source: &Self, from: End, on: &Stream) -> Result<()> {
        let (read, written) = (source.window(from), self.window(to));
        let len = read.len().min(written.len());
        let queued = on.copy(
            source.buffer.slice(read.start..read.start + len)?,
            self.buffer.slice_mut(written.start..written.start + len)?,
        );
        for (ours, theirs) in self.expected(to).iter_mut().zip(&source.expected[from as usize]) {
            *ours = theirs.filter(|_| queued.is_ok());
        }
        queued
    }

    pub(super) fn sample(&self, end: End, on: &Stream) -> Result<Sample> {
        let window = self.window(end);
        let host = on.context().pinned(window.len())?;
        let transfer = on.download(self.buffer.slice(window)?, host)?;
        Ok(Sample { transfer, expected: self.expected[end as usize].clone() })
    }
}

/// A window on its way to the host, with what it should hold.
pub(super) struct Sample {
    pub(super) transfer: Transfer<u8>,
    pub(super) expected: Expected,
}

pub(super) fn compare(found: &[u8], expected: &Expected) -> Check {
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        let expected = expected.unwrap_or(*found);
        ensure!(*found == expected, "byte {at} of a window is {found:#04x}, not {expected:#04x}");
    }
    Ok(())
}
