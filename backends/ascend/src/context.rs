//! A device's default context, and the calling thread's current one.

use ascend_sys::{ACL_SUCCESS, Acl, aclrtContext};
use gpu_core::Result;
use gpu_headroom_driver::{log_failure, output};

use crate::runtime::acl;

/// One reference to a device's default context, which torch_npu and other libraries share.
pub(crate) struct DefaultContext {
    acl: &'static Acl,
    ordinal: i32,
    handle: u64,
}

impl DefaultContext {
    pub(crate) fn retain(acl: &'static Acl, index: usize) -> Result<Self> {
        let (_restore, ordinal) = (Restore(acl, current(acl)), index as i32);
        // SAFETY: the runtime checks the ordinal.
        unsafe { acl!(acl.aclrtSetDevice(ordinal)) }?;
        let mut context = Self { acl, ordinal, handle: 0 };
        // SAFETY: the out-parameter is a local.
        context.handle = output(|at| unsafe { acl!(acl.aclrtGetCurrentContext(at)) })? as u64;
        Ok(context)
    }

    /// Calls the runtime with this context current.
    #[inline]
    pub(crate) fn call<T>(&self, call: impl FnOnce(&Acl) -> Result<T>) -> Result<T> {
        let (acl, ours) = (self.acl, self.handle as aclrtContext);
        let earlier = current(acl);
        if earlier == Some(ours) {
            return call(acl);
        }
        // SAFETY: the context is retained.
        unsafe { acl!(acl.aclrtSetCurrentContext(ours)) }?;
        let _restore = Restore(acl, earlier);
        call(acl)
    }
}

impl Drop for DefaultContext {
    fn drop(&mut self) {
        let acl = self.acl;
        let _restore = Restore(acl, current(acl).filter(|&it| it as u64 != self.handle));
        // SAFETY: this gives back the reference that `retain` took, and nothing of ours is left.
        log_failure("release a device", unsafe { acl!(acl.aclrtResetDevice(self.ordinal)) });
    }
}

#[inline]
fn current(acl: &Acl) -> Option<aclrtContext> {
    let mut context = std::ptr::null_mut();
    // SAFETY: the out-parameter is a local. Having none is no failure that the runtime reports.
    let status = unsafe { acl.aclrtGetCurrentContext.as_ref().ok()?(&mut context) };
    (status == ACL_SUCCESS).then_some(context)
}

/// Puts the thread's context back on drop: other libraries rely on it, and a buffer may drop in the
/// middle of their work. A thread that had none keeps ours, since the runtime cannot unbind one.
struct Restore(&'static Acl, Option<aclrtContext>);

impl Drop for Restore {
    fn drop(&mut self) {
        if let Self(acl, Some(earlier)) = *self {
            // SAFETY: the handle was this thread's context.
            let restored = unsafe { acl!(acl.aclrtSetCurrentContext(earlier)) };
            log_failure("restore the thread's Ascend context", restored);
        }
    }
}
