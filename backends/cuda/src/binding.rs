//! The driver's state for the calling thread.
//!
//! Other libraries rely on that state too, so a call into this backend, or a buffer that drops,
//! leaves it as it was.

use cudarc::driver::sys::CUcontext;
use gpu_core::Result;
use gpu_headroom_driver::{log_failure, output};

use crate::api::{Api, CU_STREAM_CAPTURE_MODE_RELAXED, CUstreamCaptureMode};

/// Puts the thread's current context back on drop.
pub(crate) struct Binding {
    api: &'static Api,
    /// `None` if the context was not changed.
    earlier: Option<CUcontext>,
}

impl Binding {
    /// Makes `context` current.
    ///
    /// # Safety
    ///
    /// The context is alive.
    #[inline]
    pub(crate) unsafe fn enter(api: &'static Api, context: CUcontext) -> Result<Self> {
        let earlier = Some(current(api)?).filter(|&earlier| earlier != context);
        if earlier.is_some() {
            // SAFETY: the caller's promise.
            unsafe { api.cuCtxSetCurrent(context) }?;
        }
        Ok(Self { api, earlier })
    }

    /// Changes nothing, ahead of a call into cudarc that will.
    pub(crate) fn preserve(api: &'static Api) -> Result<Self> {
        Ok(Self { api, earlier: Some(current(api)?) })
    }
}

#[inline]
fn current(api: &Api) -> Result<CUcontext> {
    // SAFETY: the out-parameter is a local.
    output(|context| unsafe { api.cuCtxGetCurrent(context) })
}

impl Drop for Binding {
    #[inline]
    fn drop(&mut self) {
        if let Some(earlier) = self.earlier {
            // SAFETY: the handle was this thread's context, or null, which unbinds.
            log_failure("restore the thread's context", unsafe {
                self.api.cuCtxSetCurrent(earlier)
            });
        }
    }
}

/// Exempts the thread from other libraries' captures until it drops.
///
/// By default, while any thread captures a graph, allocating or querying an event on any other
/// fails and spoils that capture. The pool's calls are no part of such a graph.
pub(crate) struct Relaxed {
    api: &'static Api,
    earlier: CUstreamCaptureMode,
}

impl Relaxed {
    #[inline]
    pub(crate) fn enter(api: &'static Api) -> Result<Self> {
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the argument is a local that holds a mode.
        unsafe { api.cuThreadExchangeStreamCaptureMode(&mut mode) }?;
        Ok(Self { api, earlier: mode })
    }
}

impl Drop for Relaxed {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the field holds the mode that the driver gave.
        let restored = unsafe { self.api.cuThreadExchangeStreamCaptureMode(&mut self.earlier) };
        log_failure("restore the thread's capture mode", restored);
    }
}
