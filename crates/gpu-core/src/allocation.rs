//! Which streams use a block, so that uses are ordered and the block outlives them all.

use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::observe::Activity;
use crate::pool::{Block, StreamId};
use crate::{Result, Stream};

/// A long-lived buffer must not keep every short-lived stream that ever read it.
const MOST_GUESTS: usize = 32;

/// How a stream uses a block, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    /// Only keeps it from being reused. Nothing is ordered against this.
    Hold,
    /// Reads it, after the latest write.
    Read,
    /// Made the latest write.
    Write,
}

/// A block that returns to its pool on drop.
pub(crate) struct Allocation {
    pub(crate) block: Block,
    /// The stream that it was allocated on.
    pub(crate) home: Stream,
    owner: Mutex<Owner>,
}

enum Owner {
    Sole(Users),
    /// A graph touched the block, so the duty to release it has moved to where both can hold it.
    SharedWithGraphs(Arc<Allocation>),
}

struct Users {
    home: Access,
    guests: SmallVec<[(Stream, Access); 1]>,
}

impl Users {
    /// The memory's previous tenant may still be at work on the home stream, like a writer.
    #[inline]
    fn fresh() -> Self {
        Self { home: Access::Write, guests: SmallVec::new() }
    }

    #[inline(never)]
    fn with_guest_ids(&self, work: impl FnOnce(&[StreamId])) {
        let mut ids = [StreamId(0); MOST_GUESTS];
        ids.iter_mut().zip(&self.guests).for_each(|(id, (guest, _))| *id = guest.0.id);
        work(&ids[..self.guests.len()]);
    }
}

impl Allocation {
    #[inline]
    pub(crate) fn new(block: Block, home: Stream) -> Self {
        Self { block, home, owner: Mutex::new(Owner::Sole(Users::fresh())) }
    }

    /// Notes that `stream` is about to use the block, and makes it wait for conflicting uses.
    pub(crate) fn access(&self, stream: &Stream, access: Access) -> Result<()> {
        stream.context().expect_same(self.home.context(), "buffer")?;
        if stream.context().is_capturing()
            && let Some(touched) = &mut *stream.0.capture.lock()
        {
            // Captured work runs at launch, and is ordered then.
            touched.note(self.share(), access, self.home == *stream);
            return Ok(());
        }
        match &mut *self.owner.lock() {
            Owner::Sole(users) => self.admit(users, stream, access),
            Owner::SharedWithGraphs(shared) => shared.access(stream, access),
        }
    }

    fn admit(&self, users: &mut Users, stream: &Stream, access: Access) -> Result<()> {
        let is_known = *stream == self.home || users.guests.iter().any(|(s, _)| s == stream);
        if !is_known {
            if users.guests.len() >= MOST_GUESTS {
                self.hand_oldest_guest_to_home(users)?;
            }
            users.guests.push((stream.clone(), Access::Hold));
            let (address, number) = (self.block.address, stream.0.number);
            stream.report(|| Activity::Use { address, stream: number });
        }
        if access == Access::Hold {
            return Ok(());
        }

        let guests = users.guests.iter_mut().map(|(stream, access)| (&*stream, access));
        let mut all: SmallVec<[_; 4]> = guests.chain([(&self.home, &mut users.home)]).collect();
        let has_seen_write = all.iter().any(|(s, a)| *s == stream && **a >= Access::Read);
        for (other, earlier) in &all {
            let conflicts = match access {
                Access::Write => **earlier >= Access::Read,
                _ => **earlier == Access::Write && !has_seen_write,
            };
            if conflicts {
                stream.follow(other)?;
            }
        }
        for (other, earlier) in &mut all {
            if *other == stream {
                **earlier = access.max(**earlier);
            } else if access == Access::Write {
                **earlier = Access::Hold;
            }
        }
        Ok(())
    }

    /// Once the home stream follows a guest, it can stand in for that guest.
    #[cold]
    fn hand_oldest_guest_to_home(&self, users: &mut Users) -> Result<()> {
        self.home.follow(&users.guests[0].0)?;
        users.home = users.home.max(users.guests.remove(0).1);
        Ok(())
    }

    fn share(&self) -> Arc<Self> {
        let mut owner = self.owner.lock();
        let shared = match &mut *owner {
            Owner::SharedWithGraphs(shared) => return Arc::clone(shared),
            Owner::Sole(users) => Arc::new(Self {
                block: self.block,
                home: self.home.clone(),
                owner: Mutex::new(Owner::Sole(std::mem::replace(users, Users::fresh()))),
            }),
        };
        *owner = Owner::SharedWithGraphs(Arc::clone(&shared));
        shared
    }
}

impl Drop for Allocation {
    #[inline]
    fn drop(&mut self) {
        let Owner::Sole(users) = self.owner.get_mut() else { return };
        let (home, block) = (&self.home, self.block);
        home.report(|| Activity::Free { address: block.address });
        // SAFETY: the block is released only here. Every stream that was given its address is a
        // guest, which is still attached, or has been followed by the home stream.
        let release = |used_on: &[StreamId]| unsafe { home.0.pool.release(block, used_on) };
        if users.guests.is_empty() { release(&[]) } else { users.with_guest_ids(release) }
    }
}
