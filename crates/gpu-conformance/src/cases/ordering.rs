//! Raw streams and events. Work is queued behind other work, so that running early shows.

use futures_lite::future::block_on;
use gpu_core::Result;

use crate::check::{Check, KIB, all_bytes, ensure, eventually, same_bytes};
use crate::raw::{Marker, Queue, UNWRITTEN};
use crate::rig::Rig;

cases![
    a_stream_runs_in_order,
    synchronizing_waits_for_the_work,
    waiting_for_an_event_waits_for_the_work,
    a_poll_says_yes_only_after_the_work,
    an_async_wait_resolves_only_after_the_work,
    a_completed_event_stays_completed,
    a_second_recording_covers_the_new_work,
    a_stream_waits_for_an_event,
    waits_carry_through_a_third_stream,
    a_wait_outlives_its_event,
    a_destroyed_stream_finishes_its_work,
    thousands_of_events_can_be_pending,
    many_streams_can_be_busy,
    destroyed_streams_are_not_used_up,
];

/// Checks that a download on a busy stream has arrived once `finish` returns.
fn arrives_after(rig: &Rig, finish: impl Fn(&Queue) -> Check) -> Check {
    let device = rig.raw()?;
    let (span, host) = (device.span_of(KIB, 1)?, device.host(&[UNWRITTEN; KIB])?);
    let queue = device.busy_queue()?;
    queue.download(span, host)?;
    finish(&queue)?;
    all_bytes(&host.contents(), 1)
}

/// Checks that a second stream sees a late fill once `order` has tied it to the fill's event.
fn is_seen_after(
    rig: &Rig,
    order: impl for<'r> Fn(Marker<'r>, &Queue<'r>, &Queue<'r>) -> Result<Option<Marker<'r>>>,
) -> Check {
    let device = rig.raw()?;
    let (span, host) = (device.span_of(KIB, 1)?, device.host(&[UNWRITTEN; KIB])?);
    let (reader, spare, writer) = (device.queue()?, device.queue()?, device.busy_queue()?);
    writer.fill(span, 2)?;
    let _kept = order(writer.mark()?, &reader, &spare)?;
    reader.download(span, host)?;
    reader.synchronize()?;
    all_bytes(&host.contents(), 2)
}

fn a_stream_runs_in_order(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (cell, history) = (device.span(64)?, device.span(64 * 100)?);
    let queue = device.busy_queue()?;
    for step in 0..100 {
        queue.fill(cell, step)?;
        queue.copy(cell, history.part(64 * usize::from(step), 64))?;
    }
    let expected: Vec<u8> = (0..100).flat_map(|step| [step; 64]).collect();
    same_bytes(&queue.read(history)?, &expected)
}

fn synchronizing_waits_for_the_work(rig: &Rig) -> Check {
    arrives_after(rig, |queue| Ok(queue.synchronize()?))
}

fn waiting_for_an_event_waits_for_the_work(rig: &Rig) -> Check {
    arrives_after(rig, |queue| Ok(queue.mark()?.wait()?))
}

/// Nothing waits here, so the work must also get done by itself.
fn a_poll_says_yes_only_after_the_work(rig: &Rig) -> Check {
    arrives_after(rig, |queue| {
        let marker = queue.mark()?;
        eventually("the event", || marker.poll())
    })
}

fn an_async_wait_resolves_only_after_the_work(rig: &Rig) -> Check {
    arrives_after(rig, |queue| Ok(block_on(queue.mark()?.completed())?))
}

fn a_completed_event_stays_completed(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let queue = device.queue()?;
    let marker = queue.mark()?;
    marker.wait()?;
    queue.keep_busy()?;
    ensure!(marker.poll()? && marker.poll()?, "later work made the event pending again");
    Ok(marker.wait()?)
}

fn a_second_recording_covers_the_new_work(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (span, host) = (device.span_of(KIB, 1)?, device.host(&[UNWRITTEN; KIB])?);
    let marker = device.queue()?.mark()?;
    marker.wait()?;
    let queue = device.busy_queue()?;
    queue.download(span, host)?;
    queue.record(&marker)?;
    eventually("the event", || marker.poll())?;
    all_bytes(&host.contents(), 1)
}

fn a_stream_waits_for_an_event(rig: &Rig) -> Check {
    is_seen_after(rig, |written, reader, _| reader.wait_for(&written).and(Ok(Some(written))))
}

fn waits_carry_through_a_third_stream(rig: &Rig) -> Check {
    is_seen_after(rig, |written, reader, between| {
        between.wait_for(&written)?;
        reader.wait_for(&between.mark()?).and(Ok(Some(written)))
    })
}

/// A backend that recycles events must not let the next recording end the wait.
fn a_wait_outlives_its_event(rig: &Rig) -> Check {
    is_seen_after(rig, |written, reader, idle| {
        reader.wait_for(&written)?;
        drop(written);
        idle.mark().map(Some)
    })
}

fn a_destroyed_stream_finishes_its_work(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (span, host) = (device.span_of(KIB, 1)?, device.host(&[UNWRITTEN; KIB])?);
    let queue = device.busy_queue()?;
    queue.download(span, host)?;
    queue.abandon()?.wait()?;
    all_bytes(&host.contents(), 1)
}

/// Some devices have about a thousand hardware events, and a pool may need more.
fn thousands_of_events_can_be_pending(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let queue = device.busy_queue()?;
    let markers = (0..2100).map(|_| queue.mark()).collect::<Result<Vec<_>>>()?;
    queue.synchronize()?;
    for (at, marker) in markers.iter().enumerate() {
        ensure!(marker.poll()?, "event {at} is pending on a stream that has finished");
    }
    Ok(())
}

fn many_streams_can_be_busy(rig: &Rig) -> Check {
    let device = rig.raw()?;
    let (span, reader) = (device.span(48 * 64)?, device.queue()?);
    let writers = (0..48).map(|_| device.queue()).collect::<Result<Vec<_>>>()?;
    for (writer, value) in writers.iter().zip(0..) {
        writer.fill(span.part(64 * usize::from(value), 64), value)?;
        reader.wait_for(&writer.mark()?)?;
    }
    same_bytes(&reader.read(span)?, &(0..48).flat_map(|value| [value; 64]).collect::<Vec<_>>())
}

/// Some devices have under two thousand streams, so one that is not really destroyed shows.
fn destroyed_streams_are_not_used_up(rig: &Rig) -> Check {
    let device = rig.raw()?;
    for _ in 0..2100 {
        // SAFETY: the stream is new, and is not used again.
        unsafe { device.destroy_stream(device.create_stream()?) }?;
    }
    all_bytes(&device.queue()?.read(device.span_of(KIB, 1)?)?, 1)
}
