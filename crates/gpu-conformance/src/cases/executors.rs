//! Async waits need nothing from an executor but a waker, and do not spin.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use futures_lite::future::{block_on, zip};

use super::pressure::waiter;
use super::reuse::MOST;
use crate::check::{Check, KIB, PATIENCE, Stop, all_bytes, ensure, on_new_thread, poll_once};
use crate::rig::{Rig, filled};

cases![
    a_transfer_can_be_awaited,
    a_future_can_move_between_threads,
    two_waits_share_one_thread,
    waiting_for_work_does_not_spin,
    waiting_for_memory_does_not_spin,
];

struct Doorbell(mpsc::Sender<()>);

impl Wake for Doorbell {
    fn wake(self: Arc<Self>) {
        // The executor may have finished.
        let _ = self.0.send(());
    }
}

/// The barest executor. It runs `unblock` once the future has waited a while, and fails the case
/// if the future is never woken or is woken all the time.
fn wait_calmly<T>(future: impl Future<Output = T>, unblock: impl FnOnce()) -> Check<T> {
    const IDLE: Duration = Duration::from_millis(50);
    // One poll in every 100 µs. A slow machine makes fewer, never more.
    const MOST_POLLS: usize = 500;

    let (sender, wakes) = mpsc::channel();
    let (waker, mut future) = (Waker::from(Arc::new(Doorbell(sender))), pin!(future));
    let mut poll = || future.as_mut().poll(&mut Context::from_waker(&waker));
    let end = Instant::now() + IDLE;
    for polls in 0.. {
        ensure!(poll().is_pending(), "the future ended while it should have waited");
        ensure!(polls < MOST_POLLS, "the future was woken {polls} times in {IDLE:?}");
        let left = end.checked_duration_since(Instant::now());
        if left.is_none_or(|left| wakes.recv_timeout(left).is_err()) {
            break;
        }
    }
    unblock();
    loop {
        wakes.recv_timeout(PATIENCE / 2).map_err(|_| Stop::fail("the future was never woken"))?;
        if let Poll::Ready(output) = poll() {
            return Ok(output);
        }
    }
}

fn a_transfer_can_be_awaited(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    block_on(async {
        let (mut buffer, mut host) = (stream.alloc::<u8>(KIB)?, gpu.pinned(KIB)?);
        host.fill(1);
        let mut host = stream.upload(host, &mut buffer)?.await?;
        host.fill(2);
        all_bytes(&stream.download(&buffer, host)?.await?, 1)
    })
}

fn a_future_can_move_between_threads(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    let buffer = filled(&stream, KIB, 1)?;
    gpu.hold(&stream)?;
    let mut future = stream.download(&buffer, gpu.pinned(KIB)?)?.into_future();
    ensure!(poll_once(&mut future).is_none(), "the transfer ended before it ran");
    gpu.release();
    on_new_thread(|| all_bytes(&block_on(future)?, 1))
}

/// The second wait is what releases the first, so the first must not block the thread.
fn two_waits_share_one_thread(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let (slow, quick) = (gpu.held_stream()?, gpu.stream()?);
    let second = async {
        quick.completed().await?;
        ensure!(gpu.spy()?.is_holding_work(), "the first wait blocked the thread");
        Check::Ok(())
    };
    let second = async { (second.await, gpu.release()).0 };
    let (first, second) = block_on(zip(slow.completed(), second));
    second.and(Ok(first?))
}

fn waiting_for_work_does_not_spin(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.held_stream()?;
    Ok(wait_calmly(stream.completed(), || gpu.release())??)
}

fn waiting_for_memory_does_not_spin(rig: &Rig) -> Check {
    let gpu = rig.gpu()?;
    let stream = gpu.stream()?;
    let blocker = stream.alloc::<u8>(MOST)?;
    Ok(wait_calmly(waiter(&stream, MOST), || drop(blocker))?.map(drop)?)
}
