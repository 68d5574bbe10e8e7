//! A handle that many tasks submit items to, and the thread that runs them in batches.

use std::borrow::BorrowMut;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::{fmt, thread};

use async_channel::{Receiver, Sender, TrySendError};

use super::turn::{Turn, Turned};
use super::{Batch, Lane, OnDevice};
use crate::job::Job;
use crate::{JobError, OnError, Options, Report, Runner, Sizer, Sort, StepError, Stop};

/// A job lists what it has skipped, so an endless one is renewed now and then.
const SKIPS_BEFORE_RENEWAL: usize = 1024;

/// Why a submitted item has no result.
pub enum SubmitError<E> {
    /// As many requests are waiting as may.
    Full,
    /// The item failed alone, or nothing could run, as when the device is lost.
    Failed(Arc<JobError<E>>),
    /// The step has panicked.
    Closed,
}

struct Request<T, R, E> {
    item: T,
    length: usize,
    reply: Reply<R, E>,
}

type Reply<R, E> = Sender<Result<R, SubmitError<E>>>;

/// Runs the items that tasks submit: a lone one at once, and those that wait together in batches as
/// large as fit. One that fails, fails alone. Clones share the queue, and the last one ends the thread.
pub struct Service<T, R, E> {
    requests: Sender<Request<T, R, E>>,
}

impl<T, R, E> Service<T, R, E>
where
    T: Send + 'static,
    R: Send + 'static,
    E: Send + Sync + 'static,
{
    /// Starts a thread that runs `step` on `lane`. At most `queue` requests wait beyond those that
    /// are about to run. The options for sorting and skipping do not apply.
    pub fn start<M: 'static>(
        lane: impl Into<Lane>,
        options: Options,
        queue: usize,
        step: impl FnMut(&Batch<T>) -> Result<Vec<R>, E> + Send + 'static,
    ) -> gpu_core::Result<Self>
    where
        E: StepError<M>,
    {
        let (sort, on_error, max_skipped) = (Sort::Never, OnError::Skip, usize::MAX);
        let options = Options { sort, on_error, max_skipped, min_size: 1, ..options.with_env()? };
        options.validate()?;
        let (device, mut sizer) = lane.into().open(None)?;
        let (requests, inbox) = async_channel::bounded(queue.max(1));
        let mut runner = OnDevice::new(device, step);
        let work = move || {
            while let Ok(first) = inbox.recv_blocking() {
                serve(first, &inbox, &options, sizer.borrow_mut(), &mut runner);
            }
        };
        let spawned = thread::Builder::new().name("headroom-service".into()).spawn(work);
        spawned.map_err(|error| {
            gpu_core::Error::new(gpu_core::ErrorKind::Other, "cannot start a thread")
                .with_source(error)
        })?;
        Ok(Self { requests })
    }

    /// The result for `item`, on any executor. Dropping the future withdraws the request.
    pub async fn submit(&self, item: T) -> Result<R, SubmitError<E>> {
        self.submit_with_length(item, 1).await
    }

    /// As [`submit`](Self::submit), for an item of so many tokens, atoms or points.
    pub async fn submit_with_length(&self, item: T, length: usize) -> Result<R, SubmitError<E>> {
        let (reply, answer) = async_channel::bounded(1);
        self.requests.try_send(Request { item, length, reply }).map_err(|error| match error {
            TrySendError::Full(_) => SubmitError::Full,
            TrySendError::Closed(_) => SubmitError::Closed,
        })?;
        answer.recv().await.unwrap_or(Err(SubmitError::Closed))
    }
}

/// Runs one job, until it stops, is due for renewal, or has no handle left.
fn serve<T, R, E>(
    first: Request<T, R, E>,
    inbox: &Receiver<Request<T, R, E>>,
    options: &Options,
    sizer: &mut Sizer,
    runner: &mut impl Runner<T, R, E>,
) {
    let Ok(mut job) = Job::new(options.clone(), [&mut *sizer]) else { return };
    let (mut replies, mut turn) = (BTreeMap::<usize, Reply<R, E>>::new(), Turn::default());
    let mut waited_for = Some(first);
    loop {
        let arrivals = std::iter::from_fn(|| inbox.try_recv().ok()).take(job.wants(sizer));
        for Request { item, length, reply } in waited_for.take().into_iter().chain(arrivals) {
            replies.insert(job.push(item, length), reply);
        }
        job.withdraw(|index| replies[&index].is_closed() && replies.remove(&index).is_some());
        let turned = turn.take(&mut job, sizer, runner, &mut |_| ());
        let mut answer = |index, answer| replies.remove(&index).map(|it| it.try_send(answer));
        while let Some((index, fate)) = job.pop() {
            let failed = |fault| {
                let stop = Stop::ItemFailed { index };
                SubmitError::Failed(JobError::new(stop, Some(fault), Report::default()).into())
            };
            answer(index, fate.map_err(failed));
        }
        match turned {
            Ok(Turned::Worked) => {}
            Ok(_) if job.report().skipped.len() >= SKIPS_BEFORE_RENEWAL => return,
            Ok(_) => {
                let Ok(request) = inbox.recv_blocking() else { return };
                waited_for = Some(request);
            }
            Err(error) => {
                job.into_finished().for_each(|(index, result)| _ = answer(index, Ok(result)));
                let error = Arc::new(error);
                let failed = || Err(SubmitError::Failed(Arc::clone(&error)));
                return replies.into_values().for_each(|reply| _ = reply.try_send(failed()));
            }
        }
    }
}

impl<T, R, E> Clone for Service<T, R, E> {
    fn clone(&self) -> Self {
        Self { requests: self.requests.clone() }
    }
}

impl<E> fmt::Display for SubmitError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Full => write!(f, "too many requests are waiting"),
            Self::Failed(error) => write!(f, "{error:?}"),
            Self::Closed => write!(f, "the service's step has panicked"),
        }
    }
}

impl<E> fmt::Debug for SubmitError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl<E> std::error::Error for SubmitError<E> {}
