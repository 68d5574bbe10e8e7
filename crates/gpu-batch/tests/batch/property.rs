//! Whatever fails, the loop ends, and each item is delivered or reported exactly once.

use std::io;
use std::time::Duration;

use fastrand::Rng;
use gpu_batch::job::{Attempt, Job, Next, Settled};
use gpu_batch::{Adaptive, Doubling, OnError, Options, Sizer, Sort};
use gpu_core::BatchPolicy;
use gpu_core::classify::Class;
use gpu_core::policy::{BatchShape, Death, Decision, Headroom, Items, Outcome};

use crate::rig::{fault, fill};

struct Erratic(Rng);

impl BatchPolicy for Erratic {
    fn next(&mut self, _: &Items<'_>, _: Option<&Headroom>) -> Decision {
        Decision::run(self.0.usize(..) >> self.0.u32(..usize::BITS), "a whim")
    }

    fn observe(&mut self, _: &BatchShape, _: &Outcome) {}
}

fn policy(rng: &mut Rng) -> Box<dyn BatchPolicy> {
    match rng.u8(..5) {
        0 => Box::new(Erratic(rng.fork())),
        1 => Box::new(Doubling::new()),
        2 => Box::new(Adaptive::whole()),
        _ => Box::new(Adaptive::new()),
    }
}

fn options(rng: &mut Rng) -> Options {
    let mut options = Options::default();
    let mut sometimes = |most: usize| (rng.u8(..4) == 0).then(|| rng.usize(1..=most));
    options.min_size = sometimes(4).unwrap_or(1);
    options.multiple_of = sometimes(4).unwrap_or(1);
    options.max_size = sometimes(30).map_or(usize::MAX, |size| size + 8);
    options.look_ahead = sometimes(30).map(|items| items + 8);
    options.fixed_size = sometimes(40);
    options.max_skipped = sometimes(3).map_or(usize::MAX, |items| items - 1);
    options.sort =
        sometimes(40).map(Sort::Window).or(sometimes(1).and(Some(Sort::All))).unwrap_or_default();
    options.on_error = [OnError::Stop, OnError::Find, OnError::Skip][rng.usize(..3)];
    options.patience = Some(Duration::from_millis(rng.u64(..500)));
    options
}

/// Runs one random job, and returns whether it finished and how many items it skipped.
fn check(seed: u64) -> (bool, usize) {
    let rng = &mut Rng::with_seed(seed);
    let (count, lanes, longest) = (rng.usize(..120), rng.usize(1..=3), rng.usize(1..30));
    let lengths: Vec<_> = (0..count).map(|_| rng.usize(..=longest)).collect();
    let oversized: Vec<_> = (0..rng.usize(..3)).map(|_| rng.usize(..=count)).collect();
    let limits: Vec<_> = (0..lanes).map(|_| rng.usize(10..600)).collect();
    let flakiness = [0.0, 0.0, 0.05, 0.5][rng.usize(..4)];
    let (has_readings, has_total) = (rng.bool(), rng.bool());

    let mut sizers: Vec<_> = (0..lanes).map(|_| Sizer::new(policy(rng))).collect();
    let mut job = Job::<usize, usize, io::Error>::new(options(rng), &mut sizers).unwrap();
    let mut source = lengths.iter().copied().enumerate();
    if has_total {
        job.expect(count);
    }
    let mut running: Vec<Option<Attempt<usize>>> = (0..lanes).map(|_| None).collect();
    let mut delivered = Vec::new();
    let finished = (0..200_000).find_map(|_| {
        let lane = rng.usize(..lanes);
        let mut finished = None;
        if let Some(attempt) = running[lane].take() {
            let items = attempt.items().to_vec();
            let bytes = items.len() * attempt.lengths().iter().max().unwrap();
            let outcome = Outcome::new(Duration::from_micros(rng.u64(..1000)))
                .with_peak(has_readings.then(|| (bytes + rng.usize(..3)) as u64));
            let failure = if bytes > limits[lane] || items.iter().any(|i| oversized.contains(i)) {
                Some(Class::DeviceOom)
            } else {
                (rng.f64() < flakiness).then(|| match rng.u8(..40) {
                    0 => Class::Other,
                    1..4 => Class::DeviceLost,
                    4..6 => Class::SuspectedOom,
                    6..9 => Class::TooLarge,
                    9..15 => Class::HostOom,
                    _ => Class::DeviceOom,
                })
            };
            let death = (failure.is_some() && rng.f64() < flakiness / 2.0)
                .then(|| [Death::WhileStarting, Death::WhileRunning][rng.usize(..2)]);
            let results = failure.map_or(Ok(items), |class| Err(fault(class, String::new())));
            if rng.f64() < flakiness / 10.0 {
                job.put_back(attempt);
            } else {
                let settled = Settled { results, outcome: outcome.with_death(death) };
                _ = job.finish(attempt, &mut sizers[lane], settled);
            }
        } else {
            let room = has_readings.then(|| Headroom::new(limits[lane] as u64));
            fill(&mut job, &sizers[lane], &mut source);
            match job.next(lane, &mut sizers[lane], room) {
                Ok(Next::Run(attempt)) => running[lane] = Some(attempt),
                Ok(Next::Wait(_) | Next::Idle) => {}
                Ok(Next::Done) => finished = Some(true),
                Err(_) => finished = Some(false),
            }
        }
        while let Some((index, fate)) = job.pop() {
            delivered.extend(fate.inspect(|&result| assert_eq!(index, result, "seed {seed}")));
        }
        finished
    });
    let finished = finished.unwrap_or_else(|| panic!("seed {seed} does not end"));

    let skipped: Vec<_> = job.report().skipped.iter().map(|item| item.index).collect();
    assert!(skipped.is_sorted_by(|a, b| a < b), "seed {seed}");
    let expected: Vec<_> = (0..count).filter(|item| !skipped.contains(item)).collect();
    assert!(
        if finished { expected == delivered } else { expected.starts_with(&delivered) },
        "seed {seed}"
    );
    let never_fits = |&item: &usize| {
        oversized.contains(&item) || limits.iter().any(|&most| lengths[item] > most)
    };
    assert!(flakiness > 0.0 || skipped.iter().all(never_fits), "seed {seed}");
    (finished, skipped.len())
}

#[test]
fn each_item_is_delivered_or_reported_exactly_once() {
    let runs: Vec<_> = (0..1000).map(check).collect();
    let count = |kind: fn(&&(bool, usize)) -> bool| runs.iter().filter(kind).count();
    assert!(count(|run| run.0 && run.1 > 0) > 100 && count(|run| !run.0) > 100);
}
