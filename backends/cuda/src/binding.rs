//! The calling thread's current context.

use cudarc::driver::sys::CUcontext;

use crate::api::{Api, output};
use crate::status::Status;

/// Puts the thread's context back on drop. Other libraries read their current device from it, so a
/// call into this backend, or a buffer that drops, must not change it under them.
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
    pub(crate) unsafe fn enter(api: &'static Api, context: CUcontext) -> Result<Self, Status> {
        let earlier = Some(current(api)?).filter(|&earlier| earlier != context);
        if earlier.is_some() {
            // SAFETY: the caller's promise.
            unsafe { api.cuCtxSetCurrent(context) }?;
        }
        Ok(Self { api, earlier })
    }

    /// Changes nothing, ahead of a call into cudarc that will.
    pub(crate) fn preserve(api: &'static Api) -> Result<Self, Status> {
        Ok(Self { api, earlier: Some(current(api)?) })
    }
}

#[inline]
fn current(api: &Api) -> Result<CUcontext, Status> {
    // SAFETY: the out-parameter is a local.
    output(|context| unsafe { api.cuCtxGetCurrent(context) })
}

impl Drop for Binding {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the handle was this thread's context, or null, which unbinds.
        let restored = self.earlier.map(|earlier| unsafe { self.api.cuCtxSetCurrent(earlier) });
        if let Some(Err(status)) = restored {
            tracing::debug!(%status, "could not restore the thread's CUDA context");
        }
    }
}
