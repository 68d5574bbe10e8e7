//! Says why memory ran out and what to do, in the light of the sizes that were stated.

use gpu_core::classify::{Class, Diagnosis, Verdict};
use gpu_core::display_size;

use crate::format::Figure;
use crate::sizes::Sizes;

/// What a driver's context and libraries may take without the allocator counting it.
const UNCOUNTED: u64 = 1 << 30;

/// A diagnosis that the sizes bear out, with its advice.
type Reading = Option<(Diagnosis, String)>;

/// Fills in the sizes and the advice of `verdict`, and its diagnosis if the words gave none.
/// `specific` is its rule's own advice.
pub(crate) fn advise(verdict: &mut Verdict, sizes: &Sizes, specific: Option<&str>) {
    let allocated = sizes.get(Figure::Allocated);
    let unused = || sizes.get(Figure::Reserved)?.checked_sub(allocated?);
    verdict.requested_bytes = sizes.get(Figure::Requested);
    verdict.total_bytes = sizes.get(Figure::Limit).or(sizes.get(Figure::Total));
    verdict.free_bytes = sizes.get(Figure::Free);
    verdict.allocated_bytes = allocated;
    verdict.cached_bytes = sizes.get(Figure::Cached).or_else(unused);
    let (diagnosis, fitted) = read(verdict, sizes).unzip();
    verdict.diagnosis = verdict.diagnosis.or(diagnosis);
    verdict.advice = match (fitted, specific) {
        (Some(fitted), Some(specific)) if verdict.smaller_batch_can_help() => {
            format!("{fitted} {specific}")
        }
        (Some(fitted), _) => fitted,
        (None, specific) => specific.unwrap_or(usual(verdict)).to_owned(),
    };
}

/// The advice when no failure was found. `outlived` is the line of a shortage that was not one.
pub(crate) fn nothing_found(outlived: Option<u64>) -> String {
    let found = match outlived {
        Some(line) => format!("Memory ran short on line {line}, but the program went on"),
        None => "No known failure was found".into(),
    };
    format!("{found}, so there is no reason to expect a smaller batch to help.")
}

fn read(verdict: &Verdict, sizes: &Sizes) -> Reading {
    if verdict.diagnosis == Some(Diagnosis::WeightsDoNotFit) {
        return weights(verdict, sizes);
    }
    let is_short = matches!(verdict.class, Class::DeviceOom | Class::HostOom);
    let readings = [never_fits, capped, refused_with_room, held_by_others, fragmented];
    readings.iter().filter(|_| is_short).find_map(|reading| reading(verdict, sizes))
}

fn weights(verdict: &Verdict, sizes: &Sizes) -> Reading {
    let remedy = match others(verdict, sizes) {
        Some(others) => format!(
            "Another process holds about {}: stop it, or pick another device.",
            display_size(others)
        ),
        None if verdict.class == Class::HostOom => {
            "Load them shard by shard or in a narrower type, or ask for more host memory.".into()
        }
        None => "Quantise them, shard or offload them, or use a larger device.".into(),
    };
    let advice = format!(
        "The weights do not fit: memory ran out while the model was loaded, so a smaller batch \
         will not help. {remedy}"
    );
    Some((Diagnosis::WeightsDoNotFit, advice))
}

fn never_fits(verdict: &Verdict, _: &Sizes) -> Reading {
    let (requested, total) = (verdict.requested_bytes?, verdict.total_bytes?);
    let advice = format!(
        "This one request of {} can never fit in {}, whatever is freed. It must become at least \
         {} times smaller: use a smaller batch if it grows with the batch, and otherwise shorten \
         or split the input.",
        display_size(requested),
        display_size(total),
        requested.div_ceil(total.max(1)),
    );
    (requested > total).then_some((Diagnosis::NeverFits, advice))
}

fn capped(verdict: &Verdict, sizes: &Sizes) -> Reading {
    let (limit, free) = (sizes.get(Figure::Limit)?, verdict.free_bytes?);
    let advice = format!(
        "The device has {} free, but this process is limited to {}. Raise that limit, or use a \
         smaller batch.",
        display_size(free),
        display_size(limit),
    );
    (free >= verdict.requested_bytes?).then_some((Diagnosis::Capped, advice))
}

fn refused_with_room(verdict: &Verdict, _: &Sizes) -> Reading {
    let (requested, free) = (verdict.requested_bytes?, verdict.free_bytes?);
    let advice = format!(
        "{} was refused although {} was free, so memory was not what ran out. Look for a cap on \
         this process (a memory fraction, `ulimit -v`, a share of the device), a custom pool, or \
         a neighbour that has since let go. A smaller batch may help under a cap.",
        display_size(requested),
        display_size(free),
    );
    // Allocators round requests up, and drivers keep some of what they call free.
    (free.saturating_sub(requested) > UNCOUNTED).then_some((Diagnosis::RefusedWithRoom, advice))
}

/// What others hold, if that is more than a context and the request would fit without them.
fn others(verdict: &Verdict, sizes: &Sizes) -> Option<u64> {
    let (total, free) = (sizes.get(Figure::Total)?, verdict.free_bytes?);
    let in_allocator = || Some(verdict.allocated_bytes?.saturating_add(verdict.cached_bytes?));
    let ours = sizes.get(Figure::Process).or_else(in_allocator)?;
    let others = total.saturating_sub(free).saturating_sub(ours);
    let would_fit = verdict.requested_bytes? <= others.saturating_add(free);
    (others > UNCOUNTED.max(total / 8) && would_fit).then_some(others)
}

fn held_by_others(verdict: &Verdict, sizes: &Sizes) -> Reading {
    let advice = format!(
        "Another process, or a library outside this allocator, holds about {} of the {}. Stop it \
         or pick another device; until then, use a smaller batch.",
        display_size(others(verdict, sizes)?),
        display_size(sizes.get(Figure::Total)?),
    );
    Some((Diagnosis::HeldByOthers, advice))
}

fn fragmented(verdict: &Verdict, _: &Sizes) -> Reading {
    let (requested, cached) = (verdict.requested_bytes?, verdict.cached_bytes?);
    let advice = format!(
        "This is fragmentation: the allocator holds {} unused, but no piece of it takes {}. \
         Release cached memory, let the allocator use expandable segments, or keep shapes alike \
         between batches. A smaller batch helps too.",
        display_size(cached),
        display_size(requested),
    );
    // A little is always lost between blocks, and winning it back would not save the run.
    let matters = cached >= verdict.allocated_bytes.unwrap_or(0) / 16;
    (cached >= requested && matters).then_some((Diagnosis::Fragmented, advice))
}

fn usual(verdict: &Verdict) -> &'static str {
    match verdict.class {
        _ if verdict.diagnosis == Some(Diagnosis::Killed) => {
            "The process was killed with no reason given, which is how a lack of host memory \
             looks. `dmesg` or the cgroup's `memory.events` will tell. Try a smaller batch or \
             fewer loader workers."
        }
        _ if verdict.diagnosis == Some(Diagnosis::OpenFiles) => {
            "File descriptors ran out, not memory. Each tensor from a loader worker holds one \
             while it lives, so copy those that you keep, or raise `ulimit -n`."
        }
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
