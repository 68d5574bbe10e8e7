//! The pool's two kinds of lock.

use std::time::Duration;

pub(crate) use parking_lot::{Mutex, MutexGuard};
use spin::mutex::SpinMutex;
pub(crate) use spin::mutex::SpinMutexGuard as BriefGuard;

/// Pauses before each new try: about a microsecond, which lets a busy holder keep its cache lines.
const PAUSES: u32 = 48;
/// Tries before the holder is taken to be descheduled or in a long search.
const TRIES_AWAKE: u32 = 32;
const NAP: Duration = Duration::from_micros(50);

/// A lock that is never held across a driver call.
///
/// Nobody is woken when it is released, so that takes a plain store. A lock that wakes its waiters
/// needs a second atomic operation, and those are most of the warm path's time on many CPUs.
pub(crate) struct BriefLock<T>(SpinMutex<T>);

impl<T> BriefLock<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(SpinMutex::new(value))
    }

    #[inline]
    pub(crate) fn try_lock(&self) -> Option<BriefGuard<'_, T>> {
        self.0.try_lock()
    }

    #[inline]
    pub(crate) fn lock(&self) -> BriefGuard<'_, T> {
        self.try_lock().unwrap_or_else(|| self.lock_contended(|| std::thread::sleep(NAP)))
    }

    /// Never sleeps. For a lock that is held for a few instructions.
    pub(crate) fn spin(&self) -> BriefGuard<'_, T> {
        self.try_lock().unwrap_or_else(|| self.lock_contended(std::thread::yield_now))
    }

    #[cold]
    fn lock_contended(&self, give_way: fn()) -> BriefGuard<'_, T> {
        loop {
            for _ in 0..TRIES_AWAKE {
                (0..PAUSES).for_each(|_| std::hint::spin_loop());
                if let Some(guard) = self.try_lock() {
                    return guard;
                }
            }
            give_way();
        }
    }
}
