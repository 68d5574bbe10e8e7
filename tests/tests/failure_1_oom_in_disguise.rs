//! Failure 1: lack of memory behind AOTInductor's wrapper, which hides ordinary bugs as well.

use std::error::Error as StdError;
use std::fmt;

use gpu_headroom::batch::{Batch, JobError, Results, Stop};
use gpu_headroom::sim::SimDevice;
use gpu_headroom::{Class, Gpu};

const WRAPPER: &str = "run_func_( container_handle_, input_handles.data(), input_handles.size()) \
    API call failed at /pytorch/torch/csrc/inductor/aoti_runner/model_container_runner.cpp, line 144";
const OOM: &str = "Error: CUDA out of memory. Tried to allocate 2.00 GiB.";
const BUG: &str = "Error: index 7 is out of bounds for dimension 0 with size 4";

#[derive(Debug)]
struct Link(&'static str, Option<&'static Link>);

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl StdError for Link {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.1.map(|link| link as _)
    }
}

/// Runs 1,000 items from a size of 64. Also returns what the pool still holds at the end.
fn run(
    fail: impl Fn(&Batch<usize>) -> Option<Link>,
) -> (Result<Results<usize>, JobError<Link>>, u64) {
    let gpu = Gpu::builder().open_device(SimDevice::builder().build()).unwrap();
    let results = gpu.batches(0..1000).fixed_size(64).max_skipped(10).run(|batch| {
        let _scratch = batch.stream().alloc::<u8>(8 << 20).unwrap();
        fail(batch).map_or_else(|| Ok(batch.items().to_vec()), Err)
    });
    (results, gpu.stats().reserved)
}

fn wrapped(batch: &Batch<usize>, stderr: &str) -> Link {
    batch.add_stderr(stderr);
    Link(WRAPPER, None)
}

#[test]
fn the_job_survives_whether_the_cause_is_on_stderr_in_the_chain_or_nowhere() {
    static DEEP: Link = Link("evaluation failed", Some(&Link(OOM, None)));
    let causes: [fn(&Batch<usize>) -> Link; 3] =
        [|batch| wrapped(batch, OOM), |_| Link(WRAPPER, Some(&DEEP)), |batch| wrapped(batch, "")];
    for cause in causes {
        let results = run(|batch| (batch.items().len() > 20).then(|| cause(batch))).0.unwrap();
        assert!(results.iter().copied().eq(0..1000));
        assert!(results.report().failures >= 2);
    }
}

#[test]
fn a_bug_behind_the_same_wrapper_runs_once_and_leaves_the_cache_alone() {
    let (results, held) = run(|batch| batch.items().contains(&300).then(|| wrapped(batch, BUG)));
    let error = results.unwrap_err();
    assert_eq!((error.class(), error.report().failures), (Class::Other, 1));
    assert_eq!(error.step_error().unwrap().0, WRAPPER);
    assert!(held > 0);
}

#[test]
fn with_no_proof_the_retries_are_bounded_and_end_with_the_original_error_even_if_it_loops() {
    static LOOP: Link = Link("evaluation failed", Some(&LOOP));
    let (results, held) = run(|_| Some(Link(WRAPPER, Some(&LOOP))));
    let error = results.unwrap_err();
    assert_eq!(error.stop(), Stop::StillSuspected { index: 0 });
    assert_eq!((error.class(), error.report().failures), (Class::SuspectedOom, 5));
    assert_eq!(error.step_error().unwrap().0, WRAPPER);
    assert_eq!(held, 0);
}
