//! The answer in words, which the terminal and the page share.

use gpu_core::display_size as size;

use super::{Cause, Diagnosis, Explanation, Leak};
use crate::analysis::stacks::SourceLine;
use crate::analysis::trace::Origin;

const MOST_LEAKS_NAMED: usize = 3;
const LONGEST_PLACE: usize = 60;

/// Something that is wrong, and its cure.
pub(super) struct Finding {
    pub(super) title: String,
    pub(super) evidence: Vec<String>,
    pub(super) cure: String,
}

impl Cause {
    pub(super) fn in_words(self) -> &'static str {
        match self {
            Self::TooBig => "the job is too big",
            Self::Fragmented => "memory is fragmented",
            Self::OtherStream => "it sat in another stream's cache",
            Self::PrivatePool => "it sat in a private pool",
            Self::HeldOutside => "someone outside held it",
            Self::Capped => "the process is capped",
        }
    }
}

impl Explanation {
    /// One finding for each cause, in order of appearance, and one for the leaks. Each tells of
    /// its latest failure, since a program survives all but the last.
    pub(super) fn findings(&self) -> Vec<Finding> {
        let mut causes = Vec::<(&Diagnosis, usize)>::new();
        for diagnosis in &self.diagnoses {
            match causes.iter_mut().find(|(last, _)| last.cause == diagnosis.cause) {
                Some((last, count)) => (*last, *count) = (diagnosis, *count + 1),
                None => causes.push((diagnosis, 1)),
            }
        }
        let failures = causes.into_iter().map(|(last, count)| {
            let times = if count > 1 { format!(" {count} times") } else { String::new() };
            let lead = if count > 1 { "The last time, " } else { "" };
            let (place, request) = (short(&last.source), size(last.requested_bytes));
            let asked = match last.source.file.as_str() {
                "" => format!("{lead}{request} was asked for {place}."),
                _ => format!("{lead}{place} asked for {request}."),
            };
            Finding {
                title: format!("Out of memory{times}: {}", last.cause.in_words()),
                evidence: vec![format!("{asked} {}", evidence(last))],
                cure: self.cure(last),
            }
        });
        failures.chain(leak_finding(&self.leaks, self.has_stacks)).collect()
    }

    /// What stands in place of the findings when there are none.
    pub(super) fn all_clear(&self) -> String {
        if self.is_truncated {
            return "The history is cut short, so it cannot show that no request failed.".into();
        }
        if self.has_steps {
            return "No request failed, and nothing piles up from step to step.".into();
        }
        if self.has_history {
            return "No request failed. To look for leaks, record five steps or more.".into();
        }
        let idle = size(self.end_reserved_bytes.saturating_sub(self.end_live_bytes));
        let largest = size(self.layout.gaps().map(|gap| gap.bytes).max().unwrap_or(0));
        let segments = self.layout.segments();
        format!("Segments: {segments}, with {idle} idle in pieces of at most {largest}.")
    }

    pub(super) fn smallest_device_in_words(&self) -> String {
        let extent = match (self.has_history, self.ooms.is_empty()) {
            (false, _) => "holds these blocks",
            (true, true) if self.is_truncated => "serves the events that were kept",
            (true, true) => "completes this run",
            (true, false) => "gets this far with no failure",
        };
        let device =
            self.smallest_device_bytes.map_or("over 16 TiB".into(), |b| size(b).to_string());
        format!("Smallest device on which gpu-headroom's pool {extent}: {device}.")
    }

    fn cure(&self, failure: &Diagnosis) -> String {
        let is_torch = matches!(self.origin, Origin::Snapshot { .. });
        let (need, reach) = (failure.needed(), failure.within_reach());
        let leaked = self.leaks.iter().map(|leak| leak.grown_bytes).fold(0, u64::saturating_add);
        let is_due_to_leaks = self.has_stacks && leaked > need.saturating_sub(reach);
        let cure = match (failure.cause, self.origin) {
            (Cause::TooBig, _) if is_due_to_leaks => "Stop the growth below.",
            (Cause::TooBig, Origin::Snapshot { .. }) => {
                "Use a smaller batch, activation checkpointing or lower precision."
            }
            (Cause::TooBig, _) => "Use a smaller batch, as Gpu::batches does, or a larger budget.",
            (Cause::Fragmented, Origin::Snapshot { expandable: false }) => {
                "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True (PYTORCH_NPU_ALLOC_CONF on \
                 Ascend)."
            }
            (Cause::Fragmented, _) => {
                "Allocate long-lived blocks before short-lived ones, so that they do not pin the \
                 memory around them."
            }
            (Cause::OtherStream, Origin::Snapshot { .. }) => {
                "Allocate on one stream, or synchronize and drop the other stream's tensors and \
                 graphs first."
            }
            (Cause::OtherStream, _) => "Synchronize the streams that used the freed buffers first.",
            (Cause::PrivatePool, _) => {
                "Delete the graphs and MemPools that are done with and call empty_cache(), let \
                 graphs share one pool, or make the MemPool with use_on_oom=True."
            }
            (Cause::HeldOutside, _) => {
                "Look for other processes (nvidia-smi, amd-smi, npu-smi), and for libraries in \
                 this one that allocate for themselves."
            }
            (Cause::Capped, Origin::Snapshot { .. }) => {
                "Raise the limit of set_per_process_memory_fraction. If there is none, someone \
                 outside held the memory for a moment."
            }
            (Cause::Capped, _) => "Look for a limit on the process, or a brief user of the device.",
        };
        let is_tight = need / 19 > reach.saturating_add(failure.outside_bytes) / 20;
        match failure.cause {
            Cause::TooBig if is_torch && !self.knows_device_size => format!(
                "{cure} If the device has much more than {}, someone outside held the rest: give \
                 its size with --capacity.",
                size(reach)
            ),
            Cause::Fragmented | Cause::OtherStream | Cause::PrivatePool | Cause::HeldOutside
                if is_tight =>
            {
                format!("{cure} That leaves under 5% to spare, so a smaller batch is safer.")
            }
            _ => cure.into(),
        }
    }
}

fn evidence(failure: &Diagnosis) -> String {
    let (live, free) = (size(failure.live_bytes), size(failure.device_free_bytes));
    let reach = size(failure.within_reach());
    match failure.cause {
        Cause::TooBig => match failure.needed().saturating_sub(failure.within_reach()) {
            0 => format!(
                "With {live} live, that fills the {reach} within reach, and leaves no room for \
                 rounding."
            ),
            excess => format!(
                "With {live} live, that is {} more than the {reach} within reach.",
                size(excess)
            ),
        },
        Cause::Fragmented => {
            let pieces = failure.largest_gap.map_or("around live blocks".into(), |largest| {
                format!("in pieces of at most {}", size(largest))
            });
            let idle = size(failure.idle_bytes);
            format!("The device had {free} free. The allocator had {idle} idle, but {pieces}.")
        }
        Cause::OtherStream => format!(
            "The device had {free} free. The allocator had {} idle, but cached for other \
                 streams or waiting for their work.",
            size(failure.other_streams_bytes)
        ),
        Cause::PrivatePool => format!(
            "The device had {free} free. The allocator had {} idle, but in other pools: that of a \
             graph or a MemPool serves nobody else.",
            size(failure.other_pools_bytes)
        ),
        Cause::HeldOutside => format!(
            "Only {live} was live and the device had {free} free, since at least {} was held \
                 outside the allocator.",
            size(failure.outside_bytes)
        ),
        Cause::Capped => {
            format!("It was refused with {live} live, though the device had {free} free.")
        }
    }
}

fn leak_finding(leaks: &[Leak], has_stacks: bool) -> Option<Finding> {
    let per_step = size(leaks.iter().map(|leak| leak.bytes_per_step).reduce(u64::saturating_add)?);
    let describe = |leak: &Leak| {
        let (rate, grown) = (size(leak.bytes_per_step), size(leak.grown_bytes));
        format!("{}: {rate} a step, {grown} over {} steps", short(&leak.source), leak.steps)
    };
    let mut evidence: Vec<_> = leaks.iter().take(MOST_LEAKS_NAMED).map(describe).collect();
    if leaks.len() > MOST_LEAKS_NAMED {
        evidence.push(format!("and {} more", leaks.len() - MOST_LEAKS_NAMED));
    }
    if !has_stacks {
        evidence.push("With no call stacks, these steps may be the layers of one pass.".into());
    }
    let lead = if has_stacks { "Looks like a leak: live" } else { "Live" };
    Some(Finding {
        title: format!("{lead} memory grows by {per_step} a step"),
        evidence,
        cure: "Find what keeps these blocks after their step, such as a list of results, a \
               running loss that holds its graph, or a cache with no limit."
            .into(),
    })
}

/// A source line, without the start of its path if it is long.
pub(super) fn short(source: &SourceLine) -> String {
    let text = source.to_string();
    match text.char_indices().nth_back(LONGEST_PLACE) {
        None => text,
        Some((cut, _)) => {
            let tail = &text[cut..];
            format!("…{}", &tail[tail.find(['/', '\\']).unwrap_or(0)..])
        }
    }
}
