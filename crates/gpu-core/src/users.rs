//! Which streams have used a block and when, so that each new use waits for just what it must.

use std::iter::once;

use smallvec::SmallVec;

use crate::pool::StreamId;
use crate::timeline::Point;
use crate::{Result, Stream};

/// A long-lived buffer must not keep every short-lived stream that ever read it.
const USUAL_GUESTS: usize = 32;
/// The point of a use that has not happened, or that a later write stands for.
const NEVER: Point = 0;

/// How a stream uses a block, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    /// Only keeps it from being reused. Nothing is ordered against this.
    Hold,
    /// Reads it, after the latest write.
    Read,
    /// Writes it, after every other use.
    Write,
}

/// A use that is about to be queued.
#[derive(Clone, Copy)]
pub(crate) struct Use {
    pub(crate) access: Access,
    pub(crate) point: Point,
    /// No submission bounds it, so its work may be queued at any later point.
    pub(crate) is_open_ended: bool,
}

/// What one stream has done to a block since another wrote it.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct History {
    read: Point,
    written: Point,
    is_open_ended: bool,
    /// It was promised the block until the block drops, whenever it queues its work.
    is_held: bool,
}

impl History {
    /// The memory's previous tenant may be at work on the home stream until `now`, like a writer.
    #[inline]
    pub(crate) fn fresh(now: Point) -> Self {
        Self { written: now, ..Self::default() }
    }

    /// The point that would make it again, if it is still as [`fresh`](Self::fresh) makes it.
    #[inline]
    pub(crate) fn fresh_since(&self) -> Option<Point> {
        (*self == Self::fresh(self.written)).then_some(self.written)
    }

    fn latest(&self) -> Point {
        self.read.max(self.written)
    }

    /// The point after which another stream may have this access.
    fn conflict(&self, access: Access) -> Option<Point> {
        let point = match access {
            Access::Hold => NEVER,
            Access::Read => self.written,
            Access::Write => self.latest(),
        };
        (point != NEVER).then_some(point)
    }

    #[inline]
    pub(crate) fn note(&mut self, new: Use) {
        match new.access {
            Access::Hold => return self.is_held = true,
            Access::Read => self.read = self.read.max(new.point),
            Access::Write => self.written = self.written.max(new.point),
        }
        self.is_open_ended |= new.is_open_ended;
    }

    /// Makes `follower` wait until it may have this access, given that this is `leader`'s history.
    fn precede(&self, leader: &Stream, follower: &Stream, access: Access) -> Result<()> {
        match self.conflict(access) {
            Some(_) if self.is_open_ended => follower.follow(leader, Point::MAX),
            Some(point) => follower.follow(leader, point),
            None => Ok(()),
        }
    }
}

/// The histories of a block's home stream and of its guests, which are the others that used it.
#[derive(Default)]
pub(crate) struct Users {
    home: History,
    guests: SmallVec<[(Stream, History); 1]>,
}

impl Users {
    #[inline]
    pub(crate) fn at_home(home: History) -> Self {
        Self { home, guests: SmallVec::new() }
    }

    /// The users of a block that is [fresh](History::fresh) but for one guest's hold.
    pub(crate) fn held(since: Point, guest: Stream) -> Self {
        let held = History { is_held: true, ..History::default() };
        Self { home: History::fresh(since), guests: SmallVec::from_buf([(guest, held)]) }
    }

    #[inline]
    pub(crate) fn with_guest_ids(&self, work: impl FnOnce(&[StreamId])) {
        match &self.guests[..] {
            [(only, _)] => work(&[only.id()]),
            _ => work(&self.guest_ids()),
        }
    }

    fn guest_ids(&self) -> SmallVec<[StreamId; USUAL_GUESTS]> {
        self.guests.iter().map(|(guest, _)| guest.id()).collect()
    }

    fn all<'a>(&'a self, home: &'a Stream) -> impl Iterator<Item = (&'a Stream, &'a History)> {
        once((home, &self.home)).chain(self.guests.iter().map(|(guest, history)| (guest, history)))
    }

    /// A submission on another stream that conflicts with this access and has yet to end.
    pub(crate) fn unqueued_conflict(
        &self,
        home: &Stream,
        stream: &Stream,
        access: Access,
    ) -> Option<(Stream, Point)> {
        self.all(home).filter(|(other, _)| *other != stream).find_map(|(other, history)| {
            let point = history.conflict(access)?;
            other.0.timeline.is_queueing(point).then(|| (other.clone(), point))
        })
    }

    /// Makes `stream` wait for the uses that conflict with a new one, and notes that. Returns
    /// whether the stream is a new guest.
    #[inline]
    pub(crate) fn admit(&mut self, home: &Stream, stream: &Stream, new: Use) -> Result<bool> {
        let is_new = stream != home && self.guests.iter().all(|(guest, _)| guest != stream);
        if is_new && self.guests.len() >= USUAL_GUESTS {
            self.hand_a_guest_to(home)?;
        }
        if new.access != Access::Hold {
            self.order(home, stream, new.access)?;
        }
        if is_new {
            self.guests.push((stream.clone(), History::default()));
        }
        let guest = self.guests.iter_mut().rfind(|(guest, _)| guest == stream);
        guest.map_or(&mut self.home, |(_, history)| history).note(new);
        Ok(is_new)
    }

    fn order(&mut self, home: &Stream, stream: &Stream, access: Access) -> Result<()> {
        let has_seen_write = self.all(home).any(|(user, h)| user == stream && h.latest() != NEVER);
        if access == Access::Read && has_seen_write {
            return Ok(());
        }
        self.all(home).try_for_each(|(other, history)| history.precede(other, stream, access))?;
        if access == Access::Write {
            let guests = self.guests.iter_mut().map(|(guest, history)| (&*guest, history));
            for (_, history) in guests.chain([(home, &mut self.home)]).filter(|(s, _)| *s != stream)
            {
                *history = History { is_held: history.is_held, ..History::default() };
            }
        }
        Ok(())
    }

    /// Once the home stream follows a guest whose work is all queued, it can stand in for it.
    #[cold]
    fn hand_a_guest_to(&mut self, home: &Stream) -> Result<()> {
        let is_settled = |(guest, history): &(Stream, History)| {
            !history.is_held && !guest.0.timeline.is_queueing(history.latest())
        };
        let Some(oldest) = self.guests.iter().position(is_settled) else { return Ok(()) };
        let (guest, history) = &self.guests[oldest];
        history.precede(guest, home, Access::Write)?;
        if history.latest() != NEVER {
            let access = if history.written == NEVER { Access::Read } else { Access::Write };
            self.home.note(Use { access, point: home.now(), is_open_ended: false });
        }
        self.guests.remove(oldest);
        Ok(())
    }
}
