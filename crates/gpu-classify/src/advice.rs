//! Says what to do, in the light of the sizes that were stated.

use gpu_core::classify::{Class, Verdict};
use gpu_core::display_size;

use crate::format::Figure;
use crate::sizes::Sizes;

pub(crate) const NOTHING_FOUND: &str =
    "No known failure was found, so there is no reason to expect a smaller batch to help.";

/// What a driver's context and libraries may take without the allocator counting it.
const UNCOUNTED: u64 = 1 << 30;

/// Fills in the sizes and the advice of `verdict`. `specific` is its rule's own advice.
pub(crate) fn advise(verdict: &mut Verdict, sizes: &Sizes, specific: Option<&str>) {
    let allocated = sizes.get(Figure::Allocated);
    let unused = || sizes.get(Figure::Reserved)?.checked_sub(allocated?);
    verdict.requested_bytes = sizes.get(Figure::Requested);
    verdict.total_bytes = sizes.get(Figure::Limit).or(sizes.get(Figure::Total));
    verdict.free_bytes = sizes.get(Figure::Free);
    verdict.allocated_bytes = allocated;
    verdict.cached_bytes = sizes.get(Figure::Cached).or_else(unused);
    let fitted = matches!(verdict.class, Class::DeviceOom | Class::HostOom).then(|| {
        never_fits(verdict)
            .or_else(|| capped(sizes))
            .or_else(|| held_by_others(verdict, sizes))
            .or_else(|| fragmented(verdict))
    });
    verdict.advice = match (fitted.flatten(), specific) {
        (Some(fitted), Some(specific)) => format!("{fitted} {specific}"),
        (Some(fitted), None) => fitted,
        (None, specific) => specific.unwrap_or(usual(verdict.class)).to_owned(),
    };
}

fn never_fits(verdict: &Verdict) -> Option<String> {
    let (requested, total) = (verdict.requested_bytes?, verdict.total_bytes?);
    (requested > total).then(|| {
        format!(
            "This one request of {} can never fit in {}, whatever is freed. It must become at \
             least {} times smaller: use a smaller batch if it grows with the batch, and otherwise \
             shorten or split the input.",
            display_size(requested),
            display_size(total),
            requested.div_ceil(total.max(1)),
        )
    })
}

fn capped(sizes: &Sizes) -> Option<String> {
    let (limit, free) = (sizes.get(Figure::Limit)?, sizes.get(Figure::Free)?);
    (free >= sizes.get(Figure::Requested)?).then(|| {
        format!(
            "The device has {} free, but this process is limited to {}. Raise that limit, or use \
             a smaller batch.",
            display_size(free),
            display_size(limit),
        )
    })
}

fn held_by_others(verdict: &Verdict, sizes: &Sizes) -> Option<String> {
    let total = sizes.get(Figure::Total)?;
    let in_allocator = || Some(verdict.allocated_bytes?.saturating_add(verdict.cached_bytes?));
    let ours = sizes.get(Figure::Process).or_else(in_allocator)?;
    let others = total.saturating_sub(verdict.free_bytes?).saturating_sub(ours);
    let would_fit = verdict.requested_bytes? <= others.saturating_add(verdict.free_bytes?);
    (others > UNCOUNTED.max(total / 8) && would_fit).then(|| {
        format!(
            "Another process, or a library outside this allocator, holds about {} of the {}. Stop \
             it or pick another device; until then, use a smaller batch.",
            display_size(others),
            display_size(total),
        )
    })
}

fn fragmented(verdict: &Verdict) -> Option<String> {
    let (requested, cached) = (verdict.requested_bytes?, verdict.cached_bytes?);
    // A little is always lost between blocks, and winning it back would not save the run.
    let matters = cached >= verdict.allocated_bytes.unwrap_or(0) / 16;
    (cached >= requested && matters).then(|| {
        format!(
            "This is fragmentation: the allocator holds {} unused, but no piece of it takes {}. \
             Release cached memory, let the allocator use expandable segments, or keep shapes \
             alike between batches. A smaller batch helps too.",
            display_size(cached),
            display_size(requested),
        )
    })
}

fn usual(class: Class) -> &'static str {
    match class {
        Class::DeviceOom => {
            "Device memory ran out. Use a smaller batch; if one item is too much, use shorter \
             inputs, a narrower number type or a larger device."
        }
        Class::HostOom => {
            "Host memory ran out. Use a smaller batch or fewer loader workers, or raise the job's \
             memory limit."
        }
        Class::SuspectedOom => {
            "This is often a lack of memory, but nothing here proves it. Try a smaller batch; if \
             one item fails the same way, the cause is something else."
        }
        Class::TooLarge => {
            "A size or index passed a fixed limit, so more memory would not help. Use a smaller \
             batch."
        }
        Class::DeviceLost => {
            "The device is unusable for this process, and a smaller batch will not help. Restart \
             the process; if it happens again, look for a faulty kernel or faulty hardware."
        }
        Class::Unsupported => {
            "This device, driver or build cannot do it, and a smaller batch will not help. Check \
             that the three match."
        }
        _ => {
            "This is not a lack of memory, and a smaller batch will not help. Fix the error shown."
        }
    }
}
