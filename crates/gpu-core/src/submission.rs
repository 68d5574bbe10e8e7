//! One operation on a stream, from taking its addresses to having queued its work.

use std::cell::Cell;
use std::marker::PhantomData;

use crate::error::log_failure;
use crate::sync::thread_local;
use crate::timeline::{Mark, Point};
use crate::users::{Access, Use};
use crate::{Error, Pod, Result, Slice, SliceMut, Stream};

thread_local!(static OPEN_ON_THIS_THREAD: Cell<usize> = const { Cell::new(0) });

/// For building a safe operation out of raw addresses: take them from this, and queue the work
/// before it drops. Other streams then wait for that work, and for nothing queued later.
///
/// A graph launch on another thread waits for a submission that conflicts with it. So a thread
/// that holds one cannot launch a graph.
#[must_use]
#[derive(Debug)]
pub struct Submission<'a> {
    stream: &'a Stream,
    /// `None` once it has ended, and in a forked child, where it never began.
    point: Option<Point>,
    stays_on_its_thread: PhantomData<*const ()>,
}

impl Stream {
    /// Begins an operation that is built out of raw addresses.
    pub fn submission(&self) -> Submission<'_> {
        let point = (!self.0.origin.is_elsewhere()).then(|| {
            OPEN_ON_THIS_THREAD.with(|open| open.set(open.get() + 1));
            self.0.timeline.begin_submission()
        });
        Submission { stream: self, point, stays_on_its_thread: PhantomData }
    }
}

impl<'a> Submission<'a> {
    /// The stream to queue the work on.
    pub fn stream(&self) -> &'a Stream {
        self.stream
    }

    /// The address of a buffer, or part of one, to be read. The stream first waits for its latest
    /// write, and the memory is not reused before the work has completed.
    pub fn read<'b, T: Pod>(&self, source: impl Into<Slice<'b, T>>) -> Result<u64> {
        source.into().address_for(self.stream, self.use_to(Access::Read))
    }

    /// Like [`read`](Self::read), to be written. The stream waits for the buffer's reads too.
    pub fn write<'b, T: Pod>(&self, target: impl Into<SliceMut<'b, T>>) -> Result<u64> {
        target.into().0.address_for(self.stream, self.use_to(Access::Write))
    }

    pub(crate) fn point(&self) -> Point {
        self.point.unwrap_or_default()
    }

    pub(crate) fn use_to(&self, access: Access) -> Use {
        Use { access, point: self.point(), is_open_ended: false }
    }

    /// Ends it, and marks its work.
    pub(crate) fn finish(mut self) -> Result<Mark> {
        self.end();
        self.stream.0.timeline.mark()
    }

    /// Returns whether it was open.
    fn end(&mut self) -> bool {
        let Some(point) = self.point.take() else { return false };
        OPEN_ON_THIS_THREAD.with(|open| open.set(open.get() - 1));
        let is_inherited = self.stream.0.origin.is_elsewhere();
        if !is_inherited {
            self.stream.0.timeline.end_submission(point);
        }
        !is_inherited
    }
}

impl Drop for Submission<'_> {
    fn drop(&mut self) {
        let (stream, context) = (self.stream, self.stream.context());
        // A lone stream pays for no event. Without one, a wait is only for more than it need be.
        if self.end() && context.has_several_streams() && !stream.is_capturing() {
            let mark = || stream.0.timeline.mark_ahead_of_need(!context.is_capturing());
            log_failure("mark an operation", context.call(|_| mark()));
        }
    }
}

/// Fails on a thread that holds a submission, where waiting for one could be for ever.
pub(crate) fn refuse_inside_a_submission(action: &str) -> Result<()> {
    if OPEN_ON_THIS_THREAD.with(Cell::get) == 0 {
        return Ok(());
    }
    Err(Error::invalid_input(format!("cannot {action} inside `lend` or another submission")))
}
