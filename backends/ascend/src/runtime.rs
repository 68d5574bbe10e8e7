//! Loading the Ascend runtime, once, or saying why it cannot be used.

use std::ffi::{CStr, c_char};
use std::ptr::NonNull;
use std::sync::OnceLock;

use ascend_sys::{ACL_SUCCESS, Acl};
use gpu_core::device::DriverKind;
use gpu_core::{Error, Result};
use gpu_headroom_driver::{Library, unavailable};

const WHAT: &str = crate::VENDOR.library();

/// The second is the name in older releases of CANN.
const LIBRARY_NAMES: &[&str] = &["libacl_rt.so", "libascendcl.so"];

/// Calls a function of an [`Acl`] and checks its status. One that the library lacks is an error.
macro_rules! acl {
    ($acl:ident.$function:ident($($argument:expr),*)) => {
        match &$acl.$function {
            Ok(function) => $crate::status::check(stringify!($function), function($($argument),*)),
            Err(_) => Err($crate::status::absent(stringify!($function))),
        }
    };
}
pub(crate) use acl;

/// The name of the first of these functions that an [`Acl`] lacks.
macro_rules! first_missing {
    ($acl:ident: $($function:ident)*) => {
        None$(.or($acl.$function.is_err().then_some(stringify!($function))))*
    };
}

pub(crate) struct Runtime {
    pub(crate) acl: Acl,
    pub(crate) kind: DriverKind,
    pub(crate) has_paging: bool,
    pub(crate) has_capture: bool,
}

impl Runtime {
    pub(crate) fn get() -> Result<&'static Self> {
        static RUNTIME: OnceLock<Result<Runtime>> = OnceLock::new();
        RUNTIME.get_or_init(Self::load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        // SAFETY: the runtime may be loaded at any time, from any thread, and loading it a second
        // time only finds the first.
        let (library, acl) = unsafe {
            let library = Library::open(WHAT, LIBRARY_NAMES)?;
            let acl = Acl::new(library.file().unwrap_or_default());
            (library, acl.map_err(|why| unavailable(format!("{WHAT} cannot be loaded: {why}")))?)
        };
        let essential = first_missing!(acl:
            aclInit aclrtGetDeviceCount aclrtSetDevice aclrtResetDevice aclrtGetCurrentContext
            aclrtSetCurrentContext aclrtGetMemInfo aclrtMallocAlign32 aclrtFree aclrtMallocHost
            aclrtFreeHost aclrtCreateStream aclrtSetStreamFailureMode aclrtStreamQuery
            aclrtSynchronizeStream aclrtDestroyStream aclrtStreamWaitEvent
            aclrtCreateEventExWithFlag aclrtRecordEvent aclrtQueryEventStatus
            aclrtSynchronizeEvent aclrtDestroyEvent aclrtMemcpyAsync aclrtMemsetAsync
        );
        if let Some(symbol) = essential {
            let version = version_of(&acl).map(|it| format!("ACL {it} ")).unwrap_or_default();
            return Err(unavailable(format!(
                "{WHAT} is too old: this {version}library lacks the symbol {symbol}"
            )));
        }
        let for_paging = first_missing!(acl:
            aclrtReserveMemAddress aclrtReleaseMemAddress aclrtMallocPhysical aclrtFreePhysical
            aclrtMapMem aclrtUnmapMem
        );
        let for_capture = first_missing!(acl:
            aclmdlRICaptureBegin aclmdlRICaptureGetInfo aclmdlRICaptureEnd aclmdlRIExecuteAsync
            aclmdlRIDestroy
        );
        let (has_paging, has_capture) = (for_paging.is_none(), for_capture.is_none());
        Ok(Self { acl, kind: library.kind(), has_paging, has_capture })
    }
}

fn version_of(acl: &Acl) -> Option<String> {
    let (mut major, mut minor, mut patch) = (0, 0, 0);
    // SAFETY: the out-parameters are locals, and the call needs no initialisation.
    let status = unsafe { acl.aclrtGetVersion.as_ref().ok()?(&mut major, &mut minor, &mut patch) };
    (status == ACL_SUCCESS).then(|| format!("{major}.{minor}.{patch}"))
}

/// A copy of what one of the runtime's functions that return text has to say, if anything.
///
/// # Safety
///
/// The function returns null, or a C string that lasts until this thread's next call.
pub(crate) unsafe fn text_from<E>(
    function: &Result<unsafe extern "C" fn() -> *const c_char, E>,
) -> Option<String> {
    // SAFETY: the caller's promise.
    let text =
        unsafe { CStr::from_ptr(NonNull::new(function.as_ref().ok()?().cast_mut())?.as_ptr()) };
    Some(text.to_string_lossy().trim().to_owned()).filter(|text| !text.is_empty())
}
