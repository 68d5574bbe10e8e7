//! Turns a C++ exception into an `Err`.

use std::error::Error as StdError;
use std::ffi::{CStr, c_char, c_void};
use std::fmt;

use gpu_classify::Classifier;
use gpu_core::classify::{Class, Failure, Verdict};
use gpu_core::{Error, ErrorKind};

type Body = unsafe extern "C-unwind" fn(*mut c_void);
type Report = unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char, bool);

unsafe extern "C-unwind" {
    fn gpu_guard_try(body: Body, state: *mut c_void, report: Report, sink: *mut c_void);
}

/// Calls `body`, and returns a C++ exception that is thrown under it as an error.
///
/// Destructors run on the way out, in C++ and in Rust. A Rust panic passes through.
///
/// ```no_run
/// # unsafe extern "C-unwind" fn sort_on_device(_: u64, _: usize) {}
/// # let (address, count) = (0, 0);
/// // Declared as: unsafe extern "C-unwind" { fn sort_on_device(address: u64, count: usize); }
/// gpu_guard::catch_cpp(|| unsafe { sort_on_device(address, count) })?;
/// # Ok::<(), gpu_core::Error>(())
/// ```
///
/// # Limits
///
/// - Every function between the throw and this call must be declared `extern "C-unwind"`. Through
///   `extern "C"` the behaviour is undefined: it aborts, or silently skips destructors.
/// - `panic = "abort"` aborts, and so does a `catch_unwind` between the throw and this call.
/// - Nothing can catch an exception that leaves a destructor, a `noexcept` function or another
///   thread. Run such code in an `Isolated` step.
/// - It is no panic, so a `Mutex` that `body` holds is unlocked without being poisoned.
pub fn catch_cpp<T>(body: impl FnOnce() -> T) -> Result<T, CppException> {
    let (mut body, mut returned) = (Some(body), None);
    let mut run: &mut dyn FnMut() = &mut || returned = body.take().map(|body| body());
    let mut chain = Vec::<Thrown>::new();
    // SAFETY: each callback gets the type that it casts to, and both outlive the call.
    unsafe { gpu_guard_try(call, (&raw mut run).cast(), record, (&raw mut chain).cast()) };
    returned.ok_or_else(|| CppException::new(chain))
}

unsafe extern "C-unwind" fn call(run: *mut c_void) {
    // SAFETY: `catch_cpp` passes this type.
    unsafe { (*run.cast::<&mut dyn FnMut()>())() }
}

unsafe extern "C" fn record(
    chain: *mut c_void,
    type_name: *const c_char,
    what: *const c_char,
    is_bad_alloc: bool,
) {
    // SAFETY: the shim passes strings that end in a zero and last for this call.
    let text = |text| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned();
    let thrown = Thrown { type_name: text(type_name), what: text(what), is_bad_alloc, inner: None };
    // SAFETY: `catch_cpp` passes this type.
    unsafe { &mut *chain.cast::<Vec<Thrown>>() }.push(thrown);
}

/// One exception of a nested chain.
#[derive(Clone, Debug, Default)]
struct Thrown {
    type_name: String,
    what: String,
    is_bad_alloc: bool,
    inner: Option<Box<Thrown>>,
}

impl fmt::Display for Thrown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "C++ exception {}", self.type_name)?;
        if !self.what.is_empty() && self.what != self.type_name {
            write!(f, ": {}", self.what)?;
        }
        // The text is what classifiers read, also once the error has been wrapped or logged.
        let names_its_base = self.type_name == "std::bad_alloc" || self.what.contains("bad_alloc");
        if self.is_bad_alloc && !names_its_base { write!(f, " (a std::bad_alloc)") } else { Ok(()) }
    }
}

impl StdError for Thrown {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.inner.as_deref().map(|inner| inner as _)
    }
}

/// A caught C++ exception. One that was nested in it is its source.
#[derive(Clone)]
pub struct CppException(Box<(Thrown, Verdict)>);

impl CppException {
    fn new(chain: Vec<Thrown>) -> Self {
        let nest = |inner, outer| Thrown { inner: Some(Box::new(inner)), ..outer };
        let thrown = chain.into_iter().rev().reduce(nest).unwrap_or_default();
        let verdict = Classifier::for_program().verdict(&Failure::default().with_error(&thrown));
        Self(Box::new((thrown, verdict)))
    }

    /// The thrown type, such as `thrust::system::system_error`.
    pub fn type_name(&self) -> &str {
        &self.0.0.type_name
    }

    /// Its `what()`, or the text of a thrown string. Empty for any other type.
    pub fn what(&self) -> &str {
        &self.0.0.what
    }

    /// What it means, by the rules of every backend in the program.
    pub fn verdict(&self) -> &Verdict {
        &self.0.1
    }
}

impl fmt::Display for CppException {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.0.fmt(f)
    }
}

impl fmt::Debug for CppException {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {self}", self.verdict().class)
    }
}

impl StdError for CppException {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.0.0.source()
    }
}

impl From<CppException> for Error {
    fn from(exception: CppException) -> Self {
        let kind = match exception.verdict().class {
            Class::DeviceOom => ErrorKind::OutOfMemory,
            Class::HostOom => ErrorKind::HostOutOfMemory,
            Class::TooLarge => ErrorKind::TooLarge,
            Class::DeviceLost => ErrorKind::DeviceLost,
            Class::Unsupported => ErrorKind::Unsupported,
            _ => ErrorKind::Other,
        };
        Self::new(kind, "a call into C++ threw").with_source(exception)
    }
}
