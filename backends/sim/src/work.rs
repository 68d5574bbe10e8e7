//! One queued operation, and the memory that it uses.

use std::fmt;
use std::ops::Range;

/// How work uses a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It only reads.
    Read,
    /// It writes, and may read.
    Write,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Device,
    Host,
}

#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) space: Space,
    pub(crate) start: u64,
    pub(crate) bytes: u64,
}

impl Span {
    pub(crate) fn device(start: u64, bytes: u64) -> Self {
        Self { space: Space::Device, start, bytes }
    }

    pub(crate) fn host(start: *const u8, bytes: u64) -> Self {
        Self { space: Space::Host, start: start.expose_provenance() as u64, bytes }
    }

    pub(crate) fn end(self) -> u64 {
        self.start.saturating_add(self.bytes)
    }

    pub(crate) fn range(self) -> Range<u64> {
        self.start..self.end()
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.space == other.space && self.start < other.end() && other.start < self.end()
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let space = if self.space == Space::Host { "host" } else { "device" };
        write!(f, "{space} range {:#x}..{:#x}", self.start, self.end())
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Work {
    Copy { to: Span, from: Span },
    Fill(Span, u8),
    Touch(Span, Access),
}

impl Work {
    pub(crate) fn uses(self) -> impl Iterator<Item = (Span, Access)> {
        let (first, second) = match self {
            Self::Copy { to, from } => ((to, Access::Write), Some((from, Access::Read))),
            Self::Fill(span, _) => ((span, Access::Write), None),
            Self::Touch(span, access) => ((span, access), None),
        };
        std::iter::once(first).chain(second)
    }

    /// Whether the order between this and `other` matters.
    pub(crate) fn conflicts_with(self, other: Self) -> bool {
        self.uses().any(|(span, access)| {
            other.uses().any(|(other_span, other_access)| {
                span.overlaps(other_span) && [access, other_access].contains(&Access::Write)
            })
        })
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Copy { to, from } => write!(f, "a copy from {from} to {to}"),
            Self::Fill(span, _) => write!(f, "a fill of {span}"),
            Self::Touch(span, Access::Read) => write!(f, "a read of {span}"),
            Self::Touch(span, Access::Write) => write!(f, "a write of {span}"),
        }
    }
}
