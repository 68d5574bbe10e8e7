//! What the stand-in vendor libraries share: simulated devices behind C handles.
//!
//! A stand-in exports a vendor's functions, checks that vendor's own rules, and hands the rest to a
//! [`Machine`]. That checks what every driver asks for: live handles, whole mappings, no memory
//! freed or raced on under unfinished work, and nothing forbidden during a capture. A broken rule
//! is a *violation*: it is printed to stderr and kept for the `violations` command, and the call
//! fails wherever a real driver could tell. A stand-in runs no kernels, and is not hardware.
//!
//! # Settings
//!
//! Read once, on the first call. A bad value aborts with a message.
//!
//! | `HEADROOM_STAND_IN_` + | Meaning | Default |
//! |---|---|---|
//! | `DEVICES` | how many there are; 0 is a driver with no device | 2 |
//! | `CAPACITY` | the memory of each, such as `512MiB` | 4 GiB |
//! | `CONTEXT` | what the driver takes of that for itself | 0 |
//! | `UNREPORTED` | free memory that the reading leaves out, as it does a page cache | 0 |
//! | `INTEGRATED` | 1 has a CUDA device say that it shares the host's memory | 0 |
//! | `NAME` | the product name | the vendor's |
//! | `ARCH` | such as `sm_75` or `gfx950:sramecc+:xnack-`; `unknown` fails the query | the vendor's |
//! | `VERSION` | the driver's version, in the vendor's numbering | the vendor's |
//! | `PAGING` | 0 takes virtual memory away | 1 |
//! | `ABORT_ON_CAPTURE` | 1 makes beginning a capture abort the process | 0 |
//! | `PROGRESS` | when queued work runs: `seeded`, `eager` or `manual` | `seeded` |
//! | `SEED` | decides seeded progress and random faults | 0 |
//! | `FAIL` | functions that always return a status, such as `cuInit=34,cuMemMap=2` | none |
//!
//! # Commands
//!
//! Every stand-in exports `const char *headroom_stand_in_control(const char *command)`, which is
//! also how a backend tells it from hardware. The reply lasts until the thread's next command, and
//! starts with `error: ` if the command was wrong. `stand_in_launcher::Controls` wraps it.
//!
//! `CALL` is a [`Call`](gpu_headroom_sim::Call) and `KIND` an [`ErrorKind`](gpu_core::ErrorKind), by
//! name. The vendor's function then returns its own status for that kind.
//!
//! | Command | Effect or reply |
//! |---|---|
//! | `fail DEVICE CALL KIND N` | the `N`th such call from now fails |
//! | `fail-randomly DEVICE CALL KIND RATE` | each such call fails with that probability |
//! | `fail-function FUNCTION STATUS` | the next call of that function returns that status |
//! | `clear-faults` | cancels the three above |
//! | `lose DEVICE [STATUS]` | its queued work never runs, and its calls return a sticky error |
//! | `take DEVICE BYTES`, `return DEVICE BYTES` | a co-tenant takes or returns memory; how much |
//! | `hold STREAM`, `resume STREAM` | the stream stops advancing by itself, or goes on |
//! | `complete` | runs all queued work |
//! | `calls DEVICE CALL` | how many succeeded |
//! | `faults` | how many calls failed on request |
//! | `live-bytes DEVICE` | the memory that this process holds |
//! | `can-access DEVICE ADDRESS` | 1 if that device has been granted the mapping there |
//! | `violations` | those since the last time of asking, one a line |
//! | `leaks` | what was not given back, one kind a line |

mod capture;
mod control;
mod export;
mod kernels;
mod machine;
mod memory;
mod settings;
mod streams;

use std::sync::OnceLock;

use parking_lot::Mutex;

pub use capture::CaptureMode;
pub use gpu_headroom_sim::SimBuilder;
pub use machine::Machine;
pub use settings::Settings;

/// What sets one vendor's stand-in apart. The value is whatever state its own rules need.
pub trait Vendor: Default + Send + 'static {
    /// The default product name.
    const NAME: &str;
    /// The default architecture.
    const ARCHITECTURE: &str;
    /// The default version of the driver.
    const VERSION: i32;

    /// Whether a thread that is capturing may, in relaxed mode, wait for other streams and free.
    const RELAXED_MAY_WAIT: bool = false;

    /// The vendor's status for a refusal.
    fn status(refusal: Refusal) -> i32;

    /// Adjusts each simulated device, for instance so that `free` waits.
    fn tune(device: SimBuilder) -> SimBuilder {
        device
    }
}

/// Why a call does not succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// An argument is wrong.
    BadValue,
    /// A handle was never made, is gone, or is another device's.
    BadHandle,
    /// There is no device with that number.
    BadDevice,
    /// The thread has no current device.
    NotBound,
    /// Device or pinned memory ran out.
    OutOfMemory,
    /// The device is lost.
    Lost,
    /// The device cannot do it.
    Unsupported,
    /// A capture forbids the call, and is spoilt by it.
    Capturing,
    /// An earlier call spoilt the capture.
    CaptureSpoilt,
    /// An injected fault of no particular kind.
    Unknown,
    /// A status that only this vendor has.
    Status(i32),
}

/// The result of a call.
pub type Outcome<T = ()> = Result<T, Refusal>;

/// The one driver of a process. A stand-in keeps it in a `static`.
pub struct Driver<V>(OnceLock<Mutex<(Machine, V)>>);

impl<V: Vendor> Driver<V> {
    /// A driver that reads its settings when it is first called.
    #[allow(clippy::new_without_default, reason = "it only ever initialises a static")]
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    fn state(&self) -> &Mutex<(Machine, V)> {
        self.0.get_or_init(|| Mutex::new((Machine::new::<V>(), V::default())))
    }

    /// Runs the body of the exported function called `function`, and returns its status.
    pub fn enter(
        &self,
        function: &'static str,
        body: impl FnOnce(&mut Machine, &mut V) -> Outcome,
    ) -> i32 {
        let (machine, vendor) = &mut *self.state().lock();
        let outcome = machine.begin_call(function).and_then(|()| body(machine, vendor));
        machine.collect_violations();
        match outcome {
            Ok(()) => 0,
            Err(Refusal::Status(status)) => status,
            Err(Refusal::Lost) if let Some(status) = machine.sticky_status => status,
            Err(refusal) => V::status(refusal),
        }
    }
}
