//! A lost device: every call says so, nothing hangs, and everything can still be dropped.

use futures_lite::future::block_on;
use gpu_core::Error;
use gpu_core::ErrorKind::DeviceLost;

use super::pressure::{promptly, queued_waiter, waiter};
use super::reuse::MOST;
use crate::check::{Check, KIB, Stop, ensure, refused};
use crate::rig::{Rig, filled};

cases![
    every_later_call_returns_the_error,
    the_pool_notices_by_itself,
    a_false_report_frees_nothing_under_running_work,
    a_waiter_is_told,
    a_transfer_in_flight_is_told,
    the_driver_reports_a_loss_for_good,
];

fn every_later_call_returns_the_error(rig: &Rig) -> Check {
    rig.allow_leaks();
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    let (mut buffer, event) = (filled(&stream, KIB, 1)?, stream.record()?);
    // Requests for these could be met without the driver.
    drop((stream.alloc::<u8>(KIB)?, gpu.pinned::<u8>(KIB)?));
    gpu.spy()?.lose()?;
    let first = refused(stream.synchronize(), &[DeviceLost])?;
    let later = [
        stream.alloc::<u8>(KIB).map(drop),
        block_on(waiter(&stream, KIB)).map(drop),
        gpu.pinned::<u8>(KIB).map(drop),
        gpu.stream().map(drop),
        gpu.memory().map(drop),
        gpu.trim(0).map(drop),
        stream.fill(&mut buffer, 2),
        stream.read(&buffer).map(drop),
        event.is_complete().map(drop),
        block_on(event.completed()),
    ];
    for (at, outcome) in later.into_iter().enumerate() {
        let is_same = outcome.as_ref().is_err_and(|error| error.to_string() == first.to_string());
        ensure!(is_same, "call {at} after the loss gave {outcome:?}");
    }
    Ok(())
}

/// The loss must not pass for a lack of memory, which would be retried.
fn the_pool_notices_by_itself(rig: &Rig) -> Check {
    rig.allow_leaks();
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    drop(stream.alloc::<u8>(KIB)?);
    gpu.spy()?.lose()?;
    refused(gpu.pool().try_alloc(MOST as u64, stream.id()), &[DeviceLost])?;
    refused(gpu.pool().try_alloc(KIB as u64, stream.id()), &[DeviceLost]).map(drop)
}

/// Safe code can tell the pool that its device is lost.
fn a_false_report_frees_nothing_under_running_work(rig: &Rig) -> Check {
    rig.allow_leaks();
    for is_heard_by_the_context in [false, true] {
        let gpu = rig.gpu()?.with_graphs()?;
        let (mut graph, ()) = gpu.capture(|stream| stream.zeros::<u8>(KIB).map(drop))?;
        let (stream, spy) = (gpu.held_stream()?, gpu.spy()?.clone());
        graph.launch(&stream)?;
        gpu.pool().device_lost(&Error::new(DeviceLost, "said by safe code"));
        if is_heard_by_the_context {
            refused(stream.alloc::<u8>(KIB), &[DeviceLost])?;
        }
        drop((graph, stream, gpu));
        let is_spared = !spy.is_holding_work() || spy.bytes_taken() > 0;
        ensure!(is_spared, "the graph's memory was given back before its launch had run");
    }
    Ok(())
}

fn a_waiter_is_told(rig: &Rig) -> Check {
    rig.allow_leaks();
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    let _blocker = stream.alloc::<u8>(MOST)?;
    let (first, second) = (queued_waiter(&stream, MOST)?, queued_waiter(&stream, MOST)?);
    gpu.spy()?.lose()?;
    refused(stream.synchronize(), &[DeviceLost])?;
    refused(promptly(first)?, &[DeviceLost])?;
    refused(promptly(second)?, &[DeviceLost]).map(drop)
}

fn a_transfer_in_flight_is_told(rig: &Rig) -> Check {
    rig.allow_leaks();
    let gpu = rig.gpu()?;
    let stream = gpu.held_stream()?;
    let buffer = stream.zeros::<u8>(KIB)?;
    let download = || stream.download(&buffer, gpu.pinned(KIB)?);
    let (awaited, waited_for, _dropped) = (download()?, download()?, download()?);
    gpu.spy()?.lose()?;
    refused(block_on(awaited.into_future()), &[DeviceLost])?;
    refused(waited_for.wait(), &[DeviceLost]).map(drop)
}

/// The cases above make the loss up above the backend. This one tests how the backend reads its
/// driver, on the bare device.
fn the_driver_reports_a_loss_for_good(rig: &Rig) -> Check {
    let reason = "the driver cannot be made to lose a device";
    let lose = rig.subject.lose.as_ref().ok_or_else(|| Stop::skip(reason))?;
    rig.allow_leaks();
    let device = rig.raw()?;
    let (span, queue) = (device.span(KIB)?, device.busy_queue()?);
    let marker = queue.mark()?;
    lose(&**device.spy().inner())?;
    // The first report may come late, but no later than a wait.
    refused(queue.fill(span, 1).and_then(|()| queue.synchronize()), &[DeviceLost])?;
    refused(marker.poll(), &[DeviceLost])?;
    refused(block_on(marker.completed()), &[DeviceLost])?;
    refused(queue.synchronize(), &[DeviceLost])?;
    refused(device.span(KIB), &[DeviceLost]).map(drop)
}
