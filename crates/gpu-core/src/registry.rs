//! How backends make themselves known.

use std::sync::Arc;

use crate::device::{Device, DeviceInfo};
use crate::pool::{MemoryPool, PoolOptions};
use crate::{BatchPolicy, Error, ErrorClassifier, ErrorKind, Result};

#[doc(hidden)]
pub use inventory;

/// A kind of device. Announce one with [`register_backend!`](crate::register_backend).
pub trait Backend: Sync + 'static {
    /// The name by which users ask for it, in lower case.
    fn name(&self) -> &'static str;

    /// Among available backends the highest is the best. The host has 0 and accelerators have 100.
    /// `None` means that it is only ever opened by name.
    fn priority(&self) -> Option<i32>;

    /// Lists the devices, at least one, or says why there are none. Never panics.
    fn probe(&self) -> Result<Vec<DeviceInfo>>;

    /// Opens one of the devices that [`probe`](Self::probe) lists.
    fn open(&self, index: usize) -> Result<Arc<dyn Device>>;

    /// Reads this vendor's codes and messages. Works with no driver installed.
    fn classifier(&self) -> Option<Arc<dyn ErrorClassifier>> {
        None
    }

    /// A pool that suits the device better than the standard one.
    fn pool(
        &self,
        _device: &Arc<dyn Device>,
        _options: &PoolOptions,
    ) -> Result<Option<Arc<dyn MemoryPool>>> {
        Ok(None)
    }

    /// A batch policy that suits the device better than the standard one.
    fn policy(&self, _device: &DeviceInfo) -> Option<Box<dyn BatchPolicy>> {
        None
    }
}

#[doc(hidden)]
pub struct Registration(pub &'static dyn Backend);

inventory::collect!(Registration);

/// Registers a [`Backend`], given as a constant expression.
///
/// The linker drops a crate that nothing names, so a program that only wants the registration
/// writes `use the_crate as _;`.
#[macro_export]
macro_rules! register_backend {
    ($backend:expr) => {
        $crate::registry::inventory::submit!($crate::registry::Registration(&$backend));
    };
}

/// Every backend in this program, best first. Two with one name are an error.
pub fn backends() -> Result<Vec<&'static dyn Backend>> {
    let mut all: Vec<_> = inventory::iter::<Registration>().map(|entry| entry.0).collect();
    all.sort_by_key(|backend| backend.name());
    if let Some([twice, _]) = all.array_windows().find(|[a, b]| a.name() == b.name()) {
        let message = format!("two backends are registered as {:?}", twice.name());
        return Err(Error::new(ErrorKind::Other, message));
    }
    all.sort_by_key(|backend| std::cmp::Reverse(backend.priority()));
    Ok(all)
}

/// The backend called `name`, in any letter case.
pub fn backend(name: &str) -> Result<&'static dyn Backend> {
    let all = backends()?;
    let found = all.iter().find(|backend| backend.name().eq_ignore_ascii_case(name));
    found.copied().ok_or_else(|| {
        let names: Vec<_> = all.iter().map(|backend| backend.name()).collect();
        Error::invalid_input(format!(
            "this program has no backend called {name:?}; it was built with: {}",
            names.join(", ")
        ))
    })
}
