//! Loading the driver library, once, or saying why it cannot be used.

use std::ffi::c_int;
use std::sync::OnceLock;

use gpu_core::device::DriverKind;
use gpu_core::{Error, ErrorKind, Result};
use gpu_headroom_driver::{Library, explained, unavailable};

use crate::api::{Api, CUDA_ERROR_NO_DEVICE, CUDA_ERROR_STUB_LIBRARY, CUresult};
use crate::status;

/// In cudarc's order, so that both load the same file.
const LIBRARY_NAMES: &[&str] = &["libcuda.so", "libcuda.so.1"];

/// CUDA 11.4, the first with `cuGraphInstantiateWithFlags`, and the oldest that cudarc knows.
const OLDEST_VERSION: c_int = 11040;

/// What cudarc calls to hold a context, beyond [`Api`]. It would panic without them.
const NEEDED_BY_CUDARC: [&str; 2] = ["cuDevicePrimaryCtxRetain", "cuDevicePrimaryCtxRelease_v2"];

pub(crate) const NO_DEVICE: &str = "the NVIDIA driver sees no device";

pub(crate) struct Driver {
    pub(crate) api: Api,
    pub(crate) kind: DriverKind,
}

impl Driver {
    pub(crate) fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        DRIVER.get_or_init(Self::load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        // SAFETY: the driver may be loaded at any time, from any thread.
        let library = unsafe { Library::open("the NVIDIA driver", LIBRARY_NAMES) }?;
        // An old driver lacks symbols too, but its age is the better reason.
        check_version(&library)?;
        require_symbols(&library, &NEEDED_BY_CUDARC)?;
        // SAFETY: the library goes by the driver's name, and the types are the header's.
        Ok(Self { api: unsafe { Api::look_up(&library) }?, kind: library.kind() })
    }
}

pub(crate) fn require_symbols(library: &Library, names: &[&str]) -> Result<()> {
    // SAFETY: the address is not used.
    names.iter().try_for_each(|name| unsafe { library.function::<*const ()>(name) }.map(drop))
}

fn check_version(library: &Library) -> Result<()> {
    const FUNCTION: &str = "cuDriverGetVersion";
    type GetVersion = unsafe extern "system" fn(*mut c_int) -> CUresult;
    let mut version = 0;
    let dotted = |version: c_int| format!("{}.{}", version / 1000, version % 1000 / 10);
    // SAFETY: the type is the header's, and the call needs no initialisation.
    match unsafe { library.function::<GetVersion>(FUNCTION)?(&mut version) } {
        0 if version >= OLDEST_VERSION => Ok(()),
        0 => Err(unavailable(format!(
            "the NVIDIA driver is too old: it supports CUDA {}, and {} is needed",
            dotted(version),
            dotted(OLDEST_VERSION)
        ))),
        code => Err(unusable(status::failure(None, FUNCTION, code))),
    }
}

/// What a failure means before any device is open.
pub(crate) fn unusable(error: Error) -> Error {
    let meaning = if status::is(&error, CUDA_ERROR_STUB_LIBRARY) {
        "libcuda is the toolkit's stub for linking, so take its `stubs` folder off the library path"
    } else if status::is(&error, CUDA_ERROR_NO_DEVICE) {
        NO_DEVICE
    } else {
        "the NVIDIA driver cannot be used"
    };
    explained(&error, ErrorKind::Unavailable, meaning)
}
