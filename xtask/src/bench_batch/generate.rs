//! Random jobs of every kind, with capacities, costs and lengths over two orders of magnitude.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::scenario::{Cotenant, ErrorText, Lengths, Noise, Order, Scenario, Spill, Workload};

const LEAST_ORACLE_CALLS: u64 = 100;
/// The oracle of a job with lengths takes too long past this.
const MOST_ITEMS_WITH_LENGTHS: usize = 100_000;
const ERROR: &str = "oom";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Linear,
    FixedCost,
    Quadratic,
    Cotenant,
    Varlen(Order),
    Poison,
    Slower,
}

pub(super) const KINDS: [(&str, Kind); 8] = [
    ("linear", Kind::Linear),
    ("fixed_cost", Kind::FixedCost),
    ("quadratic", Kind::Quadratic),
    ("cotenant", Kind::Cotenant),
    ("varlen", Kind::Varlen(Order::Given)),
    ("varlen", Kind::Varlen(Order::LongestFirst)),
    ("poison", Kind::Poison),
    ("slower", Kind::Slower),
];

pub(super) fn errors() -> BTreeMap<String, ErrorText> {
    let (kind, message) = ("torch.OutOfMemoryError".into(), "CUDA out of memory.".into());
    BTreeMap::from([(ERROR.into(), ErrorText { kind, message, stderr: String::new() })])
}

/// A job of at least [`LEAST_ORACLE_CALLS`], and its oracle's time.
pub(super) fn job(name: &str, kind: Kind, rng: &mut Rng) -> (Workload, u64) {
    let order = if let Kind::Varlen(order) = kind { order } else { Order::Given };
    loop {
        let scenario = Scenario { name: name.into(), ..scenario(kind, rng) };
        if scenario.lengths.is_none() || scenario.items <= MOST_ITEMS_WITH_LENGTHS {
            let workload = Workload::new(scenario, order);
            let oracle = workload.oracle();
            if oracle.calls >= LEAST_ORACLE_CALLS {
                return (workload, oracle.time_us);
            }
        }
    }
}

pub(super) fn add_noise(workload: &mut Workload, rng: &mut Rng) {
    workload.scenario.name += " + noise";
    workload.scenario.noise = Some(Noise { seed: rng.u64(..), percent: 5 });
}

fn scenario(kind: Kind, rng: &mut Rng) -> Scenario {
    let seed = rng.u64(..);
    let mut between = |low: f64, high: f64| low * (high / low).powf(rng.f64());
    let capacity = between(2e9, 200e9);
    let fixed =
        capacity * if kind == Kind::FixedCost { between(0.75, 0.97) } else { between(0.01, 0.4) };
    let (usable, largest, calls) = (capacity - fixed, between(50.0, 5000.0), between(100.0, 400.0));
    let mut job = Scenario { oom_error: ERROR.into(), ..Scenario::default() };
    job.items = (largest * calls) as usize;
    job.capacity = capacity as u64;
    job.memory.fixed = fixed as u64;
    job.memory.per_token = (usable / largest) as u64;
    job.time.call_us = between(2e3, 200e3) as u64;
    job.time.token_us = between(8.0, 800.0) as u64;
    match kind {
        Kind::Linear | Kind::FixedCost => {}
        Kind::Quadratic => {
            let linear_share = between(0.005, 0.5);
            job.memory.per_token = (usable * linear_share / largest) as u64;
            job.memory.per_batch_sq =
                (usable * (1.0 - linear_share) / largest.powi(2)).ceil() as u64;
        }
        Kind::Cotenant => {
            let item = |share: f64| (job.items as f64 * share) as usize;
            let (from, stay) = (between(0.1, 0.5), between(0.15, 0.45));
            let bytes = (usable * (1.0 - between(0.2, 0.8))) as u64;
            job.cotenant = Some(Cotenant { bytes, from: item(from), to: item(from + stay) });
        }
        Kind::Varlen(order) => {
            let (max, at_max) = (between(200.0, 20_000.0), between(3.0, 300.0));
            let (min, power) = ((max / between(4.0, 400.0)).ceil(), between(1.0, 6.0));
            job.lengths =
                Some(Lengths { seed, min: min as u32, max: max as u32, power: power as u32 });
            // The length at which attention takes as much memory as the rest.
            let crossover = max * between(0.03, 3.0);
            let per_token_sq = (usable / (at_max * max * (max + crossover))).floor();
            job.memory.per_token_sq = per_token_sq as u64;
            job.memory.per_token = (usable / (at_max * max) - per_token_sq * max) as u64;
            job.time.token_us = between(1.0, 100.0) as u64;
            job.time.call_us =
                (job.time.token_us as f64 * at_max * max * between(0.04, 4.0)) as u64;
            let sorting_gain = if order == Order::Given { 1.0 } else { 6.0 };
            job.items = (at_max * calls * sorting_gain) as usize;
        }
        Kind::Poison => job.poison_item = Some((seed % job.items as u64) as usize),
        Kind::Slower => {
            let tokens = (largest * between(0.01, 0.5)).max(4.0);
            let token_us = job.time.token_us as f64;
            job.time.call_us = (tokens * token_us * between(0.03, 0.5)).ceil() as u64;
            let token_us = (token_us * between(0.75, 4.0)) as u64;
            job.time.spill = Some(Spill { tokens: tokens as u64, token_us });
            job.items = (tokens * calls) as usize;
        }
    }
    job
}
