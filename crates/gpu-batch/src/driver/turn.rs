//! The blocking loop, one turn at a time.

use std::time::Instant;

use crate::job::{Job, Next};
use crate::{Called, JobError, Report, Runner, Sizer};

/// What the loop keeps between turns: the call whose queued work is still running.
pub(crate) struct Turn<T, R, E> {
    running: Option<Called<T, R, E>>,
}

pub(crate) enum Turned {
    Worked,
    Idle,
    Done,
}

impl<T, R, E> Default for Turn<T, R, E> {
    fn default() -> Self {
        Self { running: None }
    }
}

impl<T, R, E> Turn<T, R, E> {
    pub(crate) fn is_running(&self) -> bool {
        self.running.is_some()
    }

    /// Does what the job says. A routine call's queued work runs on while the next call is made,
    /// so that the device does not idle while the step prepares.
    pub(crate) fn take(
        &mut self,
        job: &mut Job<T, R, E>,
        sizer: &mut Sizer,
        runner: &mut impl Runner<T, R, E>,
        progress: &mut dyn FnMut(&Report),
    ) -> Result<Turned, JobError<E>> {
        let mut finish = |job: &mut Job<T, R, E>, sizer: &mut Sizer, runner: &mut _, call| {
            let Called { attempt, mut settled, is_running } = call;
            if is_running {
                Runner::complete(runner, &mut settled);
            }
            if job.finish(attempt, sizer, settled) {
                Runner::release(runner);
            }
            progress(job.report());
        };
        if let Some(call) = self.running.take_if(|_| job.waiting() == 0 || runner.is_complete()) {
            finish(job, sizer, runner, call);
            return Ok(Turned::Worked);
        }
        let next = job.next(0, sizer, runner.room());
        let Ok(Next::Run(attempt)) = next else {
            let was_running = self.running.take().map(|call| finish(job, sizer, runner, call));
            return Ok(match next? {
                Next::Done => Turned::Done,
                Next::Idle if was_running.is_none() => Turned::Idle,
                Next::Wait(pause) => {
                    std::thread::sleep(pause);
                    Turned::Worked
                }
                _ => Turned::Worked,
            });
        };
        let mut call = runner.call(attempt);
        if let Some(mut earlier) = self.running.take() {
            let waiting = Instant::now();
            runner.complete(&mut earlier.settled);
            earlier.is_running = false;
            call.settled.outcome.elapsed += waiting.elapsed();
            // A driver reports queued work's failure to whoever calls next, so both are in doubt.
            let ran_out = |call: &Called<T, R, E>| {
                call.settled.results.as_ref().is_err_and(|it| it.class().smaller_batch_can_help())
            };
            if earlier.settled.results.is_err() {
                call.is_running.then(|| runner.complete(&mut call.settled));
                job.put_back(call.attempt);
                call = earlier;
            } else if ran_out(&call) {
                job.put_back(earlier.attempt);
            } else {
                finish(job, sizer, runner, earlier);
            }
        }
        if call.is_running {
            job.launched(&mut call.attempt, sizer, &call.settled.outcome);
            self.running = Some(call);
        } else {
            finish(job, sizer, runner, call);
        }
        Ok(Turned::Worked)
    }
}
