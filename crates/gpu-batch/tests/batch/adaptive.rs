use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;
use gpu_batch::{Adaptive, Sort};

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
fn failures_correct_a_cost_that_is_quadratic_in_size() {
    let run = Rig::items(30_000).run(|call| call.measured(call.size.pow(2) * MIB, 90_000 * MIB));
    assert!(run.report.failures <= 3);
    assert_within(run.usual_size(0..30_000), 270..=300);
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
    assert_within(run.usual_size(0..70_000), 630..=700);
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
            let most_failures = if readings { 10 } else { run.report.batches / 8 };
            assert!(run.report.failures <= most_failures, "{alone}: {:?}", run.report);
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
        assert_within(run.usual_size(7000..15_000), 750..=1000);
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
fn one_stray_failure_costs_little() {
    let run = Rig::items(60_000).run(|call| call.oom_if(call.size > 500 || call.number == 40));
    assert_within(run.usual_size(25_000..60_000), 450..=500);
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

#[test]
fn noise_in_timings_moves_no_boundary() {
    let sizes = |seed| {
        let mut rng = Rng::with_seed(seed);
        let run = Rig::lengths(long_tail(30_000)).run(|call| {
            let delay = if rng.u8(..20) == 0 { 9.0 } else { 1.0 + 0.8 * rng.f64() };
            let mut reply = call.measured(call.size * call.longest * 1000, 50 * MIB);
            reply.outcome.elapsed = reply.outcome.elapsed.mul_f64(100.0 * delay);
            reply
        });
        run.sizes()
    };
    (1..6).for_each(|seed| assert_eq!(sizes(seed), sizes(0), "seed {seed}"));
}

#[test]
fn a_steady_job_has_at_most_eight_sizes_however_long_each_takes_to_compile() {
    let mut rng = Rng::with_seed(3);
    for _ in 0..40 {
        let (each, is_fatal) = (1 << rng.usize(10..24), rng.bool());
        let (items, mut compiled) = ((4000 * MIB / each).min(150_000) + 7, Vec::new());
        let run = Rig::items(items).run(|call| {
            let bytes = 5 * MIB + call.size * each + rng.usize(..100_000);
            let mut reply = if is_fatal {
                call.at_risk(bytes, 400 * MIB)
            } else {
                call.measured(bytes, 400 * MIB)
            };
            if !compiled.contains(&call.size) {
                compiled.push(call.size);
                reply.outcome.elapsed += Duration::from_secs(30);
            }
            reply
        });
        let best = (395 * MIB / each / if is_fatal { 5 } else { 1 }).min(1 << 15);
        assert!(compiled.len() <= 8 && run.report.failures == 0, "{each}: {compiled:?}");
        assert!(run.calls.len() <= items.div_ceil(best) * 5 / 4 + 8, "{each}: {compiled:?}");
    }
}

#[test]
fn so_has_one_whose_readings_wobble_by_a_tenth() {
    let mut rng = Rng::with_seed(4);
    for _ in 0..60 {
        let best = rng.usize(2000..30_000);
        let run = Rig::items(12 * best).run(|call| {
            let bytes = call.size * 400 * MIB / best;
            call.measured(bytes - bytes * rng.usize(..100) / 1000, 400 * MIB)
        });
        let shapes = BTreeSet::from_iter(run.sizes());
        assert!(shapes.len() <= 8 || run.report.failures > 0, "{:?}", run.sizes());
    }
}

#[test]
fn it_backs_off_from_a_size_that_thrashes_and_grows_back() {
    let run = Rig::items(900_000).run(|call| {
        let thrashes = call.size > 600 && call.indices[0] < 100_000;
        let mut reply = call.measured(call.size * MIB, 1000 * MIB);
        reply.outcome.elapsed *= if thrashes { 600 } else { 100 };
        reply
    });
    assert_within(run.usual_size(10_000..100_000), 250..=600);
    assert_within(run.usual_size(800_000..900_000), 900..=1000);
}

#[test]
fn a_busy_spell_does_not_keep_batches_small() {
    let run = Rig::items(20_000).run(|call| {
        let micros =
            (5000 + 500 * call.size) * if (10..14).contains(&call.number) { 20 } else { 1 };
        let mut reply = call.measured(call.size * MIB, 100 * MIB);
        reply.outcome.elapsed = Duration::from_micros(micros as u64);
        reply
    });
    assert_within(run.usual_size(10_000..20_000), 90..=100);
}

#[test]
fn a_job_that_turns_slow_at_every_size_keeps_its_size() {
    let run = Rig::items(100_000).run(|call| {
        let micros = (1000 + 100 * call.size) * if call.indices[0] < 20_000 { 1 } else { 8 };
        let elapsed = taking(call, micros).outcome.elapsed;
        let mut reply = call.measured(call.size * MIB, 1000 * MIB);
        reply.outcome.elapsed = elapsed;
        reply
    });
    assert_within(run.usual_size(30_000..100_000), 900..=1000);
}

/// What a job's items take, by their index, and what each call takes beside them.
type Weights = (fn(usize) -> usize, usize);

#[test]
fn where_running_out_kills_it_neither_dies_nor_crawls() {
    let jobs: [(&str, Weights); 6] = [
        ("turns four times heavier", (|item| if item < 1500 { MIB / 4 } else { MIB }, 0)),
        ("starts heavy", (|item| if item < 100 { 4 * MIB } else { MIB / 4 }, 0)),
        ("rises", (|item| MIB / 8 + item * MIB / 2000, 0)),
        ("has rare giants", (|item| if item % 700 == 5 { 60 * MIB } else { MIB / 4 }, 0)),
        ("has a large fixed cost", (|_| MIB / 16, 190 * MIB)),
        ("has a small fixed cost", (|_| MIB / 4, 40 * MIB)),
    ];
    for (name, (weight, fixed)) in jobs {
        let need = |items: &[usize]| items.iter().copied().map(weight).sum::<usize>();
        let run = Rig::items(4000).run(|call| call.at_risk(fixed + need(&call.indices), 400 * MIB));
        let items = Vec::from_iter(0..4000);
        let fits = |&size: &usize| items.chunks(size).all(|it| 5 * need(it) + fixed <= 400 * MIB);
        let best = (1..1000).rev().find(fits).unwrap();
        assert!(run.calls.len() <= 2 * 4000usize.div_ceil(best) + 12, "{name}: {:?}", run.sizes());
    }
}

#[test]
fn a_cost_that_looks_fixed_may_come_in_steps() {
    for (items_a_step, step) in [(2, 60), (8, 50), (32, 70)] {
        let bytes = |call: &Call| call.size.div_ceil(items_a_step) * step * MIB;
        Rig::items(2000).run(|call| call.at_risk(bytes(call), 400 * MIB)).assert_delivered(2000);
    }
}

#[test]
fn a_first_call_that_loads_the_model_is_not_held_against_the_items() {
    let loading = |call: &Call| if call.number == 0 { 150 * MIB } else { 0 };
    let run = Rig::items(3000).run(|call| call.at_risk(loading(call) + call.size * MIB, 400 * MIB));
    assert!(run.calls.len() < 50, "{:?}", run.sizes());
}

#[test]
fn a_batch_with_a_giant_says_little_about_the_next() {
    for seed in 0..8 {
        let mut rng = Rng::with_seed(seed);
        let weights: Vec<_> =
            (0..4000).map(|_| if rng.u16(..500) == 0 { 480 } else { 1 }).collect();
        let need = |call: &Call| call.indices.iter().map(|&item| weights[item] * MIB / 4).sum();
        let run = Rig::items(4000).run(|call| call.measured(need(call), 200 * MIB));
        assert!(run.calls.len() < 60, "seed {seed}: {:?}", run.sizes());
    }
}

#[test]
fn the_size_of_the_refused_request_skips_sizes_that_cannot_fit() {
    let run = Rig::items(3000).run(|call| {
        let bytes = call.size * if call.indices[0] < 1000 { MIB } else { 50 * MIB };
        let mut reply = call.measured(bytes, 500 * MIB);
        reply.outcome.refused = Some(bytes as u64);
        reply
    });
    let after_first_failure = run.calls.iter().skip_while(|call| !call.failed).nth(1).unwrap();
    assert_eq!((after_first_failure.size, after_first_failure.failed), (10, false));
}

#[test]
fn a_sizer_that_is_kept_spares_the_next_jobs_its_search() {
    let device = |call: &Call| call.oom_if(call.size > 40);
    let (mut run, mut failures) = (Rig::items(1000).run(device), 0);
    for _ in 1..30 {
        failures += run.report.failures;
        run = Rig::items(1000).after(run).run(device);
    }
    assert!(failures <= Rig::items(30_000).run(device).report.failures + 2, "{failures}");
    assert_within(run.sizes()[0], 36..=40);
}

#[test]
fn a_whole_batch_runs_whole_and_one_long_batch_does_not_shrink_the_short_ones() {
    let device = |call: &Call| call.oom_if(call.size * call.longest.pow(2) > 64 * 300 * 300);
    let long = Rig::lengths(vec![2000; 64]).policy(Adaptive::whole()).run(device);
    assert_eq!((long.sizes()[0], long.usual_size(0..64)), (64, 1));
    assert_eq!(Rig::lengths(vec![300; 64]).after(long).run(device).sizes(), [64]);
}
