//! Starting a vendor's library, and saying why it has no device to offer.

use std::fmt;

use gpu_core::{DriverCode, Error, ErrorKind, Result};

use crate::{explained, unavailable};

/// A library's major and minor version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub i32, pub i32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// The names and the one status in which vendors' reasons differ.
#[derive(Debug)]
pub struct Vendor {
    backend: &'static str,
    library: &'static str,
    no_device: i64,
}

impl Vendor {
    /// `library` stands for it in messages, as in "the HIP runtime". `no_device` is its status for
    /// a machine with none.
    pub const fn new(backend: &'static str, library: &'static str, no_device: i64) -> Self {
        Self { backend, library, no_device }
    }

    /// What stands for the library in messages.
    pub const fn library(&self) -> &'static str {
        self.library
    }

    /// Whether `error` is this vendor's `status`.
    pub fn returned(&self, error: &Error, status: impl Into<i64>) -> bool {
        error.code() == Some(DriverCode::new(self.backend, status.into()))
    }

    /// What a failure means before any device is open.
    pub fn unusable(&self, error: Error) -> Error {
        let has_none = self.returned(&error, self.no_device);
        let trouble = if has_none { "sees no device" } else { "cannot be used" };
        explained(&error, ErrorKind::Unavailable, format_args!("{} {trouble}", self.library))
    }

    /// Refuses a library whose `version` is below `oldest`.
    pub fn require_version(&self, version: Version, oldest: Version) -> Result<()> {
        if version >= oldest {
            return Ok(());
        }
        let library = self.library;
        Err(unavailable(format!(
            "{library} is too old: its API is {version}, and {oldest} is needed"
        )))
    }

    /// The number of devices, at least one, from the call that counted them.
    pub fn count(&self, counted: Result<impl TryInto<usize>>) -> Result<usize> {
        match counted.map_err(|error| self.unusable(error))?.try_into() {
            Ok(count @ 1..) => Ok(count),
            _ => Err(unavailable(format!("{} sees no device", self.library))),
        }
    }

    /// Refuses an `index` that is not among `count` devices.
    pub fn require_device(&self, index: usize, count: usize) -> Result<()> {
        if index < count {
            return Ok(());
        }
        Err(Error::invalid_input(format!("{} has no device {index}; it has {count}", self.backend)))
    }
}
