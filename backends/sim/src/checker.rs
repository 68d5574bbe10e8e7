//! Breaches of the contract between a device and its caller.

use std::fmt;

use gpu_core::Error;

/// Which rule was broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ViolationKind {
    /// Unfinished work on two streams uses one range, in no fixed order, and one of them writes.
    Race,
    /// Memory was freed or unmapped while unfinished work touches it.
    FreedInUse,
    /// Work names device memory that is not mapped, or host memory that is not pinned.
    Unmapped,
    /// A handle or allocation was never made, or is gone.
    DeadHandle,
    /// A thread polled, waited, freed or unmapped while it was capturing a graph, or a capturing
    /// stream was used for something that cannot be captured.
    DuringCapture,
    /// Any other wrong argument, such as a size of zero or a page mapped twice.
    BadArgument,
}

/// One breach of the contract of [`Device`](gpu_core::Device).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// Which rule was broken.
    pub kind: ViolationKind,
    /// What happened.
    pub message: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

/// Why a call fails.
pub(crate) enum Failure {
    /// The caller is at fault.
    Misuse(ViolationKind, String),
    /// The device's memory is full.
    Refused(u64),
    /// An honest error.
    Error(Error),
}

pub(crate) type Checked<T> = Result<T, Failure>;

#[cold]
pub(crate) fn dead(what: &str, handle: u64) -> Failure {
    Failure::Misuse(ViolationKind::DeadHandle, format!("there is no {what} {handle:#x}"))
}

pub(crate) fn require(holds: bool, otherwise: &str) -> Checked<()> {
    if holds { Ok(()) } else { Err(Failure::Misuse(ViolationKind::BadArgument, otherwise.into())) }
}

#[derive(Default)]
pub(crate) struct Violations(pub(crate) Vec<Violation>);

impl Violations {
    /// One bug tends to repeat, and the first reports are those that explain it.
    const KEPT: usize = 1000;

    #[cold]
    pub(crate) fn report(&mut self, kind: ViolationKind, message: String) {
        if self.0.len() < Self::KEPT {
            self.0.push(Violation { kind, message });
        }
    }
}
