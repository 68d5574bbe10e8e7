//! The pool as its users see it: the warm path, and the loops around a miss.

use std::cell::Cell;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures_lite::FutureExt;
use futures_timer::Delay;
use gpu_core::device::RawStream;
use gpu_core::pool::{Block, CapturePhase, PoolOptions, PoolStats, Reclaimer, Sharing, StreamId};
use gpu_core::{Device, Error, ErrorKind, MemoryPool, Result, Shortfall, async_trait};

use crate::heap::{GRANULE, Heap, LaneId, Role};
use crate::layout::Grid;
use crate::supply::{Attempt, Supply, Wait};
use crate::sync::{BriefLock, Mutex};
use crate::waiting::{Queue, Ticket, wake_first};

/// Other threads can put memory in flight for ever, so one call waits at most this often more
/// than once for each stream.
const EXTRA_WAITS: usize = 16;
/// Nothing tells the pool when another process frees memory, so a waiting request looks again.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// No device is this large, and sums of a few such sizes cannot overflow.
const LARGEST_BUDGET: u64 = 1 << 60;

/// What the warm path needs, behind its one lock.
pub(crate) struct Books {
    pub(crate) heap: Heap,
    pub(crate) queue: Queue,
    pub(crate) lost: Option<Error>,
    /// The peak so far of each open scope, by token.
    peaks: Vec<Option<u64>>,
}

impl Books {
    /// Brings the open scopes up to date.
    fn settle_peaks(&mut self) {
        let recent = self.heap.take_recent_peak();
        self.peaks.iter_mut().flatten().for_each(|peak| *peak = recent.max(*peak));
    }
}

/// The standard [`MemoryPool`]: constant time when warm, and failing only when live memory fills
/// its budget.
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
    books: Arc<BriefLock<Books>>,
    /// Added to a request before it is rounded down to the alignment.
    slack: u64,
    alignment: u64,
    /// The largest block that an empty pool could hold.
    largest_block: u64,
    supply: Mutex<Supply>,
    reclaimers: Mutex<Vec<Weak<Reclaimer>>>,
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
        let heap = Heap::new(grid, stats);
        let books = Books { heap, queue: Queue::default(), lost: None, peaks: Vec::new() };
        let books = Arc::new(BriefLock::new(books));
        Ok(Self {
            supply: Mutex::new(Supply::new(Arc::clone(&device), Arc::clone(&books), grid)),
            books,
            slack: info.padding + alignment - 1,
            alignment,
            largest_block: grid.map_or(budget, |grid| grid.round_down(budget)),
            reclaimers: Mutex::new(Vec::new()),
            device,
        })
    }

    /// Checks the pool's invariants, in time linear in its blocks. For tests.
    pub fn verify(&self) -> Result<()> {
        self.supply.lock().verify().map_err(|broken| Error::new(ErrorKind::Other, broken))
    }

    #[inline]
    fn block_size(&self, bytes: u64) -> u64 {
        bytes.max(1).saturating_add(self.slack) & !(self.alignment - 1)
    }

    /// The warm path: a block at hand, unless something else has to be seen to first.
    #[inline(always)]
    fn take_warm(&self, size: u64, lane: LaneId) -> Option<Block> {
        let mut books = self.books.lock();
        if books.lost.is_some() || books.heap.is_poll_due() {
            return None;
        }
        books.heap.take(size, lane)
    }

    /// A block at hand. A long backlog is reclaimed before a block is chosen, never after.
    fn take(&self, size: u64, lane: LaneId) -> Result<Option<Block>> {
        if self.books.lock().heap.claim_poll() {
            self.if_supply_is_free(Supply::poll_backlogs);
        }
        let mut books = self.books.lock();
        match &books.lost {
            None => Ok(books.heap.take(size, lane)),
            Some(lost) => Err(lost.clone()),
        }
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
        let lost = self.books.lock().lost.clone();
        lost.map_or_else(work, Err).inspect_err(|error| {
            if error.kind() == ErrorKind::DeviceLost {
                self.device_lost(error);
            }
        })
    }

    fn check_request(&self, bytes: u64, lane: LaneId) -> Result<()> {
        self.unless_lost(|| match self.books.lock().heap.role(lane) {
            Role::Ordinary | Role::Recording => Ok(()),
            Role::Held => {
                Err(Error::invalid_input("cannot allocate on a finished capture's stream"))
            }
            Role::Vacant => Err(Error::invalid_input("the stream is not attached to this pool")),
        })?;
        if self.block_size(bytes) > self.largest_block {
            return Err(self.out_of_memory(bytes, None));
        }
        Ok(())
    }

    /// Tries once, and again for as long as the reclaimers give memory back.
    fn attempt(&self, bytes: u64, lane: LaneId) -> Result<Attempt> {
        loop {
            let attempt = self.supplied(|supply| supply.serve(self.block_size(bytes), lane))?;
            if !matches!(attempt, Attempt::Exhausted(_)) || !self.reclaim(bytes) {
                return Ok(attempt);
            }
        }
    }

    /// Calls reclaimers until one frees a block, and returns whether one did.
    fn reclaim(&self, bytes: u64) -> bool {
        thread_local!(static IS_RECLAIMING: Cell<bool> = const { Cell::new(false) });
        struct Reclaiming;
        impl Drop for Reclaiming {
            fn drop(&mut self) {
                IS_RECLAIMING.set(false);
            }
        }

        let reclaimers = self.reclaimers.lock().clone();
        // A reclaimer that allocates must not be asked to make room for itself.
        if reclaimers.is_empty() || IS_RECLAIMING.replace(true) {
            return false;
        }
        let _reclaiming = Reclaiming;
        reclaimers.iter().filter_map(Weak::upgrade).any(|reclaimer| {
            let live = self.stats().live;
            reclaimer(bytes);
            self.stats().live < live
        })
    }

    fn block_on(&self, wait: &Wait) -> Result<()> {
        self.books.lock().heap.stats.blocking_waits += 1;
        self.after(wait, wait.seal.wait())
    }

    fn after(&self, wait: &Wait, outcome: Result<()>) -> Result<()> {
        self.supplied(|supply| outcome.map(|()| supply.complete(wait.lane, wait.seal.epoch)))
    }

    fn most_waits(&self) -> usize {
        self.books.lock().heap.streams().count() + EXTRA_WAITS
    }

    #[cold]
    fn alloc_cold(&self, bytes: u64, lane: LaneId) -> Result<Block> {
        if let Some(block) = self.take(self.block_size(bytes), lane)? {
            return Ok(block);
        }
        self.check_request(bytes, lane)?;
        for _ in 0..self.most_waits() {
            match self.attempt(bytes, lane)? {
                Attempt::Served(block) => return Ok(block),
                Attempt::Wait(wait) => self.block_on(&wait)?,
                Attempt::Exhausted(refusal) => return Err(self.out_of_memory(bytes, refusal)),
            }
        }
        Err(self.out_of_memory(bytes, None))
    }

    /// Records the events that a release has made due, and wakes the first request that waits.
    #[cold]
    fn announce_release(&self, used_on: &[StreamId]) {
        for lane in used_on.iter().map(|&stream| LaneId::from(stream)) {
            if self.books.lock().heap.wants_event(lane) {
                self.if_supply_is_free(|supply| supply.seal_early(lane));
            }
        }
        wake_first(self.books.lock());
    }

    fn out_of_memory(&self, bytes: u64, refusal: Option<Error>) -> Error {
        self.books.lock().heap.stats.failures += 1;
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
// stream, or back to the driver, only after the epochs stamped on it have completed or that stream
// has been made to wait for them. Dropping the supply waits for every stream.
#[async_trait]
unsafe impl MemoryPool for Pool {
    fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    unsafe fn attach(&self, stream: RawStream, sharing: Sharing) -> Result<StreamId> {
        self.supplied(|supply| supply.attach(stream, sharing)).map(StreamId::from)
    }

    unsafe fn detach(&self, stream: StreamId) {
        let outcome = self.supply.lock().detach(stream.into());
        if let Err(error) = self.unless_lost(|| outcome) {
            tracing::debug!(%error, "the memory last freed on a stream cannot be reused");
        }
    }

    fn try_alloc(&self, bytes: u64, on: StreamId) -> Result<Block> {
        match self.take_warm(self.block_size(bytes), on.into()) {
            Some(block) => Ok(block),
            None => self.alloc_cold(bytes, on.into()),
        }
    }

    async fn alloc(&self, bytes: u64, on: StreamId, until: Instant) -> Result<Block> {
        let lane = on.into();
        let nobody_waits = self.books.lock().queue.is_empty();
        if nobody_waits && let Some(block) = self.take(self.block_size(bytes), lane)? {
            return Ok(block);
        }
        self.check_request(bytes, lane)?;
        let ticket = Ticket::take(&self.books);
        loop {
            let woken = ticket.listen();
            let attempt = ticket.is_first().then(|| self.attempt(bytes, lane)).transpose()?;
            let left = until.saturating_duration_since(Instant::now());
            let (wait, refusal, patience) = match attempt {
                Some(Attempt::Served(block)) => return Ok(block),
                Some(Attempt::Wait(wait)) => (Some(wait), None, left),
                Some(Attempt::Exhausted(refusal)) => (None, refusal, left.min(RETRY_INTERVAL)),
                None => (None, None, left),
            };
            if left.is_zero() {
                return Err(self.out_of_memory(bytes, refusal));
            }
            let device_progress = async {
                match &wait {
                    Some(wait) => self.after(wait, wait.seal.completed().await),
                    None => std::future::pending().await,
                }
            };
            let anything_else = async {
                woken.or(Delay::new(patience)).await;
                Ok(())
            };
            device_progress.or(anything_else).await?;
        }
    }

    unsafe fn release(&self, block: Block, used_on: &[StreamId]) {
        let mut books = self.books.lock();
        let wants_event = books.heap.release(block, used_on);
        let is_awaited = !books.queue.is_empty();
        drop(books);
        if wants_event || is_awaited {
            self.announce_release(used_on);
        }
    }

    fn trim(&self, keep: u64) -> Result<u64> {
        let mut total = 0;
        for _ in 0..self.most_waits() {
            let (released, wait) = self.supplied(|supply| supply.trim(keep))?;
            total += released;
            let Some(wait) = wait else { break };
            self.block_on(&wait)?;
        }
        Ok(total)
    }

    fn stats(&self) -> PoolStats {
        self.books.lock().heap.stats()
    }

    fn checkpoint(&self, stream: StreamId) {
        self.if_supply_is_free(|supply| supply.seal_early(stream.into()));
    }

    fn device_lost(&self, error: &Error) {
        let mut books = self.books.lock();
        books.lost.get_or_insert_with(|| error.clone());
        wake_first(books);
    }

    fn add_reclaimer(&self, reclaimer: Weak<Reclaimer>) {
        let mut reclaimers = self.reclaimers.lock();
        reclaimers.retain(|reclaimer| reclaimer.strong_count() > 0);
        reclaimers.push(reclaimer);
    }

    fn begin_peak(&self) -> u64 {
        let mut books = self.books.lock();
        books.settle_peaks();
        let token = books.peaks.iter().position(Option::is_none).unwrap_or_else(|| {
            books.peaks.push(None);
            books.peaks.len() - 1
        });
        books.peaks[token] = Some(0);
        token as u64
    }

    fn end_peak(&self, token: u64) -> Option<u64> {
        let mut books = self.books.lock();
        books.settle_peaks();
        books.peaks.get_mut(token as usize)?.take()
    }

    unsafe fn set_capture_phase(&self, stream: StreamId, phase: CapturePhase) -> Result<()> {
        self.supplied(|supply| supply.set_capture_phase(stream.into(), phase))
    }
}
