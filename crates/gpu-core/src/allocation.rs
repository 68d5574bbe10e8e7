//! A block with its users, which returns to its pool once no buffer or graph holds it.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::observe::Activity;
use crate::pool::{Block, StreamId};
use crate::sync::Mutex;
use crate::timeline::Point;
use crate::users::{Access, History, Use, Users};
use crate::{Result, Stream};

/// A block as a buffer holds it.
pub(crate) struct Allocation {
    pub(crate) block: Block,
    /// The stream that it was allocated on.
    pub(crate) home: Stream,
    /// At home it holds nothing, so that drop leaves it alone.
    owner: ManuallyDrop<Mutex<Owner>>,
}

/// Small, since a buffer's size shows in the time to allocate one.
enum Owner {
    /// No other stream has used it. Most buffers stay so, and take no host memory.
    AtHome(History),
    /// All that is known is that one guest holds it, as is usual under a framework's allocator.
    Held {
        since: Point,
        guest: Stream,
    },
    WithGuests(Box<Users>),
    /// A graph touched the block, so the duty to release it has moved to where both can hold it.
    WithGraphs(Arc<SharedAllocation>),
}

impl Owner {
    /// The users, for the owner that is about to replace this one.
    fn take_users(&mut self) -> Users {
        match self {
            Self::AtHome(history) => Users::at_home(*history),
            Self::Held { since, guest } => Users::held(*since, guest.clone()),
            Self::WithGuests(users) => std::mem::take(users),
            Self::WithGraphs(_) => unreachable!("a shared block keeps its owner"),
        }
    }
}

/// A block that graphs hold too.
pub(crate) struct SharedAllocation {
    block: Block,
    pub(crate) home: Stream,
    pub(crate) users: Mutex<Users>,
    has_buffer: AtomicBool,
}

impl Allocation {
    /// A new block, with its `shared` record if it was made for a graph.
    #[inline(always)]
    pub(crate) fn new(block: Block, home: Stream, shared: Option<Arc<SharedAllocation>>) -> Self {
        let owner =
            shared.map_or_else(|| Owner::AtHome(History::fresh(home.now())), Owner::WithGraphs);
        Self { block, home, owner: ManuallyDrop::new(Mutex::new(owner)) }
    }

    /// Notes that `stream` is about to use the block, and makes it wait for conflicting uses.
    #[inline]
    pub(crate) fn access(&self, stream: &Stream, new: Use) -> Result<()> {
        stream.0.origin.expect_here()?;
        stream.context().expect_same(self.home.context(), "buffer")?;
        // Captured work runs at launch, and is ordered then.
        if stream.is_capturing() && stream.note_captured(&self.share(), new.access) {
            return Ok(());
        }
        let owner = &mut *self.owner.lock();
        if let Owner::AtHome(history) = owner {
            if *stream == self.home {
                history.note(new);
                return Ok(());
            }
            if let (Access::Hold, Some(since)) = (new.access, history.fresh_since()) {
                *owner = Owner::Held { since, guest: stream.clone() };
                report_guest(self.block, stream);
                return Ok(());
            }
        }
        self.access_among_guests(owner, stream, new)
    }

    fn access_among_guests(&self, owner: &mut Owner, stream: &Stream, new: Use) -> Result<()> {
        match owner {
            Owner::WithGuests(users) => admit(users, self.block, &self.home, stream, new),
            Owner::WithGraphs(shared) => shared.admit(&mut shared.users.lock(), stream, new),
            Owner::AtHome(_) | Owner::Held { .. } => {
                *owner = Owner::WithGuests(Box::new(owner.take_users()));
                self.access_among_guests(owner, stream, new)
            }
        }
    }

    /// Lets a graph hold the block.
    pub(crate) fn share(&self) -> Arc<SharedAllocation> {
        let mut owner = self.owner.lock();
        if let Owner::WithGraphs(shared) = &*owner {
            return Arc::clone(shared);
        }
        let shared = SharedAllocation::new(self.block, self.home.clone(), owner.take_users());
        *owner = Owner::WithGraphs(Arc::clone(&shared));
        shared
    }

    /// Whether only its home has used it, so that that stream's order is all there is to keep.
    #[inline]
    pub(crate) fn is_at_home(&mut self) -> bool {
        matches!(self.owner.get_mut(), Owner::AtHome(_))
    }

    #[inline(never)]
    fn drop_slowly(&mut self) {
        match self.owner.get_mut() {
            // SAFETY: this is the sole owner's drop, and there are no guests.
            Owner::AtHome(_) => unsafe { release(self.block, &self.home, &[]) },
            // SAFETY: this is the sole owner's drop, and that is the one guest.
            Owner::Held { guest, .. } => unsafe { release(self.block, &self.home, &[guest.id()]) },
            // SAFETY: this is the sole owner's drop.
            Owner::WithGuests(users) => unsafe { release_from(users, self.block, &self.home) },
            Owner::WithGraphs(shared) => shared.has_buffer.store(false, Relaxed),
        }
        // SAFETY: this is the drop, and nothing reads the field afterwards.
        unsafe { ManuallyDrop::drop(&mut self.owner) };
    }
}

impl Drop for Allocation {
    #[inline]
    fn drop(&mut self) {
        if self.is_at_home() && self.home.is_plain() {
            // SAFETY: this is the sole owner's drop, and there are no guests.
            unsafe { self.home.0.pool.release(self.block, &[]) }
        } else {
            self.drop_slowly();
        }
    }
}

impl SharedAllocation {
    pub(crate) fn new(block: Block, home: Stream, users: Users) -> Arc<Self> {
        Arc::new(Self { block, home, users: Mutex::new(users), has_buffer: AtomicBool::new(true) })
    }

    /// Like [`Allocation::access`], for a caller who has locked the users.
    pub(crate) fn admit(&self, users: &mut Users, stream: &Stream, new: Use) -> Result<()> {
        admit(users, self.block, &self.home, stream, new)
    }

    /// Whether the buffer that it came from is still alive.
    pub(crate) fn has_buffer(&self) -> bool {
        self.has_buffer.load(Relaxed)
    }
}

impl Drop for SharedAllocation {
    fn drop(&mut self) {
        // SAFETY: this is the last owner's drop.
        unsafe { release_from(self.users.get_mut(), self.block, &self.home) }
    }
}

#[inline]
fn admit(users: &mut Users, block: Block, home: &Stream, stream: &Stream, new: Use) -> Result<()> {
    if users.admit(home, stream, new)? {
        report_guest(block, stream);
    }
    Ok(())
}

#[inline]
fn report_guest(block: Block, guest: &Stream) {
    guest.report(|| Activity::Use { address: block.address, stream: guest.number() });
}

/// # Safety
///
/// Only the drop of the block's last owner may call this.
unsafe fn release_from(users: &Users, block: Block, home: &Stream) {
    // SAFETY: the caller's promise, and these are the block's guests.
    users.with_guest_ids(|guests| unsafe { release(block, home, guests) });
}

/// # Safety
///
/// Only the drop of the block's last owner may call this, with the block's guests.
#[inline(always)]
unsafe fn release(block: Block, home: &Stream, guests: &[StreamId]) {
    if home.0.origin.is_elsewhere() {
        return;
    }
    home.report(|| Activity::Free { address: block.address });
    // SAFETY: the block is released once. Every stream that was given its address is a guest,
    // which is still attached, or has been followed by the home stream.
    unsafe { home.0.pool.release(block, guests) }
}
