//! The one error type, and what it can tell about its cause.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;

use crate::display_size;

/// A result whose error defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The conditions that a caller can act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Device memory, or the pool's budget, ran out.
    OutOfMemory,
    /// Host memory ran out, pinned memory included.
    HostOutOfMemory,
    /// A size or index passed a fixed limit.
    TooLarge,
    /// The device is gone or its context is poisoned. No queued work will run any more.
    DeviceLost,
    /// This device, driver or build cannot do it.
    Unsupported,
    /// The backend has no driver or no device on this machine.
    Unavailable,
    /// The caller's arguments are wrong.
    InvalidInput,
    /// Anything else.
    Other,
}

/// A status code as a vendor's library returned it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct DriverCode {
    /// The name of the backend whose numbering this is.
    pub backend: &'static str,
    /// The status, as a plain integer so that a newer driver's codes survive.
    pub code: i64,
}

impl DriverCode {
    /// The status `code` in the numbering of `backend`.
    pub const fn new(backend: &'static str, code: i64) -> Self {
        Self { backend, code }
    }
}

/// Where the memory was when a request could not be met. All figures are bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shortfall {
    /// What was asked for.
    pub requested: u64,
    /// The most that the pool may hold.
    pub budget: u64,
    /// Held by buffers.
    pub live: u64,
    /// Free in the pool, but sharing a page or segment with live memory, or kept for a graph.
    pub cached: u64,
    /// Freed, but still in use by unfinished work on another stream.
    pub pending: u64,
    /// Taken from the device by other processes and libraries.
    pub held_by_others: u64,
}

impl Shortfall {
    /// Whether the request would fail even in an empty pool.
    pub fn never_fits(&self) -> bool {
        self.requested > self.budget
    }
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "out of device memory: asked for {} of a budget of {}, with {} live, {} cached, \
             {} pending and {} held by others",
            display_size(self.requested),
            display_size(self.budget),
            display_size(self.live),
            display_size(self.cached),
            display_size(self.pending),
            display_size(self.held_by_others),
        )
    }
}

/// A failure of a device, a pool or a call into them. Cheap to clone, and one word wide.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    code: Option<DriverCode>,
    shortfall: Option<Shortfall>,
    source: Option<Arc<dyn StdError + Send + Sync>>,
}

impl Error {
    /// An error of `kind` that displays as `message`.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Arc::new(Details { kind, message, code: None, shortfall: None, source: None }))
    }

    /// An [`ErrorKind::InvalidInput`] error.
    pub fn invalid_input(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// Attaches the driver's own status.
    #[must_use]
    pub fn with_code(mut self, code: DriverCode) -> Self {
        Arc::make_mut(&mut self.0).code = Some(code);
        self
    }

    /// Attaches the error that caused this one.
    #[must_use]
    pub fn with_source(mut self, source: impl StdError + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).source = Some(Arc::new(source));
        self
    }

    /// What went wrong, as far as a caller can act on it.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The driver's own status, if a driver reported the failure.
    pub fn code(&self) -> Option<DriverCode> {
        self.0.code
    }

    /// Where the memory was, if a pool reported the failure.
    pub fn shortfall(&self) -> Option<&Shortfall> {
        self.0.shortfall.as_ref()
    }
}

impl From<Shortfall> for Error {
    fn from(shortfall: Shortfall) -> Self {
        let mut error = Self::new(ErrorKind::OutOfMemory, shortfall.to_string());
        Arc::make_mut(&mut error.0).shortfall = Some(shortfall);
        error
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

// Returning an error from `main` prints this form, so it reads as a sentence too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)?;
        self.0.source.iter().try_for_each(|source| write!(f, ": {source}"))
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

/// Logs the failure of a clean-up step, which has no caller to return it to.
pub(crate) fn log_failure(what: &str, result: Result<()>) {
    if let Err(error) = result {
        tracing::debug!(%error, "could not {what}");
    }
}
