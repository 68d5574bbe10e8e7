//! Raw graph capture.

use crate::check::{Check, KIB, MIB, all_bytes, on_new_thread, same_bytes};
use crate::rig::{Rig, free_memory};

cases![
    captured_work_waits_for_a_launch,
    every_launch_runs_the_work_in_order,
    a_launch_keeps_its_place_in_any_stream,
    an_empty_graph_launches,
    memory_can_be_allocated_meanwhile,
    pages_can_be_mapped_meanwhile,
    another_thread_works_meanwhile,
    a_launch_outlives_its_graph,
];

fn captured_work_waits_for_a_launch(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (span, queue) = (device.span_of(KIB, 1)?, device.queue()?);
    let graph = queue.capture(|| Ok(queue.fill(span, 2)?))?;
    all_bytes(&queue.read(span)?, 1)?;
    queue.launch(&graph)?;
    all_bytes(&queue.read(span)?, 2)
}

fn every_launch_runs_the_work_in_order(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (span, queue) = (device.span_of(3 * KIB, 0)?, device.queue()?);
    let cell = |at| span.part(at * KIB, KIB);
    // A shift register: each launch moves a value one cell along, if the copies keep their order.
    let graph = queue.capture(|| {
        queue.copy(cell(1), cell(2))?;
        Ok(queue.copy(cell(0), cell(1))?)
    })?;
    (1..=3).try_for_each(|value| {
        queue.fill(cell(0), value)?;
        queue.launch(&graph)?;
        same_bytes(&queue.read(span)?, &[[value; KIB], [value; KIB], [value - 1; KIB]].concat())
    })
}

fn a_launch_keeps_its_place_in_any_stream(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (source, target) = (device.span_of(KIB, 1)?, device.span_of(KIB, 0)?);
    let recorder = device.queue()?;
    let graph = recorder.capture(|| Ok(recorder.copy(source, target)?))?;
    drop(recorder);
    let queue = device.busy_queue()?;
    queue.fill(source, 2)?;
    queue.launch(&graph)?;
    queue.fill(source, 3)?;
    all_bytes(&queue.read(target)?, 2)
}

fn an_empty_graph_launches(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let queue = device.queue()?;
    queue.launch(&queue.capture(|| Ok(()))?)?;
    Ok(queue.synchronize()?)
}

fn memory_can_be_allocated_meanwhile(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (target, queue) = (device.span_of(KIB, 0)?, device.queue()?);
    let graph = queue.capture(|| {
        free_memory(device.spy())?;
        let scratch = device.span(4 * MIB)?.part(0, KIB);
        queue.fill(scratch, 4)?;
        Ok(queue.copy(scratch, target)?)
    })?;
    queue.launch(&graph)?;
    all_bytes(&queue.read(target)?, 4)
}

fn pages_can_be_mapped_meanwhile(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let pages = device.pages()?;
    let (reservation, queue, mut mapping) = (pages.reserve(1)?, device.queue()?, None);
    let graph = queue.capture(|| {
        mapping = Some(pages.map(pages.page(1)?, reservation, 0)?);
        Ok(queue.fill(reservation, 5)?)
    })?;
    queue.launch(&graph)?;
    all_bytes(&queue.read(reservation)?, 5)
}

fn another_thread_works_meanwhile(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (ours, theirs, queue) = (device.span_of(KIB, 0)?, device.span(KIB)?, device.queue()?);
    let graph = queue.capture(|| {
        queue.fill(ours, 6)?;
        on_new_thread(|| {
            let other = device.queue()?;
            other.fill(theirs, 7)?;
            other.mark()?.wait()?;
            all_bytes(&other.read(theirs)?, 7)
        })
    })?;
    queue.launch(&graph)?;
    all_bytes(&queue.read(ours)?, 6)
}

fn a_launch_outlives_its_graph(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (span, queue) = (device.span_of(KIB, 0)?, device.queue()?);
    let graph = queue.capture(|| Ok(queue.fill(span, 8)?))?;
    queue.keep_busy()?;
    queue.launch(&graph)?;
    drop(graph);
    all_bytes(&queue.read(span)?, 8)
}
