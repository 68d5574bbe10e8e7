//! The backend under test.

use std::sync::Arc;

use gpu_core::Device;
use gpu_core::registry::Backend;

type Hook<T> = Arc<dyn Fn(&dyn Device) -> T + Send + Sync>;

/// A backend to test, with whatever else its driver lets the suite do.
#[derive(Clone)]
pub struct Subject {
    pub(crate) backend: &'static dyn Backend,
    pub(crate) index: usize,
    pub(crate) audit: Option<Hook<Vec<String>>>,
    pub(crate) census: Option<Arc<dyn Fn() -> Vec<String> + Send + Sync>>,
    pub(crate) lose: Option<Hook<gpu_core::Result<()>>>,
}

impl Subject {
    /// The first device of `backend`.
    pub fn new(backend: &'static dyn Backend) -> Self {
        Self { backend, index: 0, audit: None, census: None, lose: None }
    }

    /// The first device of the registered backend called `name`.
    pub fn named(name: &str) -> gpu_core::Result<Self> {
        gpu_core::registry::backend(name).map(Self::new)
    }

    /// Tests the device at `index` instead.
    #[must_use]
    pub fn with_device(self, index: usize) -> Self {
        Self { index, ..self }
    }

    /// Asks `audit` after each case for the rules that the driver saw broken, for a driver that
    /// checks its callers. Anything that it lists fails the case.
    #[must_use]
    pub fn with_audit(
        self,
        audit: impl Fn(&dyn Device) -> Vec<String> + Send + Sync + 'static,
    ) -> Self {
        Self { audit: Some(Arc::new(audit)), ..self }
    }

    /// Asks `census` what the driver has handed out, before each case and once the case has
    /// closed its devices. A difference is a leak inside the backend, and fails the case.
    #[must_use]
    pub fn with_census(self, census: impl Fn() -> Vec<String> + Send + Sync + 'static) -> Self {
        Self { census: Some(Arc::new(census)), ..self }
    }

    /// Gives the suite a way to make the driver itself lose a device. Only the last case uses it,
    /// so the loss may be for good. That case is skipped otherwise.
    #[must_use]
    pub fn with_loss(
        self,
        lose: impl Fn(&dyn Device) -> gpu_core::Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { lose: Some(Arc::new(lose)), ..self }
    }
}

impl std::fmt::Debug for Subject {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Subject({}:{})", self.backend.name(), self.index)
    }
}
