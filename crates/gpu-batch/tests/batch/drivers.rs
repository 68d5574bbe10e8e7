use std::cell::Cell;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Barrier, Mutex};
use std::{env, fmt, io};

use futures_lite::future::block_on;
use gpu_batch::meter::SampledMeter;
use gpu_batch::{Batch, Batches, Doubling, Lane, Sizer, Sort, Stop};
use gpu_core::classify::{Class, Failure, Verdict};
use gpu_core::pool::PoolOptions;
use gpu_core::{Context, Error, ErrorClassifier, Result};
use gpu_headroom_sim::SimDevice;
use gpu_pool::Pool;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

const MIB: usize = 1 << 20;

/// Goes by an error's kind, or else by one phrase.
struct ByKind;

impl ErrorClassifier for ByKind {
    fn classify(&self, failure: &Failure<'_>) -> Option<Verdict> {
        if failure.stderr.ends_with(b"out of memory") {
            return Some(Verdict::new(Class::DeviceOom, "phrase", ""));
        }
        let error = failure.causes().find_map(|cause| cause.downcast_ref::<Error>())?;
        Some(Verdict::new(error.kind().into(), "kind", ""))
    }
}

pub(crate) fn device(mib: usize) -> (Arc<SimDevice>, Context) {
    let sim = SimDevice::builder().capacity((mib * MIB) as u64).build();
    let pool = Pool::new(sim.clone(), &PoolOptions::default()).unwrap();
    (sim, Context::new(Arc::new(pool)))
}

pub(crate) fn lane(context: &Context) -> Lane {
    Lane::new(context.clone(), Arc::new(ByKind))
}

/// Takes 2 MiB an item, in two buffers, so that a failed call is left holding one.
pub(crate) fn step(batch: &Batch<usize>) -> Result<Vec<usize>> {
    let buffer = || batch.stream().alloc::<u8>(batch.items().len() * MIB);
    let _buffers = (buffer()?, buffer()?);
    Ok(batch.items().to_vec())
}

#[test]
fn a_job_far_larger_than_memory_runs_on_the_pools_readings_without_failing() {
    let (sim, context) = device(256);
    let mut done = Vec::new();
    let job = Batches::new(lane(&context), 0..3000).on_progress(|report| done.push(report.done));
    let results = job.run(step).unwrap();
    assert!(results.iter().copied().eq(0..3000));
    let report = results.report();
    assert_eq!((report.failures, report.total), (0, Some(3000)));
    assert_eq!(report.peak, report.sizes.last().map(|size| (size * 2 * MIB) as u64));
    assert_eq!((done.len() as u64, done.last()), (report.batches, Some(&3000)));
    assert_eq!(sim.violations(), []);
}

#[test]
fn a_retry_starts_with_no_buffer_and_no_cache_of_the_failed_call() {
    let (_sim, context) = device(256);
    let mut failed = false;
    let job = Batches::new(lane(&context), 0..1000).policy(Doubling::starting_at(200));
    let results = job.run(|batch| {
        assert!(!failed || context.stats().reserved == 0);
        let results = step(batch);
        failed = results.is_err();
        results
    });
    assert_eq!(results.unwrap().report().failures, 1);
}

#[test]
fn an_async_job_retries_too_and_can_move_between_threads() {
    fn sendable<T: Send>(future: T) -> T {
        future
    }
    let job = Batches::new(lane(&device(256).1), 0..1000).policy(Doubling::starting_at(200));
    let results = block_on(sendable(job.run_async(|batch| async move { step(&batch) }))).unwrap();
    assert!(results.iter().copied().eq(0..1000));
    assert_eq!(results.report().failures, 1);
}

#[test]
fn an_error_of_the_sink_is_never_retried_even_if_it_is_lack_of_memory() {
    let (_sim, context) = device(256);
    let mut seen = Vec::new();
    let mut sink = |index, _| {
        seen.push(index);
        if index == 2 { Err(io::Error::from(io::ErrorKind::OutOfMemory).into()) } else { Ok(()) }
    };
    let job = || Batches::new(lane(&context), 0..1000);
    let blocking = job().run_into(step, &mut sink);
    let awaited = block_on(job().run_into_async(
        |batch| async move { step(&batch) },
        |index, result| std::future::ready(sink(index, result)),
    ));
    for error in [blocking.unwrap_err(), awaited.unwrap_err()] {
        assert_eq!((error.stop(), error.report().batches), (Stop::Sink, 2));
    }
    assert_eq!(seen, [0, 1, 2, 0, 1, 2]);
}

#[test]
fn a_sorted_batch_knows_the_place_and_length_of_each_item() {
    let job = Batches::new(lane(&device(256).1), ["bb", "", "cccc"]).lengths(|text| text.len());
    let results = job.sort(Sort::All).fixed_size(3).run(|batch| {
        assert_eq!((batch.indices(), batch.lengths()), (&[2, 0, 1][..], &[4, 2, 1][..]));
        assert_eq!(batch.longest(), 4);
        Result::<_>::Ok(batch.items().to_vec())
    });
    assert_eq!(*results.unwrap(), ["bb", "", "cccc"]);
}

#[test]
fn a_step_must_return_one_result_for_each_item() {
    let job = Batches::new(lane(&device(256).1), 0..3).fixed_size(3);
    let error = job.run(|_| Result::<_>::Ok(vec![()])).unwrap_err();
    assert_eq!(error.stop(), Stop::WrongCount { items: 3, results: 1 });
}

#[test]
fn when_a_device_is_lost_the_other_finishes_its_items() {
    let ((_, small), (sim, large)) = (device(64), device(512));
    // The small device's first call lasts until the large one has its own.
    let (both_started, met) = (Barrier::new(2), AtomicBool::new(false));
    let job = Batches::new(lane(&small), 0..1000).also_on(lane(&large));
    let results = job.run(|batch| {
        assert_eq!(batch.device(), [&small, &large][batch.lane()]);
        if batch.lane() == 1 {
            both_started.wait();
            sim.lose();
        } else if !met.swap(true, Ordering::Relaxed) {
            both_started.wait();
        }
        step(batch)
    });
    let results = results.unwrap();
    assert!(results.iter().copied().eq(0..1000));
    assert_eq!(results.report().lost, [1]);
}

#[test]
fn an_item_too_large_for_one_device_goes_to_another() {
    let ((_, small), (_, large)) = (device(64), device(512));
    let job = Batches::new(lane(&small), 0..300).also_on(lane(&large));
    let results = job.run(|batch| {
        let _more = batch.items().contains(&1).then(|| batch.stream().alloc::<u8>(100 * MIB));
        _more.transpose().and_then(|_more| step(batch))
    });
    assert!(results.unwrap().into_iter().eq(0..300));
}

#[test]
fn the_loss_of_every_device_ends_the_job() {
    let job = Batches::new(lane(&device(64).1), 0..100).also_on(lane(&device(64).1));
    let error = job.run(|batch| {
        SimDevice::of(&**batch.device().device()).unwrap().lose();
        Result::<_>::Ok(batch.items().to_vec())
    });
    assert_eq!(error.unwrap_err().class(), Class::DeviceLost);
}

#[test]
fn a_stream_runs_only_as_far_as_it_is_read_and_a_kept_sizer_starts_where_it_was() {
    let (context, mut sizer, taken) = (device(256).1, Sizer::default(), Cell::new(0));
    let endless = (0..).inspect(|_| taken.update(|count| count + 1));
    let mut results = Batches::new(lane(&context), endless).sizer(&mut sizer).stream(step).unwrap();
    assert_eq!((results.next().unwrap().unwrap(), taken.get()), ((0, 0), 1));
    assert!(results.take(2000).map(|result| result.unwrap().1).eq(1..=2000));
    assert!(taken.get() < 3000);
    let again = Batches::new(lane(&context), 0..1000).sizer(&mut sizer).run(step).unwrap();
    assert!(again.report().batches <= 10, "{:?}", again.report());
}

#[test]
fn a_panic_is_retried_only_if_it_says_out_of_memory() {
    let run = |words: &'static str| {
        std::panic::catch_unwind(|| {
            let results = Batches::new(lane(&device(256).1), 0..300).run(|batch| {
                assert!(batch.items().len() <= 10, "{words}");
                step(batch)
            });
            results.unwrap().len()
        })
    };
    assert_eq!((run("CUDA out of memory").ok(), run("no such layer").ok()), (Some(300), None));
}

#[test]
fn what_a_pressure_callback_would_give_back_counts_as_room() {
    let (_sim, context) = device(256);
    let stream = context.stream().unwrap();
    let shards = (0..62).map(|_| stream.alloc::<u8>(4 * MIB).unwrap());
    let cache = Mutex::new(Vec::from_iter(shards));
    let _registered = context.on_pressure(move |_| cache.lock().unwrap().clear());
    let results = Batches::new(lane(&context), 0..2000).run(step).unwrap();
    assert!(results.report().batches < 30, "{:?}", results.report());
}

#[test]
fn a_meter_of_the_callers_sizes_memory_that_is_not_ours() {
    let used = Arc::new(AtomicU64::new(0));
    let (seen, held) = (Arc::clone(&used), Arc::clone(&used));
    let meter = SampledMeter::new(move || Some(1000 - seen.load(Ordering::Relaxed)));
    let job = Batches::new(lane(&device(64).1), 0..2000).meter(meter);
    let job = job.on_progress(move |_| held.store(0, Ordering::Relaxed));
    let results = job.run(|batch| {
        assert!(batch.items().len() <= 100);
        used.store(10 * batch.items().len() as u64, Ordering::Relaxed);
        Result::<_>::Ok(batch.items().to_vec())
    });
    assert!(results.unwrap().report().batches < 30);
}

/// Runs one test of this file in a process of its own, and returns what it printed.
fn output_of(test: &str, batch_size: &str) -> String {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([test, "--ignored", "--nocapture"]).env("HEADROOM_BATCH_SIZE", batch_size);
    String::from_utf8(command.output().unwrap().stdout).unwrap()
}

#[derive(Default)]
struct Log(Mutex<String>);

impl Subscriber for Log {
    fn event(&self, event: &Event<'_>) {
        event.record(&mut |field: &tracing::field::Field, value: &dyn fmt::Debug| {
            *self.0.lock().unwrap() += &format!("{field}={value:?} ");
        });
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
#[ignore = "the two tests below run it, each with its own environment"]
fn print_the_log_of_a_job() {
    let log = Arc::new(Log::default());
    tracing::subscriber::set_global_default(Arc::clone(&log)).unwrap();
    let error = Batches::new(lane(&device(256).1), 0..21).run(step).err();
    println!("{} {error:?}", log.0.lock().unwrap());
}

#[test]
fn tracing_shows_the_reason_for_each_size() {
    let log = output_of("print_the_log_of_a_job", "");
    assert!(log.contains(r#"size=1 first=0 reason="a first look""#), "{log}");
}

#[test]
fn the_environment_can_fix_the_size() {
    let log = output_of("print_the_log_of_a_job", " 7 ");
    assert_eq!(log.matches("size=7 ").count(), 3, "{log}");
    let log = output_of("print_the_log_of_a_job", "many");
    assert!(log.contains("HEADROOM_BATCH_SIZE must be a whole number above 0"), "{log}");
}
