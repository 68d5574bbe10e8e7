//! A job on one runner, driven by whoever asks for its results.

use std::borrow::BorrowMut;

use super::session::{Feed, Session, SinkResult, collect_into};
use super::turn::{Turn, Turned};
use crate::{JobError, Options, Report, Results, Runner, Sizer, Stop};

/// A job on one runner, as an iterator of its results with their items' indices.
///
/// It runs the step only when it is asked for a result that is not there yet. All that came before
/// an error is delivered before it.
#[must_use = "nothing happens until it is iterated"]
pub struct Drive<'a, I: Iterator, R, E, Run, S> {
    session: Session<'a, I, R, E>,
    runner: Run,
    sizer: S,
    turn: Turn<I::Item, R, E>,
    end: Option<Option<JobError<E>>>,
}

impl<I: Iterator, R, E, Run, S> Drive<'_, I, R, E, Run, S> {
    /// The progress so far.
    pub fn report(&self) -> &Report {
        self.session.job.report()
    }
}

impl<'a, T, I, R, E, Run, S> Drive<'a, I, R, E, Run, S>
where
    I: Iterator<Item = T>,
    Run: Runner<T, R, E>,
    S: BorrowMut<Sizer>,
{
    /// A job over the items of `feed`.
    pub fn new(
        feed: Feed<'a, I>,
        options: Options,
        mut sizer: S,
        runner: Run,
    ) -> Result<Self, JobError<E>> {
        let session = Session::new(feed, options, [sizer.borrow_mut()])?;
        Ok(Self { session, runner, sizer, turn: Turn::default(), end: None })
    }

    /// Hands each result to `sink`. An error of the sink ends the job, and is never retried.
    pub fn into_sink(
        mut self,
        mut sink: impl FnMut(usize, R) -> SinkResult,
    ) -> Result<Report, JobError<E>> {
        while let Some((index, result)) = self.next().transpose()? {
            sink(index, result).map_err(|error| self.session.fail(Stop::Sink, error))?;
        }
        Ok(self.session.job.report().clone())
    }

    /// All the results.
    pub fn into_results(self) -> Result<Results<R>, JobError<E>> {
        let mut values = Vec::new();
        let report = self.into_sink(collect_into(&mut values))?;
        Ok(Results::new(values, report))
    }
}

impl<T, I, R, E, Run, S> Iterator for Drive<'_, I, R, E, Run, S>
where
    I: Iterator<Item = T>,
    Run: Runner<T, R, E>,
    S: BorrowMut<Sizer>,
{
    type Item = Result<(usize, R), JobError<E>>;

    fn next(&mut self) -> Option<Self::Item> {
        let Self { session, runner, sizer, turn, end } = self;
        let sizer = sizer.borrow_mut();
        loop {
            if let Some(ready) = session.pop() {
                return Some(Ok(ready));
            }
            if let Some(error) = end {
                return error.take().map(Err);
            }
            // The source may block, so what has completed is delivered first.
            if !(turn.is_running() && runner.is_complete()) {
                session.fill(sizer);
            }
            let Session { job, feed, .. } = session;
            match turn.take(job, sizer, runner, &mut feed.progress) {
                Ok(Turned::Done) => *end = Some(None),
                Ok(_) => {}
                Err(error) => *end = Some(Some(error)),
            }
        }
    }
}
