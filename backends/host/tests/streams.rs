//! Closures on host streams.

use std::pin::pin;
use std::sync::{Arc, mpsc};

use futures_lite::future::{block_on, poll_once};
use gpu_core::pool::PoolOptions;
use gpu_core::{Context, ErrorKind, Result, Stream};
use gpu_headroom_host::{HostDevice, launch};
use gpu_pool::Pool;

fn open() -> Result<Context> {
    let pool = Pool::new(HostDevice::with_capacity(64 << 20)?, &PoolOptions::default())?;
    Ok(Context::new(Arc::new(pool)))
}

/// Blocks the stream until the result is dropped.
fn hold(stream: &Stream) -> Result<mpsc::Sender<()>> {
    let (gate, opened) = mpsc::channel();
    launch(stream, (), move |()| _ = opened.recv())?;
    Ok(gate)
}

#[test]
fn a_stream_runs_apart_from_the_caller_and_from_other_streams() -> Result<()> {
    let device = open()?;
    let (held, free) = (device.stream()?, device.stream()?);
    let gate = hold(&held)?;
    assert_eq!(free.read(&free.zeros::<u8>(2)?)?, [0, 0]);
    let mut completed = pin!(held.completed());
    assert!(block_on(poll_once(&mut completed)).is_none());
    drop(gate);
    block_on(completed)
}

#[test]
fn a_launch_follows_the_writer_and_outlives_its_buffers() -> Result<()> {
    let device = open()?;
    let (first, second) = (device.stream()?, device.stream()?);
    let gate = hold(&first)?;
    let input = first.alloc_from(&[1u32, 2, 3])?;
    let (mut output, empty) = (second.zeros::<u64>(3)?, second.alloc::<u64>(0)?);
    let operands = (input.slice(1..)?, output.slice_mut(..2)?, &empty);
    launch(&second, operands, |(input, output, empty)| {
        assert!(empty.is_empty());
        input.iter().zip(output).for_each(|(&x, out)| *out = u64::from(x) * 10);
    })?;
    drop(input);
    let _successor = first.zeros::<u32>(3)?;
    drop(gate);
    assert_eq!(second.read(&output)?, [20, 30, 0]);
    Ok(())
}

#[test]
fn a_captured_closure_runs_on_every_launch_and_not_before() -> Result<()> {
    let device = open()?;
    let stream = device.stream()?;
    let mut count = stream.zeros::<u32>(1)?;
    let (mut graph, ()) = device.capture(|on| launch(on, &mut count, |count| count[0] += 1))?;
    assert_eq!(stream.read(&count)?, [0]);
    (0..3).try_for_each(|_| graph.launch(&stream))?;
    drop(graph);
    assert_eq!(stream.read(&count)?, [3]);
    Ok(())
}

#[test]
fn a_panic_becomes_an_error_for_every_waiter_and_stops_later_work() -> Result<()> {
    let device = open()?;
    let (stream, follower) = (device.stream()?, device.stream()?);
    let gate = hold(&stream)?;
    launch(&stream, (), |()| panic!("row {} is missing", 7))?;
    follower.wait_for(&stream.record()?)?;
    let (ran, has_run) = mpsc::channel();
    launch(&follower, (), move |()| _ = ran.send(()))?;
    drop(gate);

    let error = block_on(follower.completed()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DeviceLost);
    assert!(error.to_string().contains("row 7 is missing"), "{error}");
    assert!(stream.synchronize().is_err() && has_run.recv().is_err());
    Ok(())
}

#[test]
fn a_closure_that_waits_for_its_own_stream_gets_an_error() -> Result<()> {
    let stream = open()?.stream()?;
    let (own, (send, outcome)) = (stream.clone(), mpsc::channel());
    launch(&stream, (), move |()| _ = send.send(own.synchronize()))?;
    assert_eq!(outcome.recv().unwrap().unwrap_err().kind(), ErrorKind::InvalidInput);
    Ok(())
}
