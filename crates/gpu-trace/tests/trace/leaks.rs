use std::collections::VecDeque;

use serde_json::json;

use crate::torch::{Torch, at, frame, in_layer};
use crate::{GIB, MIB, assert_says, words};

/// Trains on inputs of random length, with state that the first step makes. `extra` runs in each.
fn train(seed: u64, steps: u64, mut extra: impl FnMut(&mut Torch, u64)) -> Torch {
    let (mut torch, mut random) = (Torch::default(), fastrand::Rng::with_seed(seed));
    (0..6).for_each(|_| _ = torch.alloc(64 * MIB, at(1)));
    let mut batch = torch.alloc(MIB, at(2));
    for step in 0..steps {
        let size = random.u64(1..100) * MIB;
        let next = torch.alloc(size, at(3));
        torch.free(std::mem::replace(&mut batch, next));
        let saved = forward(&mut torch, 2, size);
        let loss = torch.alloc(4, at(7));
        extra(&mut torch, step);
        torch.free(loss);
        saved.into_iter().for_each(|block| torch.free(block));
        if step == 0 {
            (0..6).for_each(|_| _ = torch.alloc(64 * MIB, at(4)));
        }
    }
    torch
}

fn forward(torch: &mut Torch, layers: usize, size: u64) -> Vec<u64> {
    let layer = |_| {
        let [scratch, saved] = [5, 6].map(|line| torch.alloc(size, in_layer(line)));
        torch.free(scratch);
        saved
    };
    (0..layers).map(layer).collect()
}

/// Each leak's line and rate.
fn leaks(torch: &Torch) -> Vec<(u64, u64)> {
    torch.explain().leaks.iter().map(|leak| (leak.source.line, leak.bytes_per_step)).collect()
}

#[test]
fn a_healthy_run_gets_no_diagnosis() {
    for seed in 0..24 {
        let explanation = train(seed, 2 + seed / 2, |_, _| {}).explain();
        assert!(explanation.diagnoses.is_empty() && explanation.leaks.is_empty(), "{explanation}");
    }
    assert_says(train(0, 8, |_, _| {}).explain(), "nothing piles up");
    assert_says(train(0, 1, |_, _| {}).explain(), "record five steps or more");
}

#[test]
fn a_block_kept_from_each_step_is_a_leak() {
    for steps in [3, 4, 5, 30] {
        let torch = train(steps, steps, |torch, _| _ = torch.alloc(8 * MIB, at(9)));
        assert_eq!(leaks(&torch), [(9, 8 * MIB)], "{steps} steps");
        assert_says(words(&torch.explain()), "train.py:9 in main: 8.0 MiB a step");
    }
}

#[test]
fn a_leak_may_vary_come_seldom_or_begin_late() {
    let lines = |size: fn(u64) -> u64| {
        let keep = |torch: &mut Torch, step| {
            if size(step) > 0 {
                torch.alloc(size(step) * MIB, at(9));
            }
        };
        leaks(&train(0, 30, keep)).iter().map(|&(line, _)| line).collect::<Vec<_>>()
    };
    assert_eq!(lines(|step| 1 + step * 7 % 13), [9]);
    assert_eq!(lines(|step| u64::from(step % 5 == 0)), [9]);
    assert_eq!(lines(|step| u64::from(step > 10)), [9]);
}

#[test]
fn a_leak_shows_under_blocks_that_have_no_stacks() {
    let mut torch = train(0, 20, |torch, _| _ = torch.alloc(MIB / 2, json!([])));
    torch.events.iter_mut().for_each(|event| event["frames"] = json!([]));
    assert_eq!(leaks(&torch), [(0, MIB / 2)]);
}

#[test]
fn a_size_that_recurs_twice_a_step_does_not_halve_the_steps() {
    let mut torch = Torch::default();
    for _ in 0..4 {
        for size in [1, 2, 3, 4, 5, 1, 6, 7, 9, 10] {
            let block = torch.alloc(size * MIB, json!([]));
            torch.free(block);
        }
        torch.alloc(8 * MIB, json!([]));
    }
    assert_eq!(leaks(&torch), [(0, 8 * MIB)]);
}

#[test]
fn a_leak_that_a_failure_cleared_is_still_found() {
    let mut kept = Vec::new();
    let torch = train(0, 30, |torch, step| match step {
        ..12 => kept.push(torch.alloc(GIB, at(9))),
        12 => {
            torch.oom(GIB, 0, at(9));
            kept.drain(..).for_each(|block| torch.free(block));
        }
        _ => {}
    });
    assert_eq!(leaks(&torch), [(9, GIB)]);
}

#[test]
fn bounded_and_harmless_growth_is_no_leak() {
    let mut kept = VecDeque::new();
    let ring = train(0, 30, |torch, _| {
        kept.push_back(torch.alloc(8 * MIB, at(9)));
        kept.drain(..kept.len().saturating_sub(20)).for_each(|block| torch.free(block));
    });
    let mut kept = Vec::new();
    let epochs = train(0, 30, |torch, step| {
        if step % 10 == 0 {
            kept.drain(..).for_each(|block| torch.free(block));
        }
        kept.push(torch.alloc(8 * MIB, at(9)));
    });
    let losses = train(0, 30, |torch, _| _ = torch.alloc(4, at(9)));
    for torch in [ring, epochs, losses] {
        assert_eq!(leaks(&torch), []);
    }
}

#[test]
fn a_cache_that_is_replaced_by_a_larger_one_matters_once_memory_runs_out() {
    let mut cache = None;
    let mut torch = train(0, 20, |torch, step| {
        let larger = torch.alloc((step + 1) * 8 * MIB, at(9));
        cache.replace(larger).into_iter().for_each(|block| torch.free(block));
    });
    assert_eq!(leaks(&torch), []);
    torch.oom(GIB, 0, at(9));
    assert_eq!(leaks(&torch), [(9, 8 * MIB)]);
}

#[test]
fn the_layers_of_one_forward_pass_are_not_steps() {
    let mut torch = Torch::default();
    forward(&mut torch, 48, GIB);
    torch.oom(GIB, 0, in_layer(6));
    assert_eq!(leaks(&torch), []);
}

#[test]
fn growth_that_was_freed_is_a_leak_only_if_the_steps_lie_outside_a_model() {
    for function in ["forward", "run_layer"] {
        let (mut torch, mut kept) = (Torch::default(), Vec::new());
        for _ in 0..12 {
            let scratch = torch.alloc(MIB, json!([frame("mlp.py", 3, function)]));
            kept.push(torch.alloc(5 * MIB, json!([frame("mlp.py", 4, function)])));
            torch.free(scratch);
        }
        kept.drain(..).for_each(|block| torch.free(block));
        assert_eq!(leaks(&torch), [], "{function}");
    }
    let mut kept = Vec::new();
    let mut torch = train(0, 10, |torch, _| kept.push(torch.alloc(8 * MIB, at(9))));
    kept.drain(..).for_each(|block| torch.free(block));
    assert_eq!(leaks(&torch), [(9, 8 * MIB)]);
}

#[test]
fn without_stacks_layers_are_named_as_a_possible_cause() {
    let mut torch = Torch::default();
    forward(&mut torch, 48, GIB);
    torch.oom(2 * GIB, GIB, json!([]));
    torch.forget_stacks();
    let answer = words(&torch.explain());
    assert_says(&answer, "may be the layers of one pass");
    assert!(!answer.contains("leak"), "{answer}");
    assert_says(&answer, "Cure: Use a smaller batch");
}

#[test]
fn a_leak_is_the_cure_only_if_it_makes_up_the_shortfall() {
    for (request, cure) in [(50 * MIB, "Cure: Stop the growth"), (GIB, "Cure: Use a smaller batch")]
    {
        let mut torch = train(0, 10, |torch, _| _ = torch.alloc(8 * MIB, at(9)));
        torch.alloc(GIB, at(10));
        torch.oom(request, 0, at(10));
        assert_says(words(&torch.explain()), cure);
    }
}
