//! What is known about one step on one device, and what follows from it: the next size, a wait,
//! or the end.

use std::time::Duration;

use gpu_core::BatchPolicy;
use gpu_core::classify::Class;
use gpu_core::policy::{BatchShape, Death, Decision, Headroom, Items, Outcome};

use crate::{Adaptive, OnError, Options, Stop};

/// After this many failures in a row the size halves, whatever the policy says.
const FAILURES_BEFORE_OVERRULING: u32 = 32;
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(60);
const PATIENCE_WHEN_UNCONTESTED: Duration = Duration::from_secs(1);
/// A device that is being reset, or a dead worker's memory, needs a moment. It grows with each try.
const PAUSE_BEFORE_RESTART: Duration = Duration::from_millis(50);

/// What to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    /// Run so many of the items ahead.
    Run(Decision),
    /// Ask again after this long. The time counts as spent.
    Wait(Duration),
    /// Nothing fits, and waiting has not helped.
    Stop(Stop),
}

/// What follows from a failed call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    /// Release cached memory, and run a smaller batch.
    Shrink,
    /// Release cached memory. No batch is smaller, so its item is too large or nothing fits.
    Smallest,
    /// Run the same items again, in a new process.
    Repeat,
    /// New processes die as the old ones did.
    GiveUp,
    /// The size was not the cause.
    None,
}

/// Chooses batch sizes for one step on one device. It holds no items, so it can outlive a job and
/// spare the next one its search.
///
/// ```
/// # use gpu_batch::policy::{BatchShape, Items, Outcome};
/// # use gpu_batch::{Advice, Sizer};
/// let mut sizer = Sizer::default();
/// let lengths = [512; 100];
/// if let Advice::Run(decision) = sizer.next(&Items::new(&lengths, 512, None), None) {
///     // Run that many, and then:
///     sizer.record(&BatchShape::new(decision.size, 512), &Outcome::default());
/// }
/// ```
pub struct Sizer {
    policy: Box<dyn BatchPolicy>,
    options: Options,
    max_restarts: u32,
    /// The largest batch that has succeeded, in tokens.
    proven: u64,
    last_size: usize,
    /// Whether the last batch was all that waited, and less than would have fitted.
    had_few: bool,
    /// The policy's, which changes only with what it is told.
    policy_look_ahead: usize,
    /// Whether the least multiple has failed, and not succeeded since.
    below_multiple: bool,
    trouble: Trouble,
}

/// All that has gone wrong since the last success.
#[derive(Default)]
struct Trouble {
    failures: u32,
    /// The size that failed last, while a smaller one is still to be tried.
    failed_size: Option<usize>,
    /// How the smallest batch failed, until the wait that follows.
    blocked_by: Option<Class>,
    restarts: u32,
    pause: Option<Duration>,
    rounds: u32,
    waited: Duration,
}

impl Default for Sizer {
    fn default() -> Self {
        Self::new(Box::new(Adaptive::new()))
    }
}

impl Sizer {
    /// A sizer that asks `policy`, with the default [`Options`].
    pub fn new(policy: Box<dyn BatchPolicy>) -> Self {
        Self {
            policy_look_ahead: policy.look_ahead(),
            policy,
            had_few: false,
            options: Options::default(),
            max_restarts: 5,
            proven: 0,
            last_size: 0,
            below_multiple: false,
            trouble: Trouble::default(),
        }
    }

    /// Takes the bounds and the patience for a new job. What was learned stays, unless
    /// [`Options::fixed_size`] names a new size.
    pub fn begin(&mut self, options: &Options) -> gpu_core::Result<()> {
        options.validate()?;
        if let Some(size) = options.fixed_size.filter(|&it| Some(it) != self.options.fixed_size) {
            self.policy = Box::new(Adaptive::fixed(size));
        }
        self.options = Options { replay: Vec::new(), ..options.clone() };
        self.options.sizes.sort_unstable();
        self.policy_look_ahead = self.policy.look_ahead();
        self.trouble = Trouble::default();
        Ok(())
    }

    /// How many times in a row a worker may die without a result or a known lack of memory.
    pub fn set_max_restarts(&mut self, max_restarts: u32) {
        self.max_restarts = max_restarts;
    }

    /// What to do with the items `ahead`, given a reading taken just now.
    pub fn next(&mut self, ahead: &Items<'_>, room: Option<&Headroom>) -> Advice {
        self.advise(ahead, room, 0)
    }

    /// As [`next`](Self::next). It does not stop before the smallest batch has had `least_rounds`.
    pub(crate) fn advise(
        &mut self,
        ahead: &Items<'_>,
        room: Option<&Headroom>,
        least_rounds: u32,
    ) -> Advice {
        if let Some(pause) = self.take_pause() {
            return Advice::Wait(pause);
        }
        if let Some(class) = self.trouble.blocked_by.take() {
            return self.wait_for_memory(class, room, least_rounds);
        }
        if ahead.lengths.is_empty() {
            return Advice::Run(Decision::run(0, "there are no items"));
        }
        let Decision { mut size, most, reason, .. } = self.policy.next(ahead, room);
        // Rounding down would otherwise undo each step of growth.
        let step_up =
            self.next_above(self.last_size).filter(|&it| size > self.last_size && it <= most);
        size = size.max(step_up.unwrap_or(0));
        if let Some(failed) = self.trouble.failed_size {
            let is_stubborn = self.trouble.failures >= FAILURES_BEFORE_OVERRULING;
            size = size.min(if is_stubborn { failed / 2 } else { failed - 1 });
        }
        (self.last_size, self.had_few) = (self.allowed(size, ahead), size > ahead.lengths.len());
        Advice::Run(Decision::run(self.last_size, reason))
    }

    /// Learns how a call went. For a failure, it says what follows.
    pub fn record(&mut self, batch: &BatchShape, outcome: &Outcome) -> Option<Remedy> {
        let ran = BatchShape::new(self.padded(batch.size), batch.longest);
        let Some(class) = outcome.failure else {
            self.observe(&ran, outcome);
            self.proven = self.proven.max(ran.padded());
            self.below_multiple &= batch.size < self.least_multiple();
            self.trouble = Trouble::default();
            return None;
        };
        let remedy = self.remedy(&ran, outcome);
        if matches!(remedy, Remedy::Shrink | Remedy::Smallest) {
            self.observe(&ran, outcome);
            self.below_multiple |= batch.size <= self.least_multiple();
            self.trouble.failures = self.trouble.failures.saturating_add(1);
            self.trouble.failed_size = Some(ran.size);
            self.trouble.blocked_by = (remedy == Remedy::Smallest).then_some(class);
        }
        Some(remedy)
    }

    /// As [`record`](Self::record), for a call whose size was not the policy's choice.
    pub(crate) fn record_aside(&mut self, batch: &BatchShape, outcome: &Outcome) -> Option<Remedy> {
        let Some(class) = outcome.failure else {
            self.trouble.restarts = 0;
            return None;
        };
        let remedy = self.remedy(batch, outcome);
        if remedy == Remedy::Smallest {
            self.trouble.blocked_by = Some(class);
        }
        Some(remedy)
    }

    /// Learns that one item caused the latest failures, and that it is gone.
    pub(crate) fn item_removed(&mut self) {
        self.policy.item_removed();
        self.policy_look_ahead = self.policy.look_ahead();
        self.trouble = Trouble::default();
    }

    /// Learns that an item has its result, so that memory was there after all.
    pub(crate) fn progressed(&mut self) {
        self.trouble = Trouble::default();
    }

    pub(crate) fn take_pause(&mut self) -> Option<Duration> {
        self.trouble.pause.take()
    }

    /// How many times it has waited for memory since the last success.
    pub(crate) fn rounds(&self) -> u32 {
        self.trouble.rounds
    }

    /// How many items the next decision can use. A few more show whether the last batch is short.
    pub(crate) fn look_ahead(&self) -> usize {
        let most = self.options.sizes.last().copied().unwrap_or(self.options.max_size);
        let next_allowed = self.next_above(self.last_size).unwrap_or(0);
        let wanted = self.policy_look_ahead.max(self.least_multiple()).max(next_allowed);
        let last_batch = if self.options.min_size > 1 { self.options.min_size } else { 0 };
        wanted.min(most).saturating_add(last_batch)
    }

    /// Whether a batch like this has already succeeded.
    pub(crate) fn has_proven(&self, batch: &BatchShape) -> bool {
        batch.padded() <= self.proven
    }

    /// Whether readings of this batch can teach anything. Those of the odd few items cannot.
    pub(crate) fn can_learn_from(&self, batch: &BatchShape) -> bool {
        let is_few = batch.size == 1 || batch.padded() < self.proven / 4;
        !(self.had_few && is_few && self.has_proven(batch))
    }

    /// The size that the step runs when it is given `size` items.
    pub(crate) fn padded(&self, size: usize) -> usize {
        self.padded_to(size).filter(|_| self.options.pad).unwrap_or(size)
    }

    /// The least allowed size that is larger.
    fn next_above(&self, size: usize) -> Option<usize> {
        match self.options.sizes.is_empty() {
            true => (size + 1).checked_next_multiple_of(self.options.multiple_of),
            false => self.padded_to(size + 1),
        }
    }

    fn padded_to(&self, size: usize) -> Option<usize> {
        self.options.sizes.iter().copied().find(|&allowed| allowed >= size)
    }

    fn observe(&mut self, batch: &BatchShape, outcome: &Outcome) {
        self.policy.observe(batch, outcome);
        self.policy_look_ahead = self.policy.look_ahead();
    }

    fn remedy(&mut self, batch: &BatchShape, outcome: &Outcome) -> Remedy {
        let class = outcome.failure.unwrap_or(Class::Other);
        let smaller = if batch.size > self.least() { Remedy::Shrink } else { Remedy::Smallest };
        let is_memory = class.smaller_batch_can_help();
        let Some(death) = outcome.death else {
            return if is_memory { smaller } else { Remedy::None };
        };
        if death == Death::WhileStarting && !is_memory && class != Class::DeviceLost {
            return Remedy::None;
        }
        if death == Death::WhileRunning && is_memory && class != Class::SuspectedOom {
            return smaller;
        }
        // One unexplained death is chance. A second may be the batch's doing.
        let may_be_size = death == Death::WhileRunning && smaller == Remedy::Shrink;
        let shrinks = may_be_size && self.trouble.restarts > 0;
        if !(shrinks && self.options.on_error == OnError::Skip) {
            self.trouble.restarts += 1;
        }
        match self.trouble.restarts {
            restarts if restarts > self.max_restarts => Remedy::GiveUp,
            _ if shrinks => Remedy::Shrink,
            restarts => {
                self.trouble.pause = Some(PAUSE_BEFORE_RESTART * (restarts - 1).min(10).pow(2));
                Remedy::Repeat
            }
        }
    }

    fn wait_for_memory(&mut self, class: Class, room: Option<&Headroom>, least: u32) -> Advice {
        let patience = match self.options.patience {
            _ if class == Class::TooLarge => Duration::ZERO,
            Some(patience) => patience,
            None if room.is_some_and(|room| room.uncontested) => PATIENCE_WHEN_UNCONTESTED,
            None => PATIENCE,
        };
        let Trouble { rounds, waited, .. } = &mut self.trouble;
        *rounds = rounds.saturating_add(1);
        if *waited >= patience && *rounds >= least {
            return Advice::Stop(Stop::NothingFits {
                waited: std::mem::take(&mut self.trouble).waited,
            });
        }
        let pause = (*waited).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        let pause = pause.min(patience.saturating_sub(*waited));
        *waited += pause;
        tracing::info!(?pause, "waiting for memory");
        Advice::Wait(pause)
    }

    /// The size nearest to `wanted` that the options allow.
    fn allowed(&self, wanted: usize, ahead: &Items<'_>) -> usize {
        let Options { min_size, max_size, multiple_of, ref sizes, .. } = self.options;
        let least = if self.below_multiple { self.least() } else { self.least_multiple() };
        let (wanted, waiting) = (wanted.max(least).min(max_size), ahead.lengths.len());
        let size = match sizes.iter().rfind(|&&size| size <= wanted) {
            Some(&size) => size,
            None if wanted < multiple_of => wanted,
            None => (wanted - wanted % multiple_of).max(least),
        };
        let size = if size > waiting {
            let is_last = ahead.remaining == Some(waiting) || self.options.pad;
            let whole = sizes.iter().copied().rfind(|&size| size <= waiting);
            let whole = whole.unwrap_or(waiting - waiting % multiple_of);
            if is_last || whole < least { waiting } else { whole }
        } else {
            size
        };
        // The last batch must not fall short of the least size either, and the end may be near.
        let left = ahead.remaining.map_or((waiting - size).max(1), |all| all.saturating_sub(size));
        match size + left {
            _ if left == 0 || left >= min_size || !sizes.is_empty() || self.below_multiple => size,
            all if all >= min_size + least => (all - min_size) / multiple_of * multiple_of,
            all if all <= max_size.min(waiting) && self.trouble.failed_size.is_none() => all,
            _ => size,
        }
    }

    fn least(&self) -> usize {
        self.options.sizes.first().copied().unwrap_or(self.options.min_size)
    }

    fn least_multiple(&self) -> usize {
        self.least().next_multiple_of(self.options.multiple_of)
    }
}
