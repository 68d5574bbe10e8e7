//! The meter of a step on one of our devices: its pool, and whatever allocates beside the pool.

use gpu_core::policy::{Headroom, Outcome};
use gpu_core::{Context, PeakScope};

use super::{HostMeter, Meter, OWN_OVERHEAD, Refusal, SampledMeter};

/// Measures the pool, the process, and the device itself where the step leaves the pool unused.
pub struct DeviceMeter {
    context: Context,
    host: HostMeter,
    /// The device's own figure, once a call has left the pool untouched.
    beside_pool: Option<SampledMeter>,
    /// Whether the pool takes host memory with no budget to refuse it before the kernel kills.
    is_pool_fatal: bool,
    call: Option<Call>,
}

struct Call {
    scope: PeakScope,
    live: u64,
    reserved: u64,
}

impl DeviceMeter {
    /// A meter on the device of `context`.
    pub fn new(context: Context) -> Self {
        let host = HostMeter::new(Refusal::Aborts);
        Self { context, host, beside_pool: None, is_pool_fatal: false, call: None }
    }
}

impl Meter for DeviceMeter {
    fn room(&mut self) -> Option<Headroom> {
        let (stats, on_host) = (self.context.stats(), self.context.info().shares_host_memory);
        // Where the device does not say what is free, only the budget is known.
        let (if_alone, now) =
            self.context.memory().map_or((stats.budget, stats.budget), |memory| {
                let now = stats.reserved.saturating_add(memory.free).saturating_sub(stats.reserve);
                (stats.budget.min(memory.total.saturating_sub(stats.reserve)), now)
            });
        // A pressure callback may give back any of what is live. Failures show how much it does.
        let pinned = if self.context.has_pressure_callbacks() { 0 } else { stats.live };
        let room = Headroom::new(now.min(if_alone).saturating_sub(pinned)).with_uncontested(
            now.saturating_add(if on_host { 0 } else { OWN_OVERHEAD }) >= if_alone,
        );
        let Some(host) = self.host.room() else { return Some(room) };
        self.is_pool_fatal = on_host && now < stats.budget;
        let idle = if self.is_pool_fatal { stats.reserved.saturating_sub(pinned) } else { 0 };
        let fatal = host.fatal.map(|free| free.saturating_add(idle));
        Some(room.with_fatal(fatal).with_ample(if on_host { host.ample } else { Some(u64::MAX) }))
    }

    fn begin(&mut self) {
        let stats = self.context.stats();
        let scope = self.context.measure_peak();
        self.call = Some(Call { scope, live: stats.live, reserved: stats.reserved });
        self.beside_pool.iter_mut().for_each(Meter::begin);
        self.host.begin();
    }

    fn end(&mut self, outcome: Outcome) -> Outcome {
        let Some(call) = self.call.take() else { return outcome };
        let mut outcome = self.host.end(outcome);
        let pooled = call.scope.finish().map(|peak| peak.saturating_sub(call.live));
        let beside = self.beside_pool.as_mut().and_then(|meter| meter.end(outcome).peak);
        if self.context.info().shares_host_memory {
            let grown = self.context.stats().reserved.saturating_sub(call.reserved);
            let own = if self.is_pool_fatal { pooled.unwrap_or(0) } else { 0 };
            outcome.host_peak = outcome.host_peak.map(|peak| peak.saturating_sub(grown) + own);
        } else if pooled == Some(0) {
            let context = self.context.clone();
            let free = move || context.memory().ok().map(|memory| memory.free);
            self.beside_pool.get_or_insert_with(|| SampledMeter::new(free));
            return outcome.with_peak(beside);
        }
        outcome.with_peak(pooled)
    }

    fn release(&mut self) {
        if let Err(error) = self.context.trim(0) {
            tracing::debug!(%error, "could not release cached memory");
        }
        self.host.release();
    }
}
