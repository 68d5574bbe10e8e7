//! Batched jobs on the CPU, with its real threads and real limits.
#![cfg(target_os = "linux")]

use std::hint::black_box;
use std::process::Output;
use std::sync::mpsc;
use std::time::Duration;

use gpu_headroom::{Gpu, Result, host};
use stand_in_launcher::rerun_current_test;

/// Runs `body` in a process of its own, where an allocation past 400 MiB aborts.
fn limited(body: impl FnOnce(Gpu)) {
    if let Some(Output { status, stderr, .. }) = rerun_current_test(|_| ()) {
        return assert!(status.success(), "{status}\n{}", String::from_utf8_lossy(&stderr));
    }
    let limit = libc::rlimit { rlim_cur: 400 << 20, rlim_max: 400 << 20 };
    // SAFETY: a system call on a valid limit.
    unsafe { libc::setrlimit(libc::RLIMIT_DATA, &limit) };
    body(gpu_headroom::open("host").unwrap());
}

#[test]
fn memory_that_is_not_the_pools_sizes_the_batches() {
    limited(|gpu| {
        let results = gpu.batches(0..800).run(|batch| -> Result<_> {
            black_box(vec![1u8; batch.items().len() << 20]);
            Ok(batch.items().to_vec())
        });
        assert!(results.unwrap().report().batches < 40);
    });
}

#[test]
fn large_items_are_read_ahead_only_as_far_as_memory_allows() {
    limited(|gpu| {
        let images = (0..1500).map(|_| black_box(vec![1u8; 1 << 20]));
        let results = gpu
            .batches(images)
            .run(|batch| -> Result<_> { Ok(batch.items().iter().map(Vec::len).collect()) });
        assert!(results.unwrap().report().batches < 70);
    });
}

#[test]
fn the_next_step_begins_while_the_device_still_runs_the_last() -> Result<()> {
    let gpu = gpu_headroom::open("host")?;
    let (mut earlier, (report, overlaps)) = (None::<mpsc::Sender<()>>, mpsc::channel());
    let results = gpu.batches(0..40).fixed_size(4).run(|batch| -> Result<_> {
        earlier.take().map(|work| work.send(()));
        if (4..36).contains(&batch.items()[0]) {
            let ((begun, next_step), report) = (mpsc::channel(), report.clone());
            earlier = Some(begun);
            host::launch(batch.stream(), &mut batch.stream().alloc::<u8>(1)?, move |_| {
                report.send(next_step.recv_timeout(Duration::from_secs(5)).is_ok()).unwrap();
            })?;
        }
        Ok(batch.items().to_vec())
    })?;
    assert!(results.into_iter().eq(0..40));
    assert_eq!(Vec::from_iter(overlaps.try_iter()), [true; 8]);
    Ok(())
}

#[test]
fn a_result_is_not_delivered_if_its_queued_work_fails_later() -> Result<()> {
    let (gpu, mut delivered) = (gpu_headroom::open("host")?, 0);
    let step = |batch: &gpu_headroom::batch::Batch<u32>| -> Result<_> {
        let first = batch.items()[0];
        host::launch(batch.stream(), &mut batch.stream().alloc::<u8>(1)?, move |_| {
            std::thread::sleep(Duration::from_millis(20));
            assert_ne!(first, 20);
        })?;
        Ok(batch.items().to_vec())
    };
    let ended = gpu.batches(0..40).fixed_size(4).run_into(step, |_, _| {
        delivered += 1;
        Ok(())
    });
    assert!(ended.is_err() && (16..=20).contains(&delivered), "{delivered}");
    Ok(())
}
