//! A device that stands between a backend and its callers, and passes everything on.
//!
//! It gives every backend, real hardware included, what only a simulator would otherwise have: a
//! log of calls, a count of what is not given back, a small capacity, failures on demand, and
//! streams whose work does not start until it is released.

mod forward;
mod held;
mod ledger;

use std::sync::Arc;

use gpu_core::device::{DeviceInfo, RawStream};
use gpu_core::{Device, DriverCode, Error, ErrorKind, Result};
use parking_lot::Mutex;

use held::Held;
use ledger::{Ledger, Resource};

/// Marks the errors that the spy makes up.
const INJECTED: DriverCode = DriverCode::new("conformance", 1);

/// A method of [`Device`] or of its extensions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Call {
    Memory,
    Allocate,
    AllocatePinned,
    CreateStream,
    CreateEvent,
    Reserve,
    CreatePage,
    Map,
    BeginCapture,
    EndCapture,
    GiveBack(Resource),
    Record,
    Poll,
    Wait,
    Synchronize,
    QueueWait,
    Copy,
    Fill,
    Launch,
}

impl Call {
    pub(crate) const UNMAP: Self = Self::GiveBack(Resource::Mapping);

    /// Whether it makes the host wait for the device.
    pub(crate) fn blocks(self) -> bool {
        matches!(self, Self::Wait | Self::Synchronize)
    }

    /// Whether it takes device memory away, which on some drivers waits for the whole device.
    pub(crate) fn frees_memory(self) -> bool {
        matches!(self, Self::GiveBack(Resource::Allocation | Resource::Page | Resource::Mapping))
    }

    fn injected_failure(self) -> Error {
        let kind = match self {
            Self::Allocate | Self::CreatePage => ErrorKind::OutOfMemory,
            Self::AllocatePinned => ErrorKind::HostOutOfMemory,
            _ => ErrorKind::Other,
        };
        Error::new(kind, format!("injected failure of {self:?}")).with_code(INJECTED)
    }
}

/// Whether the spy made this error up.
pub(crate) fn is_injected(error: &Error) -> bool {
    error.code() == Some(INJECTED)
}

/// Decides which calls fail.
type Saboteur = Box<dyn FnMut(Call) -> bool + Send>;

pub(crate) struct Spy {
    inner: Arc<dyn Device>,
    info: DeviceInfo,
    /// The size that the device pretends to have.
    capacity: Option<u64>,
    /// Held across a call to the backend only to release held work, so that races in the backend
    /// stay visible.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    ledger: Ledger,
    held: Held,
    log: Option<Vec<Call>>,
    saboteur: Option<Saboteur>,
    faults: u64,
    lost: Option<Error>,
    violations: Vec<String>,
}

impl State {
    /// Notes a call, and says whether it may go on to the backend.
    fn admit(&mut self, call: Call) -> Result<()> {
        if let Some(log) = &mut self.log {
            log.push(call);
        }
        if let Some(lost) = &self.lost {
            return Err(lost.clone());
        }
        if self.saboteur.as_mut().is_some_and(|fails| fails(call)) {
            self.faults += 1;
            return Err(call.injected_failure());
        }
        Ok(())
    }

    fn violation(&mut self, message: String) -> Error {
        self.violations.push(message.clone());
        Error::new(ErrorKind::Other, message)
    }
}

impl Spy {
    pub(crate) fn new(inner: Arc<dyn Device>, capacity: Option<u64>) -> Self {
        let mut info = inner.info().clone();
        info.total_memory = capacity.unwrap_or(info.total_memory);
        Self { inner, info, capacity, state: Mutex::default() }
    }

    /// The backend's own device.
    pub(crate) fn inner(&self) -> &Arc<dyn Device> {
        &self.inner
    }

    /// Runs `action`, and lists the calls that reached the device meanwhile.
    pub(crate) fn watch<T>(&self, action: impl FnOnce() -> T) -> (T, Vec<Call>) {
        self.state.lock().log = Some(Vec::new());
        let output = action();
        (output, self.state.lock().log.take().unwrap_or_default())
    }

    /// Fails the calls that `fails` picks, before they reach the backend.
    pub(crate) fn sabotage(&self, fails: impl FnMut(Call) -> bool + Send + 'static) {
        self.state.lock().saboteur = Some(Box::new(fails));
    }

    /// Fails one call of a kind, after letting `spared` of them through.
    pub(crate) fn fail_once(&self, victim: Call, spared: usize) {
        let mut seen = 0;
        self.sabotage(move |call| {
            seen += usize::from(call == victim);
            call == victim && seen == spared + 1
        });
    }

    /// Ends the sabotage, and returns how many calls it failed.
    pub(crate) fn repair(&self) -> u64 {
        let mut state = self.state.lock();
        state.saboteur = None;
        std::mem::take(&mut state.faults)
    }

    /// Keeps back what is queued on `stream` from now on, and on streams that wait for it, until
    /// [`release`](Self::release) or until the host blocks on any of it.
    pub(crate) fn hold(&self, stream: RawStream) {
        self.state.lock().held.hold(stream);
    }

    /// Whether some work has yet to be released.
    pub(crate) fn is_holding_work(&self) -> bool {
        !self.state.lock().held.is_empty()
    }

    /// Passes all held work on to the backend.
    pub(crate) fn release(&self) {
        self.release_locked(&mut self.state.lock());
    }

    fn release_locked(&self, state: &mut State) {
        // SAFETY: the callers vouched for this work, and what it names is not given back while it
        // is held.
        if let Err(error) = unsafe { state.held.release(&*self.inner) } {
            state.violation(format!("the backend refused work that was held back: {error}"));
        }
    }

    /// Makes every later call fail as on a lost device. No destroyed stream may have work left.
    pub(crate) fn lose(&self) -> Result<()> {
        let mut state = self.state.lock();
        self.release_locked(&mut state);
        for stream in state.ledger.handles(Resource::Stream) {
            // SAFETY: the ledger lists live streams, and the lock keeps them so.
            unsafe { self.inner.synchronize(RawStream(stream)) }?;
        }
        state.lost = Some(Error::new(ErrorKind::DeviceLost, "the device was lost on purpose"));
        Ok(())
    }

    /// The device memory that is taken and not given back.
    pub(crate) fn bytes_taken(&self) -> u64 {
        self.state.lock().ledger.device_bytes()
    }

    /// Records a broken rule that was seen from outside.
    pub(crate) fn report(&self, violation: String) {
        self.state.lock().violations.push(violation);
    }

    /// The rules that were broken so far.
    pub(crate) fn violations(&self) -> Vec<String> {
        self.state.lock().violations.clone()
    }

    /// What has not been given back, if anything.
    pub(crate) fn leaks(&self) -> Option<String> {
        self.state.lock().ledger.leaks()
    }
}
