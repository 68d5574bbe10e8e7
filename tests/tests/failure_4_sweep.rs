//! Failure 4: the sweep that kept everything and checked nothing.

use std::io;
use std::sync::Arc;

use gpu_headroom::batch::sweep::{Status, Summary, Tolerance, Trial};
use gpu_headroom::sim::{Call, SimDevice};
use gpu_headroom::{Error, ErrorKind, Gpu, Result};

const LARGEST: u64 = 3072 * 131_072 * 4;

fn open(capacity: u64) -> (Gpu, Arc<SimDevice>) {
    let sim = SimDevice::builder().capacity(capacity).build();
    (Gpu::builder().open_device(sim.clone()).unwrap(), sim)
}

/// The input sizes, in bytes, of the 84 top-k cases.
fn grid() -> impl Iterator<Item = usize> {
    let widths = |rows: usize| [4096, 16_384, 65_536, 131_072].map(|width| [rows * width * 4; 3]);
    [1, 16, 64, 256, 1024, 2048, 3072].into_iter().flat_map(widths).flatten()
}

fn fill_and_check(&bytes: &usize, trial: &mut Trial) -> Result<()> {
    let input = trial.stream().zeros::<u8>(bytes)?;
    let tail = trial.stream().read(input.slice(bytes - 16..)?)?;
    trial.expect_equal("the last bytes", &tail, &[0; 16]);
    Ok(())
}

fn statuses(summary: &Summary) -> Vec<Status> {
    summary.cases().iter().map(|case| case.status).collect()
}

#[test]
fn the_peak_is_that_of_the_largest_case() {
    let (gpu, sim) = open(80 << 30);
    let summary = gpu.sweep().run(grid(), fill_and_check);
    assert_eq!((summary.count(Status::Passed), summary.peak()), (84, Some(LARGEST)));
    assert!(sim.counters().peak_bytes <= LARGEST * 102 / 100, "{:?}", sim.counters());
    assert_eq!((sim.live().bytes, sim.violations()), (0, vec![]));
    summary.into_result().unwrap();
}

#[test]
fn no_memory_is_held_while_cases_are_listed() {
    let (gpu, sim) = open(80 << 30);
    let cases = grid().inspect(|_| assert_eq!(sim.live().bytes, 0));
    gpu.sweep().run(cases, fill_and_check).into_result().unwrap();
}

#[test]
fn cases_that_do_not_fit_are_no_pass_and_the_rest_still_run() {
    let (gpu, sim) = open(2 << 30);
    sim.co_tenant_take(1200 << 20);
    let summary = gpu.sweep().run(grid(), fill_and_check);
    let expected = |bytes| if bytes > 848 << 20 { Status::DidNotFit } else { Status::Passed };
    assert_eq!(statuses(&summary), grid().map(expected).collect::<Vec<_>>());
    assert!(summary.to_string().ends_with("84 cases: 78 passed, 6 did not fit"));
    assert_eq!(summary.into_result().unwrap_err().kind(), ErrorKind::OutOfMemory);
}

#[test]
fn a_leak_names_its_case() {
    let (gpu, _) = open(1 << 30);
    let mut kept = Vec::new();
    let summary = gpu.sweep().run(["before", "hoarder", "after"], |&name, trial| {
        let buffer = trial.stream().alloc::<u8>(1 << 20)?;
        kept.extend((name == "hoarder").then_some(buffer));
        fill_and_check(&4096, trial)
    });
    assert_eq!(statuses(&summary), [Status::Passed, Status::Leaked, Status::Passed]);
    assert_eq!(summary.cases()[1].leaked, 1 << 20);
    assert!(summary.into_result().unwrap_err().to_string().contains("hoarder"));
}

#[test]
fn a_comparison_cannot_be_ignored_or_left_out() {
    type Step = fn(&mut Trial);
    const LOOSE: Tolerance = Tolerance::new(0.0, 0.01);
    let steps: [(Step, Status); 9] = [
        (|t| t.expect_close("x", &[100.5, f32::NAN], &[100.0, f32::NAN], LOOSE), Status::Passed),
        (|t| t.expect_close("x", &[102.0], &[100.0], LOOSE), Status::Wrong),
        (|t| t.expect_close("x", &[f32::NAN], &[100.0], LOOSE), Status::Wrong),
        (|t| t.expect_close("x", &[1.0], &[f32::INFINITY], LOOSE), Status::Wrong),
        (|t| t.expect_equal("x", &[1], &[1, 2]), Status::Wrong),
        (|t| t.expect_equal("x", &[1], &[]), Status::Wrong),
        (|t| [false, true].into_iter().for_each(|holds| t.expect("x", holds)), Status::Wrong),
        (|t| t.expect_equal::<u8>("x", &[], &[]), Status::Unchecked),
        (|_| (), Status::Unchecked),
    ];
    let (gpu, _) = open(1 << 30);
    let summary = gpu.sweep().run(0..steps.len(), |&at, trial| {
        steps[at].0(trial);
        Result::<()>::Ok(())
    });
    assert_eq!(statuses(&summary), steps.map(|(_, status)| status));
    assert_eq!(summary.into_result().unwrap_err().kind(), ErrorKind::Other);
}

#[test]
fn lack_of_memory_hides_nothing_worse() {
    let (gpu, sim) = open(1 << 30);
    let names = ["too big", "wrong", "bug", "panic", "late fault", "fine"];
    let summary = gpu.sweep().run(names, |&name, trial| {
        match name {
            "wrong" => trial.expect_equal("x", &[1], &[2]),
            "bug" => return Err(Error::invalid_input("shape mismatch")),
            "panic" => panic!("index out of range"),
            "late fault" => sim.fail_next(Call::Synchronize, ErrorKind::Other),
            "fine" => return fill_and_check(&4096, trial),
            _ => {}
        }
        fill_and_check(&(2 << 30), trial)
    });
    use Status::*;
    assert_eq!(statuses(&summary), [DidNotFit, Wrong, Failed, Failed, Failed, Passed]);
    assert!(summary.into_result().unwrap_err().to_string().ends_with("first wrong: wrong"));
}

#[test]
fn printing_cannot_fail_the_run() {
    let (gpu, _) = open(1 << 30);
    let sweep = gpu.sweep().on_progress(|_| panic!("no table formatter"));
    let summary = sweep.run([4096], fill_and_check);
    let (reader, closed) = io::pipe().unwrap();
    drop(reader);
    summary.write_to(closed);
    summary.into_result().unwrap();
}

#[test]
fn an_empty_sweep_is_no_pass() {
    let (gpu, _) = open(1 << 30);
    assert!(gpu.sweep().run([], fill_and_check).into_result().is_err());
}
