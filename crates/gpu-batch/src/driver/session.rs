//! Reading a caller's items into a job, and taking its results out.

use std::error::Error as StdError;

use crate::job::{Attempt, Job, Settled};
use crate::meter::Intake;
use crate::{JobError, Options, Report, Sizer, Stop};

/// What a sink returns. `?` turns any error into it.
pub type SinkResult = Result<(), Box<dyn StdError + Send + Sync>>;

/// A job, joined to the caller's items.
pub(crate) struct Session<'a, I: Iterator, R, E> {
    pub(crate) job: Job<I::Item, R, E>,
    pub(crate) feed: Feed<'a, I>,
    intake: Intake,
}

/// The caller's ends of a job.
pub struct Feed<'a, I: Iterator> {
    items: I,
    pub(crate) length: Box<Length<'a, I::Item>>,
    pub(crate) progress: Box<dyn FnMut(&Report) + Send + 'a>,
}

type Length<'a, T> = dyn FnMut(&T) -> usize + Send + 'a;

impl<'a, I: Iterator> Feed<'a, I> {
    /// The `items`, each with the length that `length` gives it.
    pub fn new(items: I, length: impl FnMut(&I::Item) -> usize + Send + 'a) -> Self {
        Self { items, length: Box::new(length), progress: Box::new(|_| ()) }
    }
}

impl<'a, T, I: Iterator<Item = T>, R, E> Session<'a, I, R, E> {
    /// A job over the items of `feed`, with one lane for each of the `sizers`.
    pub(crate) fn new<'s>(
        feed: Feed<'a, I>,
        options: Options,
        sizers: impl IntoIterator<Item = &'s mut Sizer>,
    ) -> Result<Self, JobError<E>> {
        let job = options.with_env().and_then(|options| Job::new(options, sizers));
        let mut job = job.map_err(JobError::setup)?;
        if let (least, Some(most)) = feed.items.size_hint()
            && least == most
        {
            job.expect(most);
        }
        Ok(Self { job, feed, intake: Intake::default() })
    }

    /// Reads as many items as `sizer` can use and memory allows.
    pub(crate) fn fill(&mut self, sizer: &Sizer) {
        let (job, mut read) = (&mut self.job, 0);
        while let count @ 1.. = self.intake.allowance(job, sizer, read) {
            for _ in 0..count {
                let Some(item) = self.feed.items.next() else { return job.close() };
                let length = (self.feed.length)(&item);
                job.push(item, length);
            }
            read += count;
        }
    }

    /// Returns whether cached memory should be released.
    pub(crate) fn finish(
        &mut self,
        attempt: Attempt<T>,
        sizer: &mut Sizer,
        call: Settled<R, E>,
    ) -> bool {
        let ran_out = self.job.finish(attempt, sizer, call);
        (self.feed.progress)(self.job.report());
        ran_out
    }

    /// The next result whose turn has come. Skipped items are in the report.
    pub(crate) fn pop(&mut self) -> Option<(usize, R)> {
        std::iter::from_fn(|| self.job.pop()).find_map(|(index, fate)| Some((index, fate.ok()?)))
    }

    pub(crate) fn fail(
        &self,
        stop: Stop,
        error: impl Into<Box<dyn StdError + Send + Sync>>,
    ) -> JobError<E> {
        JobError::outside(stop, error, self.job.report().clone())
    }
}

pub(crate) fn collect_into<R>(values: &mut Vec<R>) -> impl FnMut(usize, R) -> SinkResult {
    |_, result| {
        values.push(result);
        Ok(())
    }
}
