//! What a failure means, and whether a smaller batch can help.

use std::any::Any;
use std::error::Error as StdError;
use std::process::ExitStatus;
use std::str::FromStr;
use std::{fmt, io, iter};

use crate::{DriverCode, Error, ErrorKind};

/// A chain of causes can loop, so no more than this many are followed.
const MAX_CAUSES: usize = 64;

/// What kind of failure it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Class {
    /// The evidence shows that device memory ran out.
    DeviceOom,
    /// The evidence shows that host memory ran out, pinned memory included.
    HostOom,
    /// An opaque failure that is often lack of memory, with no proof.
    SuspectedOom,
    /// A size or index limit that a smaller batch avoids.
    TooLarge,
    /// The context is poisoned or the device is gone.
    DeviceLost,
    /// This device, driver or build cannot do it.
    Unsupported,
    /// Anything else.
    Other,
}

impl Class {
    const ALL: [Self; 7] = [
        Self::DeviceOom,
        Self::HostOom,
        Self::SuspectedOom,
        Self::TooLarge,
        Self::DeviceLost,
        Self::Unsupported,
        Self::Other,
    ];

    /// Whether trying again with a smaller batch can succeed.
    pub fn smaller_batch_can_help(self) -> bool {
        matches!(self, Self::DeviceOom | Self::HostOom | Self::SuspectedOom | Self::TooLarge)
    }

    /// The name used in reports, such as `device_oom`.
    pub fn name(self) -> &'static str {
        match self {
            Self::DeviceOom => "device_oom",
            Self::HostOom => "host_oom",
            Self::SuspectedOom => "suspected_oom",
            Self::TooLarge => "too_large",
            Self::DeviceLost => "device_lost",
            Self::Unsupported => "unsupported",
            Self::Other => "other",
        }
    }
}

impl fmt::Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Class {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL.into_iter().find(|class| class.name().eq_ignore_ascii_case(name)).ok_or_else(
            || {
                let names = Self::ALL.map(Self::name).join(", ");
                Error::invalid_input(format!("{name:?} is not a class; the classes are {names}"))
            },
        )
    }
}

impl From<ErrorKind> for Class {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::OutOfMemory => Self::DeviceOom,
            ErrorKind::HostOutOfMemory => Self::HostOom,
            ErrorKind::TooLarge => Self::TooLarge,
            ErrorKind::DeviceLost => Self::DeviceLost,
            ErrorKind::Unsupported | ErrorKind::Unavailable => Self::Unsupported,
            ErrorKind::InvalidInput | ErrorKind::Other => Self::Other,
        }
    }
}

/// What the evidence shows beyond the class of a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Diagnosis {
    /// SIGKILL ended a process and nothing says why, so it may have been an operator's doing.
    Killed,
    /// Memory ran out while a model was loaded, before any batch.
    WeightsDoNotFit,
    /// One request is larger than all the memory there is.
    NeverFits,
    /// The device had room, but this process has a stated limit below it.
    Capped,
    /// The device had room, so something that the message does not name refused the request.
    RefusedWithRoom,
    /// Another process, or a library outside the allocator, holds what the request needed.
    HeldByOthers,
    /// The allocator held enough unused memory, but not in one piece.
    Fragmented,
    /// The process has no file descriptors left.
    OpenFiles,
}

impl Diagnosis {
    const ALL: [Self; 8] = [
        Self::Killed,
        Self::WeightsDoNotFit,
        Self::NeverFits,
        Self::Capped,
        Self::RefusedWithRoom,
        Self::HeldByOthers,
        Self::Fragmented,
        Self::OpenFiles,
    ];

    /// The name used in reports, such as `never_fits`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Killed => "killed",
            Self::WeightsDoNotFit => "weights_do_not_fit",
            Self::NeverFits => "never_fits",
            Self::Capped => "capped",
            Self::RefusedWithRoom => "refused_with_room",
            Self::HeldByOthers => "held_by_others",
            Self::Fragmented => "fragmented",
            Self::OpenFiles => "open_files",
        }
    }
}

impl FromStr for Diagnosis {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL.into_iter().find(|known| known.name().eq_ignore_ascii_case(name)).ok_or_else(
            || {
                let names = Self::ALL.map(Self::name).join(", ");
                Error::invalid_input(format!("{name:?} is not a diagnosis; they are {names}"))
            },
        )
    }
}

/// Everything that is known about one failure. Any part may be missing.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Failure<'a> {
    /// A driver's status.
    pub code: Option<DriverCode>,
    /// An error, with its chain of causes.
    pub error: Option<&'a (dyn StdError + 'static)>,
    /// What the program wrote to stderr, or any other log.
    pub stderr: &'a [u8],
    /// How the process ended.
    pub status: Option<ExitStatus>,
}

impl<'a> Failure<'a> {
    /// Adds a driver's status.
    #[must_use]
    pub fn with_code(self, code: DriverCode) -> Self {
        Self { code: Some(code), ..self }
    }

    /// Adds an error.
    #[must_use]
    pub fn with_error(self, error: &'a (dyn StdError + 'static)) -> Self {
        Self { error: Some(error), ..self }
    }

    /// Adds what the program wrote.
    #[must_use]
    pub fn with_stderr(self, stderr: &'a [u8]) -> Self {
        Self { stderr, ..self }
    }

    /// Adds how the process ended.
    #[must_use]
    pub fn with_status(self, status: ExitStatus) -> Self {
        Self { status: Some(status), ..self }
    }

    /// The error and its causes, outermost first. Ends even if the chain loops.
    pub fn causes(&self) -> impl Iterator<Item = &'a (dyn StdError + 'static)> + use<'a> {
        // `io::Error::source` passes over the error that it wraps.
        iter::successors(self.error, |&error| match error.downcast_ref::<io::Error>() {
            Some(wrapper) => wrapper.get_ref().map(|inner| inner as _),
            None => error.source(),
        })
        .take(MAX_CAUSES)
    }
}

/// A classifier's answer, with its grounds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verdict {
    /// What kind of failure it was.
    pub class: Class,
    /// What the evidence shows beyond that.
    pub diagnosis: Option<Diagnosis>,
    /// The name of the rule that decided. It is for people: act on the class and the diagnosis.
    pub rule: String,
    /// The line or code that the rule matched.
    pub evidence: String,
    /// The number of that line in the log, from 1.
    pub line: Option<u64>,
    /// The stack that failed, where the evidence shows it.
    pub vendor: Option<String>,
    /// The size of the failed request, where it is stated.
    pub requested_bytes: Option<u64>,
    /// The most memory that the program could have had, where it is stated.
    pub total_bytes: Option<u64>,
    /// The memory that was free, where it is stated.
    pub free_bytes: Option<u64>,
    /// The memory that the program's live data held, where it is stated.
    pub allocated_bytes: Option<u64>,
    /// The memory that the program's allocator held unused, where it is stated.
    pub cached_bytes: Option<u64>,
    /// What to do about it.
    pub advice: String,
}

impl Verdict {
    /// A verdict with no vendor, sizes or advice.
    pub fn new(class: Class, rule: impl Into<String>, evidence: impl Into<String>) -> Self {
        Self {
            class,
            diagnosis: None,
            rule: rule.into(),
            evidence: evidence.into(),
            line: None,
            vendor: None,
            requested_bytes: None,
            total_bytes: None,
            free_bytes: None,
            allocated_bytes: None,
            cached_bytes: None,
            advice: String::new(),
        }
    }

    /// Whether trying again with a smaller batch can succeed. Unlike its class, a verdict knows
    /// when memory ran out before there was any batch.
    pub fn smaller_batch_can_help(&self) -> bool {
        self.class.smaller_batch_can_help() && self.diagnosis != Some(Diagnosis::WeightsDoNotFit)
    }
}

/// Reads failures.
pub trait ErrorClassifier: Any + Send + Sync {
    /// The verdict, or `None` if this classifier recognises nothing in the failure.
    fn classify(&self, failure: &Failure<'_>) -> Option<Verdict>;
}
