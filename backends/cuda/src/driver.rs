//! Loading the driver library, once, or saying why it cannot be used.

use std::error::Error as _;
use std::ffi::c_int;
use std::sync::OnceLock;

use gpu_core::device::DriverKind;
use gpu_core::{DriverCode, Error, ErrorKind, Result};
use libloading::Library;

use crate::NAME;
use crate::api::{Api, CUDA_ERROR_STUB_LIBRARY, CUresult};

/// In cudarc's order, so that both load the same file.
const LIBRARY_NAMES: &[&str] =
    if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so", "libcuda.so.1"] };

/// CUDA 11.4, the first with `cuGraphInstantiateWithFlags`, and the oldest that cudarc knows.
const OLDEST_VERSION: c_int = 11040;

/// What cudarc calls to hold a context, beyond [`Api`]. It would panic without them.
const NEEDED_BY_CUDARC: [&str; 2] = ["cuDevicePrimaryCtxRetain", "cuDevicePrimaryCtxRelease_v2"];

/// Only the test library in the driver's place exports this.
const STAND_IN_MARK: &str = "headroom_stand_in_control";

pub(crate) struct Driver {
    pub(crate) api: Api,
    pub(crate) kind: DriverKind,
    _library: Library,
}

impl Driver {
    pub(crate) fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        DRIVER.get_or_init(Self::load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        let library = open_first(LIBRARY_NAMES)
            .map_err(|why| unavailable(format!("the NVIDIA driver cannot be loaded: {why}")))?;
        // An old driver lacks symbols too, but its age is the better reason.
        check_version(&library)?;
        // SAFETY: the library goes by the driver's name, and is kept in a static.
        let api = unsafe { Api::look_up(&library) }.map_err(lacks)?;
        // SAFETY: the symbol is not used.
        let exports = |name: &str| unsafe { library.get::<*const ()>(name) }.is_ok();
        if let Some(missing) = NEEDED_BY_CUDARC.into_iter().find(|name| !exports(name)) {
            return Err(lacks(missing));
        }
        let kind = if exports(STAND_IN_MARK) { DriverKind::StandIn } else { DriverKind::Hardware };
        Ok(Self { api, kind, _library: library })
    }
}

/// The first of these NVIDIA libraries that loads, or what the loader said about each.
pub(crate) fn open_first(names: &[&str]) -> Result<Library, String> {
    let mut reasons = Vec::new();
    for &name in names {
        // SAFETY: NVIDIA's libraries may be loaded at any time, from any thread.
        match unsafe { Library::new(name) } {
            Ok(library) => return Ok(library),
            Err(error) => reasons.push(error.source().unwrap_or(&error).to_string()),
        }
    }
    Err(reasons.join("; "))
}

fn check_version(library: &Library) -> Result<()> {
    const FUNCTION: &str = "cuDriverGetVersion";
    type GetVersion = unsafe extern "system" fn(*mut c_int) -> CUresult;
    let mut version = 0;
    // SAFETY: the type is the header's, and the call needs no initialisation.
    let status =
        unsafe { library.get::<GetVersion>(FUNCTION).map_err(|_| lacks(FUNCTION))?(&mut version) };
    let dotted = |version: c_int| format!("{}.{}", version / 1000, version % 1000 / 10);
    match status {
        0 if version >= OLDEST_VERSION => Ok(()),
        0 => Err(unavailable(format!(
            "the NVIDIA driver is too old: it supports CUDA {}, and {} is needed",
            dotted(version),
            dotted(OLDEST_VERSION)
        ))),
        CUDA_ERROR_STUB_LIBRARY => Err(stub()),
        _ => Err(unavailable(format!("{FUNCTION} failed with CUDA error {status}"))),
    }
}

pub(crate) fn unavailable(reason: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unavailable, reason)
}

pub(crate) fn stub() -> Error {
    unavailable(
        "libcuda is the toolkit's stub for linking, not a driver; take its `stubs` folder off \
         the library path",
    )
    .with_code(DriverCode::new(NAME, CUDA_ERROR_STUB_LIBRARY.into()))
}

fn lacks(symbol: &str) -> Error {
    unavailable(format!("the NVIDIA driver library lacks the symbol {symbol}"))
}
