//! Says where a program's memory went, why its requests failed and what would help.

mod causes;
mod findings;
mod layout;
mod leaks;
mod lines;
mod page;
mod steps;
mod text;
mod timeline;

use gpu_core::Result;
use serde::Serialize;

pub use self::causes::{Cause, Diagnosis};
use self::layout::Layout;
pub use self::leaks::Leak;
pub use self::lines::LineUse;
use self::timeline::Timeline;
use crate::analysis::input::HOW_TO_RECORD;
use crate::analysis::paths::without_place;
use crate::analysis::replay::Replay;
use crate::analysis::trace::{Origin, Trace};

/// The answer for one device. It displays as one screen of text, and serializes to the JSON of
/// `gpu-headroom explain`. Sizes are bytes.
///
/// ```
/// use gpu_trace::{Explanation, Trace};
///
/// let rows = "op,id,bytes,stream\nalloc,a,3000000,0\nalloc,b,500,0\nfree,a,,\n";
/// let explanation = Explanation::new(&Trace::choose(gpu_trace::read(rows.as_bytes())?, None)?)?;
/// assert_eq!(explanation.peak_live_bytes, 3_000_500);
/// assert!(explanation.diagnoses.is_empty() && explanation.leaks.is_empty());
/// println!("{explanation}");
/// # Ok::<(), gpu_core::Error>(())
/// ```
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    /// The device's number in the program that was traced.
    pub device: usize,
    /// Whether the file has events, and not only the state at its end.
    pub has_history: bool,
    /// Whether those are only the latest events, so that a failure may have been dropped.
    pub is_truncated: bool,
    /// Whether the events show a loop of enough steps to look for leaks in.
    pub has_steps: bool,
    /// How many streams were used.
    pub streams: usize,
    /// The most that was requested and not yet freed.
    pub peak_live_bytes: u64,
    /// The most that the allocator held.
    pub peak_reserved_bytes: u64,
    /// What was live before the first event.
    pub start_live_bytes: u64,
    /// What the allocator held then.
    pub start_reserved_bytes: u64,
    /// What was live after the last event.
    pub end_live_bytes: u64,
    /// What the allocator held then.
    pub end_reserved_bytes: u64,
    /// The requests that failed, in order, as they were recorded.
    pub ooms: Vec<Oom>,
    /// Why each of them failed.
    pub diagnoses: Vec<Diagnosis>,
    /// The source lines whose memory grows from step to step, largest first.
    pub leaks: Vec<Leak>,
    /// Every source line that allocated, with the one that held the most at the peak first.
    pub lines: Vec<LineUse>,
    /// The smallest device on which our pool serves every request, the failed ones included.
    /// `None` if 16 TiB would not do.
    pub smallest_device_bytes: Option<u64>,
    /// What the file cannot tell, and how to record one that can.
    pub notes: Vec<String>,
    #[serde(skip)]
    origin: Origin,
    #[serde(skip)]
    knows_device_size: bool,
    #[serde(skip)]
    has_stacks: bool,
    #[serde(skip)]
    timeline: Timeline,
    #[serde(skip)]
    layout: Layout,
}

/// A request that failed for lack of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Oom {
    /// The bytes asked for.
    pub size: u64,
    /// The bytes that the device had free.
    pub device_free: u64,
}

impl Explanation {
    /// Explains `trace`, in time and memory that grow in step with its length.
    pub fn new(trace: &Trace) -> Result<Self> {
        let placed = (trace.origin == Origin::Rows).then(|| Replay::place(trace)).transpose()?;
        let trace = placed.as_ref().unwrap_or(trace);
        let timeline = Timeline::of(trace);
        let layout = Layout::after(trace, timeline.events_to_peak);
        let leaks = leaks::find(trace, timeline.peak.live);
        let ooms = trace.failures.iter().map(|f| Oom { size: f.bytes, device_free: f.device_free });
        Ok(Self {
            device: trace.device,
            has_history: trace.has_history(),
            is_truncated: trace.has_history() && trace.is_truncated,
            streams: trace.streams,
            peak_live_bytes: timeline.peak.live,
            peak_reserved_bytes: timeline.peak.reserved,
            start_live_bytes: timeline.start.live,
            start_reserved_bytes: timeline.start.reserved,
            end_live_bytes: timeline.end.live,
            end_reserved_bytes: timeline.end.reserved,
            ooms: ooms.collect(),
            diagnoses: causes::diagnose(trace, timeline.peak.reserved)?,
            has_steps: leaks.is_some(),
            leaks: leaks.unwrap_or_default(),
            lines: lines::tabulate(trace, timeline.events_to_peak),
            smallest_device_bytes: Replay::smallest_device(trace)?,
            notes: note(trace).into_iter().collect(),
            origin: trace.origin,
            knows_device_size: trace.device_size.is_some(),
            has_stacks: !trace.stacks.is_empty(),
            timeline,
            layout,
        })
    }

    /// One page that needs no other file and no network, headed by `title`. It is meant to be
    /// shared, so it names source files without the folders that they lay in.
    pub fn to_html(&self, title: &str) -> Result<String> {
        let mut shared = self.clone();
        let lines = shared.lines.iter_mut().map(|line| &mut line.source);
        let leaks = shared.leaks.iter_mut().map(|leak| &mut leak.source);
        let failures = shared.diagnoses.iter_mut().map(|diagnosis| &mut diagnosis.source);
        for source in lines.chain(leaks).chain(failures) {
            source.file = without_place(&source.file).to_owned();
        }
        page::render(&shared, title)
    }

    /// In percent.
    fn share_of_peak(&self, line: &LineUse) -> f64 {
        100.0 * line.at_peak_bytes as f64 / self.peak_live_bytes.max(1) as f64
    }
}

fn note(trace: &Trace) -> Option<String> {
    match trace.origin {
        Origin::Snapshot { .. } if !trace.has_history() => Some(format!(
            "The snapshot has no history, so it shows one moment, and no failure or leak can be \
             seen. To record one, {HOW_TO_RECORD}."
        )),
        Origin::Snapshot { .. } if trace.is_truncated => Some(format!(
            "The history holds only its latest {}. To keep them all, pass a larger max_entries to \
             _record_memory_history(), and not True, which keeps one.",
            match trace.events.len() - trace.prologue {
                1 => "1 event".into(),
                count => format!("{count} events"),
            }
        )),
        Origin::Snapshot { .. } if trace.stacks.is_empty() => Some(
            "The snapshot has no call stacks. To see source lines, leave the arguments of \
             _record_memory_history() at their defaults."
                .into(),
        ),
        Origin::Rows => Some(
            "A plain trace has no source lines. Reserved memory and the layout are those of \
             gpu-headroom's pool with no limit."
                .into(),
        ),
        _ => None,
    }
}
