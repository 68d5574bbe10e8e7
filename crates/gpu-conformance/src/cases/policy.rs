//! The batch policy that the backend's users get: its own if it has one, else the standard one.

use std::sync::Arc;
use std::time::Duration;

use gpu_batch::{Adaptive, Batches, Lane};
use gpu_core::classify::Class;
use gpu_core::policy::{BatchShape, Items, Outcome};
use gpu_core::{BatchPolicy, Error, Result};

use crate::check::{Check, KIB, MIB, Stop, ensure};
use crate::rig::{BUDGET, Gpu, Rig};

cases![
    it_starts_with_no_readings,
    it_shrinks_after_running_out,
    it_settles_on_a_useful_size,
    it_comes_down_to_one_item,
    a_job_larger_than_memory_finishes,
    a_job_ends_when_one_item_does_not_fit,
    a_job_does_not_retry_an_unrelated_error,
];

fn policy(rig: &Rig) -> Check<Box<dyn BatchPolicy>> {
    let device = rig.raw()?;
    Ok(rig.backend().policy(device.info()).unwrap_or_else(|| Box::new(Adaptive::new())))
}

/// Follows the policy for `steps` decisions where at most `limit` items fit, and lists the sizes
/// that it tried.
fn sizes_tried(rig: &Rig, limit: usize, steps: usize) -> Check<Vec<usize>> {
    let (mut policy, lengths, mut sizes) = (policy(rig)?, vec![1; 8192], Vec::new());
    for _ in 0..steps {
        let size = policy.next(&Items::new(&lengths, 1, None), None).size.min(lengths.len());
        ensure!(size > 0, "after {sizes:?} it asked for an empty batch");
        // A fixed cost for each call, so that larger batches are always worth having.
        let outcome = Outcome::new(Duration::from_micros(10_000 + size as u64));
        let failure = (size > limit).then_some(Class::DeviceOom);
        policy.observe(&BatchShape::new(size, 1), &outcome.with_failure(failure));
        sizes.push(size);
    }
    Ok(sizes)
}

fn it_starts_with_no_readings(rig: &Rig) -> Check {
    let decision = policy(rig)?.next(&Items::new(&[1], 1, Some(1)), None);
    ensure!(decision.size > 0, "for one item it said {decision:?}");
    ensure!(!decision.reason.is_empty(), "it gave no reason");
    Ok(())
}

fn it_shrinks_after_running_out(rig: &Rig) -> Check {
    const LIMIT: usize = 5;
    let sizes = sizes_tried(rig, LIMIT, 40)?;
    let insists = sizes.array_windows().any(|&[failed, next]| failed > LIMIT && next >= failed);
    ensure!(!insists, "with room for {LIMIT} items it tried {sizes:?}");
    Ok(())
}

fn it_settles_on_a_useful_size(rig: &Rig) -> Check {
    const LIMIT: usize = 300;
    let sizes = sizes_tried(rig, LIMIT, 100)?;
    let useful = sizes.iter().filter(|size| (LIMIT / 4..=LIMIT).contains(size)).count();
    ensure!(useful >= 60, "with room for {LIMIT} items it tried {sizes:?}");
    Ok(())
}

fn it_comes_down_to_one_item(rig: &Rig) -> Check {
    let sizes = sizes_tried(rig, 1, 40)?;
    ensure!(sizes.contains(&1), "with room for one item it tried {sizes:?}");
    Ok(())
}

fn job(rig: &Rig, gpu: &Gpu, items: u32) -> Check<Batches<'static, std::ops::Range<u32>>> {
    let lane = Lane::new((**gpu).clone(), Arc::new(rig.classifier())).with_policy(policy(rig)?);
    Ok(Batches::new(lane, 0..items).patience(Duration::ZERO))
}

fn a_job_larger_than_memory_finishes(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let results = job(rig, &gpu, 100)?.run(|batch| -> Result<_> {
        let _workspace = batch.stream().alloc::<u8>(batch.items().len() * 5 * MIB)?;
        batch.stream().read(&batch.stream().alloc_from(batch.items())?)
    });
    let results = results.map_err(Error::from)?;
    ensure!(results.iter().copied().eq(0..100), "the results are {:?}", &results[..]);
    ensure!(gpu.stats().live == 0, "the job kept memory: {:?}", gpu.stats());
    Ok(())
}

fn a_job_ends_when_one_item_does_not_fit(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let step = |batch: &gpu_batch::Batch<u32>| {
        batch.stream().alloc::<u8>(BUDGET + KIB).map(|_| batch.items().to_vec())
    };
    let error = job(rig, &gpu, 100)?.run(step).err().ok_or_else(|| Stop::fail("it finished"))?;
    ensure!(error.class() == Class::DeviceOom, "it ended with {error:?}");
    Ok(())
}

fn a_job_does_not_retry_an_unrelated_error(rig: &Rig) -> Check {
    let (gpu, mut calls) = (rig.gpu()?, 0);
    let outcome = job(rig, &gpu, 100)?.run(|_| -> Result<Vec<u32>> {
        calls += 1;
        Err(Error::invalid_input("the shapes do not match"))
    });
    ensure!(outcome.is_err() && calls == 1, "the step ran {calls} times");
    Ok(())
}
