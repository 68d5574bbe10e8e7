//! Telling our captures from other libraries'.

use gpu_core::Result;
use gpu_core::device::RawStream;
use parking_lot::Mutex;

/// The streams on which a device has itself begun a capture.
#[derive(Debug, Default)]
pub struct OwnCaptures(Mutex<Vec<RawStream>>);

impl OwnCaptures {
    /// Runs `begin`, which begins a capture on `stream`.
    pub fn begin(&self, stream: RawStream, begin: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut own = self.0.lock();
        begin().map(|()| own.push(stream))
    }

    /// Runs `end`, which ends that capture even if it fails.
    pub fn end<R>(&self, stream: RawStream, end: impl FnOnce() -> R) -> R {
        let mut own = self.0.lock();
        own.retain(|&capturing| capturing != stream);
        end()
    }

    /// Whether the driver, asked by `is_capturing`, knows of a capture that is none of these.
    pub fn is_elsewhere(
        &self,
        stream: RawStream,
        is_capturing: impl FnOnce() -> Result<bool>,
    ) -> Result<bool> {
        let own = self.0.lock();
        Ok(!own.contains(&stream) && is_capturing()?)
    }
}
