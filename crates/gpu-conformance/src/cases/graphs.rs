//! Safe graphs, and the memory that they keep.

use gpu_core::ErrorKind::{InvalidInput, OutOfMemory, Unsupported};
use gpu_core::{Buffer, Error, Graph, Repeatable, Result, Stream};

use super::reuse::{MOST, expect_stamp, stamp};
use crate::check::{Check, KIB, MIB, Stop, all_bytes, catching, ensure, on_new_thread, refused};
use crate::rig::{Gpu, Rig, exhaust, filled};
use crate::spy::Call;

cases![
    each_launch_sees_the_latest_input,
    a_launch_is_ordered_against_other_streams,
    launches_on_two_streams_do_not_overlap,
    a_graph_keeps_an_older_buffer_alive,
    scratch_memory_is_kept_from_everyone_else,
    scratch_memory_survives_a_trim,
    scratch_memory_is_reused_within_a_capture,
    a_buffer_on_former_scratch_is_ordered_against_launches,
    a_dropped_graphs_memory_is_reused_only_in_order,
    a_failure_while_dropping_a_graph_loses_no_memory,
    an_output_outlives_its_graph,
    nothing_is_trimmed_during_a_capture,
    waiting_is_refused_during_a_capture,
    an_abandoned_capture_leaves_nothing_behind,
    a_graph_of_another_context_is_refused,
    a_launch_inside_a_submission_is_refused,
    a_launch_does_not_wait_for_an_unrelated_submission,
    repeatable_work_runs_with_or_without_graphs,
    repeatable_work_follows_its_arguments,
];

/// Captures a copy of `input` to a new buffer, by way of `scratch_bytes` of scratch memory.
fn relay(gpu: &Gpu, input: &Buffer, scratch_bytes: usize) -> Result<(Graph, Buffer)> {
    gpu.capture(|stream| {
        let mut output = stream.alloc(KIB)?;
        let mut scratch = stream.alloc(scratch_bytes)?;
        stream.copy(input, scratch.slice_mut(..KIB)?)?;
        stream.copy(scratch.slice(..KIB)?, &mut output)?;
        Ok(output)
    })
}

fn each_launch_sees_the_latest_input(rig: &Rig) -> Check {
    let gpu = rig.gpu()?.with_graphs()?;
    let stream = gpu.stream()?;
    let mut input = stream.alloc(KIB)?;
    let (mut graph, output) = relay(&gpu, &input, KIB)?;
    (1..=3).try_for_each(|value| {
        stream.fill(&mut input, value)?;
        graph.launch(&stream)?;
        all_bytes(&stream.read(&output)?, value)
    })
}

fn a_launch_is_ordered_against_other_streams(rig: &Rig) -> Check {
    let gpu = rig.gpu()?.with_graphs()?;
    let (launcher, other) = (gpu.stream()?, gpu.stream()?);
    let mut input = filled(&other, KIB, 1)?;
    let (mut graph, output) = relay(&gpu, &input, KIB)?;

    gpu.hold(&other)?;
    other.fill(&mut input, 2)?;
    graph.launch(&launcher)?;
    all_bytes(&launcher.read(&output)?, 2)?;

    other.fill(&mut input, 3)?;
    gpu.hold(&launcher)?;
    graph.launch(&launcher)?;
    other.fill(&mut input, 4)?;
    other.synchronize()?;
    all_bytes(&gpu.stream()?.read(&output)?, 3)
}

/// They share no buffer here, but they do share the scratch memory.
fn launches_on_two_streams_do_not_overlap(rig: &Rig) -> Check {
    let gpu = rig.gpu()?.with_graphs()?;
    let (mut graph, ()) = gpu.capture(|stream| stream.zeros::<u8>(KIB).map(drop))?;
    let (first, second) = (gpu.held_stream()?, gpu.stream()?);
    graph.launch(&first)?;
    graph.launch(&second)?;
    second.synchronize()?;
    ensure!(!gpu.spy()?.is_holding_work(), "the second launch ended before the first began");
    Ok(())
}

fn a_graph_keeps_an_older_buffer_alive(rig: &Rig) -> Check {
    let gpu = rig.gpu()?.with_graphs()?;
    let stream = gpu.stream()?;
    let (mut graph, output) = relay(&gpu, &filled(&stream, KIB, 1)?, KIB)?;
    let _would_take_its_place = filled(&stream, KIB, 2)?;
    graph.launch(&stream)?;
    all_bytes(&stream.read(&output)?, 1)
}

fn scratch_memory_is_kept_from_everyone_else(rig: &Rig) -> Check {
    let gpu = rig.gpu()?.with_graphs()?;
    let stream = gpu.stream()?;
    let input = filled(&stream, KIB, 1)?;
    let (mut graph, output) = relay(&gpu, &input, MOST)?;
    refused(stream.alloc::<u8>(MOST), &[OutOfMemory])?;
    let mut rest = exhaust(&stream, 2 * MIB)?;
    rest.iter_mut().try_for_each(|buffer| stream.fill(buffer, 2))?;
    graph.launch(&stream)?;
    all_bytes(&stream.read(&output)?, 1)?;
    rest.iter().try_for_each(|buffer| all_bytes(&stream.read(buffer)?, 2))
}

fn scratch_memory_survives_a_trim(rig: &Rig) -> Check {
    let gpu = rig.gpu()?.with_graphs()?;
    let stream = gpu.stream()?;
    let (mut graph, output) = relay(&gpu, &filled(&stream, KIB, 1)?, MOST)?;
    gpu.trim(0)?;
    ensure!(gpu.stats().reserved >= MOST as u64, "it was given back: {:?}", gpu.stats());
    graph.launch(&stream)?;
    all_bytes(&stream.read(&output)?, 1)
}

fn scratch_memory_is_reused_within_a_capture(rig: &Rig) -> Check {
    let gpu = rig.gpu()?.with_graphs()?;
    let (mut graph, last) = gpu.capture(|stream| {
        stamp(stream, &mut stream.alloc(MOST)?, 1)?;
        let mut last = stream.alloc(MOST)?;
        stamp(stream, &mut last, 2).and(Ok(last))
    })?;
    let stream = gpu.stream()?;
    graph.launch(&stream)?;
    expect_stamp(&stream, &last, 2)
}

/// The graph never names the buffer, but writes its memory.
fn a_buffer_on_former_scratch_is_ordered_against_launches(rig: &Rig) -> Check {
    let gpu = rig.gpu()?.with_graphs()?;
    let (mut graph, mut heir) = gpu.capture(|stream| {
        stream.fill(&mut stream.alloc::<u8>(KIB)?, 1)?;
        stream.alloc::<u8>(KIB)
    })?;
    let (launcher, other) = (gpu.held_stream()?, gpu.stream()?);
    graph.launch(&launcher)?;
    other.fill(&mut heir, 2)?;
    other.synchronize()?;
    launcher.synchronize()?;
    all_bytes(&other.read(&heir)?, 2)
}

fn a_dropped_graphs_memory_is_reused_only_in_order(rig: &Rig) -> Check {
    let gpu = rig.gpu()?.with_graphs()?;
    let (mut graph, ()) = gpu.capture(|stream| stamp(stream, &mut stream.alloc(MOST)?, 1))?;
    let (launcher, heir) = (gpu.held_stream()?, gpu.stream()?);
    graph.launch(&launcher)?;
    drop(graph);
    let mut buffer = heir.alloc(MOST)?;
    stamp(&heir, &mut buffer, 2)?;
    heir.synchronize()?;
    launcher.synchronize()?;
    expect_stamp(&heir, &buffer, 2)
}

fn a_failure_while_dropping_a_graph_loses_no_memory(rig: &Rig) -> Check {
    let gpu = rig.gpu()?.with_graphs()?;
    let (mut graph, ()) = gpu.capture(|stream| stamp(stream, &mut stream.alloc(MOST)?, 1))?;
    graph.launch(&gpu.held_stream()?)?;
    gpu.spy()?.fail_once(Call::QueueWait, 0);
    drop(graph);
    gpu.spy()?.repair();
    gpu.trim(0)?;
    ensure!(gpu.stats().reserved == 0, "the graph's memory stayed: {:?}", gpu.stats());
    Ok(())
}

fn an_output_outlives_its_graph(rig: &Rig) -> Check {
    let gpu = rig.gpu()?.with_graphs()?;
    let stream = gpu.stream()?;
    let (mut graph, output) = relay(&gpu, &filled(&stream, KIB, 1)?, KIB)?;
    graph.launch(&stream)?;
    drop(graph);
    gpu.trim(0)?;
    all_bytes(&stream.read(&output)?, 1)?;
    drop(output);
    gpu.trim(0)?;
    ensure!(gpu.stats().reserved == 0, "the graph's memory stayed: {:?}", gpu.stats());
    Ok(())
}

fn nothing_is_trimmed_during_a_capture(rig: &Rig) -> Check {
    let gpu = rig.gpu()?.with_graphs()?;
    let stream = gpu.stream()?;
    drop((stream.alloc::<u8>(MOST)?, gpu.pinned::<u8>(KIB)?));
    let (_graph, (returned, calls)) = gpu.capture(|_| gpu.watch(|| gpu.trim(0)))?;
    ensure!(returned == 0 && calls.is_empty(), "it gave back {returned} bytes with {calls:?}");
    ensure!(gpu.trim(0)? >= MOST as u64, "trimming stayed off after the capture");
    Ok(())
}

fn waiting_is_refused_during_a_capture(rig: &Rig) -> Check {
    let gpu = rig.gpu()?.with_graphs()?;
    let stream = gpu.stream()?;
    let (mut buffer, earlier) = (filled(&stream, KIB, 1)?, stream.record()?);
    let (mut other_graph, ()) = gpu.capture(|_| Check::Ok(()))?;
    let (mut graph, ()) = gpu.capture(|capturing| {
        ensure!(capturing.is_capturing() && !stream.is_capturing(), "the wrong stream captures");
        refused(capturing.synchronize(), &[InvalidInput])?;
        refused(capturing.record(), &[InvalidInput])?;
        refused(capturing.wait_for(&earlier), &[InvalidInput])?;
        refused(capturing.read(&buffer), &[InvalidInput])?;
        refused(capturing.write(&[0; KIB], &mut buffer), &[InvalidInput])?;
        refused(other_graph.launch(capturing), &[InvalidInput])?;
        Ok(capturing.fill(&mut buffer, 2)?)
    })?;
    graph.launch(&stream)?;
    all_bytes(&stream.read(&buffer)?, 2)
}

fn an_abandoned_capture_leaves_nothing_behind(rig: &Rig) -> Check {
    let gpu = rig.gpu()?.with_graphs()?;
    let spy = gpu.spy()?;
    let endings: [&dyn Fn() -> Result<()>; 3] = [
        &|| Err(Error::invalid_input("the work failed")),
        &|| std::panic::resume_unwind(Box::new("the work panicked")),
        &|| {
            spy.fail_once(Call::EndCapture, 0);
            Ok(())
        },
    ];
    for ending in endings {
        let work = |stream: &Stream| stream.alloc::<u8>(MOST).and_then(|_scratch| ending());
        ensure!(catching(|| Ok(gpu.capture(work)?)).is_err(), "the failure went unreported");
        gpu.trim(0)?;
        ensure!(gpu.stats().reserved == 0, "the capture's memory stayed: {:?}", gpu.stats());
    }
    Ok(())
}

fn a_graph_of_another_context_is_refused(rig: &Rig) -> Check {
    let (gpu, foreign) = (rig.gpu()?.with_graphs()?, rig.gpu()?);
    let (mut graph, ()) = gpu.capture(|_| Ok::<_, Stop>(()))?;
    refused(graph.launch(&foreign.stream()?), &[InvalidInput]).map(drop)
}

/// Refused alike whether the gate is open or closed.
fn a_launch_inside_a_submission_is_refused(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    let graph = gpu.capture(|_| Result::<()>::Ok(())).ok();
    let _submission = stream.submission();
    refused(Repeatable::new().replay(&stream, (), |_, ()| Ok(())), &[InvalidInput])?;
    graph
        .map_or(Ok(()), |(mut graph, ())| refused(graph.launch(&stream), &[InvalidInput]).map(drop))
}

fn a_launch_does_not_wait_for_an_unrelated_submission(rig: &Rig) -> Check {
    let gpu = rig.gpu()?.with_graphs()?;
    let (launcher, other) = (gpu.stream()?, gpu.stream()?);
    let (input, mut unrelated) = (filled(&other, KIB, 1)?, other.alloc::<u8>(KIB)?);
    let (mut graph, output) = relay(&gpu, &input, KIB)?;
    let submission = other.submission();
    submission.read(&input)?;
    submission.write(&mut unrelated)?;
    on_new_thread(|| Ok(graph.launch(&launcher)?))?;
    all_bytes(&launcher.read(&output)?, 1)
}

fn repeatable_work_follows_its_arguments(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (stream, mut work) = (gpu.stream()?, Repeatable::new());
    let mut buffers = [stream.alloc::<u8>(KIB)?, stream.alloc(KIB)?];
    // Another buffer, the first again, another value, and then buffers that are new each time.
    for (step, value) in [1, 1, 1, 2, 2, 2, 2, 2, 2].into_iter().enumerate() {
        let target = &mut buffers[step % 2];
        if step >= 4 {
            *target = stream.alloc(KIB)?;
        }
        stream.fill(&mut *target, 0)?;
        let replay = || work.replay(&stream, (&mut *target, value), |on, (to, v)| on.fill(to, v));
        let ((), calls) = gpu.watch(replay)?;
        all_bytes(&stream.read(&*target)?, value)?;
        ensure!(step != 2 || !calls.contains(&Call::BeginCapture), "the same work was recaptured");
    }
    let (live, one) = (gpu.stats().live, KIB as u64 + gpu.info().padding + gpu.info().alignment);
    ensure!(live < 3 * one, "old graphs keep {live} bytes alive");
    Ok(())
}

fn repeatable_work_runs_with_or_without_graphs(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (stream, mut work) = (gpu.stream()?, Repeatable::new());
    let (mut input, mut output) = (stream.alloc::<u8>(KIB)?, stream.alloc(KIB)?);
    for value in 1..=3 {
        stream.fill(&mut input, value)?;
        work.replay(&stream, (&input, &mut output), |on, (from, to)| on.copy(from, to))?;
        all_bytes(&stream.read(&output)?, value)?;
    }
    let closed = gpu.info().why_no_graphs();
    ensure!(work.is_captured() == closed.is_none(), "it ignored the gate, which says {closed:?}");
    if closed.is_some() {
        refused(gpu.capture(|_| Ok(())), &[Unsupported])?;
    }
    Ok(())
}
