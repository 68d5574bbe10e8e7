//! An open device.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use gpu_core::registry::Backend;
use gpu_core::{Context, ErrorClassifier};

use crate::GpuBuilder;

/// An open device with its pool. Clones share both, and it derefs to its [`Context`].
#[derive(Clone)]
pub struct Gpu {
    pub(crate) context: Context,
    pub(crate) backend: Option<&'static dyn Backend>,
}

impl Gpu {
    /// Chooses a backend, a device or a budget before opening.
    pub fn builder() -> GpuBuilder {
        GpuBuilder::default()
    }

    /// The registered backend that the device belongs to, if there is one.
    pub fn backend(&self) -> Option<&'static dyn Backend> {
        self.backend
    }

    /// What reads the failures of work on this device.
    pub fn classifier(&self) -> Arc<dyn ErrorClassifier> {
        crate::classifier()
    }
}

impl Deref for Gpu {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.context
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.context.fmt(f)
    }
}
