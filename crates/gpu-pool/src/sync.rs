//! The pool's two kinds of lock.

use std::time::Duration;

pub(crate) use parking_lot::Mutex;
use spin::mutex::{SpinMutex, SpinMutexGuard};

/// Pauses before each new try: about a microsecond, which lets a busy holder keep its cache lines.
const PAUSES: u32 = 48;
/// Tries before the holder is taken to be descheduled or in a long search.
const TRIES_AWAKE: u32 = 3;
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
    pub(crate) fn lock(&self) -> SpinMutexGuard<'_, T> {
        self.0.try_lock().unwrap_or_else(|| self.lock_contended())
    }

    #[cold]
    fn lock_contended(&self) -> SpinMutexGuard<'_, T> {
        loop {
            for _ in 0..TRIES_AWAKE {
                (0..PAUSES).for_each(|_| std::hint::spin_loop());
                if let Some(guard) = self.0.try_lock() {
                    return guard;
                }
            }
            std::thread::sleep(NAP);
        }
    }
}
