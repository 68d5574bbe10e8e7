//! A meter over any figure of free memory.

use std::sync::Arc;

use gpu_core::policy::{Headroom, Outcome};

use super::Meter;
use super::sampler::{Sampler, Watch};

type ReadFree = Arc<dyn Fn() -> Option<u64> + Send + Sync>;

/// Measures a call by how far free memory falls while it runs. Running out must be an error.
pub struct SampledMeter {
    free: ReadFree,
    sampler: Sampler<Fall>,
}

impl SampledMeter {
    /// `free` gives the bytes that the step could still take. It is called from another thread.
    pub fn new(free: impl Fn() -> Option<u64> + Send + Sync + 'static) -> Self {
        Self { free: Arc::new(free), sampler: Sampler::new() }
    }
}

impl Meter for SampledMeter {
    fn room(&mut self) -> Option<Headroom> {
        (self.free)().map(Headroom::new)
    }

    fn begin(&mut self) {
        if let Some(before) = (self.free)() {
            self.sampler.start(Fall { free: Arc::clone(&self.free), before, least: before });
        }
    }

    fn end(&mut self, outcome: Outcome) -> Outcome {
        outcome.with_peak(self.sampler.stop().map(|fall| fall.before - fall.least))
    }
}

struct Fall {
    free: ReadFree,
    before: u64,
    least: u64,
}

impl Watch for Fall {
    fn sample(&mut self) {
        self.least = self.least.min((self.free)().unwrap_or(u64::MAX));
    }
}
