//! How a case says that it failed or cannot run, and the comparisons that cases share.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::path::Path;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use gpu_core::{Error, ErrorKind};

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;

/// How long something that should be prompt may take on a crowded machine.
pub(crate) const PATIENCE: Duration = Duration::from_secs(20);

/// How a case, or a round of stress, ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub enum Outcome {
    /// The behaviour is there, no rule was broken, and nothing leaked.
    Passed,
    /// What went wrong.
    Failed(String),
    /// Why this backend or machine cannot run the case.
    Skipped(String),
}

impl Outcome {
    pub(crate) fn of(check: Check) -> Self {
        match check {
            Ok(()) => Self::Passed,
            Err(Stop::Fail(why)) => Self::Failed(why),
            Err(Stop::Skip(why)) => Self::Skipped(why),
        }
    }
}

/// Why a case ended early.
#[derive(Debug)]
pub(crate) enum Stop {
    Fail(String),
    Skip(String),
}

pub(crate) type Check<T = ()> = Result<T, Stop>;

impl Stop {
    #[track_caller]
    pub(crate) fn fail(message: impl Display) -> Self {
        let site = Location::caller();
        let file = Path::new(site.file()).file_name().unwrap_or_default().display();
        Self::Fail(format!("{message} ({file}:{})", site.line()))
    }

    pub(crate) fn skip(reason: impl Into<String>) -> Self {
        Self::Skip(reason.into())
    }
}

impl From<Error> for Stop {
    #[track_caller]
    fn from(error: Error) -> Self {
        Self::fail(format_args!("{error:?}"))
    }
}

/// Fails the case, with a message that says what went wrong, unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::check::Stop::fail(format_args!($($message)+)));
        }
    };
}
pub(crate) use ensure;

/// Turns a panic into a failure.
pub(crate) fn catching<T>(action: impl FnOnce() -> Check<T>) -> Check<T> {
    catch_unwind(AssertUnwindSafe(action)).unwrap_or_else(|payload| {
        let literal = payload.downcast_ref::<&str>().copied();
        let message = literal.or(payload.downcast_ref::<String>().map(String::as_str));
        Err(Stop::Fail(format!("panicked: {}", message.unwrap_or("(no message)"))))
    })
}

/// Runs `job` on `count` new threads at once, each with its own number.
pub(crate) fn on_threads<T: Send>(
    count: usize,
    job: impl Fn(usize) -> Check<T> + Sync,
) -> Check<Vec<T>> {
    let job = &job;
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..count).map(|n| scope.spawn(move || catching(|| job(n)))).collect();
        let outcomes: Vec<_> = threads.into_iter().flat_map(|thread| thread.join()).collect();
        outcomes.into_iter().collect()
    })
}

/// Runs `job` on a thread that has never called the backend.
pub(crate) fn on_new_thread<T: Send>(job: impl FnOnce() -> Check<T> + Send) -> Check<T> {
    let joined = std::thread::scope(|scope| scope.spawn(job).join());
    joined.unwrap_or_else(|payload| std::panic::resume_unwind(payload))
}

/// The error of a call that must fail as one of `kinds`.
#[track_caller]
pub(crate) fn refused<T>(result: gpu_core::Result<T>, kinds: &[ErrorKind]) -> Check<Error> {
    match result {
        Err(error) if kinds.contains(&error.kind()) => Ok(error),
        Err(error) => Err(Stop::fail(format_args!("expected {kinds:?}, got {error:?}"))),
        Ok(_) => Err(Stop::fail(format_args!("expected {kinds:?}, but the call succeeded"))),
    }
}

/// Bytes that differ from seed to seed and from place to place.
pub(crate) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    // A prime period, so that data shifted by any round distance does not match.
    let mut period = vec![0; 4099.min(len)];
    fastrand::Rng::with_seed(seed as u64).fill(&mut period);
    let mut bytes = period.repeat(len.div_ceil(4099));
    bytes.truncate(len);
    bytes
}

#[track_caller]
pub(crate) fn same_bytes(found: &[u8], expected: &[u8]) -> Check {
    if found == expected {
        return Ok(());
    }
    let len = expected.len();
    Err(Stop::fail(match found.iter().zip(expected).position(|(a, b)| a != b) {
        Some(at) => format!("byte {at} of {len} is {:#04x}, not {:#04x}", found[at], expected[at]),
        None => format!("got {} bytes, not {len}", found.len()),
    }))
}

#[track_caller]
pub(crate) fn all_bytes(found: &[u8], value: u8) -> Check {
    same_bytes(found, &vec![value; found.len()])
}

/// Checks that no two ranges, each a start and a length, overlap.
#[track_caller]
pub(crate) fn disjoint(ranges: impl IntoIterator<Item = (u64, u64)>) -> Check {
    let mut ranges: Vec<_> = ranges.into_iter().collect();
    ranges.sort_unstable();
    for &[(first, bytes), (second, _)] in ranges.array_windows() {
        ensure!(
            first + bytes <= second,
            "{bytes} bytes at {first:#x} overlap those at {second:#x}"
        );
    }
    Ok(())
}

/// Asks until the answer is yes.
#[track_caller]
pub(crate) fn eventually(what: &str, mut is_done: impl FnMut() -> gpu_core::Result<bool>) -> Check {
    let deadline = Instant::now() + PATIENCE;
    while !is_done()? {
        ensure!(Instant::now() < deadline, "{what} did not happen within {PATIENCE:?}");
        std::thread::sleep(Duration::from_micros(100));
    }
    Ok(())
}

/// Polls a future once, and returns its output if it has one.
pub(crate) fn poll_once<F: Future + Unpin>(future: &mut F) -> Option<F::Output> {
    match Pin::new(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}
