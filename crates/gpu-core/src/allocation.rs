//! Which streams use a block, so that uses are ordered and the block outlives them all.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::observe::Activity;
use crate::pool::{Block, StreamId};
use crate::{Result, Stream};

/// A long-lived buffer must not keep every short-lived stream that ever read it.
const USUAL_GUESTS: usize = 32;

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
    /// With no guests or graphs it holds nothing, so the usual drop leaves it alone.
    owner: ManuallyDrop<Mutex<Owner>>,
}

enum Owner {
    Sole(Users),
    /// A graph touched the block, so the duty to release it has moved to where both can hold it.
    SharedWithGraphs(Arc<Allocation>),
}

struct Users {
    home: Access,
    guests: SmallVec<[Guest; 1]>,
}

/// Another stream than the home one that uses a block.
struct Guest {
    stream: Stream,
    access: Access,
    /// It was promised the block until the block drops, whenever it queues its work.
    is_recorded: bool,
}

impl Guest {
    /// Whether all its work on the block is queued, so that a wait for the stream covers it.
    fn is_settled(&self) -> bool {
        !self.is_recorded && !self.stream.is_queueing()
    }
}

impl Users {
    /// The memory's previous tenant may still be at work on the home stream, like a writer.
    #[inline]
    fn fresh() -> Self {
        Self { home: Access::Write, guests: SmallVec::new() }
    }

    fn with_guest_ids(&self, work: impl FnOnce(&[StreamId])) {
        match &self.guests[..] {
            [only] => work(&[only.stream.0.id]),
            all => {
                let ids = all.iter().map(|guest| guest.stream.0.id);
                work(&ids.collect::<SmallVec<[_; USUAL_GUESTS]>>());
            }
        }
    }
}

impl Allocation {
    #[inline]
    pub(crate) fn new(block: Block, home: Stream) -> Self {
        Self::used_by(Users::fresh(), block, home)
    }

    #[inline]
    fn used_by(users: Users, block: Block, home: Stream) -> Self {
        Self { block, home, owner: ManuallyDrop::new(Mutex::new(Owner::Sole(users))) }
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
        if *stream != self.home {
            let known = users.guests.iter_mut().find(|guest| guest.stream == *stream);
            match known {
                Some(guest) => guest.is_recorded |= access == Access::Hold,
                None => self.add_guest(users, stream, access == Access::Hold)?,
            }
        }
        if access == Access::Hold {
            return Ok(());
        }

        let guests = users.guests.iter_mut().map(|guest| (&guest.stream, &mut guest.access));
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

    #[inline]
    fn add_guest(&self, users: &mut Users, stream: &Stream, is_recorded: bool) -> Result<()> {
        if users.guests.len() >= USUAL_GUESTS {
            self.hand_a_guest_to_home(users)?;
        }
        users.guests.push(Guest { stream: stream.clone(), access: Access::Hold, is_recorded });
        let (address, number) = (self.block.address, stream.number());
        stream.report(|| Activity::Use { address, stream: number });
        Ok(())
    }

    /// Once the home stream follows a guest, it can stand in for that guest.
    #[cold]
    fn hand_a_guest_to_home(&self, users: &mut Users) -> Result<()> {
        if let Some(oldest) = users.guests.iter().position(Guest::is_settled) {
            self.home.follow(&users.guests[oldest].stream)?;
            users.home = users.home.max(users.guests.remove(oldest).access);
        }
        Ok(())
    }

    fn share(&self) -> Arc<Self> {
        let mut owner = self.owner.lock();
        let shared = match &mut *owner {
            Owner::SharedWithGraphs(shared) => return Arc::clone(shared),
            Owner::Sole(users) => {
                let users = std::mem::replace(users, Users::fresh());
                Arc::new(Self::used_by(users, self.block, self.home.clone()))
            }
        };
        *owner = Owner::SharedWithGraphs(Arc::clone(&shared));
        shared
    }

    /// # Safety
    ///
    /// Only the drop of the sole owner may call this, with the block's guests.
    #[inline(always)]
    unsafe fn release(&self, guests: &[StreamId]) {
        self.home.report(|| Activity::Free { address: self.block.address });
        // SAFETY: the block is released once. Every stream that was given its address is a guest,
        // which is still attached, or has been followed by the home stream.
        unsafe { self.home.0.pool.release(self.block, guests) }
    }

    #[inline(never)]
    fn drop_with_others(&mut self) {
        let owner = std::mem::replace(self.owner.get_mut(), Owner::Sole(Users::fresh()));
        if let Owner::Sole(users) = &owner {
            // SAFETY: this is the sole owner's drop.
            users.with_guest_ids(|guests| unsafe { self.release(guests) });
        }
    }
}

impl Drop for Allocation {
    #[inline]
    fn drop(&mut self) {
        match self.owner.get_mut() {
            // SAFETY: this is the sole owner's drop.
            Owner::Sole(users) if users.guests.is_empty() => unsafe { self.release(&[]) },
            _ => self.drop_with_others(),
        }
    }
}
