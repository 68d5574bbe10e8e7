//! The process's own figures, for memory that comes from no pool of ours.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gpu_core::policy::{Headroom, Outcome};
use gpu_limits::{Gauge, Limits};

use super::Meter;
use super::process::{
    Process, Usage, held_by_descendants, high_water_mark, idle_heap, keep_heap_between_calls,
    release_heap, trim_heap,
};
use super::sampler::{Sampler, Watch};
use super::siblings::Siblings;

/// With no limit set, a batch on a CPU is best kept in the caches. It pays to outgrow them only so
/// that reading the weights is the smaller part of a call, and those are what the process holds.
const LEAST_AMPLE: u64 = 8 << 20;
const AMPLE_IN_RESIDENT: u64 = 4;
/// A machine with this many times the ample amount free needs no close watch. Once the sizes have
/// settled, one call in so many is measured, since each measurement empties the heap.
const ROOMY: u64 = 64;
const CALLS_TO_SETTLE: u32 = 8;
const CALLS_FOR_EACH_MEASURED: u32 = 32;
const LONGEST_UNREAD: Duration = Duration::from_millis(50);
/// Less than this, outside the process, is the stir of any machine and no child's doing.
const STIR: u64 = 8 << 20;
/// A cgroup's usage takes ten times as long to read as the process's.
const SAMPLES_FOR_EACH_OF_THE_GROUP: u32 = 8;

/// Memory that has not begun to fall after so many short waits is there to stay. A step that has
/// kept its memory a few times is no longer waited for.
const RELEASE_POLLS: u32 = 50;
const WAITS_IN_VAIN: u32 = 3;
const RELEASE_INTERVAL: Duration = Duration::from_millis(1);

/// What a refusal by `RLIMIT_AS` or `RLIMIT_DATA` does to the step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// It raises an error, as in Python.
    Raises,
    /// It aborts the process, as in Rust.
    Aborts,
}

/// Measures host memory, children included, against the machine, the cgroups and the rlimits.
///
/// For as long as it lives, other jobs under the same limit leave it a share of the room.
pub struct HostMeter {
    refusal: Refusal,
    limits: Limits,
    process: Option<Arc<Process>>,
    gauge: Option<Gauge>,
    siblings: Option<Siblings>,
    ample: Option<u64>,
    least_peak: Option<u64>,
    /// The latest reading, if it showed a roomy machine.
    roomy: Option<(Headroom, Instant)>,
    calls: u32,
    waits_in_vain: u32,
    sampler: Sampler<Growth>,
}

impl HostMeter {
    /// A meter on this process.
    pub fn new(refusal: Refusal) -> Self {
        let (limits, process) = (Limits::find(), Process::own());
        let gauge = limits.gauge().ok();
        let has_limit = limits.all_fatal().is_ok_and(|limits| limits.len() > 1);
        if !has_limit && limits.refusing().is_none() {
            keep_heap_between_calls();
        }
        release_heap();
        let resident = process.as_ref().and_then(Process::usage).unwrap_or_default().resident;
        Self {
            refusal,
            siblings: gauge.as_ref().and_then(|gauge| Siblings::join(&gauge.file())),
            ample: (!has_limit)
                .then_some(1 << (resident / AMPLE_IN_RESIDENT).max(LEAST_AMPLE).ilog2()),
            process: process.map(Arc::new),
            least_peak: None,
            roomy: None,
            calls: 0,
            waits_in_vain: 0,
            sampler: Sampler::new(),
            gauge,
            limits,
        }
    }
}

impl Meter for HostMeter {
    fn room(&mut self) -> Option<Headroom> {
        if let Some((room, _)) = self.roomy.filter(|(_, at)| at.elapsed() < LONGEST_UNREAD) {
            return Some(room);
        }
        let jobs = self.siblings.as_ref().map_or(1, Siblings::count);
        let fatal = self.limits.fatal().ok()?.free / jobs;
        // Holes in the heap serve only requests that fit them, and more open up during a call.
        let refusing = self.limits.refusing().map(|room| {
            let free = room.free.saturating_add(idle_heap() / 2);
            free - free.saturating_sub(self.least_peak.unwrap_or(0)) / 10
        });
        let room = match (refusing, self.refusal) {
            (Some(free), Refusal::Aborts) if free < fatal => {
                Headroom::new(u64::MAX).with_fatal(Some(free))
            }
            // The refusal comes first.
            (Some(free), _) if free < fatal => Headroom::new(free),
            _ => Headroom::new(u64::MAX).with_fatal(Some(fatal)).with_ample(self.ample),
        };
        let room = room.with_uncontested(true);
        let is_roomy = refusing.is_none() && room.ample.is_some_and(|ample| fatal / ROOMY > ample);
        self.roomy = is_roomy.then(|| (room, Instant::now()));
        Some(room)
    }

    fn begin(&mut self) {
        self.calls = self.calls.wrapping_add(1);
        if self.roomy.is_some() && self.calls > CALLS_TO_SETTLE {
            if !self.calls.is_multiple_of(CALLS_FOR_EACH_MEASURED) {
                return;
            }
            trim_heap();
        }
        let Some(process) = self.process.clone() else { return };
        let Some(before) = process.usage() else { return };
        let group = self.gauge.clone().and_then(|gauge| Some((gauge.used()?, gauge)));
        let (mark, most) = (high_water_mark(), Usage::default());
        self.sampler.start(Growth { process, before, mark, group, most, samples: 0 });
    }

    fn end(&mut self, outcome: Outcome) -> Outcome {
        let Some(Growth { process, before, mark, most, .. }) = self.sampler.stop() else {
            return outcome;
        };
        let touched = high_water_mark().zip(process.usage()).map_or(0, |(mark_now, now)| {
            let at_most =
                (mark_now + now.anonymous).saturating_sub(now.resident + before.anonymous);
            // Where the call has raised the mark, the kernel has seen the peak. Elsewhere sampling
            // sees a mapping for as long as it lasts, but its last pages only for a moment.
            let unmapped = (before.data + most.data).saturating_sub(now.data.max(before.data));
            if Some(mark_now) > mark { at_most } else { at_most.min(unmapped) }
        });
        let touched = touched.max(most.anonymous);
        let mapped = self.limits.refusing().map(|_| touched.max(most.data));
        self.least_peak = self.least_peak.into_iter().chain(mapped).min();
        trim_heap();
        if self.waits_in_vain < WAITS_IN_VAIN {
            let is_released = await_release(&process, before, most);
            self.waits_in_vain += u32::from(!is_released);
        }
        match self.refusal {
            Refusal::Raises => outcome.with_peak(mapped).with_host_peak(Some(touched)),
            Refusal::Aborts => outcome.with_host_peak(mapped.or(Some(touched))),
        }
    }

    fn release(&mut self) {
        self.roomy = None;
        release_heap();
    }
}

/// Some runtimes free a call's memory on another thread, just after it has returned. The next
/// reading would be wrong, so this waits until usage has stopped falling, and says whether most of
/// the call's `growth` has gone.
fn await_release(process: &Process, before: Usage, growth: Usage) -> bool {
    let is_gone = |now: Usage| {
        now.anonymous <= before.anonymous + growth.anonymous / 2 + STIR
            && now.data <= before.data + growth.data / 2 + STIR
    };
    let (mut least, mut patience) = (u64::MAX, RELEASE_POLLS);
    while let Some(usage) = process.usage().filter(|_| patience > 0) {
        let now = usage.anonymous + usage.data;
        if is_gone(usage) && (now >= least || least == u64::MAX) {
            return true;
        }
        patience = if now < least { RELEASE_POLLS } else { patience - 1 };
        least = least.min(now);
        std::thread::sleep(RELEASE_INTERVAL);
    }
    false
}

/// How far usage has risen since a call began.
struct Growth {
    process: Arc<Process>,
    before: Usage,
    mark: Option<u64>,
    group: Option<(u64, Gauge)>,
    most: Usage,
    samples: u32,
}

impl Growth {
    /// What the children have taken: no more than they hold, nor than the group has grown by.
    fn of_children(&self, own: u64) -> Option<u64> {
        let (before, gauge) = self.group.as_ref()?;
        let outside = gauge.used()?.checked_sub(before + own).filter(|&bytes| bytes > STIR)?;
        Some(held_by_descendants("self").min(outside)).filter(|&bytes| bytes > STIR)
    }
}

impl Watch for Growth {
    fn sample(&mut self) {
        let Some(now) = self.process.usage() else { return };
        let mut touched = now.anonymous.saturating_sub(self.before.anonymous);
        self.samples += 1;
        if self.samples.is_multiple_of(SAMPLES_FOR_EACH_OF_THE_GROUP) {
            touched += self.of_children(touched).unwrap_or(0);
        }
        self.most.anonymous = self.most.anonymous.max(touched);
        self.most.data = self.most.data.max(now.data.saturating_sub(self.before.data));
    }
}
