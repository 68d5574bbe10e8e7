//! The sizes that a message states, and the advice that follows from them.

use gpu_core::classify::Diagnosis::*;

use crate::verdict;

const GIB: u64 = 1 << 30;

fn torch(requested: &str, free: &str, allocated: &str, cached: &str) -> String {
    format!(
        "GPU out of memory. Tried to allocate {requested} GiB. GPU 0 has a total capacity of 24.00 \
         GiB of which {free} GiB is free. Of the allocated memory {allocated} GiB is allocated by \
         PyTorch, and {cached} GiB is reserved by PyTorch but unallocated."
    )
}

#[test]
fn every_figure_is_read() {
    let v = verdict(torch("2.00", "1.00", "20.00", "0.50"));
    assert_eq!(
        [v.requested_bytes, v.total_bytes, v.free_bytes, v.allocated_bytes, v.cached_bytes],
        [2 * GIB, 24 * GIB, GIB, 20 * GIB, GIB / 2].map(Some)
    );
}

#[test]
fn the_diagnosis_and_the_advice_fit_the_figures() {
    let loading = "while loading the model: ".to_owned();
    for (log, diagnosis, words) in [
        (torch("100", "1", "22", "0"), Some(NeverFits), "can never fit in 24"),
        (torch("100", "1", "22", "0"), Some(NeverFits), "5 times smaller"),
        (torch("2", "1", "4", "0"), Some(HeldByOthers), "Another process"),
        (torch("2", "1", "17", "5"), Some(Fragmented), "fragmentation"),
        (torch("2", "20", "3", "0") + " 4 GiB allowed", Some(Capped), "is limited to 4"),
        (torch("2", "20", "3", "0"), Some(RefusedWithRoom), "20.0 GiB was free"),
        (torch("0.02", "0.03", "23", "0"), None, "Device memory ran out"),
        (torch("2", "1", "22", "0.1"), None, "Device memory ran out"),
        (loading.clone() + &torch("2", "1", "22", "0"), Some(WeightsDoNotFit), "Quantise"),
        (loading + &torch("2", "1", "4", "0"), Some(WeightsDoNotFit), "Another process"),
        ("Killed".into(), Some(Killed), "no reason given"),
        ("OSError: [Errno 24] Too many open files".into(), Some(OpenFiles), "ulimit -n"),
    ] {
        let verdict = verdict(&log);
        assert_eq!(verdict.diagnosis, diagnosis, "{log}");
        assert!(verdict.advice.contains(words), "{log}\n{}", verdict.advice);
        let hopeless = matches!(diagnosis, Some(WeightsDoNotFit | OpenFiles));
        assert_eq!(verdict.smaller_batch_can_help(), !hopeless, "{log}");
    }
}

#[test]
fn a_request_is_read_however_it_is_written() {
    for (words, bytes) in [
        ("tried to allocate 1.5GB", Some(3 * GIB / 2)),
        ("allocating 1,073,741,824 bytes", Some(GIB)),
        ("failed to allocate 1.00G (1073742000 bytes)", Some(1_073_742_000)),
        ("tried to allocate 0.001 KiB", Some(1)),
        ("the allocation for layer 7 (640 MiB) failed", Some(640 << 20)),
        ("\n  cannot allocate\n  Requested: 3 GiB", Some(3 * GIB)),
        ("in allocate: 2", None),
        ("allocating for Qwen2-7B with batch size 8192", None),
        ("the allocator has 3 GiB in use", None),
        ("tried to allocate 99999999999999999999999999999999999999999 EiB", None),
    ] {
        assert_eq!(
            verdict(format!("GPU out of memory, {words}")).requested_bytes,
            bytes,
            "{words}"
        );
    }
}

#[test]
fn a_size_may_stand_on_the_line_that_the_evidence_displaced() {
    let verdict = verdict("GPU buffer allocation of size 1048576 failed\nErrorOutOfDeviceMemory");
    assert_eq!((verdict.line, verdict.requested_bytes), (Some(2), Some(1 << 20)));
}

#[test]
fn a_failure_that_is_no_shortage_has_no_sizes() {
    assert_eq!(verdict("allocating 2 GiB: illegal memory access").requested_bytes, None);
}
