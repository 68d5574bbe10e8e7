//! Serving a request when no block is at hand. The steps go from cheap to costly:
//!
//! 1. Learn what other streams have finished with, and use that.
//! 2. Grow, within the budget.
//! 3. Move idle pages to where they are lacking, or trade idle segments for one that fits.
//! 4. Take another stream's memory that is still in flight, behind a wait on the device.
//! 5. Have the host wait for memory in flight, and start again.
//! 6. Ask the driver after all, since some give more than they call free.

use std::ops::Range;

use gpu_core::pool::Block;
use gpu_core::timeline::Mark;
use gpu_core::{Error, ErrorKind, Result};

use super::Supply;
use crate::heap::{GRANULE, Heap, LaneId, Plan, Reach};
use crate::layout::{Grid, Zone};
use crate::segments::SegmentRule;

pub(crate) enum Answer {
    Served(Block),
    /// Ask again, once this has completed if there is one. No lock may be held meanwhile.
    Wait(Option<Mark>),
    /// Only another owner's free can help. Holds the cause, if there is more to say.
    Exhausted(Option<Error>),
}

/// What growth may take away to make room.
#[derive(Clone, Copy)]
enum Evict {
    Nothing,
    Idle,
}

impl Evict {
    fn bytes(self, heap: &Heap<'_>, spared: &Range<u64>) -> u64 {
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
    pub(crate) fn serve(&mut self, size: u64, lane: LaneId) -> Result<Answer> {
        let may_wait = !self.is_capturing() && !self.timeline(lane).is_captured_elsewhere()?;
        if may_wait {
            self.catch_up(Some(lane))?;
        }
        let zone = Zone::of(size);
        let mut miss = Miss { supply: self, size, lane, zone, limit: 0, refusal: None };
        if let Some(block) = miss.reuse(zone, Reach::Tidy) {
            return Ok(Answer::Served(block));
        }
        miss.limit = miss.supply.backing.limit()?;
        if may_wait && miss.supply.grid.is_none() {
            miss.free_outgrown_segments()?;
        }
        match miss.run(may_wait)? {
            Answer::Exhausted(None) if may_wait && miss.raise_limit()? => miss.run(may_wait),
            answer => Ok(answer),
        }
    }
}

impl Miss<'_> {
    fn run(&mut self, may_wait: bool) -> Result<Answer> {
        if let Some(block) = self.grow(Reach::Tidy, Evict::Nothing)? {
            return Ok(Answer::Served(block));
        }
        let live = self.supply.heap.lock().stats().live;
        let could_fit = live + self.size <= self.limit.max(self.supply.backing.held());
        if could_fit && may_wait {
            if let Some(block) = self.rearrange()? {
                return Ok(Answer::Served(block));
            }
            if let Some(wait) = self.supply.next_wait()? {
                return Ok(Answer::Wait(wait));
            }
        }
        // A block in a poor place is better than none.
        let last_resort = self.scavenge(self.zone).or_else(|| self.scavenge(self.zone.other()));
        Ok(last_resort.map_or_else(|| Answer::Exhausted(self.refusal.take()), Answer::Served))
    }

    /// Raises the limit if the driver turns out to have room that it did not count as free.
    fn raise_limit(&mut self) -> Result<bool> {
        let (budget, held) = (self.supply.heap.lock().stats().budget, self.supply.backing.held());
        let grid = self.supply.grid;
        let enough = match grid {
            Some(grid) => self.size + grid.largest,
            None => self.update_segment_rule().sizes_for(self.size)[1],
        };
        let limit = budget.min(held + enough);
        let is_there = limit > self.limit.max(held)
            && self.supply.may_free()?
            && self.supply.backing.probe(limit - held, grid.is_some())?;
        if is_there {
            self.limit = limit;
        }
        Ok(is_there)
    }

    /// Makes do with the memory that the pool holds, without waiting on the host.
    fn rearrange(&mut self) -> Result<Option<Block>> {
        self.supply.catch_up(None)?;
        self.supply.heap.lock().park_finished();
        if let Some(block) = self.grow(Reach::Tidy, Evict::Idle)? {
            return Ok(Some(block));
        }
        self.take_over()?;
        // An empty segment that is split for want of a wait may stay pinned for good.
        let found = match self.supply.grid {
            Some(_) => self.scavenge(self.zone),
            None => self.reuse(self.zone, Reach::Tidy),
        };
        match found {
            None => self.grow(Reach::Finished, Evict::Idle),
            found => Ok(found),
        }
    }

    /// Serves the request from memory that is already in place.
    fn reuse(&mut self, zone: Zone, reach: Reach) -> Option<Block> {
        let heap = &mut self.supply.heap.lock();
        heap.take(self.size, self.lane).or_else(|| {
            let plan = heap.plan(self.size, self.lane, zone, reach)?;
            let claim = (plan.lacking == 0).then(|| heap.claim_plan(&plan))?;
            Some(heap.commit(claim, self.lane))
        })
    }

    /// Like `reuse`, but overlooks nothing.
    fn scavenge(&mut self, zone: Zone) -> Option<Block> {
        let own = self.supply.heap.lock().take_any(self.size, self.lane, zone);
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
            let mut heap = self.supply.heap.lock();
            if let Some(plan) = heap.plan(self.size, self.lane, self.zone, reach) {
                if plan.lacking > room + evict.bytes(&heap, &plan.addresses) {
                    return Ok(None);
                }
                break heap.claim_plan(&plan);
            }
            drop(heap);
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
        let heap = &mut self.supply.heap.lock();
        heap.set_reserved(self.supply.backing.held());
        match outcome {
            Ok(()) => Ok(Some(heap.commit(claim, self.lane))),
            Err(error) => {
                heap.abandon(claim, mapped);
                Err(error)
            }
        }
    }

    /// Takes as many addresses as the driver will give, so that later blocks can merge in them.
    fn reserve_addresses(&mut self, grid: Grid) -> Result<()> {
        let budget = self.supply.heap.lock().stats().budget;
        let least = grid.round_up(self.size);
        let mut bytes = grid.region_size(self.zone, budget).max(least);
        let addresses = loop {
            match self.supply.backing.add_reservation(bytes) {
                Err(error) if error.kind() != ErrorKind::DeviceLost && bytes > least => {
                    bytes = grid.round_down(bytes / 2).max(least);
                }
                outcome => break outcome?,
            }
        };
        self.supply.heap.lock().add_region(addresses, self.zone, self.lane);
        Ok(())
    }

    /// The rule for the present limit and peak, which the lanes follow from now on.
    fn update_segment_rule(&mut self) -> SegmentRule {
        let mut heap = self.supply.heap.lock();
        let stats = heap.stats();
        let rule = SegmentRule::new(self.limit, stats.peak_live.max(stats.live + self.size));
        heap.set_segment_rule(rule);
        rule
    }

    /// Segments never merge, so a batch that keeps growing would leave the whole budget idle.
    fn free_outgrown_segments(&mut self) -> Result<()> {
        let wanted = self.supply.backing.held() + self.size;
        let excess = wanted.saturating_sub(self.update_segment_rule().most_held);
        if excess > 0 && self.supply.may_free()? {
            self.supply.catch_up(None)?;
            self.supply.heap.lock().park_finished();
            self.supply.evict(excess)?;
        }
        Ok(())
    }

    fn grow_by_segment(&mut self, evict: Evict) -> Result<Option<Block>> {
        let evictable = evict.bytes(&self.supply.heap.lock(), &(0..0));
        let largest = self.supply.device.info().largest_allocation & !(GRANULE - 1);
        let [shared, whole_pages, exact] =
            self.update_segment_rule().sizes_for(self.size).map(|size| size.min(largest));
        let choices = match evict {
            Evict::Nothing => [shared, whole_pages],
            Evict::Idle => [whole_pages, exact],
        };
        let held = self.supply.backing.held();
        let fits = |bytes: &&u64| held + **bytes <= self.limit + evictable;
        let Some(&bytes) = choices.iter().find(fits) else { return Ok(None) };

        let excess = (held + bytes).saturating_sub(self.limit);
        if excess > 0 && !self.supply.may_free()? {
            return Ok(None);
        }
        self.evict(excess)?;
        let addresses = self.supply.backing.add_segment(bytes)?;
        let mut heap = self.supply.heap.lock();
        heap.set_reserved(self.supply.backing.held());
        heap.add_region(addresses, self.zone, self.lane);
        drop(heap);
        Ok(self.reuse(self.zone, Reach::Tidy))
    }

    fn evict(&mut self, bytes: u64) -> Result<()> {
        if bytes > 0 {
            let evicted = self.supply.evict(bytes)?;
            let mut heap = self.supply.heap.lock();
            let stats = heap.tally();
            stats.evictions += 1;
            stats.evicted_bytes += evicted;
        }
        Ok(())
    }

    /// Makes the stream wait for, and then own, in-flight memory with which the request would
    /// fit, if there is any.
    fn take_over(&mut self) -> Result<()> {
        let room = self.room();
        let handover = {
            let heap = &mut self.supply.heap.lock();
            let fits = |plan: &Plan| plan.lacking <= room + heap.evictable(&plan.addresses);
            let plan = heap.plan(self.size, self.lane, self.zone, Reach::InFlight);
            let Some(plan) = plan.filter(fits) else { return Ok(()) };
            heap.begin_handover(&plan, self.lane)
        };
        let waited = handover.waits.iter().try_fold(true, |all, &(other, point)| {
            let other = self.supply.timeline(other);
            match other.covering(point)? {
                Some(mark) => self.supply.timeline(self.lane).wait_for(&mark).map(|()| all),
                None => Ok(all && point <= other.clock().reached()),
            }
        });
        let heap = &mut self.supply.heap.lock();
        match waited {
            Ok(true) => heap.finish_handover(handover, self.lane),
            _ => heap.cancel_handover(handover),
        }
        waited.map(drop)
    }
}
