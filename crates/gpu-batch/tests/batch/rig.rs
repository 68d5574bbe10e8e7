//! Runs a job on one lane, with a closure for a device.

use std::io;
use std::time::Duration;

use gpu_batch::job::{Fault, Job, Next, Settled};
use gpu_batch::{JobError, Options, Report, Sizer, Stop};
use gpu_core::BatchPolicy;
use gpu_core::classify::{Class, Verdict};
use gpu_core::policy::{Headroom, Outcome};

#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub(crate) number: usize,
    pub(crate) indices: Vec<usize>,
    pub(crate) size: usize,
    pub(crate) longest: usize,
    /// How long the job had waited before it.
    pub(crate) waited: Duration,
    pub(crate) failed: bool,
}

impl Call {
    /// A success, in which the call itself costs as much as 1,000 tokens.
    pub(crate) fn ok(&self) -> Reply {
        let micros = 1000 + self.size * self.longest;
        Reply { outcome: Outcome::new(Duration::from_micros(micros as u64)), room: None }
    }

    pub(crate) fn fail_if(&self, fails: bool, class: Class) -> Reply {
        Reply { outcome: self.ok().outcome.with_failure(fails.then_some(class)), room: None }
    }

    pub(crate) fn oom_if(&self, fails: bool) -> Reply {
        self.fail_if(fails, Class::DeviceOom)
    }

    /// A call that needs `bytes` of a `limit` that would kill it.
    pub(crate) fn at_risk(&self, bytes: usize, limit: usize) -> Reply {
        assert!(bytes <= limit, "call {} of {} items was killed", self.number, self.size);
        let room = Headroom::new(u64::MAX).with_fatal(Some(limit as u64));
        Reply { outcome: self.ok().outcome.with_host_peak(Some(bytes as u64)), room: Some(room) }
    }

    /// A call that needs `bytes` of `limit`, with readings of both.
    pub(crate) fn measured(&self, bytes: usize, limit: usize) -> Reply {
        let peak = (bytes <= limit).then_some(bytes as u64);
        let outcome = self.oom_if(bytes > limit).outcome.with_peak(peak);
        Reply { outcome, room: Some(Headroom::new(limit as u64)) }
    }
}

pub(crate) struct Reply {
    pub(crate) outcome: Outcome,
    pub(crate) room: Option<Headroom>,
}

pub(crate) fn fault(class: Class, message: String) -> Fault<io::Error> {
    Fault::step(io::Error::other(message), Some(Verdict::new(class, "test", "")))
}

/// Pushes the items that the job wants, each with its length.
pub(crate) fn fill<T, R, E>(
    job: &mut Job<T, R, E>,
    sizer: &Sizer,
    source: &mut impl Iterator<Item = (T, usize)>,
) {
    while job.wants(sizer) > 0 {
        match source.next() {
            Some((item, length)) => _ = job.push(item, length),
            None => job.close(),
        }
    }
}

pub(crate) struct Rig {
    pub(crate) options: Options,
    sizer: Sizer,
    lengths: Vec<usize>,
}

#[derive(Default)]
pub(crate) struct Run {
    pub(crate) calls: Vec<Call>,
    pub(crate) delivered: Vec<usize>,
    pub(crate) releases: usize,
    pub(crate) waited: Duration,
    pub(crate) report: Report,
    sizer: Sizer,
    pub(crate) error: Option<JobError<io::Error>>,
}

impl Rig {
    pub(crate) fn items(count: usize) -> Self {
        Self::lengths(vec![1; count])
    }

    pub(crate) fn lengths(lengths: Vec<usize>) -> Self {
        Self { options: Options::default(), sizer: Sizer::default(), lengths }
    }

    pub(crate) fn policy(self, policy: impl BatchPolicy + 'static) -> Self {
        Self { sizer: Sizer::new(Box::new(policy)), ..self }
    }

    /// Goes on with what an earlier run has learned.
    pub(crate) fn after(self, run: Run) -> Self {
        Self { sizer: run.sizer, ..self }
    }

    pub(crate) fn with(mut self, change: impl FnOnce(&mut Options)) -> Self {
        change(&mut self.options);
        self
    }

    pub(crate) fn run(self, mut device: impl FnMut(&Call) -> Reply) -> Run {
        let mut sizer = self.sizer;
        let mut job = Job::new(self.options, [&mut sizer]).unwrap();
        job.expect(self.lengths.len());
        let mut source = self.lengths.into_iter().enumerate();
        let (mut run, mut room) = (Run::default(), None);
        loop {
            assert!(run.calls.len() < 100_000, "the job does not end");
            fill(&mut job, &sizer, &mut source);
            match job.next(0, &mut sizer, room) {
                Ok(Next::Run(attempt)) => {
                    let mut call = Call {
                        number: run.calls.len(),
                        indices: attempt.items().to_vec(),
                        size: attempt.items().len(),
                        longest: *attempt.lengths().iter().max().unwrap(),
                        waited: run.waited,
                        failed: false,
                    };
                    let Reply { outcome, room: reading } = device(&call);
                    (room, call.failed) = (reading, outcome.failure.is_some());
                    let results = match outcome.failure {
                        None => Ok(call.indices.clone()),
                        Some(class) => {
                            let mut verdict = Verdict::new(class, "test", "");
                            verdict.requested_bytes = outcome.refused;
                            let error = io::Error::other(format!("call {}", call.number));
                            Err(Fault::step(error, Some(verdict)))
                        }
                    };
                    let ran_out = job.finish(attempt, &mut sizer, Settled { results, outcome });
                    run.releases += usize::from(ran_out);
                    run.calls.push(call);
                }
                Ok(Next::Wait(pause)) => run.waited += pause,
                Ok(Next::Idle) => assert!(job.wants(&sizer) > 0, "the only lane is idle"),
                Ok(Next::Done) => break,
                Err(error) => {
                    run.error = Some(error);
                    break;
                }
            }
            run.delivered.extend(std::iter::from_fn(|| job.pop()).filter_map(|(_, it)| it.ok()));
        }
        Run { report: job.report().clone(), sizer, ..run }
    }
}

impl Run {
    pub(crate) fn sizes(&self) -> Vec<usize> {
        self.calls.iter().map(|call| call.size).collect()
    }

    pub(crate) fn stop(&self) -> Option<Stop> {
        self.error.as_ref().map(JobError::stop)
    }

    pub(crate) fn skipped(&self) -> Vec<usize> {
        self.report.skipped.iter().map(|item| item.index).collect()
    }

    /// The size of the batch in which the median item of `items` succeeded.
    pub(crate) fn usual_size(&self, items: std::ops::Range<usize>) -> usize {
        let calls = self.calls.iter().filter(|c| !c.failed && items.contains(&c.indices[0]));
        let mut sizes: Vec<_> = calls.flat_map(|call| vec![call.size; call.size]).collect();
        sizes.sort_unstable();
        sizes[sizes.len() / 2]
    }

    #[track_caller]
    pub(crate) fn assert_delivered(&self, items: usize) {
        assert_eq!(self.stop(), None);
        assert!(self.delivered.iter().copied().eq(0..items));
    }
}

#[track_caller]
pub(crate) fn assert_within(size: usize, range: std::ops::RangeInclusive<usize>) {
    assert!(range.contains(&size), "{size} is not in {range:?}");
}
