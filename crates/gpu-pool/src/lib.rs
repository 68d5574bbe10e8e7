//! A stream-ordered caching allocator for any accelerator.
//!
//! [`Pool`] keeps two things behind two locks. The *heap* is pure bookkeeping, with no `unsafe`
//! and no driver; a warm allocation or free takes its lock once, briefly. The *supply* owns the
//! driver's pages, segments and events; its lock serialises misses. A miss claims what it needs
//! under the heap's lock, calls the driver without it, and then commits, so the warm path never
//! waits for a driver and one miss never mistakes another's claim for exhaustion. The supply is
//! always locked first, and neither lock is held while waiting for the device.

mod backing;
mod heap;
mod layout;
mod pool;
#[cfg(test)]
mod races;
mod supply;
#[cfg_attr(test, path = "races/sync.rs")]
mod sync;
mod timeline;
mod waiting;

pub use pool::Pool;
