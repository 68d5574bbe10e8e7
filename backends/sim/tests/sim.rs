//! What the simulator adds to a device: steering, faults and the checker.
#![allow(clippy::undocumented_unsafe_blocks, reason = "sim checks what drivers trust")]

use std::sync::Arc;

use gpu_core::device::{Capture, Paging, RawEvent, RawStream};
use gpu_core::{Device, ErrorKind};
use gpu_headroom_sim::{Access, Call, Progress, SimDevice, ViolationKind};

const MIB: u64 = 1 << 20;

fn device(progress: Progress) -> (Arc<SimDevice>, [RawStream; 3]) {
    let sim = SimDevice::builder().capacity(64 * MIB).progress(progress).build();
    let streams = [(); 3].map(|()| sim.create_stream().unwrap());
    (sim, streams)
}

fn record(sim: &SimDevice, stream: RawStream) -> RawEvent {
    let event = sim.create_event().unwrap();
    unsafe { sim.record(event, stream) }.unwrap();
    event
}

fn follow(sim: &SimDevice, stream: RawStream, other: RawStream) {
    unsafe { sim.queue_wait(stream, record(sim, other)) }.unwrap();
}

fn done<const N: usize>(sim: &SimDevice, events: [RawEvent; N]) -> [bool; N] {
    events.map(|event| unsafe { sim.poll(event) }.unwrap())
}

fn found(sim: &SimDevice) -> Vec<ViolationKind> {
    sim.take_violations().iter().map(|violation| violation.kind).collect()
}

#[test]
fn manual_events_stay_pending_until_completed_or_waited_for() {
    let (sim, [a, b, _]) = device(Progress::Manual);
    let events = [a, a, a, b].map(|stream| record(&sim, stream));
    assert_eq!(done(&sim, events), [false; 4]);
    sim.complete_all_but(a, 2);
    assert_eq!(done(&sim, events), [true, false, false, false]);
    unsafe { sim.wait(events[1]) }.unwrap();
    assert_eq!(done(&sim, events), [true, true, false, false]);
    sim.complete(a);
    assert_eq!(done(&sim, [events[2], events[3], record(&sim, a)]), [true, false, false]);
    unsafe { sim.destroy_stream(b) }.unwrap();
    sim.complete_all();
    assert_eq!(done(&sim, events), [true; 4]);
    assert_eq!(sim.counters().blocking_waits(), 1);
}

#[test]
fn completing_a_stream_runs_what_it_waits_for_and_no_more() {
    let (sim, [a, b, _]) = device(Progress::Manual);
    let before = record(&sim, a);
    follow(&sim, b, a);
    let after = record(&sim, a);
    sim.complete(b);
    assert_eq!(done(&sim, [before, after]), [true, false]);
}

#[test]
fn a_held_stream_holds_back_those_that_wait_for_it() {
    let (sim, [a, b, c]) = device(Progress::Eager);
    sim.hold(a);
    follow(&sim, b, a);
    let events = [a, b, c].map(|stream| record(&sim, stream));
    assert_eq!(done(&sim, events), [false, false, true]);
    sim.resume(a);
    assert!(sim.is_idle(b));
}

#[test]
fn free_completes_work_only_when_asked_to() {
    for completes in [false, true] {
        let builder = SimDevice::builder().progress(Progress::Manual);
        let sim = builder.free_completes_all(completes).build();
        let event = record(&sim, sim.create_stream().unwrap());
        unsafe { sim.free(sim.allocate(1).unwrap(), 1) }.unwrap();
        assert_eq!((done(&sim, [event]), sim.counters().blocking_waits()), ([completes], 0));
    }
}

#[test]
fn a_seed_fixes_progress_and_faults() {
    let run = |seed| {
        let sim = SimDevice::builder().seed(seed).build();
        let stream = sim.create_stream().unwrap();
        sim.fail_randomly(Call::Memory, 0.3, ErrorKind::Other);
        let step = |_| (done(&sim, [record(&sim, stream)]), sim.memory().is_ok());
        (0..200).map(step).unzip::<_, _, Vec<_>, Vec<_>>()
    };
    assert_eq!(run(1), run(1));
    assert!(run(1).0 != run(2).0 && run(1).1 != run(2).1);
}

#[test]
fn capacity_is_counted_in_granules_and_shared_with_the_co_tenant() {
    let (sim, _) = device(Progress::Manual);
    sim.allocate(2 * MIB + 1).unwrap();
    assert_eq!(sim.co_tenant_take(u64::MAX), 60 * MIB);
    assert_eq!(sim.allocate(1).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(sim.allocate(u64::MAX).unwrap_err().kind(), ErrorKind::OutOfMemory);
    sim.co_tenant_return(2 * MIB);
    sim.create_page(2 * MIB).unwrap();
    let counters = sim.counters();
    assert_eq!((counters.calls(Call::Allocate), counters.refused), (1, 2));
    assert_eq!((counters.peak_bytes, sim.memory().unwrap().free), (6 * MIB, 0));
}

#[test]
fn terabytes_can_be_filled_and_copied() {
    const HALF: u64 = 8 << 40;
    let sim = SimDevice::builder().capacity(2 * HALF).progress(Progress::Eager).build();
    let (stream, start) = (sim.create_stream().unwrap(), sim.allocate(2 * HALF).unwrap());
    unsafe { sim.fill(start, 7, HALF, stream) }.unwrap();
    sim.write(start + HALF - 2, &[1, 2]).unwrap();
    unsafe { sim.copy_on_device(start + HALF, start, HALF, stream) }.unwrap();
    let mut tail = [0; 4];
    sim.read(start + 2 * HALF - 4, &mut tail).unwrap();
    assert_eq!(tail, [7, 7, 1, 2]);
}

#[test]
fn faults_strike_the_call_that_was_named() {
    let (sim, _) = device(Progress::Manual);
    sim.fail_next(Call::Allocate, ErrorKind::OutOfMemory);
    sim.fail_next(Call::Allocate, ErrorKind::OutOfMemory);
    sim.fail_nth(Call::Allocate, 4, ErrorKind::Other);
    assert_eq!([(); 5].map(|()| sim.allocate(1).is_ok()), [false, false, true, false, true]);
    assert_eq!((sim.counters().faults, sim.live().allocations), (3, 2));
}

#[test]
fn a_lost_device_stays_lost_and_still_takes_things_back() {
    let sim = SimDevice::builder().build();
    let address = sim.allocate(1).unwrap();
    sim.fail_next(Call::Memory, ErrorKind::DeviceLost);
    sim.memory().unwrap_err();
    sim.clear_faults();
    assert_eq!(sim.create_stream().unwrap_err().kind(), ErrorKind::DeviceLost);
    assert_eq!(unsafe { sim.free(address, 1) }.unwrap_err().kind(), ErrorKind::DeviceLost);
    assert!(sim.live().is_empty());
}

#[test]
fn only_unordered_conflicts_are_races() {
    let (sim, [a, b, c]) = device(Progress::Manual);
    let start = sim.allocate(100).unwrap();
    let touch = |offset, access, stream| {
        sim.touch(start + offset, 10, access, stream).unwrap();
        found(&sim)
    };
    assert_eq!(touch(0, Access::Read, a), []);
    assert_eq!(touch(0, Access::Read, b), [], "two reads");
    assert_eq!(touch(10, Access::Write, c), [], "apart");
    assert_eq!(touch(9, Access::Write, c), [ViolationKind::Race]);
    sim.complete_all();
    assert_eq!(touch(0, Access::Write, a), [], "the others have finished");
    follow(&sim, b, a);
    assert_eq!(touch(50, Access::Write, a), []);
    follow(&sim, c, b);
    assert_eq!(touch(0, Access::Write, c), [], "ordered through b");
    assert_eq!(touch(50, Access::Read, c), [ViolationKind::Race], "queued after the event");
}

#[test]
fn memory_that_goes_away_in_use_is_reported() {
    let (sim, [a, ..]) = device(Progress::Manual);
    let (plain, pinned) = (sim.allocate(8).unwrap(), sim.allocate_pinned(8).unwrap());
    let (paged, page) = (sim.reserve(4 * MIB).unwrap(), sim.create_page(2 * MIB).unwrap());
    unsafe {
        sim.map(paged, page, 2 * MIB).unwrap();
        sim.copy_to_host(pinned.as_ptr(), plain, 8, a).unwrap();
        sim.begin(a).unwrap();
        sim.fill(paged, 1, 8, a).unwrap();
        let graph = sim.end(a).unwrap();
        sim.launch(graph, a).unwrap();

        sim.free(plain, 8).unwrap();
        sim.free_pinned(pinned, 8).unwrap();
        sim.unmap(paged, 2 * MIB).unwrap();
        assert_eq!(found(&sim), [ViolationKind::FreedInUse; 3]);
        sim.complete_all();
        sim.launch(graph, a).unwrap_err();
    }
    assert_eq!(found(&sim), [ViolationKind::Unmapped]);
}

#[test]
fn stale_handles_and_overruns_are_errors_and_violations() {
    let (sim, [a, b, _]) = device(Progress::Manual);
    let (event, address) = (record(&sim, a), sim.allocate(8).unwrap());
    unsafe {
        sim.fill(address, 0, 9, a).unwrap_err();
        assert_eq!(found(&sim), [ViolationKind::Unmapped]);
        sim.destroy_event(event).unwrap();
        sim.destroy_stream(b).unwrap();
        sim.free(address, 8).unwrap();
        record(&sim, sim.create_stream().unwrap());
        sim.poll(event).unwrap_err();
        sim.synchronize(b).unwrap_err();
        sim.free(address, 8).unwrap_err();
    }
    assert_eq!(found(&sim), [ViolationKind::DeadHandle; 3]);
}

#[test]
fn a_capturing_thread_may_allocate_but_not_poll_wait_or_free() {
    let (sim, [a, b, _]) = device(Progress::Manual);
    let event = record(&sim, b);
    unsafe { sim.begin(a) }.unwrap();
    let address = sim.allocate(8).unwrap();
    std::thread::scope(|scope| _ = scope.spawn(|| done(&sim, [event])));
    assert_eq!(found(&sim), []);
    unsafe {
        sim.poll(event).unwrap();
        sim.wait(event).unwrap();
        sim.free(address, 8).unwrap();
        sim.record(event, a).unwrap_err();
    }
    assert_eq!(found(&sim), [ViolationKind::DuringCapture; 4]);
}
