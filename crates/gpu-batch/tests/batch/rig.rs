//! Runs a job on one lane, with a closure for a device.

use std::io;
use std::time::Duration;

use gpu_batch::job::{Fault, Job, Next};
use gpu_batch::{Adaptive, JobError, Options, Report, Stop};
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

pub(crate) struct Rig {
    pub(crate) options: Options,
    policy: Box<dyn BatchPolicy>,
    lengths: Vec<usize>,
}

#[derive(Default)]
pub(crate) struct Run {
    pub(crate) calls: Vec<Call>,
    pub(crate) delivered: Vec<usize>,
    pub(crate) releases: usize,
    pub(crate) waited: Duration,
    pub(crate) report: Report,
    pub(crate) error: Option<JobError<io::Error>>,
}

impl Rig {
    pub(crate) fn items(count: usize) -> Self {
        Self::lengths(vec![1; count])
    }

    pub(crate) fn lengths(lengths: Vec<usize>) -> Self {
        Self { options: Options::default(), policy: Box::new(Adaptive::new()), lengths }
    }

    pub(crate) fn policy(self, policy: impl BatchPolicy + 'static) -> Self {
        Self { policy: Box::new(policy), ..self }
    }

    pub(crate) fn with(mut self, change: impl FnOnce(&mut Options)) -> Self {
        change(&mut self.options);
        self
    }

    pub(crate) fn run(self, mut device: impl FnMut(&Call) -> Reply) -> Run {
        let mut job = Job::new(self.options, vec![self.policy]).unwrap();
        let mut source = self.lengths.into_iter().enumerate();
        let (mut run, mut room) = (Run::default(), None);
        loop {
            assert!(run.calls.len() < 100_000, "the job does not end");
            match job.next(0, room, &mut source) {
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
                    match outcome.failure {
                        None => job.succeeded(attempt, call.indices.clone(), outcome),
                        Some(class) => {
                            let fault = fault(class, format!("call {}", call.number));
                            run.releases += usize::from(job.failed(attempt, fault, outcome));
                        }
                    }
                    run.calls.push(call);
                }
                Ok(Next::Wait(pause)) => run.waited += pause,
                Ok(Next::Idle) => panic!("the only lane is idle"),
                Ok(Next::Done) => break,
                Err(error) => {
                    run.error = Some(error);
                    break;
                }
            }
            run.delivered.extend(job.ready().map(|(_, result)| result));
        }
        Run { report: job.report().clone(), ..run }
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
