//! Capturing work once and launching it many times.
//!
//! Each capture records on a stream of its own. What is allocated there is the graph's private
//! pool, which the allocator keeps in place until the graph drops.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use crate::allocation::{Access, Allocation};
use crate::device::{Capture, RawGraph};
use crate::error::log_failure;
use crate::pool::CapturePhase;
use crate::{Context, Device, Error, ErrorKind, Result, Stream};

/// The buffers that a capture has used so far, by the address of their shared record.
#[derive(Default)]
pub(crate) struct Touched {
    accesses: HashMap<usize, (Weak<Allocation>, Access)>,
    /// Buffers from outside the capture. Its own may drop and be reused within it.
    outsiders: Vec<Arc<Allocation>>,
}

impl Touched {
    pub(crate) fn note(&mut self, allocation: Arc<Allocation>, access: Access, is_private: bool) {
        let entry = self.accesses.entry(Arc::as_ptr(&allocation).addr()).or_insert_with(|| {
            self.outsiders.extend((!is_private).then(|| Arc::clone(&allocation)));
            (Arc::downgrade(&allocation), access)
        });
        entry.1 = entry.1.max(access);
    }

    fn survivors(self) -> Vec<(Arc<Allocation>, Access)> {
        let accesses = self.accesses.into_values();
        accesses.filter_map(|(weak, access)| Some((weak.upgrade()?, access))).collect()
    }
}

/// Captured work. It keeps every buffer that it touches alive, and its scratch memory reserved.
pub struct Graph {
    /// `None` while recording, and if that failed.
    raw: Option<RawGraph>,
    private: Stream,
    last_launch: Option<Stream>,
    buffers: Vec<(Arc<Allocation>, Access)>,
}

impl Context {
    /// Captures the work that `work` queues on the stream that it is given, without running it.
    /// Returns the graph and what `work` returned, such as output buffers.
    ///
    /// That stream can allocate, fill, copy on the device and launch kernels; it cannot wait or
    /// copy to or from the host. Where [the gate](crate::device::DeviceInfo::why_no_graphs) is
    /// closed this is [`ErrorKind::Unsupported`]; [`Repeatable`] runs either way.
    pub fn capture<R, E: From<Error>>(
        &self,
        work: impl FnOnce(&Stream) -> Result<R, E>,
    ) -> Result<(Graph, R), E> {
        if let Some(reason) = self.info().why_no_graphs() {
            return Err(Error::new(ErrorKind::Unsupported, reason).into());
        }
        let mut graph = Graph::begin(self)?;
        let output = work(&graph.private)?;
        graph.end()?;
        Ok((graph, output))
    }
}

fn capture_of(device: &dyn Device) -> Result<&dyn Capture> {
    let absent = || Error::new(ErrorKind::Unsupported, "this device cannot capture graphs");
    device.capture().ok_or_else(absent)
}

impl Graph {
    fn begin(context: &Context) -> Result<Self> {
        let private = context.stream()?;
        // SAFETY: the stream is attached, and new.
        unsafe { context.pool().set_capture_phase(private.id(), CapturePhase::Recording) }?;
        let graph = Self { raw: None, private, last_launch: None, buffers: Vec::new() };
        // SAFETY: the stream is alive, and this device's.
        context.call(|device| unsafe { capture_of(device)?.begin(graph.private.raw()) })?;
        context.0.captures.fetch_add(1, Ordering::AcqRel);
        *graph.private.0.capture.lock() = Some(Touched::default());
        Ok(graph)
    }

    /// Stops recording, unless it has stopped.
    fn end(&mut self) -> Result<()> {
        let context = self.private.context();
        let _no_submissions = context.0.submissions.write();
        let Some(touched) = self.private.0.capture.lock().take() else { return Ok(()) };
        self.buffers = touched.survivors();
        // SAFETY: the stream is capturing, and `Context::capture` has not changed threads.
        let ended =
            capture_of(&**context.device()).and_then(|c| unsafe { c.end(self.private.raw()) });
        context.0.captures.fetch_sub(1, Ordering::AcqRel);
        self.raw = Some(ended.inspect_err(|error| context.note_failure(error))?);
        // SAFETY: the stream is attached, and has stopped recording.
        unsafe { context.pool().set_capture_phase(self.private.id(), CapturePhase::Held) }
    }

    /// Queues the captured work on `stream`, after other uses of its buffers and earlier launches.
    pub fn launch(&mut self, stream: &Stream) -> Result<()> {
        let context = stream.context();
        context.expect_same(self.private.context(), "graph")?;
        stream.refuse_while_capturing("launch a graph")?;
        let Some(raw) = self.raw else { return Ok(()) };

        let _no_submissions = context.0.submissions.write();
        let _queueing = stream.queueing();
        for (allocation, access) in &self.buffers {
            allocation.access(stream, *access)?;
        }
        stream.follow(self.last_launch.as_ref().unwrap_or(&self.private))?;
        self.last_launch = Some(stream.clone());
        // SAFETY: the graph's buffers know that this stream uses them, and its private pool is
        // held until the private stream has followed `last_launch`.
        context.call(|device| unsafe { capture_of(device)?.launch(raw, stream.raw()) })
    }

    fn release_private_pool(&self) -> Result<()> {
        if let Some(last) = &self.last_launch {
            // Giving up here would keep the graph's memory, and so the whole pool, for good.
            self.private.follow(last).or_else(|_| last.synchronize())?;
        }
        let pool = self.private.context().pool();
        // SAFETY: the stream is attached, and now ordered after every launch.
        unsafe { pool.set_capture_phase(self.private.id(), CapturePhase::Released) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if self.raw.is_none() {
            log_failure("end an abandoned capture", self.end());
        }
        if let Some(raw) = self.raw {
            let capture = capture_of(&**self.private.context().device());
            // SAFETY: the graph is alive, and is not used again.
            log_failure("destroy a graph", capture.and_then(|c| unsafe { c.destroy(raw) }));
        }
        log_failure("release a graph's memory", self.release_private_pool());
    }
}

impl std::fmt::Debug for Graph {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Graph").field("buffers", &self.buffers.len()).finish_non_exhaustive()
    }
}

/// Work that runs as a graph where the capture gate allows, and plainly elsewhere.
///
/// Where it is captured, the closure runs only the first time. So it must queue the same work on
/// the same buffers on every call, and keep to what [`Context::capture`] allows.
#[derive(Debug, Default)]
pub struct Repeatable {
    graph: Option<Graph>,
}

impl Repeatable {
    /// Work that has not run yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Queues the work on `stream` once.
    pub fn run<E: From<Error>>(
        &mut self,
        stream: &Stream,
        work: impl FnOnce(&Stream) -> Result<(), E>,
    ) -> Result<(), E> {
        let context = stream.context();
        let graph = match &mut self.graph {
            Some(graph) => graph,
            None if context.info().why_no_graphs().is_some() => return work(stream),
            none => none.insert(context.capture(work)?.0),
        };
        Ok(graph.launch(stream)?)
    }

    /// Whether the work runs as a graph.
    pub fn is_captured(&self) -> bool {
        self.graph.is_some()
    }
}
