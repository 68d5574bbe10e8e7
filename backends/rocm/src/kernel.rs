//! Loading code objects, and launching their kernels on our buffers and streams.

use std::ffi::{CString, c_void};
use std::ptr::null_mut;

use gpu_core::{Context, Error, ErrorKind, Result, Stream};
use gpu_headroom_driver::{
    Argument, Launch, Lender, Value, explained, log_failure, output, values_for,
};

use crate::types::hipErrorLaunchFailure;
use crate::{RocmDevice, VENDOR};

/// Runs `work`, which queues kernels or a HIP library's calls on `stream`.
///
/// The stream's device is current meanwhile, and the stream may be capturing.
pub fn lend<R>(stream: &Stream, work: impl FnOnce(&Lender<'_>) -> Result<R>) -> Result<R> {
    RocmDevice::of(stream.context())?.bound(|_| work(&Lender::new(stream)))
}

/// A module's handle, and its code, into which the runtime keeps pointers.
pub(crate) struct Loaded {
    handle: u64,
    _code: Vec<u64>,
}

/// A code object on a device. Queued work and graphs may hold its kernels, so it stays loaded
/// until the device closes.
#[derive(Clone, Debug)]
pub struct Module {
    context: Context,
    handle: u64,
}

impl Module {
    /// Loads a code object (`.hsaco`), or a bundle of them for several architectures.
    ///
    /// # Safety
    ///
    /// `code` is whole, as a compiler wrote it. The runtime trusts the sizes inside it.
    pub unsafe fn load(context: &Context, code: &[u8]) -> Result<Self> {
        let device = RocmDevice::of(context)?;
        // Embedded bytes have no alignment, and an ELF file's headers need some.
        let mut words = vec![0_u64; code.len() / 8 + 1];
        bytemuck::cast_slice_mut(&mut words)[..code.len()].copy_from_slice(code);
        let handle = device.call(|api| {
            // SAFETY: the caller's promise, and the out-parameter is a local.
            output(|module| unsafe { api.hipModuleLoadData(module, words.as_ptr().cast()) })
        });
        let handle = handle.map_err(|error| {
            let architecture = context.info().architecture.as_deref().unwrap_or("this device");
            explained(&error, error.kind(), format_args!("cannot load code for {architecture}"))
        })? as u64;
        device.modules.lock().push(Loaded { handle, _code: words });
        Ok(Self { context: context.clone(), handle })
    }

    /// The kernel whose symbol is `name`: its plain name if it is `extern "C"`.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let absent = format!("the module has no kernel {name:?}");
        let name = CString::new(name).map_err(|_| Error::invalid_input(&absent))?;
        let handle = RocmDevice::of(&self.context)?.call(|api| {
            // SAFETY: the module is loaded, and the out-parameter is a local.
            output(|at| unsafe { api.hipModuleGetFunction(at, self.handle as _, name.as_ptr()) })
        });
        let handle = handle.map_err(|error| match error.kind() {
            kind @ ErrorKind::InvalidInput => explained(&error, kind, absent),
            _ => error,
        })?;
        Ok(Kernel { context: self.context.clone(), handle: handle as u64 })
    }
}

/// One of a [`Module`]'s kernels.
#[derive(Clone, Debug)]
pub struct Kernel {
    context: Context,
    handle: u64,
}

impl Kernel {
    /// Queues the kernel on the lender's stream, with a copy of each argument.
    ///
    /// # Safety
    ///
    /// The arguments have the kernel's number, order and types. It touches only the memory of the
    /// loans among them, and writes only what was lent to be written.
    pub unsafe fn launch(
        &self,
        lender: &Lender<'_>,
        shape: Launch,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        let place = |value| match value {
            Value::Plain(bytes) => bytes.as_ptr() as *mut c_void,
            Value::Lent(address, _) => std::ptr::from_ref(address) as *mut c_void,
        };
        let mut places: Vec<_> =
            values_for(lender, &self.context, arguments)?.into_iter().map(place).collect();
        shape.threads()?;
        let Launch { grid: [gx, gy, gz], block: [bx, by, bz], shared_bytes: bytes, .. } = shape;
        let (kernel, on, at) = (self.handle as _, lender.stream(), places.as_mut_ptr());
        let device = RocmDevice::of(&self.context)?;
        // SAFETY: the caller's promise, and the runtime only reads the arguments.
        let launched = device.call(|api| unsafe {
            api.hipModuleLaunchKernel(kernel, gx, gy, gz, bx, by, bz, bytes, on, at, null_mut())
        });
        match launched {
            // The status of a fault is also given at once, with nothing run. It is not kept here,
            // since whatever read it would take it for a fault.
            Err(it) if VENDOR.returned(&it, hipErrorLaunchFailure) && !device.has_faulted() => {
                Err(Error::invalid_input(format!(
                    "HIP refused the launch, as it does a block above the kernel's launch bounds: \
                     the block is {bx} x {by} x {bz}"
                )))
            }
            launched => launched,
        }
    }
}

impl RocmDevice {
    pub(crate) fn unload_modules(&mut self) {
        for module in std::mem::take(self.modules.get_mut()) {
            // SAFETY: the device is closing, so no kernel is held or running.
            let unloaded = self.call(|api| unsafe { api.hipModuleUnload(module.handle as _) });
            log_failure("unload a module", unloaded);
        }
    }
}
