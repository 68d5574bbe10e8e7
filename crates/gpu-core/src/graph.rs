//! Capturing work once and launching it many times.
//!
//! Each capture records on a stream of its own. What is allocated there is the graph's private
//! pool, which the allocator keeps in place until the graph drops.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use crate::allocation::SharedAllocation;
use crate::device::{Capture, RawGraph};
use crate::error::log_failure;
use crate::pool::{Block, CapturePhase};
use crate::submission::refuse_inside_a_submission;
use crate::timeline::Point;
use crate::users::{Access, History, Users};
use crate::{Context, Device, Error, ErrorKind, Result, Stream};

/// What the stream of a capture knows about it.
pub(crate) enum Private {
    Recording(Touched),
    Held,
    Released,
}

/// The buffers that a capture has used so far, by the address of their shared record.
#[derive(Default)]
pub(crate) struct Touched {
    accesses: BTreeMap<usize, (Weak<SharedAllocation>, Access)>,
    /// Buffers from outside the capture. Its own may drop and be reused within it.
    outsiders: Vec<Arc<SharedAllocation>>,
}

impl Touched {
    fn note(&mut self, allocation: &Arc<SharedAllocation>, access: Access, is_private: bool) {
        let entry = self.accesses.entry(Arc::as_ptr(allocation).addr()).or_insert_with(|| {
            self.outsiders.extend((!is_private).then(|| Arc::clone(allocation)));
            (Arc::downgrade(allocation), access)
        });
        entry.1 = entry.1.max(access);
    }

    fn survivors(self) -> Vec<(Arc<SharedAllocation>, Access)> {
        let accesses = self.accesses.into_values();
        accesses.filter_map(|(weak, access)| Some((weak.upgrade()?, access))).collect()
    }
}

impl Stream {
    /// Notes a use for the graph, unless the capture has just ended. Returns whether it did.
    pub(crate) fn note_captured(&self, allocation: &Arc<SharedAllocation>, access: Access) -> bool {
        let Private::Recording(touched) = &mut *self.0.private.lock() else { return false };
        touched.note(allocation, access, allocation.home == *self);
        true
    }

    /// Takes note of a new block on the stream of a capture. It may be memory that the graph uses
    /// as scratch, so each launch writes it, whether or not the graph names it.
    #[cold]
    pub(crate) fn claim_for_graph(&self, block: Block) -> Result<Arc<SharedAllocation>> {
        let shared =
            SharedAllocation::new(block, self.clone(), Users::at_home(History::fresh(self.now())));
        match &mut *self.0.private.lock() {
            Private::Recording(touched) => touched.note(&shared, Access::Write, true),
            Private::Held => return Err(Error::invalid_input("the stream's capture has ended")),
            Private::Released => {}
        }
        Ok(shared)
    }
}

/// Captured work. It keeps every buffer that it touches alive, and its scratch memory reserved.
pub struct Graph {
    /// `None` while recording, and if that failed.
    raw: Option<RawGraph>,
    private: Stream,
    last_launch: Option<(Stream, Point)>,
    /// In the order of their addresses, in which every launch locks them.
    buffers: Vec<(Arc<SharedAllocation>, Access)>,
}

impl Context {
    /// Captures the work that `work` queues on the stream that it is given, without running it.
    /// Returns the graph and what `work` returned, such as output buffers.
    ///
    /// That stream can allocate, fill, copy on the device and launch kernels; it cannot wait or
    /// copy to or from the host. Where [the gate](crate::device::DeviceInfo::why_no_graphs) is
    /// closed this is [`ErrorKind::Unsupported`]; [`Repeatable`](crate::Repeatable) runs either way.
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
        let private = Stream::create_private(context)?;
        // SAFETY: the stream is attached, and new.
        unsafe { context.pool().set_capture_phase(private.id(), CapturePhase::Recording) }?;
        let graph = Self { raw: None, private, last_launch: None, buffers: Vec::new() };
        // SAFETY: the stream is alive, and this device's.
        context.call(|device| unsafe { capture_of(device)?.begin(graph.private.raw()) })?;
        context.0.captures.fetch_add(1, Ordering::AcqRel);
        *graph.private.0.private.lock() = Private::Recording(Touched::default());
        graph.private.0.is_capturing.store(true, Ordering::Release);
        Ok(graph)
    }

    /// Stops recording, unless it has stopped.
    fn end(&mut self) -> Result<()> {
        let (stream, context) = (&self.private, self.private.context());
        stream.0.origin.expect_here()?;
        if !stream.is_capturing() {
            return Ok(());
        }
        // Work that another thread has noted for the graph must not be queued after its end.
        let (phase, ended) = stream.0.timeline.once_queued(Point::MAX, || {
            let phase = std::mem::replace(&mut *stream.0.private.lock(), Private::Held);
            stream.0.is_capturing.store(false, Ordering::Release);
            // SAFETY: the stream is capturing, and `Context::capture` has not changed threads.
            (phase, capture_of(&**context.device()).and_then(|c| unsafe { c.end(stream.raw()) }))
        });
        context.0.captures.fetch_sub(1, Ordering::AcqRel);
        if let Private::Recording(touched) = phase {
            self.buffers = touched.survivors();
        }
        self.raw = Some(ended.inspect_err(|error| context.note_failure(error))?);
        // SAFETY: the stream is attached, and has stopped recording.
        unsafe { context.pool().set_capture_phase(stream.id(), CapturePhase::Held) }
    }

    /// Queues the captured work on `stream`, after other uses of its buffers and earlier launches.
    ///
    /// It waits for a [`Submission`](crate::Submission) on another thread only if that conflicts
    /// with the graph, and is refused on a thread that holds one.
    pub fn launch(&mut self, stream: &Stream) -> Result<()> {
        let context = stream.context();
        stream.0.origin.expect_here()?;
        context.expect_same(self.private.context(), "graph")?;
        stream.refuse_while_capturing("launch a graph")?;
        refuse_inside_a_submission("launch a graph")?;
        let Some(raw) = self.raw else { return Ok(()) };

        // A graph reaches its buffers without borrowing them. So it keeps new uses out until its
        // work is queued, and lets those that came first queue theirs.
        let mut locked = loop {
            let locked: Vec<_> = self.buffers.iter().map(|(held, _)| held.users.lock()).collect();
            let rival = self.buffers.iter().zip(&locked).find_map(|((held, access), users)| {
                users.unqueued_conflict(&held.home, stream, *access)
            });
            let Some((other, point)) = rival else { break locked };
            drop(locked);
            other.0.timeline.once_queued(point, || ());
        };
        let submission = stream.submission();
        for ((held, access), users) in self.buffers.iter().zip(&mut locked) {
            held.admit(users, stream, submission.use_to(*access))?;
        }
        match &self.last_launch {
            Some((last, point)) => stream.follow(last, *point)?,
            None => stream.follow(&self.private, Point::MAX)?,
        }
        self.last_launch = Some((stream.clone(), submission.point()));
        // SAFETY: the graph's buffers know that this stream uses them, and its private pool is
        // held until the private stream has followed `last_launch`.
        context.call(|device| unsafe { capture_of(device)?.launch(raw, stream.raw()) })
    }

    /// Whether it holds memory whose buffer has been dropped.
    pub(crate) fn outlives_a_buffer(&self) -> bool {
        self.buffers.iter().any(|(held, _)| !held.has_buffer())
    }

    fn release_private_pool(&self) -> Result<()> {
        if let Some((last, point)) = &self.last_launch {
            // Giving up here would keep the graph's memory, and so the whole pool, for good.
            self.private.follow(last, *point).or_else(|_| last.synchronize())?;
        }
        *self.private.0.private.lock() = Private::Released;
        let pool = self.private.context().pool();
        // SAFETY: the stream is attached, and now ordered after every launch.
        unsafe { pool.set_capture_phase(self.private.id(), CapturePhase::Released) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if self.private.0.origin.is_elsewhere() {
            return;
        }
        log_failure("end an abandoned capture", self.end());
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
