//! Running CANN's `aclnn` operators on our streams, with their workspace from the pool.
//!
//! The headers that the bindings come from do not declare this API, so its types are from Huawei's
//! documentation.

use std::ffi::c_void;
use std::ptr::null_mut;

use gpu_core::{Result, Stream};
use gpu_headroom_driver::{Lender, LoanMut, log_failure};

use crate::status::check;
use crate::{AscendDevice, libraries};

/// Runs `work`, which queues operators or other ACL calls on `stream`.
///
/// The device's context is current meanwhile, and the stream may be capturing.
pub fn lend<R>(stream: &Stream, work: impl FnOnce(&Lender<'_>) -> Result<R>) -> Result<R> {
    AscendDevice::of(stream.context())?.call(|_| work(&Lender::new(stream)))
}

/// An `aclOpExecutor *`: the plan for one run of an operator.
pub type RawPlan = *mut c_void;

/// Starting a plan destroys it. Only one that is marked as repeatable can go in another way.
const DISCARD: [&str; 2] = ["aclSetAclOpExecutorRepeatable", "aclDestroyAclOpExecutor"];

type Start = unsafe extern "C" fn(*mut c_void, u64, RawPlan, *mut c_void) -> i32;
type OnPlan = unsafe extern "C" fn(RawPlan) -> i32;

/// An operator such as `aclnnTopk`. `P` is the type of its `GetWorkspaceSize` function.
#[derive(Clone, Debug)]
pub struct Operator<P> {
    plan: (P, String),
    start: (Start, String),
    discard: Option<[OnPlan; 2]>,
}

impl<P: Copy> Operator<P> {
    /// Finds the operator called `name`. One that is not installed is
    /// [`Unavailable`](gpu_core::ErrorKind::Unavailable).
    ///
    /// # Safety
    ///
    /// `P` is the type of a pointer to the function that is `name` followed by `GetWorkspaceSize`.
    pub unsafe fn load(name: &str) -> Result<Self> {
        let (library, base) = (libraries::with_operator(name)?, libraries::base()?);
        let planner = format!("{name}GetWorkspaceSize");
        // SAFETY: the caller's promise, and the others have the same types for every operator.
        unsafe {
            let [mark, destroy] = DISCARD.map(|name| base.function(name).ok());
            Ok(Self {
                start: (library.function(name)?, name.to_owned()),
                plan: (library.function(&planner)?, planner),
                discard: mark.zip(destroy).map(Into::into),
            })
        }
    }

    /// Queues the operator on the lender's stream.
    ///
    /// `plan` gets the `GetWorkspaceSize` function and its last two arguments, calls it, and returns
    /// its status. The workspace comes from the pool, so lack of room for it can be retried.
    ///
    /// # Safety
    ///
    /// `plan` does just that. Its tensors are from `lender` and outlive this call, and the operator
    /// writes only those that were lent to be written.
    #[track_caller]
    pub unsafe fn run(
        &self,
        lender: &Lender<'_>,
        plan: impl FnOnce(P, *mut u64, *mut RawPlan) -> i32,
    ) -> Result<()> {
        AscendDevice::of(lender.context())?;
        let (mut bytes, mut planned) = (0, null_mut());
        check(&self.plan.1, plan(self.plan.0, &mut bytes, &mut planned))?;
        // SAFETY: the plan is new, and was not started.
        let unstarted = scopeguard::guard(planned, |planned| unsafe {
            let mut steps = self.discard.iter().flatten().zip(DISCARD);
            let discarded = steps.try_for_each(|(step, name)| check(name, step(planned)));
            log_failure("discard an operator's plan", discarded);
        });
        // When this drops, the pool reuses it only behind the operator.
        let mut workspace = if bytes > 0 { Some(lender.scratch(bytes as usize)?) } else { None };
        let mut loan = workspace.as_mut().map(|it| lender.write(it)).transpose()?;
        let address = loan.as_mut().map_or(null_mut(), LoanMut::as_mut_ptr);
        let planned = scopeguard::ScopeGuard::into_inner(unstarted);
        // SAFETY: the caller's promise, and the workspace is as large as the plan asked.
        check(&self.start.1, unsafe {
            self.start.0(address.cast(), bytes, planned, lender.stream())
        })
    }
}
