//! Races that only the safe layer's locks decide. Those are shuttle's with `--cfg shuttle`.

use std::sync::Arc;

use gpu_core::{Buffer, Graph};
use gpu_headroom_sim::Access;
use shuttle::thread;

use super::{Rig, explore};

const BYTES: usize = 4096;

/// Queues a use in two steps, between which another thread may run.
fn read_slowly(rig: &Rig, stream: usize, buffer: &Buffer) {
    let submission = rig.streams[stream].submission();
    let address = submission.read(buffer).unwrap();
    thread::yield_now();
    rig.sim.touch(address, BYTES as u64, Access::Read, submission.stream().raw()).unwrap();
}

fn graph_that_fills(rig: &Rig, buffers: [&mut Buffer; 2]) -> Graph {
    let fill = |on: &gpu_core::Stream| buffers.into_iter().try_for_each(|b| on.fill(b, 1));
    rig.streams[0].context().capture(fill).unwrap().0
}

#[test]
fn a_launch_races_with_a_read_of_what_it_writes() {
    explore(false, |rig| {
        let [mut read, mut other] = [0, 0].map(|home| rig.busy(home, BYTES));
        let (mut graph, shared) = (graph_that_fills(rig, [&mut read, &mut other]), Arc::clone(rig));
        let launcher = thread::spawn(move || graph.launch(&shared.streams[1]).unwrap());
        read_slowly(rig, 0, &read);
        launcher.join().unwrap();
    });
}

#[test]
fn two_graphs_with_the_same_buffers_launch_at_once() {
    explore(false, |rig| {
        let [mut a, mut b] = [0, 1].map(|home| rig.busy(home, BYTES));
        let mut first = graph_that_fills(rig, [&mut a, &mut b]);
        let (mut second, shared) = (graph_that_fills(rig, [&mut b, &mut a]), Arc::clone(rig));
        let other = thread::spawn(move || second.launch(&shared.streams[1]).unwrap());
        first.launch(&rig.streams[0]).unwrap();
        other.join().unwrap();
    });
}

/// The other thread's marks on the same stream must not be taken to cover the slow read.
#[test]
fn a_mark_races_with_a_submission_on_its_stream() {
    explore(false, |rig| {
        let (mut buffer, shared) = (rig.busy(0, BYTES), Arc::clone(rig));
        let other = thread::spawn(move || drop(shared.busy(0, BYTES)));
        read_slowly(rig, 0, &buffer);
        rig.streams[1].fill(&mut buffer, 1).unwrap();
        other.join().unwrap();
    });
}

/// The fill either joins the graph or runs by itself, and is ordered either way.
#[test]
fn the_end_of_a_capture_races_with_work_on_its_stream() {
    explore(false, |rig| {
        let mut buffer = rig.busy(0, BYTES);
        let captured = rig.streams[0].context().capture(|on| {
            let on = on.clone();
            Ok::<_, gpu_core::Error>(thread::spawn(move || {
                on.fill(&mut buffer, 1).map(|()| buffer)
            }))
        });
        let (mut graph, other) = captured.unwrap();
        let buffer = other.join().unwrap().unwrap();
        graph.launch(&rig.streams[1]).unwrap();
        read_slowly(rig, 0, &buffer);
    });
}
