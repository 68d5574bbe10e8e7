use std::time::Duration;

use fastrand::Rng;
use gpu_batch::{Adaptive, Sort};
use gpu_core::classify::Class;

use crate::rig::{Call, Reply, Rig, assert_within};

const MIB: usize = 1 << 20;

fn taking(call: &Call, micros: usize) -> Reply {
    let mut reply = call.ok();
    reply.outcome.elapsed = Duration::from_micros(micros as u64);
    reply
}

fn long_tail(items: usize) -> Vec<usize> {
    let mut rng = Rng::with_seed(1);
    (0..items).map(|_| 8 + (rng.f64().powi(4) * 1000.0) as usize).collect()
}

#[test]
fn readings_lead_to_the_limit_in_a_few_calls_with_no_failure() {
    let run = Rig::items(50_000).run(|call| call.measured((300 + call.size) * MIB, 800 * MIB));
    assert_eq!(run.report.failures, 0);
    assert_within(run.calls[5].size, 480..=499);
}

#[test]
fn readings_show_cost_that_is_quadratic_in_size() {
    let run = Rig::items(30_000).run(|call| call.measured(call.size.pow(2) * MIB, 90_000 * MIB));
    assert_eq!(run.report.failures, 0);
    assert_within(run.usual_size(0..30_000), 290..=300);
}

#[test]
fn readings_show_cost_that_is_quadratic_in_length() {
    let lengths = [vec![100; 20_000], vec![400; 2000]].concat();
    let bytes = |call: &Call| call.size * call.longest.pow(2) * 1000;
    let run = Rig::lengths(lengths).run(|call| call.measured(bytes(call), 1_600_000_000));
    assert_eq!(run.report.failures, 0);
    assert_within(run.usual_size(20_000..22_000), 9..=10);
}

#[test]
fn a_limit_of_a_few_items_is_used_in_full() {
    for most in 1..12 {
        let limit = (1000 + 100 * most) * MIB + 1;
        let run = Rig::items(600).run(|call| call.measured((1000 + 100 * call.size) * MIB, limit));
        assert_eq!(run.usual_size(0..600), most);
    }
}

#[test]
fn under_noise_batches_still_grow_as_items_shorten() {
    for seed in 0..8 {
        let (mut lengths, mut rng) = (long_tail(20_000), Rng::with_seed(seed));
        lengths.sort_unstable_by(|a, b| b.cmp(a));
        let limit = |rng: &mut Rng| 10_000 - rng.usize(..500);
        let run = Rig::lengths(lengths)
            .run(|call| call.oom_if(call.size * call.longest > limit(&mut rng)));
        // A policy that knew the limit would make about 440 calls.
        assert!(run.calls.len() < 560, "seed {seed}: {}", run.calls.len());
    }
}

#[test]
fn outcomes_alone_find_the_limit() {
    let run = Rig::items(70_000).run(|call| call.oom_if(call.size > 700));
    run.assert_delivered(70_000);
    assert!(run.report.failures <= 12);
    assert_within(run.usual_size(0..70_000), 660..=700);
}

#[test]
fn a_size_that_keeps_failing_as_items_shorten_is_left_alone() {
    let lengths: Vec<_> = (0..600).map(|item| 10_000 - item).collect();
    let bytes = |call: &Call| call.size * call.longest * 1000;
    let slow_calls = |call: &Call, mut reply: Reply| {
        reply.outcome.elapsed = taking(call, 100_000 + call.size * call.longest).outcome.elapsed;
        reply
    };
    let rig = || Rig::lengths(lengths.clone());
    let blind = rig().run(|call| slow_calls(call, call.oom_if(bytes(call) > 45_000_000)));
    let sighted = rig().run(|call| slow_calls(call, call.measured(bytes(call), 45_000_000)));
    assert!(blind.report.failures <= 14, "{}", blind.report.failures);
    assert!(sighted.report.failures <= 2, "{}", sighted.report.failures);
}

#[test]
fn host_memory_is_never_probed_by_failing() {
    let rig = || Rig::items(50_000).policy(Adaptive::for_host());
    let run = rig().run(|call| call.measured((100 + call.size) * MIB, 500 * MIB));
    assert_within(run.sizes().into_iter().max().unwrap(), 250..=320);
    let blind = rig().run(Call::ok);
    assert_eq!(blind.sizes().into_iter().max(), Some(256));
}

#[test]
fn a_host_failure_is_not_risked_again() {
    let run = Rig::items(50_000).run(|call| call.fail_if(call.size > 100, Class::HostOom));
    run.assert_delivered(50_000);
    assert_eq!(run.report.failures, 1);
}

#[test]
fn it_backs_off_for_a_co_tenant_and_grows_back() {
    // Small limits, where one item is a large step, and limits that vary from call to call.
    for (alone, shared, noise) in [(600, 200, 0.0), (68, 25, 0.0), (700, 160, 0.05)] {
        for readings in [false, true] {
            let (third, mut rng) = (alone * 60, Rng::with_seed(2));
            let run = Rig::items(3 * third).run(|call| {
                let limit = if call.indices[0] / third == 1 { shared } else { alone };
                let limit = ((limit * MIB) as f64 * (1.0 - noise * rng.f64())) as usize;
                let bytes = call.size * MIB;
                if readings { call.measured(bytes, limit) } else { call.oom_if(bytes > limit) }
            });
            run.assert_delivered(3 * third);
            assert_within(run.usual_size(third..2 * third), shared * 85 / 100..=shared);
            assert_within(run.usual_size(2 * third..3 * third), alone * 85 / 100..=alone);
            assert!(run.report.failures <= if readings { 10 } else { 40 });
        }
    }
}

#[test]
fn a_reading_that_has_just_been_wrong_is_not_believed_at_once() {
    // Only a batch that reaches the co-tenant sees it, so each smaller one reads the old limit.
    let run = Rig::items(12_000).run(|call| {
        let is_shared = call.indices[call.size - 1] >= 10_000;
        call.measured(call.size * MIB, if is_shared { 20 * MIB } else { 1000 * MIB })
    });
    assert_eq!(run.report.failures, 1);
}

#[test]
fn an_oversized_item_is_not_mistaken_for_the_limit() {
    for item in (100..6000).step_by(300) {
        let rig = Rig::items(30_000).with(|options| options.max_skipped = 1);
        let run = rig.run(|call| call.oom_if(call.size > 1000 || call.indices.contains(&item)));
        assert!(run.report.failures <= 20, "item {item}: {:?}", run.sizes());
        assert_within(run.usual_size(7000..15_000), 850..=1000);
    }
}

#[test]
fn readings_follow_lengths_that_fall_slowly() {
    let bytes = |call: &Call| 500 * MIB + call.size * call.longest * (400 + call.longest) * 86;
    let lengths = (0..400).map(|item| 5700 - 4 * item).collect();
    // Two items fit at first, then only one, until the items have become short enough.
    let limit = |call: &Call| if call.number < 3 { 6300 * MIB } else { 5700 * MIB };
    let run = Rig::lengths(lengths).run(|call| call.measured(bytes(call), limit(call)));
    assert_eq!(run.usual_size(150..300), 2);
}

#[test]
fn timings_that_jitter_and_stall_do_not_keep_batches_small() {
    for seed in 0..8 {
        let mut rng = Rng::with_seed(seed);
        let run = Rig::items(100_000).run(|call| {
            let delay = if rng.u8(..20) == 0 { 5.0 } else { 1.0 + 0.2 * rng.f64() };
            let mut reply = call.measured(call.size * MIB, 500 * MIB);
            reply.outcome.elapsed = reply.outcome.elapsed.mul_f64(delay);
            reply
        });
        assert!(run.calls.len() < 220, "seed {seed}: {}", run.calls.len());
    }
}

#[test]
fn one_stray_failure_costs_little() {
    let run = Rig::items(60_000).run(|call| call.oom_if(call.size > 500 || call.number == 40));
    assert_within(run.usual_size(25_000..60_000), 450..=500);
}

#[test]
fn it_backs_off_while_the_pool_thrashes_and_grows_back() {
    let run = Rig::items(300_000).run(|call| {
        let mut reply = call.measured(call.size * MIB, 1000 * MIB);
        if call.size > 600 && (20_000..100_000).contains(&call.indices[0]) {
            reply.outcome.evicted = (call.size * MIB / 2) as u64;
        }
        reply
    });
    assert_within(run.usual_size(30_000..100_000), 250..=600);
    assert_within(run.usual_size(220_000..300_000), 900..=1000);
}

#[test]
fn growth_stops_where_larger_batches_are_slower_and_resumes_when_they_are_not() {
    let run = Rig::items(200_000).run(|call| {
        let spilled = if call.indices[0] < 30_000 { call.size.saturating_sub(100) } else { 0 };
        taking(call, 300 + 10 * call.size + 20 * spilled)
    });
    assert_within(run.usual_size(0..30_000), 60..=125);
    assert!(run.usual_size(100_000..200_000) > 400);
}

#[test]
fn the_fastest_size_is_found_even_if_it_is_small() {
    for fastest in 4..24 {
        let micros = |size: usize| 2 * fastest + 10 * size + 30 * size.saturating_sub(fastest);
        let run = Rig::items(400 * fastest).run(|call| {
            if call.size > 60 { call.oom_if(true) } else { taking(call, micros(call.size)) }
        });
        let time: usize = run.sizes().into_iter().map(micros).sum();
        assert!(time < 400 * micros(fastest) * 115 / 100, "{fastest}: {:?}", run.sizes());
    }
}

#[test]
fn a_batch_ends_early_where_padding_would_cost_more_than_a_call() {
    let lengths = (0..20_000).map(|item| if item % 500 == 499 { 300 } else { 2 }).collect();
    let run = Rig::lengths(lengths).run(Call::ok);
    run.assert_delivered(20_000);
    // Padding everything to the long items would make this 6,000,000.
    let padded: usize = run.calls.iter().map(|call| call.size * call.longest).sum();
    assert!(padded < 600_000, "{padded}");
}

#[test]
fn sorting_saves_padding_and_keeps_the_order_of_results() {
    let padded = |sort| {
        let rig = Rig::lengths(long_tail(4000)).with(|options| options.sort = sort);
        let run = rig.with(|options| options.fixed_size = Some(50)).run(Call::ok);
        run.assert_delivered(4000);
        run.calls.iter().map(|call| call.size * call.longest).sum::<usize>()
    };
    let [never, window, all] = [Sort::Never, Sort::Window(500), Sort::All].map(padded);
    assert!(all < window && window < never / 2, "{all}, {window}, {never}");
}
