//! Loading the HIP runtime, once, or saying why it cannot be used.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::NonNull;
use std::sync::OnceLock;

use gpu_core::device::DriverKind;
use gpu_core::{Error, Result};
use gpu_headroom_driver::{Library, Version, unavailable};

use crate::VENDOR;
use crate::api::Api;
use crate::types::{hipError_t, hipSuccess};

/// ROCm's packages do not put their folder on the loader's path. The last name is there only so
/// that the reason can be its age.
const LIBRARY_NAMES: &[&str] = &[
    "libamdhip64.so.7",
    "libamdhip64.so.6",
    "libamdhip64.so",
    "/opt/rocm/lib/libamdhip64.so",
    "libamdhip64.so.5",
];

/// HIP 6 changed the layout of a device's properties, and the meaning of several constants.
const OLDEST: Version = Version(6, 0);

/// The addresses of HIP's symbols, in a program that is linked to it.
pub struct Linked(pub fn(&str) -> Option<*const c_void>);

inventory::collect!(Linked);

type Describe = unsafe extern "system" fn(hipError_t) -> *const c_char;

pub(crate) struct Runtime {
    pub(crate) api: Api,
    pub(crate) kind: DriverKind,
    pub(crate) version: Version,
    error_words: [Describe; 2],
}

impl Runtime {
    pub(crate) fn get() -> Result<&'static Self> {
        static RUNTIME: OnceLock<Result<Runtime>> = OnceLock::new();
        RUNTIME.get_or_init(Self::load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        let library = match inventory::iter::<Linked>().next() {
            Some(linked) => Library::linked(VENDOR.library(), linked.0),
            None => {
                // Two runtimes in one process share neither memory nor streams.
                let mut names = LIBRARY_NAMES.to_vec();
                names.sort_by_cached_key(|name| !Library::is_loaded(name));
                // SAFETY: the runtime may be loaded at any time, from any thread.
                unsafe { Library::open(VENDOR.library(), &names) }?
            }
        };
        // An old runtime lacks symbols too, but its age is the better reason.
        let version = version_of(&library)?;
        VENDOR.require_version(version, OLDEST)?;
        // SAFETY: the types are the header's.
        unsafe {
            let error_words =
                [library.function("hipGetErrorName")?, library.function("hipGetErrorString")?];
            Ok(Self { api: Api::look_up(&library)?, kind: library.kind(), version, error_words })
        }
    }

    /// The runtime's name and description of a status.
    pub(crate) fn words(&self, status: hipError_t) -> [String; 2] {
        self.error_words.map(|describe| {
            // SAFETY: both calls take any status, and return a static C string or null.
            let text = unsafe {
                NonNull::new(describe(status).cast_mut()).map(|at| CStr::from_ptr(at.as_ptr()))
            };
            text.unwrap_or_default().to_string_lossy().into_owned()
        })
    }
}

fn version_of(library: &Library) -> Result<Version> {
    const FUNCTION: &str = "hipRuntimeGetVersion";
    type GetVersion = unsafe extern "system" fn(*mut c_int) -> hipError_t;
    let mut number = 0;
    // SAFETY: the type is the header's, and the call needs no device.
    let status = unsafe { library.function::<GetVersion>(FUNCTION)?(&mut number) };
    if status != hipSuccess {
        return Err(unavailable(format!("{FUNCTION} failed with HIP error {status}")));
    }
    Ok(Version(number / 10_000_000, number / 100_000 % 100))
}
