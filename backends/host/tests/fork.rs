//! A child that inherits an open device. It has a test binary of its own, so that no other test's
//! thread holds a lock at the fork.

use std::sync::{Arc, mpsc};

use gpu_core::pool::PoolOptions;
use gpu_core::{Context, ErrorKind, Result};
use gpu_headroom_host::{HostDevice, launch};
use gpu_pool::Pool;

fn open() -> Result<Context> {
    let pool = Pool::new(HostDevice::with_capacity(64 << 20)?, &PoolOptions::default())?;
    Ok(Context::new(Arc::new(pool)))
}

#[test]
fn a_forked_child_gets_errors_and_can_drop_everything() -> Result<()> {
    let context = open()?;
    let (stream, (gate, opened)) = (context.stream()?, mpsc::channel::<()>());
    let mut buffer = stream.zeros::<u8>(4)?;
    let (mut graph, ()) = context.capture(|on| on.fill(&mut buffer, 1))?;
    // Only the parent's threads can finish this, and what is queued behind it.
    launch(&stream, (), move |()| _ = opened.recv())?;
    let (transfer, event) = (stream.download(&buffer, context.pinned(4)?)?, stream.record()?);
    let (callback, peak) = (context.on_pressure(|_| ()), context.measure_peak());

    // SAFETY: the child uses only this library and the allocator, and ends with `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: it only sets a timer, which ends a child that hangs.
        unsafe { libc::alarm(60) };
        let outcomes = [
            stream.alloc::<u8>(4).map(drop),
            stream.fill(&mut buffer, 2),
            stream.synchronize(),
            graph.launch(&stream),
            event.wait(),
            transfer.wait().map(drop),
            context.stream().map(drop),
            context.trim(0).map(drop),
        ];
        let says_why = |outcome: Result<()>| {
            outcome.is_err_and(|e| {
                e.kind() == ErrorKind::InvalidInput && e.to_string().contains("fork")
            })
        };
        let is_refused =
            outcomes.into_iter().all(says_why) && context.downgrade().upgrade().is_none();
        drop((graph, buffer, event, callback, peak, stream, context));
        let afresh = open().and_then(|own| own.stream()).and_then(|s| s.read(&s.zeros::<u8>(1)?));
        // SAFETY: it ends the process.
        unsafe { libc::_exit(i32::from(!(is_refused && afresh.is_ok()))) };
    }
    let mut status = -1;
    // SAFETY: the child is ours, and the status a local.
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!(status, 0);
    drop(gate);
    assert_eq!(*transfer.wait()?, [0; 4]);
    Ok(())
}
