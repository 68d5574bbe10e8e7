//! Serving a request when no block is at hand. The steps go from cheap to costly:
//!
//! 1. Learn what other streams have finished with, and use that.
//! 2. Grow, within the budget.
//! 3. Move idle pages to where they are lacking, or trade idle segments for one that fits.
//! 4. Take another stream's memory that is still in flight, behind a wait on the device.
//! 5. Have the host wait for memory in flight, and start again.

use std::ops::Range;

use gpu_core::pool::Block;
use gpu_core::{Error, ErrorKind, Result};

use super::{Supply, Wait};
use crate::heap::{Heap, LaneId, Plan, Reach};
use crate::layout::{Grid, Zone, segment_sizes};

pub(crate) enum Attempt {
    Served(Block),
    Wait(Wait),
    /// Only another owner's free can help. Holds the driver's refusal, if it made one.
    Exhausted(Option<Error>),
}

/// What growth may take away to make room.
#[derive(Clone, Copy)]
enum Evict {
    Nothing,
    Idle,
}

impl Evict {
    fn bytes(self, heap: &Heap, spared: &Range<u64>) -> u64 {
        match self {
            Self::Nothing => 0,
            Self::Idle => heap.evictable(spared),
        }
    }
}

struct Miss<'a> {
    supply: &'a mut Supply,
    size: u64,
    lane: LaneId,
    zone: Zone,
    /// The most that the pool can hold now.
    limit: u64,
    refusal: Option<Error>,
}

impl Supply {
    pub(crate) fn serve(&mut self, size: u64, lane: LaneId) -> Result<Attempt> {
        self.catch_up(Some(lane))?;
        let zone = Zone::of(size);
        let mut miss = Miss { supply: self, size, lane, zone, limit: 0, refusal: None };
        if let Some(block) = miss.reuse(zone, Reach::Tidy) {
            return Ok(Attempt::Served(block));
        }
        miss.limit = miss.supply.backing.limit()?;
        miss.run()
    }
}

impl Miss<'_> {
    fn run(mut self) -> Result<Attempt> {
        if let Some(block) = self.grow(Reach::Tidy, Evict::Nothing)? {
            return Ok(Attempt::Served(block));
        }
        let live = self.supply.books.lock().heap.stats.live;
        let could_fit = live + self.size <= self.limit.max(self.supply.backing.held());
        if could_fit && !self.supply.is_capturing() {
            if let Some(block) = self.rearrange()? {
                return Ok(Attempt::Served(block));
            }
            if let Some(wait) = self.supply.next_wait()? {
                return Ok(Attempt::Wait(wait));
            }
        }
        // A block in a poor place is better than none.
        let last_resort = self.scavenge(self.zone).or_else(|| self.scavenge(self.zone.other()));
        Ok(last_resort.map_or(Attempt::Exhausted(self.refusal), Attempt::Served))
    }

    /// Makes do with the memory that the pool holds, without waiting on the host.
    fn rearrange(&mut self) -> Result<Option<Block>> {
        self.supply.catch_up(None)?;
        self.supply.books.lock().heap.park_finished();
        if let Some(block) = self.grow(Reach::Tidy, Evict::Idle)? {
            return Ok(Some(block));
        }
        self.borrow()?;
        match self.scavenge(self.zone) {
            None => self.grow(Reach::Finished, Evict::Idle),
            found => Ok(found),
        }
    }

    /// Serves the request from memory that is already in place.
    fn reuse(&mut self, zone: Zone, reach: Reach) -> Option<Block> {
        let heap = &mut self.supply.books.lock().heap;
        heap.take(self.size, self.lane).or_else(|| {
            let plan = heap.plan(self.size, self.lane, zone, reach)?;
            let claim = (plan.lacking == 0).then(|| heap.claim_plan(&plan))?;
            Some(heap.commit(claim, self.lane))
        })
    }

    /// Like `reuse`, but overlooks nothing.
    fn scavenge(&mut self, zone: Zone) -> Option<Block> {
        let own = self.supply.books.lock().heap.take_any(self.size, self.lane, zone);
        own.or_else(|| self.reuse(zone, Reach::Finished))
    }

    /// The bytes that can be added without evicting anything.
    fn room(&self) -> u64 {
        let backing = &self.supply.backing;
        self.limit.saturating_sub(backing.held()) + backing.spare_bytes()
    }

    /// Serves the request with memory from the driver and, if it may, with idle memory.
    fn grow(&mut self, reach: Reach, evict: Evict) -> Result<Option<Block>> {
        let outcome = match self.supply.grid {
            Some(grid) => self.grow_by_pages(grid, reach, evict),
            None => self.grow_by_segment(evict),
        };
        match outcome {
            // The driver's count of free memory was too hopeful: make do with what is held.
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.limit = self.limit.min(self.supply.backing.held());
                self.refusal = Some(error);
                Ok(None)
            }
            outcome => outcome,
        }
    }

    fn grow_by_pages(&mut self, grid: Grid, reach: Reach, evict: Evict) -> Result<Option<Block>> {
        let room = self.room();
        let claim = loop {
            let mut books = self.supply.books.lock();
            let heap = &mut books.heap;
            if let Some(plan) = heap.plan(self.size, self.lane, self.zone, reach) {
                if plan.lacking > room + evict.bytes(heap, &plan.addresses) {
                    return Ok(None);
                }
                break heap.claim_plan(&plan);
            }
            drop(books);
            self.reserve_addresses(grid)?;
        };

        let lacking: u64 = claim.lacking.iter().map(|page| page.end - page.start).sum();
        let mut mapped = 0;
        let outcome = self.evict(lacking.saturating_sub(room)).and_then(|()| {
            let limit = self.limit.max(self.supply.backing.held());
            claim
                .lacking
                .iter()
                .try_for_each(|page| self.supply.backing.map(page, limit).inspect(|()| mapped += 1))
        });
        let heap = &mut self.supply.books.lock().heap;
        heap.set_reserved(self.supply.backing.held());
        match outcome {
            Ok(()) => Ok(Some(heap.commit(claim, self.lane))),
            Err(error) => {
                heap.abandon(claim, mapped);
                Err(error)
            }
        }
    }

    fn reserve_addresses(&mut self, grid: Grid) -> Result<()> {
        let budget = self.supply.books.lock().heap.stats.budget;
        let least = grid.round_up(self.size);
        let backing = &mut self.supply.backing;
        let addresses =
            match backing.add_reservation(grid.region_size(self.zone, budget).max(least)) {
                Err(error) if error.kind() != ErrorKind::DeviceLost => {
                    backing.add_reservation(least)?
                }
                first_try => first_try?,
            };
        self.supply.books.lock().heap.add_region(addresses, self.zone, self.lane);
        Ok(())
    }

    fn grow_by_segment(&mut self, evict: Evict) -> Result<Option<Block>> {
        let evictable = evict.bytes(&self.supply.books.lock().heap, &(0..0));
        let [shared, whole_pages, exact] = segment_sizes(self.size);
        let choices = match evict {
            Evict::Nothing => [shared, whole_pages],
            Evict::Idle => [whole_pages, exact],
        };
        let held = self.supply.backing.held();
        let fits = |bytes: &&u64| held + **bytes <= self.limit + evictable;
        let Some(&bytes) = choices.iter().find(fits) else { return Ok(None) };

        self.evict((held + bytes).saturating_sub(self.limit))?;
        let addresses = self.supply.backing.add_segment(bytes)?;
        let mut books = self.supply.books.lock();
        books.heap.set_reserved(self.supply.backing.held());
        books.heap.add_region(addresses, self.zone, self.lane);
        drop(books);
        Ok(self.reuse(self.zone, Reach::Tidy))
    }

    fn evict(&mut self, bytes: u64) -> Result<()> {
        if bytes > 0 {
            let evicted = self.supply.evict(bytes)?;
            let stats = &mut self.supply.books.lock().heap.stats;
            stats.evictions += 1;
            stats.evicted_bytes += evicted;
        }
        Ok(())
    }

    /// Makes the stream wait for, and then own, in-flight memory with which the request would
    /// fit, if there is any.
    fn borrow(&mut self) -> Result<()> {
        let room = self.room();
        let loan = {
            let heap = &mut self.supply.books.lock().heap;
            let fits = |plan: &Plan| plan.lacking <= room + heap.evictable(&plan.addresses);
            let plan = heap.plan(self.size, self.lane, self.zone, Reach::InFlight);
            let Some(plan) = plan.filter(fits) else { return Ok(()) };
            heap.borrow(&plan, self.lane)
        };
        let waited = loan.waits.iter().try_fold(true, |all, &(other, epoch)| {
            self.supply.seal(other)?;
            let timelines = &self.supply.timelines;
            let Some(seal) = timelines[other.index()].covering(epoch) else { return Ok(false) };
            timelines[self.lane.index()].follow(seal).map(|()| all)
        });
        let heap = &mut self.supply.books.lock().heap;
        match waited {
            Ok(true) => heap.adopt(loan, self.lane),
            _ => heap.cancel(loan),
        }
        waited.map(drop)
    }
}
