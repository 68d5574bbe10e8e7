//! A stream: one thread that runs kernels in order.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, ThreadId};

use event_listener::{Event, Listener};
use gpu_core::{Error, ErrorKind, Result};
use parking_lot::{Mutex, RwLock};

/// Shared, because a graph runs it again on every launch.
pub(crate) type Kernel = Arc<Mutex<dyn FnMut() + Send>>;

/// Whether a kernel has panicked, which loses the device as a faulting kernel would.
#[derive(Default)]
pub(crate) struct Health {
    /// Read while a kernel runs, so that the loss is announced only when none does.
    running: RwLock<()>,
    lost: OnceLock<Error>,
}

impl Health {
    pub(crate) fn check(&self) -> Result<()> {
        self.lost.get().cloned().map_or(Ok(()), Err)
    }

    fn run(&self, kernel: Kernel) {
        let outcome = panic::catch_unwind(AssertUnwindSafe(move || {
            let _running = self.running.read();
            if self.lost.get().is_none() {
                kernel.lock()();
            }
        }));
        if let Err(payload) = outcome {
            let _none_running = self.running.write();
            let message = format!("work on a host stream panicked: {}", panic_message(&*payload));
            _ = self.lost.set(Error::new(ErrorKind::DeviceLost, message));
        }
    }
}

fn panic_message(payload: &dyn Any) -> &str {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    formatted.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

/// How far a stream has got. It outlives the stream's handle.
#[derive(Default)]
struct Progress {
    steps_done: AtomicU64,
    advanced: Event,
}

/// The steps that were queued on a stream at one moment.
#[derive(Clone)]
pub(crate) struct Point {
    progress: Arc<Progress>,
    steps: u64,
    thread: ThreadId,
}

impl Point {
    pub(crate) fn is_reached(&self) -> bool {
        self.progress.steps_done.load(Ordering::Acquire) >= self.steps
    }

    /// A listener for the next step, unless the point is reached.
    fn listen(&self) -> Option<event_listener::EventListener> {
        let listener = (!self.is_reached()).then(|| self.progress.advanced.listen())?;
        (!self.is_reached()).then_some(listener)
    }

    pub(crate) fn wait(&self) -> Result<()> {
        while let Some(listener) = self.listen() {
            if thread::current().id() == self.thread {
                return Err(Error::invalid_input("work on a host stream cannot wait for itself"));
            }
            listener.wait();
        }
        Ok(())
    }

    pub(crate) async fn reached(&self) {
        while let Some(listener) = self.listen() {
            listener.await;
        }
    }
}

pub(crate) enum Step {
    Run(Kernel),
    Await(Point),
}

/// The sending end of a stream. Once it is dropped, the thread finishes its steps and ends.
pub(crate) struct Sender {
    steps: mpsc::Sender<Step>,
    end: Point,
    /// The kernels so far, while a graph is being captured.
    pub(crate) capture: Option<Vec<Kernel>>,
}

impl Sender {
    pub(crate) fn spawn(health: Arc<Health>) -> Result<Self> {
        let (steps, queue) = mpsc::channel();
        let progress = Arc::<Progress>::default();
        let shared = Arc::clone(&progress);
        let work = move || {
            // Steps are counted off after a loss too, which is what wakes their waiters.
            for step in queue {
                match step {
                    Step::Run(kernel) => health.run(kernel),
                    Step::Await(point) => _ = point.wait(),
                }
                shared.steps_done.fetch_add(1, Ordering::Release);
                shared.advanced.notify(usize::MAX);
            }
        };
        let thread = thread::Builder::new().name("host stream".into()).spawn(work);
        let thread = thread.map_err(|cause| {
            let message = "cannot start a thread for a stream";
            Error::new(ErrorKind::HostOutOfMemory, message).with_source(cause)
        })?;
        let end = Point { progress, steps: 0, thread: thread.thread().id() };
        Ok(Self { steps, end, capture: None })
    }

    pub(crate) fn push(&mut self, step: Step) -> Result<()> {
        match (&mut self.capture, step) {
            (Some(kernels), Step::Run(kernel)) => kernels.push(kernel),
            (Some(_), Step::Await(_)) => return Err(not_while_capturing()),
            (None, step) => {
                let ended = |_| Error::new(ErrorKind::Other, "a host stream's thread has ended");
                self.steps.send(step).map_err(ended)?;
                self.end.steps += 1;
            }
        }
        Ok(())
    }

    pub(crate) fn end(&self) -> Result<Point> {
        if self.capture.is_some() { Err(not_while_capturing()) } else { Ok(self.end.clone()) }
    }
}

fn not_while_capturing() -> Error {
    Error::invalid_input("a stream that is capturing a graph cannot record or wait")
}
