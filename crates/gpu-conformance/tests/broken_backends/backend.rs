//! The registration of a broken backend, with its classifier and its policy.

use std::sync::Arc;

use gpu_core::classify::{Class, Failure, Verdict};
use gpu_core::device::DeviceInfo;
use gpu_core::policy::{BatchShape, Decision, Headroom, Items, Outcome};
use gpu_core::pool::PoolOptions;
use gpu_core::registry::Backend;
use gpu_core::{BatchPolicy, Device, Error, ErrorClassifier, MemoryPool, Result};

use crate::Flaw;
use crate::device::BrokenDevice;
use crate::late_reclaim::LateReclaim;
use crate::pool::BrokenPool;

pub(crate) struct Broken(pub(crate) Flaw);

impl Backend for Broken {
    fn name(&self) -> &'static str {
        "sim"
    }

    fn priority(&self) -> Option<i32> {
        None
    }

    fn probe(&self) -> Result<Vec<DeviceInfo>> {
        Ok(vec![self.open(0)?.info().clone()])
    }

    fn open(&self, index: usize) -> Result<Arc<dyn Device>> {
        if index > 0 && self.0 != Flaw::OpenIgnoresTheIndex {
            return Err(Error::invalid_input("there is one device"));
        }
        Ok(Arc::new(BrokenDevice::new(self.0)))
    }

    fn classifier(&self) -> Option<Arc<dyn ErrorClassifier>> {
        (self.0 == Flaw::ClassifierSeesOomEverywhere).then(|| Arc::new(Alarmist) as _)
    }

    fn pool(
        &self,
        device: &Arc<dyn Device>,
        options: &PoolOptions,
    ) -> Result<Option<Arc<dyn MemoryPool>>> {
        Ok(Some(match self.0 {
            Flaw::PoolReclaimsAfterChoosing => Arc::new(LateReclaim::new(device)?),
            flaw => Arc::new(BrokenPool::new(flaw, device, options)?),
        }))
    }

    fn policy(&self, _: &DeviceInfo) -> Option<Box<dyn BatchPolicy>> {
        (self.0 == Flaw::PolicyNeverShrinks).then(|| Box::new(Stubborn) as _)
    }
}

struct Alarmist;

impl ErrorClassifier for Alarmist {
    fn classify(&self, _: &Failure<'_>) -> Option<Verdict> {
        Some(Verdict::new(Class::DeviceOom, "anything", "something failed"))
    }
}

struct Stubborn;

impl BatchPolicy for Stubborn {
    fn next(&mut self, _: &Items<'_>, _: Option<&Headroom>) -> Decision {
        Decision::run(64, "it worked once")
    }

    fn observe(&mut self, _: &BatchShape, _: &Outcome) {}
}
