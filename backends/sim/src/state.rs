//! Everything behind a device's lock, and what happens around every call.

use std::thread::{self, ThreadId};

use gpu_core::device::{RawEvent, RawGraph, RawStream};
use gpu_core::{Error, ErrorKind, Result, display_size};
use slotmap::{DefaultKey, Key, KeyData, SlotMap};

use crate::checker::{Checked, Failure, Violations, dead, require};
use crate::faults::Faults;
use crate::memory::Memory;
use crate::timeline::{Holds, Point, Recording, Timeline};
use crate::work::{Span, Work};
use crate::{Call, Counters, Live, Progress, SimBuilder, ViolationKind};

/// Under [`Progress::Seeded`], one call in this many advances a stream.
const CALLS_PER_ADVANCE: u8 = 4;

pub(crate) fn key(handle: u64) -> DefaultKey {
    KeyData::from_ffi(handle).into()
}

struct OpenCapture {
    stream: RawStream,
    thread: ThreadId,
    work: Vec<Work>,
}

pub(crate) struct State {
    progress: Progress,
    rng: fastrand::Rng,
    pub(crate) is_lost: bool,
    pub(crate) memory: Memory,
    pub(crate) timeline: Timeline,
    pub(crate) faults: Faults,
    pub(crate) counters: Counters,
    pub(crate) violations: Violations,
    /// The lane of each stream.
    streams: SlotMap<DefaultKey, usize>,
    events: SlotMap<DefaultKey, Option<Recording>>,
    graphs: SlotMap<DefaultKey, Vec<Work>>,
    captures: Vec<OpenCapture>,
}

impl State {
    pub(crate) fn new(settings: &SimBuilder) -> Self {
        let mut rng = fastrand::Rng::with_seed(settings.seed);
        Self {
            progress: settings.progress,
            faults: Faults::new(rng.fork()),
            rng,
            is_lost: false,
            memory: Memory::new(settings),
            timeline: Timeline::default(),
            counters: Counters::default(),
            violations: Violations::default(),
            streams: SlotMap::new(),
            events: SlotMap::new(),
            graphs: SlotMap::new(),
            captures: Vec::new(),
        }
    }

    pub(crate) fn live(&self) -> Live {
        let (streams, events, graphs) = (self.streams.len(), self.events.len(), self.graphs.len());
        Live { streams, events, graphs, ..self.memory.live() }
    }

    /// Makes one driver call: it may be struck by a fault, and other work may advance behind it.
    #[inline]
    pub(crate) fn call<T>(
        &mut self,
        call: Call,
        body: impl FnOnce(&mut Self) -> Checked<T>,
    ) -> Result<T> {
        if self.is_lost {
            return Err(lost());
        }
        if let Some(kind) = self.faults.strike(call) {
            return Err(self.inject(call, kind));
        }
        if !self.captures.is_empty() && call.disturbs_capture() {
            self.check_not_capturing(call);
        }
        let value = body(self).map_err(|failure| self.fail(call, failure))?;
        self.counters.calls[call as usize] += 1;
        self.advance();
        Ok(value)
    }

    /// As [`call`](Self::call), for giving something back. A lost device still takes it, so that
    /// leak checks hold afterwards.
    pub(crate) fn release(
        &mut self,
        call: Call,
        body: impl Fn(&mut Self) -> Checked<()>,
    ) -> Result<()> {
        let outcome = self.call(call, &body);
        if self.is_lost {
            _ = body(self);
        }
        outcome
    }

    #[cold]
    fn inject(&mut self, call: Call, kind: ErrorKind) -> Error {
        self.counters.faults += 1;
        if kind == ErrorKind::DeviceLost {
            self.lose();
            return lost();
        }
        Error::new(kind, format!("the simulated device failed {call:?} with an injected {kind:?}"))
    }

    #[cold]
    fn fail(&mut self, call: Call, failure: Failure) -> Error {
        match failure {
            Failure::Misuse(kind, message) => {
                let message = format!("{call:?}: {message}");
                self.violations.report(kind, message.clone());
                Error::invalid_input(message)
            }
            Failure::Refused(bytes) => {
                self.counters.refused += 1;
                let (asked, free) = (display_size(bytes), display_size(self.memory.free_bytes()));
                let message = format!("out of device memory: asked for {asked} with {free} free");
                Error::new(ErrorKind::OutOfMemory, message)
            }
            Failure::Error(error) => error,
        }
    }

    pub(crate) fn lose(&mut self) {
        self.is_lost = true;
        self.timeline.abandon();
    }

    /// Runs what the device would have run by itself.
    #[inline]
    fn advance(&mut self) {
        if self.seed_says_run() {
            self.timeline.run_some(&mut self.rng, &mut self.memory);
        }
        self.catch_up();
    }

    #[inline]
    fn seed_says_run(&mut self) -> bool {
        self.progress == Progress::Seeded && self.rng.u8(..CALLS_PER_ADVANCE) == 0
    }

    /// Under [`Progress::Eager`], runs all that is not held back.
    #[inline]
    pub(crate) fn catch_up(&mut self) {
        if self.progress == Progress::Eager {
            self.timeline.run_all(Holds::Respect, &mut self.memory);
        }
    }

    pub(crate) fn run_to(&mut self, goal: Point) {
        self.timeline.run_to(goal, Holds::Override, &mut self.memory);
    }

    pub(crate) fn run_all(&mut self) {
        self.timeline.run_all(Holds::Override, &mut self.memory);
    }

    #[inline]
    pub(crate) fn lane(&self, stream: RawStream) -> Checked<usize> {
        self.streams.get(key(stream.0)).copied().ok_or_else(|| dead("stream", stream.0))
    }

    /// The lane of a stream, for something that cannot be captured.
    #[inline]
    pub(crate) fn running_lane(&self, stream: RawStream) -> Checked<usize> {
        if self.is_capturing(stream) {
            let message = format!("stream {:#x} is capturing", stream.0);
            return Err(Failure::Misuse(ViolationKind::DuringCapture, message));
        }
        self.lane(stream)
    }

    pub(crate) fn create_stream(&mut self) -> RawStream {
        let lane = self.timeline.open_lane();
        let handle = self.streams.insert(lane).data().as_ffi();
        self.timeline[lane].handle = handle;
        RawStream(handle)
    }

    pub(crate) fn destroy_stream(&mut self, stream: RawStream) -> Checked<()> {
        let lane = self.running_lane(stream)?;
        self.streams.remove(key(stream.0));
        self.timeline[lane].is_owned = false;
        self.timeline[lane].is_held = false;
        Ok(())
    }

    pub(crate) fn create_event(&mut self) -> RawEvent {
        RawEvent(self.events.insert(None).data().as_ffi())
    }

    pub(crate) fn destroy_event(&mut self, event: RawEvent) -> Checked<()> {
        self.events.remove(key(event.0)).map(drop).ok_or_else(|| dead("event", event.0))
    }

    #[inline]
    fn recording(&self, event: RawEvent) -> Checked<Option<&Recording>> {
        self.events.get(key(event.0)).map(Option::as_ref).ok_or_else(|| dead("event", event.0))
    }

    #[inline]
    pub(crate) fn record(&mut self, event: RawEvent, stream: RawStream) -> Checked<()> {
        let lane = self.running_lane(stream)?;
        let slot = self.events.get_mut(key(event.0)).ok_or_else(|| dead("event", event.0))?;
        *slot = Some(self.timeline.record(lane));
        Ok(())
    }

    #[inline]
    pub(crate) fn poll(&mut self, event: RawEvent) -> Checked<bool> {
        let Some(&Recording { point, .. }) = self.recording(event)? else { return Ok(true) };
        // Favouring the polled stream bounds a polling loop, however many streams there are.
        if self.seed_says_run() {
            self.timeline.run_to(point, Holds::Respect, &mut self.memory);
        }
        Ok(self.timeline.has_reached(point))
    }

    pub(crate) fn wait(&mut self, event: RawEvent) -> Checked<()> {
        if let Some(&Recording { point, .. }) = self.recording(event)? {
            self.run_to(point);
        }
        Ok(())
    }

    pub(crate) fn queue_wait(&mut self, stream: RawStream, event: RawEvent) -> Checked<()> {
        let lane = self.running_lane(stream)?;
        if let Some(recording) = self.recording(event)?.cloned() {
            self.timeline.push_wait(lane, &recording);
        }
        Ok(())
    }

    /// Queues work, or adds it to the graph that the stream is capturing.
    pub(crate) fn submit(&mut self, work: Work, stream: RawStream) -> Checked<()> {
        let lane = self.lane(stream)?;
        work.uses().try_for_each(|(span, _)| self.memory.require_backed(span))?;
        if let Work::Copy { to, from } = work {
            require(!to.overlaps(from), "the two ranges overlap")?;
        }
        if let Some(capture) = self.captures.iter_mut().find(|open| open.stream == stream) {
            capture.work.push(work);
            return Ok(());
        }
        if let Some((other, rival)) = self.timeline.racing_with(lane, work) {
            let message = format!(
                "{work} on stream {:#x} is not ordered after {rival} on stream {other:#x}",
                stream.0
            );
            self.violations.report(ViolationKind::Race, message);
        }
        self.timeline.push(lane, work);
        Ok(())
    }

    /// Reports unfinished work that touches memory which has just gone away.
    pub(crate) fn check_unused(&mut self, span: Span) {
        if let Some((stream, work)) = self.timeline.touching(span) {
            let message = format!("{span} went away before {work} on stream {stream:#x} had run");
            self.violations.report(ViolationKind::FreedInUse, message);
        }
    }

    /// Other threads may go on as usual during a capture, as on real drivers.
    fn check_not_capturing(&mut self, call: Call) {
        let this_thread = thread::current().id();
        if self.captures.iter().any(|open| open.thread == this_thread) {
            let message = format!("{call:?} was called by a thread that is capturing a graph");
            self.violations.report(ViolationKind::DuringCapture, message);
        }
    }

    #[inline]
    fn is_capturing(&self, stream: RawStream) -> bool {
        self.captures.iter().any(|open| open.stream == stream)
    }

    pub(crate) fn begin_capture(&mut self, stream: RawStream) -> Checked<()> {
        self.running_lane(stream)?;
        self.captures.push(OpenCapture { stream, thread: thread::current().id(), work: vec![] });
        Ok(())
    }

    pub(crate) fn end_capture(&mut self, stream: RawStream) -> Result<RawGraph> {
        // The capture stops even if the call fails.
        let capture = self.captures.extract_if(.., |open| open.stream == stream).next();
        self.call(Call::EndCapture, |state| {
            let capture = capture.ok_or_else(|| dead("capture on stream", stream.0))?;
            require(capture.thread == thread::current().id(), "another thread began the capture")?;
            Ok(RawGraph(state.graphs.insert(capture.work).data().as_ffi()))
        })
    }

    pub(crate) fn launch(&mut self, graph: RawGraph, stream: RawStream) -> Checked<()> {
        self.running_lane(stream)?;
        let work = self.graphs.get(key(graph.0)).ok_or_else(|| dead("graph", graph.0))?;
        work.clone().into_iter().try_for_each(|work| self.submit(work, stream))
    }

    pub(crate) fn destroy_graph(&mut self, graph: RawGraph) -> Checked<()> {
        self.graphs.remove(key(graph.0)).map(drop).ok_or_else(|| dead("graph", graph.0))
    }
}

#[cold]
fn lost() -> Error {
    Error::new(ErrorKind::DeviceLost, "the simulated device is lost")
}
