//! What became of each case.

use std::time::Duration;
use std::{fmt, io};

use gpu_core::{Error, ErrorKind, Result, display_size};

/// How a case ended. Only the first is a pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Status {
    /// It compared something, everything matched, and it freed all its memory.
    Passed,
    /// It ran out of memory, so nothing is known about its results.
    DidNotFit,
    /// A comparison found a mismatch.
    Wrong,
    /// It ran to its end without comparing anything.
    Unchecked,
    /// It left device memory allocated.
    Leaked,
    /// It panicked, or failed for another reason than proven lack of memory.
    Failed,
}

impl Status {
    const ALL: [Self; 6] =
        [Self::Passed, Self::DidNotFit, Self::Wrong, Self::Unchecked, Self::Leaked, Self::Failed];
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Passed => "passed",
            Self::DidNotFit => "did not fit",
            Self::Wrong => "wrong",
            Self::Unchecked => "unchecked",
            Self::Leaked => "leaked",
            Self::Failed => "failed",
        })
    }
}

/// What became of one case. It displays as a row of a table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CaseReport {
    /// The case, as it displays.
    pub name: String,
    /// How it ended.
    pub status: Status,
    /// The mismatch or the error, if there was one.
    pub detail: String,
    /// The most bytes that it had live at once, if the pool measures that.
    pub peak: Option<u64>,
    /// The bytes that it left allocated, whatever its status.
    pub leaked: u64,
    /// How long it took, its comparisons included.
    pub elapsed: Duration,
}

impl fmt::Display for CaseReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let peak = self.peak.map_or("-".into(), |peak| display_size(peak).to_string());
        write!(f, "{:<11} {peak:>10} {:>8.1?}  {}", self.status, self.elapsed, self.name)?;
        if !self.detail.is_empty() {
            write!(f, ": {}", self.detail)?;
        }
        if self.leaked > 0 {
            write!(f, " (left {} allocated)", display_size(self.leaked))?;
        }
        Ok(())
    }
}

/// What became of a sweep. It displays as a table with a line of totals.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "a sweep fails only through `into_result`"]
pub struct Summary {
    cases: Vec<CaseReport>,
}

impl Summary {
    pub(super) fn new(cases: Vec<CaseReport>) -> Self {
        Self { cases }
    }

    /// The cases, in the order in which they ran.
    pub fn cases(&self) -> &[CaseReport] {
        &self.cases
    }

    /// How many cases ended with `status`.
    pub fn count(&self, status: Status) -> usize {
        self.cases.iter().filter(|case| case.status == status).count()
    }

    /// The peak of the largest case, if the pool measures that.
    pub fn peak(&self) -> Option<u64> {
        self.cases.iter().filter_map(|case| case.peak).max()
    }

    /// Writes the table. A failure to write is logged, and is no failure of the sweep.
    pub fn write_to(&self, mut out: impl io::Write) {
        if let Err(error) = writeln!(out, "{self}") {
            tracing::warn!(%error, "could not write a sweep's summary");
        }
    }

    /// `Ok` if there were cases and all of them passed. Otherwise the error names the worst case,
    /// and is [`ErrorKind::OutOfMemory`] if the only trouble is that cases did not fit.
    pub fn into_result(self) -> Result<()> {
        if self.cases.is_empty() {
            return Err(Error::invalid_input("the sweep has no cases"));
        }
        let troubled = self.cases.iter().filter(|case| case.status != Status::Passed);
        let Some(worst) = troubled.min_by_key(|case| case.status == Status::DidNotFit) else {
            return Ok(());
        };
        let only_memory = worst.status == Status::DidNotFit;
        let kind = if only_memory { ErrorKind::OutOfMemory } else { ErrorKind::Other };
        let message = format!("{}; first {}: {}", self.totals(), worst.status, worst.name);
        Err(Error::new(kind, message))
    }

    fn totals(&self) -> String {
        let shown = Status::ALL.into_iter().map(|status| (self.count(status), status));
        let shown = shown.filter(|&(count, status)| count > 0 || status == Status::Passed);
        let counts: Vec<_> = shown.map(|(count, status)| format!("{count} {status}")).collect();
        format!("{} cases: {}", self.cases.len(), counts.join(", "))
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:<11} {:>10} {:>8}  case", "status", "peak", "time")?;
        self.cases.iter().try_for_each(|case| writeln!(f, "{case}"))?;
        f.write_str(&self.totals())
    }
}
