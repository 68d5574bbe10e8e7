//! Graph capture, and what it forbids while it lasts.

#![allow(clippy::undocumented_unsafe_blocks, reason = "the simulator checks all it is given")]

use std::cell::Cell;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use gpu_core::device::{Capture, RawStream};
use gpu_headroom_sim::SimDevice;

use crate::{Machine, Outcome, Refusal};

/// Which threads may allocate and free during a capture. All three vendors have these modes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CaptureMode {
    /// None.
    Global,
    /// All but the one that is capturing.
    ThreadLocal,
    /// All.
    Relaxed,
}

thread_local! {
    static THREAD_MODE: Cell<CaptureMode> = const { Cell::new(CaptureMode::Global) };
}

pub(crate) struct OpenCapture {
    stream: u64,
    thread: ThreadId,
    mode: CaptureMode,
    is_spoilt: bool,
}

/// Graphs. A capture is one stream's, so it cannot record or wait for events.
impl Machine {
    /// The mode that the vendors give this number. Any other, or none, is a violation.
    pub fn capture_mode(&mut self, number: Option<u32>) -> Outcome<CaptureMode> {
        let modes = [CaptureMode::Global, CaptureMode::ThreadLocal, CaptureMode::Relaxed];
        let mode = number.and_then(|number| modes.get(number as usize).copied());
        mode.ok_or_else(|| self.violation(Refusal::BadValue, "the capture mode is unknown"))
    }

    /// Starts capturing, or aborts the process if the settings say so.
    pub fn begin_capture(&mut self, stream: u64, mode: CaptureMode) -> Outcome {
        let (device, raw) = self.running_stream(stream)?;
        if self.default_streams.get(&device) == Some(&stream) {
            return Err(self.violation(Refusal::Capturing, "the default stream cannot capture"));
        }
        if self.settings().abort_on_capture {
            eprintln!("stand-in: {} aborts on graph capture", self.settings().name);
            std::process::abort();
        }
        self.on(device, |sim| unsafe { sim.begin(raw) })?;
        let thread = thread::current().id();
        self.captures.push(OpenCapture { stream, thread, mode, is_spoilt: false });
        Ok(())
    }

    /// Whether the stream is capturing.
    pub fn is_capturing(&self, stream: u64) -> bool {
        self.captures.iter().any(|open| open.stream == stream)
    }

    /// Stops capturing, also when it fails, and returns the graph.
    pub fn end_capture(&mut self, stream: u64) -> Outcome<u64> {
        let (device, raw) = self.stream(stream)?;
        let ended = self.captures.extract_if(.., |open| open.stream == stream).next();
        let graph = self.on(device, |sim| unsafe { sim.end(raw) })?;
        if ended.is_some_and(|ended| ended.is_spoilt) {
            self.on(device, |sim| unsafe { sim.destroy(graph) })?;
            return Err(Refusal::CaptureSpoilt);
        }
        let handle = self.new_handle();
        self.graphs.insert(handle, (device, Arc::new(graph)));
        Ok(handle)
    }

    /// A second handle to a graph, which is destroyed apart from the first.
    pub fn instantiate(&mut self, graph: u64) -> Outcome<u64> {
        let entry = self.live(self.graphs.get(&graph).cloned(), "graph", graph)?;
        let handle = self.new_handle();
        self.graphs.insert(handle, entry);
        Ok(handle)
    }

    /// Queues a graph's work on a stream of its device.
    pub fn launch(&mut self, graph: u64, stream: u64) -> Outcome {
        let (owner, graph) = self.live(self.graphs.get(&graph).cloned(), "graph", graph)?;
        let (device, stream) = self.running_stream(stream)?;
        self.require(owner == device, "the graph is another device's")?;
        self.on(device, |sim| unsafe { sim.launch(*graph, stream) })
    }

    /// Destroys one handle to a graph. Launches that are queued still run.
    pub fn destroy_graph(&mut self, graph: u64) -> Outcome {
        let entry = self.graphs.get(&graph);
        let entry = entry.map(|(device, raw)| (*device, **raw, Arc::strong_count(raw) == 1));
        let (device, raw, is_last) = self.live(entry, "graph", graph)?;
        let forget = |machine: &mut Self| _ = machine.graphs.remove(&graph);
        self.release(
            device,
            |sim| if is_last { unsafe { sim.destroy(raw) } } else { Ok(()) },
            forget,
        )
    }

    /// Sets which captures restrict this thread, and writes back the earlier setting.
    ///
    /// # Safety
    ///
    /// `mode` is null, or valid for reading and writing.
    pub unsafe fn exchange_capture_mode(&mut self, mode: *mut u32) -> Outcome {
        let wanted = self.capture_mode(unsafe { mode.as_ref() }.copied())?;
        unsafe { self.write(mode, THREAD_MODE.replace(wanted) as u32) }
    }

    /// For a call that is only allowed where every capture, or this thread, is relaxed.
    pub fn refuse_under_strict_capture(&mut self) -> Outcome {
        let forbids = |open: &OpenCapture| match (THREAD_MODE.get(), open.mode) {
            (CaptureMode::Relaxed, _) | (_, CaptureMode::Relaxed) => false,
            (CaptureMode::Global, CaptureMode::Global) => true,
            _ => open.thread == thread::current().id(),
        };
        self.spoil(forbids, "only a relaxed capture allows this call")
    }

    /// Wraps a call that waits or frees. The simulator forbids those to a thread that is capturing,
    /// so where the vendor allows them they are made on another.
    pub(crate) fn waiting<T: Send, F: FnOnce(&SimDevice) -> T + Send>(
        &self,
        call: F,
    ) -> impl FnOnce(&SimDevice) -> T + use<T, F> {
        let is_exempt = self.relaxed_may_wait
            && THREAD_MODE.get() == CaptureMode::Relaxed
            && !self.captures.is_empty();
        move |sim| match is_exempt {
            true => {
                thread::scope(|scope| scope.spawn(|| call(sim)).join()).expect("no call panics")
            }
            false => call(sim),
        }
    }

    /// A live stream and its device, for something that cannot be captured.
    pub fn running_stream(&mut self, stream: u64) -> Outcome<(usize, RawStream)> {
        self.spoil(|open| open.stream == stream, "the stream is capturing")?;
        self.stream(stream)
    }

    pub(crate) fn refuse_if_spoilt(&self, stream: u64) -> Outcome {
        let is_spoilt = self.captures.iter().any(|open| open.stream == stream && open.is_spoilt);
        if is_spoilt { Err(Refusal::CaptureSpoilt) } else { Ok(()) }
    }

    fn spoil(&mut self, forbids: impl Fn(&OpenCapture) -> bool, why: &str) -> Outcome {
        let Some(open) = self.captures.iter_mut().find(|open| forbids(open)) else { return Ok(()) };
        open.is_spoilt = true;
        Err(self.violation(Refusal::Capturing, why))
    }
}
