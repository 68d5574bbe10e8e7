//! Each lane behind a lock of its own, in a list that only grows and is read with no lock.

use std::sync::Arc;

use gpu_core::timeline::Clock;
use once_cell::race::OnceBox;

use super::LaneId;
use super::lane::Lane;
use crate::sync::BriefLock;

/// More than all the streams that PyTorch keeps for a device.
const USUAL_LANES: usize = 256;

#[repr(align(128))]
pub(super) struct Cell {
    pub(super) lane: BriefLock<Lane>,
    /// The lane's clock again, for a thread that holds another lane.
    pub(super) clock: BriefLock<Arc<Clock>>,
}

pub(super) struct Cells {
    /// One load away, where the list takes a twentieth of the warm path.
    usual: [OnceBox<Cell>; USUAL_LANES],
    later: boxcar::Vec<Box<Cell>>,
}

impl Cells {
    pub(super) fn new() -> Self {
        Self { usual: [const { OnceBox::new() }; _], later: boxcar::Vec::new() }
    }

    #[inline(always)]
    pub(super) fn get(&self, lane: LaneId) -> Option<&Cell> {
        self.usual.get(lane.index()).map_or_else(|| self.get_later(lane), OnceBox::get)
    }

    #[cold]
    fn get_later(&self, lane: LaneId) -> Option<&Cell> {
        self.later.get(lane.index() - USUAL_LANES).map(Box::as_ref)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Cell> {
        (0..).map_while(|lane| self.get(LaneId(lane)))
    }

    /// Adds the cell of `id`, which is the next. One thread at a time may do so.
    pub(super) fn push(&self, id: LaneId, lane: Lane) -> &Cell {
        let cell =
            Box::new(Cell { lane: BriefLock::new(lane), clock: BriefLock::new(Arc::default()) });
        match self.usual.get(id.index()) {
            Some(vacant) => vacant.get_or_init(|| cell),
            None => &self.later[self.later.push(cell)],
        }
    }
}

impl std::ops::Index<LaneId> for Cells {
    type Output = Cell;

    fn index(&self, lane: LaneId) -> &Cell {
        self.get(lane).expect("the pool gave out this lane")
    }
}
