//! Finding the libraries of CANN's operators and tensors.

use gpu_core::Result;
use gpu_headroom_driver::{Library, unavailable};

/// From CANN 8.5 on, the operators are spread over these.
const SPLIT: [&str; 5] = [
    "libopapi_math.so",
    "libopapi_nn.so",
    "libopapi_cv.so",
    "libopapi_transformer.so",
    "libopapi_legacy.so",
];

/// What held them all before. It must not be in one process with the others.
const WHOLE: &str = "libopapi.so";

fn open(what: &'static str, names: &[&str]) -> Result<Library> {
    // SAFETY: CANN's libraries may be loaded at any time, from any thread.
    unsafe { Library::open(what, names) }
}

/// The library with the functions for tensors and plans.
pub(crate) fn base() -> Result<Library> {
    open("CANN's tensor library", &["libnnopbase.so"])
}

/// The library that has the operator called `name`.
pub(crate) fn with_operator(name: &str) -> Result<Library> {
    const WHAT: &str = "CANN's operator library";
    if Library::is_loaded(WHOLE) {
        return open(WHAT, &[WHOLE]);
    }
    let mut installed = SPLIT.iter().filter_map(|file| open(WHAT, &[file]).ok()).peekable();
    if installed.peek().is_none() {
        return open(WHAT, &[SPLIT[0], WHOLE]);
    }
    // SAFETY: the address is not used.
    let found = installed.find(|library| unsafe { library.function::<*const ()>(name) }.is_ok());
    found.ok_or_else(|| unavailable(format!("none of CANN's operator libraries has {name}")))
}
