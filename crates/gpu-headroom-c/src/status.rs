//! Errors as C gets them.

use std::cell::RefCell;
use std::ffi::{CString, c_char};

use gpu_headroom::{Error, ErrorKind, Result};

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// `headroom_status`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Status {
    Ok = 0,
    OutOfMemory = 1,
    DeviceLost = 2,
    InvalidInput = 3,
    Failed = 4,
}

impl Status {
    #[inline]
    pub(crate) fn of(work: impl FnOnce() -> Result<()>) -> Self {
        work().map_or_else(Self::remember, |()| Self::Ok)
    }

    #[cold]
    fn remember(error: Error) -> Self {
        let message = CString::new(error.to_string()).unwrap_or_default();
        // A thread may call while its locals are being destroyed.
        _ = LAST_ERROR.try_with(|last| last.replace(message));
        match error.kind() {
            ErrorKind::OutOfMemory | ErrorKind::HostOutOfMemory | ErrorKind::TooLarge => {
                Self::OutOfMemory
            }
            ErrorKind::DeviceLost => Self::DeviceLost,
            ErrorKind::InvalidInput => Self::InvalidInput,
            _ => Self::Failed,
        }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn headroom_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
