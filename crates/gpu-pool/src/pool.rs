//! The pool as its users see it: the warm path, and the loops around a miss.

use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use futures_lite::FutureExt;
use futures_timer::Delay;
use gpu_core::pool::{Block, CapturePhase, PoolOptions, PoolStats, Relief, Sharing, StreamId};
use gpu_core::timeline::{Mark, Timeline};
use gpu_core::{
    Device, Error, ErrorKind, MemoryPool, Result, Shortfall, async_trait, display_size,
};

use crate::heap::{GRANULE, LaneId, Role, SplitHeap};
use crate::layout::Grid;
use crate::supply::{Answer, Supply};
use crate::sync::Mutex;
use crate::waiting::Waiters;

/// Other threads can put memory in flight for ever, so one call waits at most this often more
/// than once for each stream.
const EXTRA_WAITS: usize = 16;
/// While others allocate, the figures cannot tell whether a pressure callback gave anything back.
/// It is then called this many more times in case it did.
const CALLS_IN_DOUBT: usize = 16;
/// Nothing tells the pool when another process frees memory, so a waiting request looks again.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// No device is this large, and sums of a few such sizes cannot overflow.
const LARGEST_BUDGET: u64 = 1 << 60;

/// The standard [`MemoryPool`]: constant time when warm, with no lock that two streams share.
///
/// ```
/// use std::sync::Arc;
/// use gpu_core::{Context, Device, Result, pool::PoolOptions};
///
/// fn with_budget(device: Arc<dyn Device>, bytes: u64) -> Result<Context> {
///     let mut options = PoolOptions::default();
///     options.budget = Some(bytes);
///     Ok(Context::new(Arc::new(gpu_pool::Pool::new(device, &options)?)))
/// }
/// ```
pub struct Pool {
    heap: Arc<SplitHeap>,
    lost: OnceLock<Error>,
    waiters: Waiters,
    /// Added to a request before it is rounded down to the alignment.
    slack: u64,
    /// The bits that an aligned size may have.
    aligned: u64,
    /// The largest block that an empty pool could hold.
    largest_block: u64,
    /// The largest that the driver could back.
    largest_backed: u64,
    /// Apart from the rest, which every stream's warm path reads.
    supply: Box<Mutex<Supply>>,
    reliefs: Mutex<Vec<Weak<Relief>>>,
    device: Arc<dyn Device>,
}

impl Pool {
    /// An empty pool over `device`.
    pub fn new(device: Arc<dyn Device>, options: &PoolOptions) -> Result<Self> {
        let info = device.info();
        let paging = device.paging().filter(|_| !options.segments);
        let granularity = paging.map(|paging| paging.granularity());
        if !info.alignment.is_power_of_two() || granularity.is_some_and(|g| !g.is_power_of_two()) {
            return Err(Error::invalid_input(
                "a device's alignment and page must be powers of two",
            ));
        }
        let alignment = info.alignment.max(GRANULE);
        let usable = info.total_memory.saturating_sub(options.reserve).min(LARGEST_BUDGET);
        let budget = options.budget.map_or(usable, |budget| budget.min(usable));
        let grid =
            granularity.and_then(|granularity| Grid::new(budget, granularity.max(alignment)));

        let mut stats = PoolStats::default();
        (stats.budget, stats.reserve) = (budget, options.reserve);
        stats.page_size = grid.map(|grid| grid.largest);
        let heap = Arc::new(SplitHeap::new(grid, stats));
        let supply = Supply::new(Arc::clone(&device), Arc::clone(&heap), grid);
        Ok(Self {
            heap,
            lost: OnceLock::new(),
            waiters: Waiters::default(),
            slack: info.padding + alignment - 1,
            aligned: !(alignment - 1),
            largest_block: grid.map_or(budget, |grid| grid.round_down(budget)),
            largest_backed: grid.map_or(info.largest_allocation, |_| u64::MAX),
            supply: Box::new(Mutex::new(supply)),
            reliefs: Mutex::new(Vec::new()),
            device,
        })
    }

    /// Checks the pool's invariants, in time linear in its blocks. For tests.
    pub fn verify(&self) -> Result<()> {
        self.supply.lock().verify().map_err(|broken| Error::new(ErrorKind::Other, broken))
    }

    #[inline]
    fn block_size(&self, bytes: u64) -> u64 {
        bytes.max(1).saturating_add(self.slack) & self.aligned
    }

    /// A block at hand. A long backlog is reclaimed before a block is chosen, never after.
    fn take(&self, size: u64, lane: LaneId) -> Result<Option<Block>> {
        let guests = self.heap.lane(lane).map(|mut lane| lane.claim_polls()).unwrap_or_default();
        if !guests.is_empty() {
            self.if_supply_is_free(|supply| supply.poll_guests_of(lane, &guests));
        }
        let at_hand = || self.heap.take(size, lane).or_else(|| self.heap.lock().take(size, lane));
        self.unless_lost(|| Ok(at_hand()))
    }

    /// Runs `work` in the supply, unless the device is lost.
    fn supplied<T>(&self, work: impl FnOnce(&mut Supply) -> Result<T>) -> Result<T> {
        let mut supply = self.supply.lock();
        self.unless_lost(|| work(&mut supply))
    }

    /// Runs housekeeping that a later call can make up for, so it neither blocks nor fails.
    #[cold]
    fn if_supply_is_free(&self, work: impl FnOnce(&mut Supply) -> Result<()>) {
        if let Some(mut supply) = self.supply.try_lock()
            && let Err(error) = self.unless_lost(|| work(&mut supply))
        {
            tracing::debug!(%error, "the pool could not check on its streams");
        }
    }

    fn unless_lost<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.lost.get().cloned().map_or_else(work, Err).inspect_err(|error| {
            if error.kind() == ErrorKind::DeviceLost {
                self.device_lost(error);
            }
        })
    }

    fn check_request(&self, bytes: u64, lane: LaneId) -> Result<()> {
        self.unless_lost(|| match self.heap.lock().role(lane) {
            Role::Ordinary | Role::Recording => Ok(()),
            Role::Held => {
                Err(Error::invalid_input("cannot allocate on a finished capture's stream"))
            }
            Role::Vacant => Err(Error::invalid_input("the stream is not attached to this pool")),
        })?;
        if self.block_size(bytes) > self.largest_block {
            return Err(self.out_of_memory(bytes, None));
        }
        if self.block_size(bytes) > self.largest_backed {
            let (asked, most) = (display_size(bytes), display_size(self.largest_backed));
            let message = format!("asked for {asked}, but one allocation may be at most {most}");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        Ok(())
    }

    /// Tries once, and again after each call of a pressure callback, for as long as those help.
    fn answer(&self, bytes: u64, lane: LaneId) -> Result<Answer> {
        let serve = || self.supplied(|supply| supply.serve(self.block_size(bytes), lane));
        let mut cause = match serve()? {
            Answer::Exhausted(cause) => cause,
            answer => return Ok(answer),
        };
        let reliefs = self.reliefs.lock().clone();
        for relief in &reliefs {
            let mut doubts = 0;
            while let Some(relief) = relief.upgrade() {
                let before = self.heap.lock().stats();
                let silence = relief(bytes).err();
                let after = self.heap.lock().stats();
                match serve()? {
                    Answer::Exhausted(_) => {}
                    answer => return Ok(answer),
                }
                let has_helped = after.live < before.live;
                let is_in_doubt = silence.is_none() && after.allocations > before.allocations;
                doubts += usize::from(!has_helped);
                if !(has_helped || is_in_doubt && doubts <= CALLS_IN_DOUBT) {
                    cause = silence.or(cause);
                    break;
                }
            }
        }
        Ok(Answer::Exhausted(cause))
    }

    fn block_on(&self, mark: Option<Mark>) -> Result<()> {
        let Some(mark) = mark else { return Ok(()) };
        self.heap.lock().tally().blocking_waits += 1;
        self.unless_lost(|| mark.wait())
    }

    fn most_waits(&self) -> usize {
        self.heap.lock().streams().count() + EXTRA_WAITS
    }

    #[cold]
    fn alloc_cold(&self, bytes: u64, lane: LaneId) -> Result<Block> {
        if let Some(block) = self.take(self.block_size(bytes), lane)? {
            return Ok(block);
        }
        self.check_request(bytes, lane)?;
        for _ in 0..self.most_waits() {
            match self.answer(bytes, lane)? {
                Answer::Served(block) => return Ok(block),
                Answer::Wait(mark) => self.block_on(mark)?,
                Answer::Exhausted(refusal) => return Err(self.out_of_memory(bytes, refusal)),
            }
        }
        Err(self.out_of_memory(bytes, None))
    }

    /// Records the marks that a release has made due, and wakes the first request that waits.
    #[cold]
    fn announce_release(&self, block: Block, wants_mark: bool) {
        if wants_mark {
            self.if_supply_is_free(|supply| supply.mark_guests_of(LaneId::of(block)));
        }
        if self.waiters.is_anyone() {
            self.waiters.wake_first();
        }
    }

    fn out_of_memory(&self, bytes: u64, refusal: Option<Error>) -> Error {
        self.heap.lock().tally().failures += 1;
        let stats = self.stats();
        let used =
            self.device.memory().map_or(0, |memory| memory.total.saturating_sub(memory.free));
        let mut shortfall = Shortfall::default();
        (shortfall.requested, shortfall.budget) = (bytes, stats.budget);
        (shortfall.live, shortfall.cached) = (stats.live, stats.cached);
        shortfall.pending = stats.pending;
        shortfall.held_by_others = used.saturating_sub(stats.reserved);
        refusal.into_iter().fold(shortfall.into(), Error::with_source)
    }
}

// SAFETY: the heap hands out disjoint, mapped, aligned and padded spans. One goes to another
// stream, or back to the driver, only after the points stamped on it are reached or that stream
// has been made to wait for them. Dropping the supply waits for every stream.
#[async_trait]
unsafe impl MemoryPool for Pool {
    fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    unsafe fn attach(&self, timeline: Arc<Timeline>, sharing: Sharing) -> Result<StreamId> {
        self.supplied(|supply| supply.attach(timeline, sharing)).map(StreamId::from)
    }

    unsafe fn detach(&self, stream: StreamId) {
        let outcome = self.supply.lock().detach(stream.into());
        if let Err(error) = self.unless_lost(|| outcome) {
            tracing::debug!(%error, "the memory last freed on a stream cannot be reused");
        }
    }

    fn try_alloc(&self, bytes: u64, on: StreamId) -> Result<Block> {
        let is_lost = self.lost.get().is_some();
        match if is_lost { None } else { self.heap.take(self.block_size(bytes), on.into()) } {
            Some(block) => Ok(block),
            None => self.alloc_cold(bytes, on.into()),
        }
    }

    async fn alloc(&self, bytes: u64, on: StreamId, until: Instant) -> Result<Block> {
        let lane = on.into();
        if !self.waiters.is_anyone()
            && let Some(block) = self.take(self.block_size(bytes), lane)?
        {
            return Ok(block);
        }
        self.check_request(bytes, lane)?;
        let (ticket, mut is_first_wait) = (self.waiters.join(), true);
        loop {
            let (is_first, woken) = ticket.listen();
            let answer = is_first.then(|| self.answer(bytes, lane)).transpose()?;
            let left = until.saturating_duration_since(Instant::now());
            let (mark, refusal, patience) = match answer {
                Some(Answer::Served(block)) => return Ok(block),
                Some(Answer::Wait(None)) => (None, None, Duration::ZERO),
                Some(Answer::Wait(mark)) => (mark, None, left),
                Some(Answer::Exhausted(refusal)) => (None, refusal, left.min(RETRY_INTERVAL)),
                None => (None, None, left),
            };
            if left.is_zero() {
                return Err(self.out_of_memory(bytes, refusal));
            }
            let device_progress = async {
                match &mark {
                    Some(mark) => {
                        let outcome = mark.completed().await;
                        self.unless_lost(|| outcome)
                    }
                    None => std::future::pending().await,
                }
            };
            let anything_else = async {
                woken.or(Delay::new(patience)).await;
                Ok(())
            };
            // A timer may fire before its first poll, so the clock would decide whether this waits.
            if std::mem::take(&mut is_first_wait) {
                futures_lite::future::yield_now().await;
            }
            device_progress.or(anything_else).await?;
        }
    }

    unsafe fn release(&self, block: Block, used_on: &[StreamId]) {
        let wants_mark = self.heap.release(block, used_on);
        if wants_mark || self.waiters.is_anyone() {
            self.announce_release(block, wants_mark);
        }
    }

    fn trim(&self, keep: u64) -> Result<u64> {
        let mut total = 0;
        for _ in 0..self.most_waits() {
            let (released, wait) = self.supplied(|supply| supply.trim(keep))?;
            total += released;
            let Some(wait) = wait else { break };
            self.block_on(wait)?;
        }
        Ok(total)
    }

    fn stats(&self) -> PoolStats {
        let supply = self.supply.try_lock();
        let mut heap = self.heap.lock();
        if supply.is_some() {
            heap.read_clocks();
        }
        heap.stats()
    }

    fn device_lost(&self, error: &Error) {
        self.lost.get_or_init(|| error.clone());
        self.waiters.wake_first();
    }

    fn add_relief(&self, relief: Weak<Relief>) {
        let mut reliefs = self.reliefs.lock();
        reliefs.retain(|relief| relief.strong_count() > 0);
        reliefs.push(relief);
    }

    fn begin_peak(&self) -> u64 {
        self.heap.lock().begin_peak()
    }

    fn end_peak(&self, token: u64) -> Option<u64> {
        self.heap.lock().end_peak(token)
    }

    unsafe fn set_capture_phase(&self, stream: StreamId, phase: CapturePhase) -> Result<()> {
        let set = |supply: &mut Supply| supply.set_capture_phase(stream.into(), phase);
        // A capture that has begun is followed to its end, since the device may not really be lost.
        if phase == CapturePhase::Recording {
            self.supplied(set)
        } else {
            set(&mut self.supply.lock())
        }
    }
}
