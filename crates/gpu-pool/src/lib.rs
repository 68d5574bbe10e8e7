//! A stream-ordered caching allocator for any accelerator.
//!
//! [`Pool`] has two parts. The *heap* is pure bookkeeping, with no `unsafe` and no driver. Each
//! stream has a lane of it with a lock of its own, which is all that a warm allocation takes. A
//! free only tries that lock, and leaves a note if it is held. The *supply* owns the driver's pages
//! and segments, and its lock serialises misses. A miss claims what it needs with every lane
//! locked, calls the driver with none, and then commits. So the warm path never waits for a driver,
//! and one miss never mistakes another's claim for exhaustion.
//!
//! The supply is locked before the heap or a timeline. The pool waits for the device with no lock
//! held, though a driver's own call to free memory may wait under the supply's.

mod backing;
mod heap;
mod layout;
mod pool;
#[cfg(test)]
mod races;
mod segments;
mod supply;
#[cfg_attr(test, path = "races/sync.rs")]
mod sync;
mod waiting;

pub use pool::Pool;
