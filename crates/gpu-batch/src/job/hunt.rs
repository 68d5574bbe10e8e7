//! Finding the item that makes a step raise an error, by halving the batch that held it.

use super::attempt::Role;
use super::queue::Group;
use super::{Fault, Job};
use crate::{OnError, Sizer, Stop};

/// The search through one failed batch.
pub(super) struct Hunt<T, E> {
    /// The items that have yet to run. The bad one is among them, or in the half that is running.
    pub(super) rest: Group<T>,
    fault: Fault<E>,
}

impl<T, R, E> Job<T, R, E> {
    /// Takes a `group` that failed in a way that a smaller batch is not known to help.
    pub(super) fn raised(&mut self, lane: usize, group: Group<T>, fault: Fault<E>) {
        self.abandon_hunt(lane);
        let size = group.items.len();
        if self.options.on_error == OnError::Stop || (2..2 * self.options.min_size).contains(&size)
        {
            self.queue.put_back(group);
            self.end(Stop::Failed, Some(fault));
        } else if size == 1 {
            self.blame(Stop::ItemFailed { index: group.indices[0] }, fault);
        } else {
            self.lanes[lane].hunt = Some(Hunt { rest: group, fault });
        }
    }

    pub(super) fn next_in_hunt(&mut self, lane: usize) -> Option<(Group<T>, Role)> {
        let hunt = self.lanes[lane].hunt.as_mut()?;
        let size = hunt.rest.items.len();
        let half = if size < 2 * self.options.min_size { size } else { size / 2 };
        let later = hunt.rest.split_off(half);
        Some((std::mem::replace(&mut hunt.rest, later), Role::Half))
    }

    pub(super) fn half_succeeded(&mut self, lane: usize, sizer: &mut Sizer) {
        sizer.progressed();
        let hunt = self.lanes[lane].hunt.take_if(|hunt| hunt.rest.items.is_empty());
        // No item fails alone, so the step has a bug that would otherwise go unseen.
        if let Some(Hunt { fault, .. }) = hunt.filter(|_| self.options.on_error == OnError::Find) {
            self.end(Stop::Failed, Some(fault));
        }
    }

    pub(super) fn abandon_hunt(&mut self, lane: usize) {
        if let Some(hunt) = self.lanes[lane].hunt.take() {
            self.queue.put_back(hunt.rest);
        }
    }
}
