//! Loading the driver library, once, or saying why it cannot be used.

use std::ffi::c_int;
use std::sync::OnceLock;

use gpu_core::device::DriverKind;
use gpu_core::{Error, ErrorKind, Result};
use gpu_headroom_driver::{Library, Version, explained};

use crate::api::{Api, CUDA_ERROR_STUB_LIBRARY, CUresult};
use crate::{VENDOR, status};

/// In cudarc's order, so that both load the same file.
const LIBRARY_NAMES: &[&str] = &["libcuda.so", "libcuda.so.1"];

/// The first with `cuGraphInstantiateWithFlags`, and the oldest that cudarc knows.
const OLDEST: Version = Version(11, 4);

/// What cudarc calls to hold a context, beyond [`Api`]. It would panic without them.
const NEEDED_BY_CUDARC: [&str; 2] = ["cuDevicePrimaryCtxRetain", "cuDevicePrimaryCtxRelease_v2"];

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
        let library = unsafe { Library::open(VENDOR.library(), LIBRARY_NAMES) }?;
        // An old driver lacks symbols too, but its age is the better reason.
        VENDOR.require_version(version_of(&library)?, OLDEST)?;
        require_symbols(&library, &NEEDED_BY_CUDARC)?;
        // SAFETY: the library goes by the driver's name, and the types are the header's.
        Ok(Self { api: unsafe { Api::look_up(&library) }?, kind: library.kind() })
    }
}

/// Loads the driver's library, or says why it will not do. Unlike a probe this does not start the
/// driver, so the process may still fork, or set `CUDA_VISIBLE_DEVICES`.
pub fn load_driver() -> Result<()> {
    Driver::get().map(drop)
}

pub(crate) fn require_symbols(library: &Library, names: &[&str]) -> Result<()> {
    // SAFETY: the address is not used.
    names.iter().try_for_each(|name| unsafe { library.function::<*const ()>(name) }.map(drop))
}

fn version_of(library: &Library) -> Result<Version> {
    const FUNCTION: &str = "cuDriverGetVersion";
    type GetVersion = unsafe extern "system" fn(*mut c_int) -> CUresult;
    let mut number = 0;
    // SAFETY: the type is the header's, and the call needs no initialisation.
    match unsafe { library.function::<GetVersion>(FUNCTION)?(&mut number) } {
        0 => Ok(Version(number / 1000, number % 1000 / 10)),
        CUDA_ERROR_STUB_LIBRARY => Err(explained(
            &status::failure(None, FUNCTION, CUDA_ERROR_STUB_LIBRARY),
            ErrorKind::Unavailable,
            "libcuda is the toolkit's stub for linking, so take its `stubs` folder off the library path",
        )),
        code => Err(VENDOR.unusable(status::failure(None, FUNCTION, code))),
    }
}
