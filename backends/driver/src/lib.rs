//! What the backends that load a vendor's library share.
//!
//! Programs do not depend on this crate. A new backend may, to load its library at run time and to
//! give a reason, not a crash, where that library is missing or short of a symbol.

mod errors;
mod lender;
mod library;
mod retirement;
mod vendor;

pub use errors::{explained, log_failure, memory_refused, pinned, unavailable};
pub use lender::{Lender, device_of};
pub use library::Library;
pub use retirement::Retirement;
pub use vendor::{Vendor, Version};

/// The value that `call` writes through its out-parameter.
#[inline]
pub fn output<T: Default, E>(call: impl FnOnce(*mut T) -> Result<(), E>) -> Result<T, E> {
    let mut value = T::default();
    call(&raw mut value).map(|()| value)
}
