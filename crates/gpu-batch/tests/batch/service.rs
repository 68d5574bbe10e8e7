use std::pin::pin;
use std::sync::mpsc;

use futures_lite::future::{block_on, poll_once};
use gpu_batch::{Options, Service, SubmitError};
use gpu_core::Error;

use crate::drivers::{device, lane, step};

const OVERSIZED: usize = 500;
const BAD: usize = 77;

type Echo = Service<usize, usize, Error>;

/// A service whose first call lasts until something is sent, and what tells of each call's items.
fn gated(queue: usize) -> (Echo, mpsc::Sender<()>, mpsc::Receiver<Vec<usize>>) {
    let ((open, gate), (tell, calls)) = (mpsc::channel(), mpsc::channel());
    let mut gate = Some(gate);
    let service = Service::start(lane(&device(256).1), Options::default(), queue, move |batch| {
        tell.send(batch.items().to_vec()).unwrap();
        gate.take().map(|gate| gate.recv());
        if batch.items().contains(&OVERSIZED) {
            batch.stream().alloc::<u8>(1 << 30)?;
        }
        if batch.items().contains(&BAD) {
            Err(Error::invalid_input("a bad item"))
        } else {
            step(batch)
        }
    });
    (service.unwrap(), open, calls)
}

#[test]
fn requests_that_wait_run_together_and_a_bad_one_fails_alone() {
    let (service, open, calls) = gated(1000);
    let mut requests = Vec::from_iter((0..1000).map(|item| Box::pin(service.submit(item))));
    requests.iter_mut().for_each(|request| assert!(block_on(poll_once(request)).is_none()));
    open.send(()).unwrap();
    for (item, request) in requests.into_iter().enumerate() {
        assert_eq!(block_on(request).ok(), Some(item).filter(|it| ![OVERSIZED, BAD].contains(it)));
    }
    assert!(calls.try_iter().count() < 60);
}

#[test]
fn a_dropped_request_does_not_run_and_the_queue_is_bounded() {
    let (service, open, calls) = gated(2);
    let (mut first, mut kept) = (pin!(service.submit(0)), pin!(service.submit(1)));
    assert!(block_on(poll_once(&mut first)).is_none());
    assert_eq!(calls.recv().unwrap(), [0]);
    assert!(block_on(poll_once(service.submit(2))).is_none());
    assert!(block_on(poll_once(&mut kept)).is_none());
    assert!(matches!(block_on(service.submit(3)), Err(SubmitError::Full)));
    open.send(()).unwrap();
    assert_eq!((block_on(first).unwrap(), block_on(kept).unwrap()), (0, 1));
    assert_eq!(Vec::from_iter(calls.try_iter()), [[1]]);
}
