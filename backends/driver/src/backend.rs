//! A backend as a table of functions.

use std::sync::Arc;

use gpu_classify::Classifier;
use gpu_core::device::DeviceInfo;
use gpu_core::registry::Backend;
use gpu_core::{Device, ErrorClassifier, ErrorKind, Result};

/// A [`Backend`] over a vendor's library, with the standard pool and policy.
#[derive(Debug)]
pub struct VendorBackend<D> {
    /// See [`Backend::name`].
    pub name: &'static str,
    /// See [`Backend::priority`].
    pub priority: Option<i32>,
    /// See [`Backend::probe`].
    pub probe: fn() -> Result<Vec<DeviceInfo>>,
    /// See [`Backend::open`].
    pub open: fn(usize) -> Result<D>,
    /// What each of the vendor's statuses means.
    pub kind_of: fn(i64) -> ErrorKind,
    /// The rules for the vendor's messages, as TOML. It may be empty.
    pub rules: &'static str,
}

impl<D: Device> Backend for VendorBackend<D> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn priority(&self) -> Option<i32> {
        self.priority
    }

    fn probe(&self) -> Result<Vec<DeviceInfo>> {
        (self.probe)()
    }

    fn open(&self, index: usize) -> Result<Arc<dyn Device>> {
        Ok(Arc::new((self.open)(index)?))
    }

    fn classifier(&self) -> Option<Arc<dyn ErrorClassifier>> {
        Some(Arc::new(Classifier::for_backend(self.name, self.rules, self.kind_of)))
    }
}
