//! What the backends that load a vendor's library share.
//!
//! Programs do not depend on this crate. A new backend may, to load its library at run time and to
//! give a reason, not a crash, where that library is missing or short of a symbol.

mod backend;
mod captures;
mod errors;
mod launch;
mod lender;
mod library;
mod paging;
mod retirement;
mod statuses;
mod vendor;

pub use backend::VendorBackend;
pub use captures::OwnCaptures;
pub use errors::{explained, log_failure, memory_refused, pinned, unavailable};
pub use launch::{Argument, Launch, Value, values_for};
pub use lender::{Lender, Loan, LoanMut, device_of};
pub use library::Library;
pub use paging::can_page;
pub use retirement::Retirement;
pub use statuses::Statuses;
pub use vendor::{Vendor, Version};

/// The value that `call` writes through its out-parameter.
#[inline]
pub fn output<T: Default, E>(call: impl FnOnce(*mut T) -> Result<(), E>) -> Result<T, E> {
    let mut value = T::default();
    call(&raw mut value).map(|()| value)
}
