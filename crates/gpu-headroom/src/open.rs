//! Choosing a device, and keeping one pool for each.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpu_core::device::{DeviceInfo, DriverKind};
use gpu_core::pool::PoolOptions;
use gpu_core::registry::{self, Backend};
use gpu_core::{Context, Device, Error, ErrorKind, Result, WeakContext};
use gpu_pool::Pool;
use parking_lot::Mutex;

use crate::Gpu;

/// By default a real accelerator keeps this much free, or a 32nd of its memory if that is less.
/// Libraries that allocate for themselves often abort where they find nothing.
const USUAL_RESERVE: u64 = 512 << 20;

/// The devices that have been opened, by backend and index.
static OPEN: Mutex<BTreeMap<(&str, usize), Opened>> = Mutex::new(BTreeMap::new());

struct Opened {
    context: WeakContext,
    options: PoolOptions,
}

/// Opens the first device of the backend that `HEADROOM_BACKEND` names or, without that, of the
/// best backend that works here: an accelerator before the host, and never `sim`.
pub fn open_best() -> Result<Gpu> {
    Gpu::builder().open()
}

/// Opens the first device of the backend called `name`. It never falls back to another.
pub fn open(name: &str) -> Result<Gpu> {
    Gpu::builder().backend(name).open()
}

/// How to open a [`Gpu`].
///
/// ```
/// let gpu = gpu_headroom::Gpu::builder().backend("host").budget(64 << 20).open()?;
/// assert!(gpu.stream()?.alloc::<u8>(65 << 20).is_err());
/// # Ok::<(), gpu_headroom::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GpuBuilder {
    backend: Option<String>,
    index: usize,
    budget: Option<u64>,
    reserve: Option<u64>,
    segments: bool,
}

impl GpuBuilder {
    /// Uses this backend and no other, whatever `HEADROOM_BACKEND` says.
    pub fn backend(mut self, name: impl Into<String>) -> Self {
        self.backend = Some(name.into());
        self
    }

    /// Uses the backend's device number `index`, not its first.
    pub fn device(mut self, index: usize) -> Self {
        self.index = index;
        self
    }

    /// Lets the pool hold at most this many bytes. By default it takes what the device will give.
    pub fn budget(mut self, bytes: u64) -> Self {
        self.budget = Some(bytes);
        self
    }

    /// Keeps this many bytes of the device free, for libraries that allocate for themselves.
    ///
    /// By default that is 512 MiB on a real accelerator, or a 32nd of a smaller one.
    pub fn reserve(mut self, bytes: u64) -> Self {
        self.reserve = Some(bytes);
        self
    }

    /// Takes memory in plain segments even where the device has paging.
    pub fn segments(mut self, segments: bool) -> Self {
        self.segments = segments;
        self
    }

    /// Opens the device.
    ///
    /// A device has one pool in a process. While it is open, opening it again shares that pool,
    /// and asking for another budget, reserve or kind of memory is an error.
    pub fn open(self) -> Result<Gpu> {
        let from_environment = || {
            let name = std::env::var_os("HEADROOM_BACKEND")?.to_string_lossy().trim().to_owned();
            (!name.is_empty()).then_some(name)
        };
        match self.backend.clone().or_else(from_environment) {
            Some(name) => self.open_on(registry::backend(&name)?),
            None => self.open_best(),
        }
    }

    /// Gives a device that you made yourself, such as a simulated one, a pool of its own.
    pub fn open_device(self, device: Arc<dyn Device>) -> Result<Gpu> {
        let backend = registry::backend(device.info().backend).ok();
        self.assemble(device, backend)
    }

    fn open_best(&self) -> Result<Gpu> {
        let mut reasons = Vec::new();
        for backend in registry::backends()?.into_iter().filter(|b| b.priority().is_some()) {
            match backend.probe().and_then(|devices| self.refuse_a_cpu(&devices)) {
                Ok(()) => return self.open_on(backend),
                Err(reason) => {
                    tracing::debug!(backend = backend.name(), %reason, "not available");
                    reasons.push(format!("{}: {reason}", backend.name()));
                }
            }
        }
        if reasons.is_empty() {
            reasons.push("enable a feature of gpu-headroom, such as `host` or `cuda`".into());
        }
        let message = format!("no backend is available ({})", reasons.join("; "));
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    /// The host backend is the better way to a CPU.
    fn refuse_a_cpu(&self, devices: &[DeviceInfo]) -> Result<()> {
        match devices.get(self.index) {
            Some(device) if device.driver == DriverKind::Cpu => Err(Error::new(
                ErrorKind::Unavailable,
                "its device is a CPU, so ask for it by name",
            )),
            _ => Ok(()),
        }
    }

    fn open_on(&self, backend: &'static dyn Backend) -> Result<Gpu> {
        let key @ (name, index) = (backend.name(), self.index);
        let mut open = OPEN.lock();
        if let Some(Opened { context, options }) = open.get(&key)
            && let Some(context) = context.upgrade()
        {
            let has_wishes = self.budget.is_some() || self.reserve.is_some() || self.segments;
            if has_wishes && self.options_for(context.info()) != *options {
                return Err(Error::invalid_input(format!(
                    "{name}:{index} is already open with {options:?}, and a device has one pool"
                )));
            }
            return Ok(Gpu { context, backend: Some(backend) });
        }
        let gpu = self.assemble(backend.open(index)?, Some(backend))?;
        let options = self.options_for(gpu.info());
        open.insert(key, Opened { context: gpu.context.downgrade(), options });
        Ok(gpu)
    }

    fn options_for(&self, device: &DeviceInfo) -> PoolOptions {
        let usual_reserve = match device.driver {
            DriverKind::Hardware => USUAL_RESERVE.min(device.total_memory / 32),
            _ => 0,
        };
        let mut options = PoolOptions::default();
        (options.budget, options.segments) = (self.budget, self.segments);
        options.reserve = self.reserve.unwrap_or(usual_reserve);
        options
    }

    fn assemble(
        &self,
        device: Arc<dyn Device>,
        backend: Option<&'static dyn Backend>,
    ) -> Result<Gpu> {
        let observer = crate::trace::observer(device.info());
        let options = self.options_for(device.info());
        let own_pool = backend.map(|backend| backend.pool(&device, &options)).transpose()?;
        let pool = match own_pool.flatten() {
            Some(pool) => pool,
            None => Arc::new(Pool::new(device, &options)?),
        };
        let context = match observer {
            Some(observer) => Context::observed(pool, observer),
            None => Context::new(pool),
        };
        Ok(Gpu { context, backend })
    }
}
