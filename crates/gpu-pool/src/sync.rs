//! The pool's lock.

pub(crate) use parking_lot::Mutex;
