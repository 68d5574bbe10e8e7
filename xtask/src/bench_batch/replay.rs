//! Drives the real retry loop and classifier against a simulated device and clock.

use std::collections::BTreeMap;
use std::time::Duration;

use gpu_batch::job::{Attempt, Fault, Job, Next, Settled};
use gpu_batch::{Adaptive, Doubling, Options, Sizer};
use gpu_core::classify::Failure;
use gpu_core::policy::{Headroom, Outcome};
use gpu_core::{BatchPolicy, ErrorClassifier};
use serde::Serialize;

use super::scenario::{ErrorText, Order, Workload};

const MOST_SKIPPED: usize = 100;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Policy {
    Doubling,
    Adaptive,
}

/// Each policy, and whether it is given readings. `Doubling` has no use for them.
pub(super) const CONTENDERS: [(Policy, bool); 3] =
    [(Policy::Doubling, false), (Policy::Adaptive, false), (Policy::Adaptive, true)];

/// How one policy did on one workload.
#[derive(Serialize)]
pub(super) struct Row {
    pub(super) scenario: String,
    pub(super) order: Order,
    pub(super) policy: Policy,
    pub(super) readings: bool,
    pub(super) completed: bool,
    pub(super) time_us: u64,
    pub(super) oracle_us: Option<u64>,
    pub(super) calls: u64,
    pub(super) ooms: u64,
    pub(super) bug_hits: u64,
    pub(super) skipped: Vec<usize>,
    pub(super) class: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) timeline: Option<Vec<Call>>,
}

#[derive(Serialize)]
pub(super) struct Call {
    pub(super) start_us: u64,
    pub(super) size: usize,
    /// The largest batch that would have fitted, noise aside.
    pub(super) largest: usize,
    pub(super) failed: bool,
}

pub(super) struct Bench<'a> {
    pub(super) errors: &'a BTreeMap<String, ErrorText>,
    pub(super) classifier: &'a dyn ErrorClassifier,
    pub(super) timeline: bool,
}

/// What the device made of one call.
struct Response<'a> {
    error: Option<&'a ErrorText>,
    outcome: Outcome,
    limit: u64,
}

impl Bench<'_> {
    /// One row for each contender.
    pub(super) fn rows(
        &self,
        workload: &Workload,
        oracle_us: Option<u64>,
    ) -> anyhow::Result<Vec<Row>> {
        let row = |(policy, readings)| {
            let row = Row {
                scenario: workload.scenario.name.clone(),
                order: workload.order,
                policy,
                readings,
                completed: false,
                time_us: 0,
                oracle_us,
                calls: 0,
                ooms: 0,
                bug_hits: 0,
                skipped: Vec::new(),
                class: None,
                timeline: self.timeline.then(Vec::new),
            };
            self.replay(workload, row)
        };
        CONTENDERS.into_iter().map(row).collect()
    }

    fn replay(&self, workload: &Workload, mut row: Row) -> anyhow::Result<Row> {
        let policy: Box<dyn BatchPolicy> = match row.policy {
            Policy::Doubling => Box::new(Doubling::new()),
            Policy::Adaptive => Box::new(Adaptive::new()),
        };
        let mut options = Options::default();
        options.max_skipped = MOST_SKIPPED;
        let mut sizer = Sizer::new(policy);
        let mut job = Job::new(options, [&mut sizer])?;
        job.expect(workload.scenario.items);
        let mut source = workload.lengths(0);
        let (mut room, mut delivered) = (None, 0);
        loop {
            for _ in 0..job.wants(&sizer) {
                let Some(length) = source.next() else {
                    job.close();
                    break;
                };
                job.push((), length);
            }
            match job.next(0, &mut sizer, room) {
                Ok(Next::Run(attempt)) => {
                    let Response { error, outcome, limit } =
                        self.call(workload, &attempt, &mut row);
                    room = row.readings.then_some(Headroom::new(limit));
                    let results = vec![(); attempt.items().len()];
                    let results = error.map_or(Ok(results), |text| Err(self.fault(text)));
                    _ = job.finish(attempt, &mut sizer, Settled { results, outcome });
                }
                Ok(Next::Wait(pause)) => {
                    row.time_us = row.time_us.saturating_add(pause.as_micros() as u64)
                }
                Ok(Next::Idle) => {}
                Ok(Next::Done) => break,
                Err(error) => {
                    row.class = Some(error.class().name());
                    break;
                }
            }
            delivered += std::iter::from_fn(|| job.pop()).filter(|(_, fate)| fate.is_ok()).count();
        }
        row.skipped = job.report().skipped.iter().map(|item| item.index).collect();
        row.completed = delivered + row.skipped.len() == workload.scenario.items;
        Ok(row)
    }

    fn call(&self, workload: &Workload, attempt: &Attempt<()>, row: &mut Row) -> Response<'_> {
        let (scenario, indices) = (&workload.scenario, attempt.indices());
        let (size, longest) = (indices.len(), attempt.lengths().iter().copied().max().unwrap_or(1));
        let holds = |item: Option<usize>| item.is_some_and(|item| indices.contains(&item));
        let limit =
            workload.with_noise(workload.limit(indices[0], indices[size - 1] + 1), row.calls);
        let memory = workload.memory(size, longest);
        let error = if memory > limit || holds(scenario.poison_item) {
            row.ooms += 1;
            Some(&scenario.oom_error)
        } else if holds(scenario.bug_item) {
            row.bug_hits += 1;
            scenario.bug_error.as_ref()
        } else {
            None
        };
        let failed = error.is_some();
        let work = workload.work_us(size, longest) / if failed { 2 } else { 1 };
        let elapsed = scenario.time.call_us.saturating_add(work);
        if let Some(timeline) = &mut row.timeline {
            let largest = workload.largest_batch(indices[0]);
            timeline.push(Call { start_us: row.time_us, size, largest, failed });
        }
        row.calls += 1;
        row.time_us = row.time_us.saturating_add(elapsed);
        let peak = (row.readings && !failed).then_some(memory);
        let outcome = Outcome::new(Duration::from_micros(elapsed)).with_peak(peak);
        Response { error: error.map(|name| &self.errors[name]), outcome, limit }
    }

    fn fault(&self, text: &ErrorText) -> Fault<anyhow::Error> {
        let error = anyhow::anyhow!("{}: {}", text.kind, text.message);
        let failure = Failure::default().with_error(&*error).with_stderr(text.stderr.as_bytes());
        let verdict = self.classifier.classify(&failure);
        Fault::step(error, verdict)
    }
}
