//! A block with its users, which returns to its pool once no buffer or graph holds it.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::observe::Activity;
use crate::pool::{Block, StreamId};
use crate::sync::Mutex;
use crate::timeline::Point;
use crate::users::{Use, Users};
use crate::{Result, Stream};

/// A block as a buffer holds it.
pub(crate) struct Allocation {
    pub(crate) block: Block,
    /// The stream that it was allocated on.
    pub(crate) home: Stream,
    /// While unused it holds nothing, so that drop leaves it alone.
    owner: ManuallyDrop<Mutex<Owner>>,
}

/// Two words, since a buffer's size shows in the time to allocate one.
enum Owner {
    /// Nothing has used it since the home stream stood at this point.
    Unused(Point),
    Sole(Box<Users>),
    /// A graph touched the block, so the duty to release it has moved to where both can hold it.
    WithGraphs(Arc<SharedAllocation>),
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
        let owner = shared.map_or_else(|| Owner::Unused(home.now()), Owner::WithGraphs);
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
        match owner {
            Owner::Unused(point) => {
                let mut users = Box::new(Users::fresh(*point));
                admit(&mut users, self.block, &self.home, stream, new)?;
                *owner = Owner::Sole(users);
                Ok(())
            }
            Owner::Sole(users) => admit(users, self.block, &self.home, stream, new),
            Owner::WithGraphs(shared) => shared.admit(&mut shared.users.lock(), stream, new),
        }
    }

    /// Lets a graph hold the block.
    pub(crate) fn share(&self) -> Arc<SharedAllocation> {
        let mut owner = self.owner.lock();
        let users = match &mut *owner {
            Owner::Unused(point) => Users::fresh(*point),
            Owner::Sole(users) => std::mem::take(&mut **users),
            Owner::WithGraphs(shared) => return Arc::clone(shared),
        };
        let shared = SharedAllocation::new(self.block, self.home.clone(), users);
        *owner = Owner::WithGraphs(Arc::clone(&shared));
        shared
    }

    /// Whether nothing was ever noted, so that the block and its home say all about it.
    #[inline]
    pub(crate) fn is_unused(&mut self) -> bool {
        matches!(self.owner.get_mut(), Owner::Unused(_))
    }

    #[inline(never)]
    fn drop_used(&mut self) {
        match self.owner.get_mut() {
            Owner::Unused(_) => {}
            // SAFETY: this is the sole owner's drop.
            Owner::Sole(users) => unsafe { release_from(users, self.block, &self.home) },
            Owner::WithGraphs(shared) => shared.has_buffer.store(false, Relaxed),
        }
        // SAFETY: this is the drop, and nothing reads the field afterwards.
        unsafe { ManuallyDrop::drop(&mut self.owner) };
    }
}

impl Drop for Allocation {
    #[inline]
    fn drop(&mut self) {
        if self.is_unused() {
            // SAFETY: this is the sole owner's drop, and there are no guests.
            unsafe { release(self.block, &self.home, &[]) }
        } else {
            self.drop_used();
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
        stream.report(|| Activity::Use { address: block.address, stream: stream.number() });
    }
    Ok(())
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
