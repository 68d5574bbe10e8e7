//! Noticing that a value was inherited through `fork`.
//!
//! A child has neither the driver's state nor the threads that may have held our locks. So there
//! calls fail, and drops leak.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::{Error, Result};

/// How many forks lie between the first process and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// The process that made a value. Unlike a process id, it is checked without a system call.
#[derive(Clone, Copy)]
pub(crate) struct Origin(u32);

impl Origin {
    pub(crate) const NOWHERE: Self = Self(u32::MAX);

    pub(crate) fn here() -> Self {
        #[cfg(unix)]
        {
            extern "C" fn in_child() {
                GENERATION.fetch_add(1, Relaxed);
            }
            static WATCH: std::sync::Once = std::sync::Once::new();
            // SAFETY: the handler only changes an atomic, which a forked child may do.
            WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        }
        Self(GENERATION.load(Relaxed))
    }

    #[inline]
    pub(crate) fn is_elsewhere(self) -> bool {
        self.0 != GENERATION.load(Relaxed)
    }

    #[inline]
    pub(crate) fn expect_here(self) -> Result<()> {
        if self.is_elsewhere() { Err(inherited()) } else { Ok(()) }
    }
}

#[cold]
fn inherited() -> Error {
    Error::invalid_input(
        "the device was opened before this process was forked, and only the parent can use it; \
         open it after forking, or spawn the process instead",
    )
}
