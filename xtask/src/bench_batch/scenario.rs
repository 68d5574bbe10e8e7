//! A scenarios file, and the simulated device that it describes.
//!
//! Numbers are whole: bytes, microseconds, and indices from 0. A call on `b` items, the longest of
//! length `L`, takes this much, and a failed call does half of the work:
//!
//! ```text
//! memory = fixed + per_token*b*L + per_token_sq*b*L*L + per_batch_sq*b*b
//! time   = call_us + token_us*b*L
//! ```

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};

const MOST_ITEMS: usize = 100_000_000;
const MOST_ITEMS_WITH_LENGTHS: usize = 10_000_000;

#[derive(Deserialize)]
pub(super) struct Suite {
    version: u32,
    pub(super) errors: BTreeMap<String, ErrorText>,
    pub(super) scenarios: Vec<Scenario>,
}

/// What a failed call raises, and what it leaves on stderr.
#[derive(Clone, Deserialize)]
pub(super) struct ErrorText {
    #[serde(rename = "type")]
    pub(super) kind: String,
    pub(super) message: String,
    #[serde(default)]
    pub(super) stderr: String,
}

#[derive(Clone, Default, Deserialize)]
pub(super) struct Scenario {
    pub(super) name: String,
    pub(super) items: usize,
    pub(super) capacity: u64,
    pub(super) memory: Memory,
    pub(super) time: Time,
    /// The name, among the file's errors, of what a call that does not fit raises.
    pub(super) oom_error: String,
    pub(super) lengths: Option<Lengths>,
    /// Each is a run of its own.
    pub(super) orders: Option<Vec<Order>>,
    pub(super) cotenant: Option<Cotenant>,
    /// An item that never fits.
    pub(super) poison_item: Option<usize>,
    /// An item that raises `bug_error`.
    pub(super) bug_item: Option<usize>,
    pub(super) bug_error: Option<String>,
    pub(super) noise: Option<Noise>,
    /// The quickest split into consecutive batches that all fit. It is computed if absent.
    #[serde(default)]
    pub(super) oracle_us: BTreeMap<Order, u64>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Memory {
    pub(super) fixed: u64,
    pub(super) per_token: u64,
    pub(super) per_token_sq: u64,
    pub(super) per_batch_sq: u64,
}

#[derive(Clone, Copy, Default, Deserialize)]
pub(super) struct Time {
    pub(super) call_us: u64,
    pub(super) token_us: u64,
    pub(super) spill: Option<Spill>,
}

/// Each token past the first `tokens` of a batch costs `token_us` more, as when a cache overflows.
#[derive(Clone, Copy, Deserialize)]
pub(super) struct Spill {
    pub(super) tokens: u64,
    pub(super) token_us: u64,
}

/// A length is `min + (max - min) * u^power`, for a seeded `u` from 0 to 1.
#[derive(Clone, Copy, Deserialize)]
pub(super) struct Lengths {
    pub(super) seed: u64,
    pub(super) min: u32,
    pub(super) max: u32,
    pub(super) power: u32,
}

/// `bytes` are taken from every call that has an item in `from..to`.
#[derive(Clone, Copy, Deserialize)]
pub(super) struct Cotenant {
    pub(super) bytes: u64,
    pub(super) from: usize,
    pub(super) to: usize,
}

/// On each call, up to `percent` of the memory above `fixed` is missing.
#[derive(Clone, Copy, Deserialize)]
pub(super) struct Noise {
    pub(super) seed: u64,
    pub(super) percent: u8,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Order {
    Given,
    LongestFirst,
}

impl Suite {
    pub(super) fn read(path: &Path) -> anyhow::Result<Self> {
        Self::parse(&fs::read_to_string(path)?)
    }

    pub(super) fn parse(text: &str) -> anyhow::Result<Self> {
        let suite: Self = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        ensure!(suite.version == 1, "version {} is not known, only 1", suite.version);
        for scenario in &suite.scenarios {
            suite.check(scenario).with_context(|| format!("in scenario {:?}", scenario.name))?;
        }
        Ok(suite)
    }

    fn check(&self, scenario: &Scenario) -> anyhow::Result<()> {
        let most = if scenario.lengths.is_some() { MOST_ITEMS_WITH_LENGTHS } else { MOST_ITEMS };
        ensure!(scenario.items <= most, "it has more than {most} items");
        ensure!(
            scenario.bug_item.is_none() || scenario.bug_error.is_some(),
            "bug_item needs a bug_error"
        );
        let mut named = scenario.bug_error.iter().chain([&scenario.oom_error]);
        if let Some(name) = named.find(|name| !self.errors.contains_key(*name)) {
            bail!("`errors` has no {name:?}");
        }
        if let Some(Lengths { min, max, power, .. }) = scenario.lengths {
            ensure!(0 < min && min <= max, "lengths need 0 < min <= max");
            let bits = u64::from(u32::BITS - (max - min).leading_zeros()) + 16 * u64::from(power);
            ensure!(
                bits <= 128 && power < 8,
                "lengths with that span and power need over 128 bits"
            );
        }
        Ok(())
    }
}

impl Scenario {
    pub(super) fn orders(&self) -> &[Order] {
        self.orders.as_deref().unwrap_or(&[Order::Given])
    }
}

fn splitmix64(x: u64) -> u64 {
    let z = x.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

/// Sixteen random bits, the `index`th for this seed.
fn draw(seed: u64, index: u64) -> u128 {
    u128::from(splitmix64(seed.wrapping_add(index)) >> 48)
}

/// A scenario with its items in one order.
pub(super) struct Workload {
    pub(super) scenario: Scenario,
    pub(super) order: Order,
    /// Empty if the items have none.
    lengths: Vec<usize>,
}

impl Workload {
    pub(super) fn new(scenario: Scenario, order: Order) -> Self {
        let mut lengths = Vec::new();
        if let Some(Lengths { seed, min, max, power }) = scenario.lengths {
            lengths.extend((0..scenario.items as u64).map(|index| {
                let above = (u128::from(max - min) * draw(seed, index).pow(power)) >> (16 * power);
                min as usize + above as usize
            }));
        }
        if order == Order::LongestFirst {
            lengths.sort_unstable_by(|a, b| b.cmp(a));
        }
        Self { scenario, order, lengths }
    }

    /// The length of each item, from the item `from` on.
    pub(super) fn lengths(&self, from: usize) -> impl Iterator<Item = usize> {
        (from..self.scenario.items).map(|item| self.lengths.get(item).copied().unwrap_or(1))
    }

    pub(super) fn memory(&self, size: usize, longest: usize) -> u64 {
        let Memory { fixed, per_token, per_token_sq, per_batch_sq } = self.scenario.memory;
        let (b, l) = (size as u128, longest as u128);
        let per_item = l * (u128::from(per_token) + l * u128::from(per_token_sq))
            + b * u128::from(per_batch_sq);
        u64::try_from(per_item.saturating_mul(b)).unwrap_or(u64::MAX).saturating_add(fixed)
    }

    pub(super) fn work_us(&self, size: usize, longest: usize) -> u64 {
        let (time, tokens) = (self.scenario.time, size as u64 * longest as u64);
        let spilled =
            |spill: Spill| spill.token_us.saturating_mul(tokens.saturating_sub(spill.tokens));
        time.token_us.saturating_mul(tokens).saturating_add(time.spill.map_or(0, spilled))
    }

    /// The memory there is for the items `from..to`, noise aside.
    pub(super) fn limit(&self, from: usize, to: usize) -> u64 {
        let tenant = self.scenario.cotenant.filter(|tenant| from < tenant.to && to > tenant.from);
        self.scenario.capacity.saturating_sub(tenant.map_or(0, |tenant| tenant.bytes))
    }

    /// What noise leaves of `limit` on the `call`th call.
    pub(super) fn with_noise(&self, limit: u64, call: u64) -> u64 {
        let Some(Noise { seed, percent }) = self.scenario.noise else { return limit };
        let above = u128::from(limit.saturating_sub(self.scenario.memory.fixed));
        limit - ((above * u128::from(percent.min(100)) * draw(seed, call) / 100) >> 16) as u64
    }
}
