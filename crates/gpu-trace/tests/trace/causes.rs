use gpu_trace::{Cause, Explanation};

use crate::torch::{Torch, at};
use crate::{GIB, MIB, assert_says, trace, words};

fn causes(explanation: &Explanation) -> Vec<Cause> {
    explanation.diagnoses.iter().map(|diagnosis| diagnosis.cause).collect()
}

/// Eight segments of 1 GiB on `stream`, each pinned by 256 MiB in its middle.
fn pinned(stream: u64) -> Torch {
    let mut torch = Torch::default();
    torch.stream = stream;
    for _ in 0..8 {
        let segment = torch.reserve(GIB);
        torch.place(segment + 512 * MIB, 256 * MIB, at(10));
    }
    torch.stream = 0;
    torch
}

#[test]
fn a_job_that_no_allocator_could_fit_is_too_big() {
    let mut torch = pinned(0);
    torch.oom(7 * GIB, 100 * MIB, at(20));
    let explanation = torch.explain();
    assert_eq!(causes(&explanation), [Cause::TooBig]);
    assert_eq!((explanation.ooms[0].size, explanation.ooms[0].device_free), (7 * GIB, 100 * MIB));
    assert_says(words(&explanation), "train.py:20 in main asked for 7.0 GiB");
    assert_says(words(&explanation), "that is 924.0 MiB more than the 8.1 GiB within reach");
    let smallest = explanation.smallest_device_bytes.unwrap();
    assert!((9 * GIB..9 * GIB + 100 * MIB).contains(&smallest), "{smallest}");
}

#[test]
fn a_near_miss_says_by_how_much() {
    for (free, phrase) in [(3, "17.0 MiB more than the 24.0 GiB"), (21, "no room for rounding")] {
        let mut torch = Torch::default();
        torch.alloc(24 * GIB, at(10));
        torch.oom(20 * MIB, free * MIB, at(20));
        assert_says(words(&torch.explain()), phrase);
    }
}

#[test]
fn idle_memory_in_small_pieces_is_fragmentation() {
    let mut torch = pinned(0);
    torch.oom(2 * GIB, 100 * MIB, at(20));
    // What happens afterwards must not change the pieces that the failure saw.
    torch.reserve(20 * MIB);
    torch.free(100 * GIB + 512 * MIB);
    let explanation = torch.explain();
    assert_eq!(causes(&explanation), [Cause::Fragmented]);
    assert_says(words(&explanation), "6.0 GiB idle, but in pieces of at most 512.0 MiB");
    assert_says(words(&explanation), "expandable_segments:True");
}

#[test]
fn expandable_segments_are_not_advised_where_they_are_on() {
    let mut torch = pinned(0);
    torch.events[0]["action"] = "segment_map".into();
    torch.oom(2 * GIB, 0, at(20));
    assert!(!words(&torch.explain()).contains("expandable_segments"));
}

#[test]
fn the_line_between_too_big_and_fragmented_is_exact() {
    for (extra, cause) in [(0, Cause::Fragmented), (1, Cause::TooBig)] {
        let mut torch = pinned(0);
        torch.oom(6 * GIB + 100 * MIB + extra, 100 * MIB, at(20));
        assert_eq!(causes(&torch.explain()), [cause]);
    }
}

#[test]
fn another_streams_cache_is_named() {
    let mut torch = pinned(0x7f00_1234_5678);
    torch.oom(400 * MIB, 100 * MIB, at(20));
    let explanation = torch.explain();
    assert_eq!(causes(&explanation), [Cause::OtherStream]);
    assert_eq!(explanation.diagnoses[0].other_streams_bytes, 6 * GIB);
}

#[test]
fn a_private_pools_idle_memory_serves_only_that_pool() {
    for is_older in [false, true] {
        let mut torch = Torch::default();
        torch.pool = [0, 1];
        let segment = torch.reserve(13 * GIB);
        torch.place(segment, GIB, at(10));
        torch.events.retain(|_| !is_older);
        torch.oom(2 * GIB, 0, at(20));
        torch.oom(12 * GIB, 0, at(20));
        torch.events.last_mut().unwrap()["pool_id"] = [0, 1].into();
        let explanation = torch.explain();
        assert_eq!(causes(&explanation), [Cause::PrivatePool, Cause::Fragmented]);
        assert_says(words(&explanation), "12.0 GiB idle, but in other pools");
    }
}

#[test]
fn a_free_that_waits_for_another_stream_is_not_live() {
    let mut torch = Torch::default();
    let block = torch.alloc(4 * GIB, at(10));
    torch.retire(block);
    torch.oom(2 * GIB, 0, at(20));
    torch.free(block);
    torch.alloc(4 * GIB, at(10));
    torch.oom(2 * GIB, 0, at(20));
    assert_eq!(causes(&torch.explain()), [Cause::OtherStream, Cause::TooBig]);
}

#[test]
fn memory_that_the_process_once_had_and_lost_is_held_outside() {
    let mut torch = Torch::default();
    torch.alloc(2 * GIB, at(10));
    let earlier = torch.alloc(12 * GIB, at(11));
    torch.free(earlier);
    torch.oom(4 * GIB, GIB, at(20));
    let explanation = torch.explain();
    assert_eq!(causes(&explanation), [Cause::HeldOutside]);
    assert_eq!(explanation.diagnoses[0].outside_bytes, 11 * GIB);
    assert!(!words(&explanation).contains("smaller batch"));
    torch.oom(12 * GIB - MIB, GIB, at(20));
    assert_says(words(&torch.explain()), "under 5% to spare");
}

#[test]
fn the_devices_size_shows_what_was_outside_all_along() {
    let mut torch = Torch::default();
    torch.alloc(6 * GIB, at(10));
    torch.oom(2 * GIB, GIB, at(20));
    assert_says(words(&torch.explain()), "--capacity");
    let on = |size| Explanation::new(&trace(torch.dump()).with_device_size(size));
    assert_eq!(causes(&on(24 * GIB).unwrap()), [Cause::HeldOutside]);
    // The driver's own share is not somebody's fault.
    assert_eq!(causes(&on(8 * GIB).unwrap()), [Cause::TooBig]);
    assert_says(on(4 * GIB).unwrap_err(), "the file shows 7.0 GiB");
}

#[test]
fn a_refusal_with_room_on_the_device_is_a_cap() {
    let mut torch = Torch::default();
    torch.alloc(6 * GIB, at(10));
    torch.oom(GIB, 10 * GIB, at(20));
    assert_eq!(causes(&torch.explain()), [Cause::Capped]);
}

#[test]
fn many_failures_still_fit_one_screen() {
    let mut torch = pinned(0);
    for line in 0..200 {
        torch.oom([2 * GIB, u64::MAX][line % 2], 0, at(line as u64));
    }
    let explanation = torch.explain();
    assert_eq!((explanation.diagnoses.len(), explanation.smallest_device_bytes), (200, None));
    let text = explanation.to_string();
    assert_says(&text, "Out of memory 100 times: memory is fragmented");
    assert_says(&text, "The last time, train.py:198 in main");
    assert_says(words(&explanation), "in pieces of at most 512.0 MiB");
    assert!(text.lines().count() <= 24 && text.lines().all(|line| line.len() <= 100), "{text}");
}
