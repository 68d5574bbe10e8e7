//! Verdicts on errors whose type or code says what they are, with no need to read their text.

use std::collections::TryReserveError;
use std::error::Error as StdError;
use std::io;

use gpu_core::classify::{Class, Failure, Verdict};
use gpu_core::{DriverCode, Error, ErrorKind, Shortfall};

use crate::advice::advise;
use crate::format::Figure;
use crate::sizes::Sizes;

/// A backend's name, and what its status codes mean.
pub(crate) type CodeTable = (&'static str, fn(i64) -> ErrorKind);

/// The verdict of the innermost cause that has one. A lost device comes first wherever it is
/// reported, since nothing can be retried on it.
pub(crate) fn classify(tables: &[CodeTable], failure: &Failure<'_>) -> Option<Verdict> {
    let causes = failure.causes().filter_map(|cause| by_type(tables, cause));
    let verdicts = causes.chain(failure.code.and_then(|code| by_code(tables, code)));
    verdicts.max_by_key(|verdict| verdict.class == Class::DeviceLost)
}

fn by_code(tables: &[CodeTable], code: DriverCode) -> Option<Verdict> {
    let (backend, kind_of) = tables.iter().find(|(backend, _)| *backend == code.backend)?;
    let evidence = format!("{backend} status {}", code.code);
    let mut verdict = by_kind(kind_of(code.code), "driver-code", evidence, &Sizes::default())?;
    verdict.vendor = Some(code.backend.into());
    Some(verdict)
}

fn by_type(tables: &[CodeTable], cause: &(dyn StdError + 'static)) -> Option<Verdict> {
    if let Some(error) = cause.downcast_ref::<Error>() {
        let sizes = error.shortfall().map(sizes_of).unwrap_or_default();
        let Some(mut verdict) = by_kind(error.kind(), "error-kind", error.to_string(), &sizes)
        else {
            return by_code(tables, error.code()?);
        };
        verdict.vendor = error.code().map(|code| code.backend.into());
        return Some(verdict);
    }
    let io_kind = cause.downcast_ref().map(io::Error::kind);
    if io_kind == Some(io::ErrorKind::OutOfMemory) || cause.is::<TryReserveError>() {
        return by_kind(
            ErrorKind::HostOutOfMemory,
            "error-kind",
            cause.to_string(),
            &Sizes::default(),
        );
    }
    None
}

fn by_kind(kind: ErrorKind, rule: &str, evidence: String, sizes: &Sizes) -> Option<Verdict> {
    (kind != ErrorKind::Other).then(|| {
        let mut verdict = Verdict::new(kind.into(), rule, evidence);
        advise(&mut verdict, sizes, None);
        verdict
    })
}

fn sizes_of(shortfall: &Shortfall) -> Sizes {
    let Shortfall { requested, budget, live, cached, pending, held_by_others, .. } = *shortfall;
    let allocated = live.saturating_add(pending);
    let taken = allocated.saturating_add(cached).saturating_add(held_by_others);
    Sizes::from_iter([
        (Figure::Requested, requested),
        (Figure::Total, budget),
        (Figure::Allocated, allocated),
        (Figure::Cached, cached),
        (Figure::Free, budget.saturating_sub(taken)),
    ])
}
