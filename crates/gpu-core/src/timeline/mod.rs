//! A stream's progress, as the safe layer and the pool both see it.
//!
//! A [`Clock`] numbers the stream's history in rising [`Point`]s. A buffer notes the point of its
//! last use, and a freed block the point of its free, which costs no driver call. A [`Mark`] is one
//! event that covers every earlier point, so that the host or another stream can wait for them.

mod clock;
mod mark;

use std::collections::VecDeque;
use std::sync::Arc;

use smallvec::SmallVec;

use self::clock::Coverage;
pub use self::clock::{Clock, Point};
use self::mark::Events;
pub use self::mark::Mark;
use crate::device::RawStream;
use crate::sync::{Condvar, Mutex};
use crate::{Device, Error, Result};

/// Drivers limit events, so a stream that runs far ahead gets coarser marks instead of more.
const MOST_MARKS: usize = 256;
/// With no event to spare, completed ones are looked for once in this many marks.
const MARKS_PER_POLL: usize = 16;

/// One stream's clock and unfinished marks. It outlives the stream.
pub struct Timeline {
    events: Arc<Events>,
    state: Mutex<State>,
    submission_ended: Condvar,
}

struct State {
    /// Alive as long as it is here.
    stream: Option<RawStream>,
    /// Oldest first.
    marks: VecDeque<Mark>,
    /// The submissions that may have yet to queue their work, oldest first.
    open: SmallVec<[Point; 2]>,
}

impl State {
    fn stream(&self) -> Result<RawStream> {
        self.stream.ok_or_else(|| Error::invalid_input("the stream has been dropped"))
    }

    fn is_queueing(&self, submission: Point) -> bool {
        self.open.first().is_some_and(|&oldest| oldest <= submission)
    }
}

/// What a pool needs. While another library captures the stream, none of it touches the stream.
impl Timeline {
    /// Where the stream stands.
    pub fn clock(&self) -> &Arc<Clock> {
        &self.events.clock
    }

    /// Whether another library is capturing the stream into a graph.
    pub fn is_captured_elsewhere(&self) -> Result<bool> {
        self.is_off_limits(&self.state.lock())
    }

    /// The earliest mark that covers `point`, recorded now if there is none. `None` if the point
    /// is reached, or if the stream is gone or captured, so that nothing can be waited for.
    pub fn covering(&self, point: Point) -> Result<Option<Mark>> {
        let mut state = self.state.lock();
        if self.is_off_limits(&state)? { Ok(None) } else { self.cover(&mut state, point) }
    }

    /// A mark behind all the work that can be waited for: a new one or, once the stream is gone,
    /// its last. `None` if there is no such work.
    pub fn last_mark(&self) -> Result<Option<Mark>> {
        let mut state = self.state.lock();
        if state.stream.is_some() && !self.is_off_limits(&state)? {
            self.record(&mut state)?;
        }
        self.forget_completed(&mut state);
        Ok(state.marks.back().cloned())
    }

    /// Asks the driver how far the stream has got, and moves the clock. With a `point`, it first
    /// makes sure that a mark covers it.
    pub fn catch_up(&self, point: Option<Point>) -> Result<()> {
        let mut state = self.state.lock();
        if self.is_off_limits(&state)? {
            return Ok(());
        }
        self.cover(&mut state, point.unwrap_or(0))?;
        self.poll(&mut state)
    }

    /// Polls, and then marks the present ahead of need, so that the mark does not also wait for
    /// later work. Does nothing where it would have to wait for another thread.
    pub fn try_mark(&self) -> Result<()> {
        let Some(mut state) = self.state.try_lock() else { return Ok(()) };
        if state.stream.is_none() || self.is_off_limits(&state)? {
            return Ok(());
        }
        self.poll(&mut state)?;
        self.record(&mut state).map(drop)
    }

    /// Makes the stream's later work wait for a mark, without blocking the host.
    pub fn wait_for(&self, mark: &Mark) -> Result<()> {
        let device = &self.events.device;
        let foreign =
            || Error::invalid_input("the event belongs to another device than the stream");
        let (event, state) = (mark.event_of(device).ok_or_else(foreign)?, self.state.lock());
        // SAFETY: both are this device's. The lock keeps the stream alive, and the mark the event.
        unsafe { device.queue_wait(state.stream()?, event) }
    }

    /// Blocks until the stream's work has completed, which needs no event.
    ///
    /// # Safety
    ///
    /// The stream is not destroyed meanwhile.
    pub unsafe fn synchronize(&self) -> Result<()> {
        let state = self.state.lock();
        let (stream, coverage) = (state.stream()?, self.advance(&state));
        drop(state);
        // SAFETY: the caller's promise.
        unsafe { self.events.device.synchronize(stream) }?;
        self.clock().reach(coverage);
        Ok(())
    }
}

/// What the safe layer needs.
impl Timeline {
    /// # Safety
    ///
    /// The stream is this device's, and stays alive until [`close`](Self::close).
    pub(crate) unsafe fn new(device: Arc<dyn Device>, stream: RawStream) -> Self {
        let state = State { stream: Some(stream), marks: VecDeque::new(), open: SmallVec::new() };
        let events = Arc::new(Events::new(device));
        Self { events, state: Mutex::new(state), submission_ended: Condvar::default() }
    }

    /// Lets go of the stream. The marks so far stay valid.
    pub(crate) fn close(&self) {
        let mut state = self.state.lock();
        state.stream = None;
        self.forget_completed(&mut state);
        self.events.close();
    }

    /// Marks the work that is queued so far.
    pub(crate) fn mark(&self) -> Result<Mark> {
        self.record(&mut self.state.lock())
    }

    /// Marks a submission that has just ended, so that a wait for it is for nothing later. A
    /// stream that is far ahead goes without, rather than trade one event for another each time.
    pub(crate) fn mark_ahead_of_need(&self, may_poll: bool) -> Result<()> {
        let mut state = self.state.lock();
        self.forget_completed(&mut state);
        let marks = state.marks.len();
        let is_poll_due = marks.is_multiple_of(MARKS_PER_POLL) && !self.events.has_spare();
        let is_poll_due = marks > 0 && (is_poll_due || marks == MOST_MARKS);
        if may_poll && is_poll_due && !self.is_off_limits(&state)? {
            self.poll(&mut state)?;
        }
        if state.marks.len() < MOST_MARKS { self.record(&mut state).map(drop) } else { Ok(()) }
    }

    /// The earliest mark behind the work of a submission, unless that is known to have finished.
    pub(crate) fn mark_after(&self, submission: Point) -> Result<Option<Mark>> {
        if self.clock().has_finished(submission) {
            return Ok(None);
        }
        let mut state = self.state.lock();
        let at = state.marks.partition_point(|mark| mark.submission() < submission);
        state.marks.get(at).cloned().map_or_else(|| self.record(&mut state), Ok).map(Some)
    }

    pub(crate) fn begin_submission(&self) -> Point {
        let mut state = self.state.lock();
        let submission = self.clock().tick() + 1;
        state.open.push(submission);
        submission
    }

    pub(crate) fn end_submission(&self, submission: Point) {
        self.state.lock().open.retain(|open| *open != submission);
        self.submission_ended.notify_all();
    }

    /// Whether this submission, or an earlier one, may have yet to queue its work.
    pub(crate) fn is_queueing(&self, submission: Point) -> bool {
        self.state.lock().is_queueing(submission)
    }

    /// Blocks until the submissions up to this one have ended, and runs `then` before another
    /// can begin.
    pub(crate) fn once_queued<T>(&self, submission: Point, then: impl FnOnce() -> T) -> T {
        let mut state = self.state.lock();
        while state.is_queueing(submission) {
            self.submission_ended.wait(&mut state);
        }
        then()
    }
}

impl Timeline {
    fn is_off_limits(&self, state: &State) -> Result<bool> {
        // SAFETY: the lock keeps the stream alive.
        let ask = |stream| unsafe { self.events.device.is_captured_elsewhere(stream) };
        state.stream.map_or(Ok(false), ask)
    }

    /// Moves the clock on, and says what is finished once the work queued so far is.
    fn advance(&self, state: &State) -> Coverage {
        let point = self.clock().tick();
        Coverage { point, submission: state.open.first().map_or(point, |oldest| oldest - 1) }
    }

    fn record(&self, state: &mut State) -> Result<Mark> {
        self.forget_completed(state);
        // SAFETY: the lock keeps the stream alive.
        let mark = unsafe { self.events.record(state.stream()?, self.advance(state)) }?;
        state.marks.truncate(MOST_MARKS - 1);
        state.marks.push_back(mark.clone());
        Ok(mark)
    }

    fn cover(&self, state: &mut State, point: Point) -> Result<Option<Mark>> {
        if point <= self.clock().reached() {
            return Ok(None);
        }
        match state.marks.get(state.marks.partition_point(|mark| mark.point() < point)) {
            None if state.stream.is_some() => self.record(state).map(Some),
            found => Ok(found.cloned()),
        }
    }

    /// Marks complete in order, so it bisects, starting with the two usual answers: none and all.
    fn poll(&self, state: &mut State) -> Result<()> {
        self.forget_completed(state);
        let (mut done, mut undone) = (0, state.marks.len());
        let mut guesses = [0, undone.saturating_sub(1)].into_iter();
        while done < undone {
            let at = guesses.next().unwrap_or(done.midpoint(undone));
            if state.marks[at].poll()? { done = at + 1 } else { undone = at }
        }
        self.forget_completed(state);
        Ok(())
    }

    fn forget_completed(&self, state: &mut State) {
        let reached = self.clock().reached();
        while state.marks.pop_front_if(|mark| mark.point() <= reached).is_some() {}
    }
}

impl std::fmt::Debug for Timeline {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Timeline").field(self.clock()).finish()
    }
}
