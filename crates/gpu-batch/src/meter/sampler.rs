//! A thread that watches for the highest reading while a call runs.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// Fresh memory is touched at a few GB/s, so a peak is missed by a megabyte or two.
const SHORTEST_INTERVAL: Duration = Duration::from_micros(500);
/// Long calls take more memory, and can be watched less closely.
const LONGEST_INTERVAL: Duration = Duration::from_millis(4);
const SAMPLES_BEFORE_SLOWING: u32 = 200;
/// The default stack would count against the very limits that are being measured.
const STACK_BYTES: usize = 256 << 10;

/// What a sampler updates.
pub(super) trait Watch: Send + 'static {
    fn sample(&mut self);
}

struct Shared<W> {
    state: Mutex<State<W>>,
    changed: Condvar,
}

enum State<W> {
    Idle,
    Watching(W, Instant),
    Dropped,
}

pub(super) struct Sampler<W> {
    shared: Arc<Shared<W>>,
    thread: Option<JoinHandle<()>>,
}

impl<W: Watch> Sampler<W> {
    pub(super) fn new() -> Self {
        let shared = Shared { state: Mutex::new(State::Idle), changed: Condvar::new() };
        Self { shared: Arc::new(shared), thread: None }
    }

    /// Where no thread can be had, only the end of the call is sampled.
    pub(super) fn start(&mut self, watch: W) {
        *self.shared.state.lock() = State::Watching(watch, Instant::now());
        self.shared.changed.notify_one();
        if self.thread.is_none() {
            let shared = Arc::clone(&self.shared);
            let builder = thread::Builder::new().name("headroom-meter".into());
            self.thread = builder.stack_size(STACK_BYTES).spawn(move || shared.run()).ok();
        }
    }

    pub(super) fn stop(&mut self) -> Option<W> {
        let state = std::mem::replace(&mut *self.shared.state.lock(), State::Idle);
        let State::Watching(mut watch, _) = state else { return None };
        watch.sample();
        Some(watch)
    }
}

impl<W: Watch> Shared<W> {
    fn run(&self) {
        let mut state = self.state.lock();
        loop {
            match &mut *state {
                State::Dropped => return,
                State::Idle => self.changed.wait(&mut state),
                State::Watching(watch, since) => {
                    watch.sample();
                    let interval = since.elapsed() / SAMPLES_BEFORE_SLOWING;
                    let interval = interval.clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL);
                    self.changed.wait_for(&mut state, interval);
                }
            }
        }
    }
}

impl<W> Drop for Sampler<W> {
    fn drop(&mut self) {
        *self.shared.state.lock() = State::Dropped;
        self.shared.changed.notify_one();
        self.thread.take().map(JoinHandle::join);
    }
}
