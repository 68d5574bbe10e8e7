//! A batch job whose step is Rust code in a worker process.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::env;
use std::error::Error as StdError;
use std::io::{self, Write};
use std::marker::PhantomData;
use std::ops::Deref;
use std::os::unix::process::{CommandExt, parent_id};
use std::process::{self, Command};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use gpu_batch::job::{Fault, Job, Next};
use gpu_batch::{Adaptive, JobError, Options, Report, Results, SinkResult, Stop};
use gpu_classify::Classifier;
use gpu_core::classify::Failure;
use gpu_core::policy::Outcome;
use gpu_core::{Context, ErrorClassifier, Stream};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::worker::{Parent, Worker, WorkerError};

/// Tells a worker its parent's id and the step to serve.
const ROLE_VARIABLE: &str = "HEADROOM_WORKER";

/// What a step or its setup fails with. `?` turns any error into it.
pub type BoxError = Box<dyn StdError + Send + Sync>;

/// A step from items `T` to results `R` that runs in a child process, where an abort, a kill, a
/// hang or a lost device costs one batch and not the job.
///
/// The child is this same program with the same arguments. In it, the constructor runs the step
/// and never returns, so **make every `Isolated` at the top of `main`**: what comes before it
/// runs again in each child.
///
/// ```no_run
/// # use gpu_guard::{BoxError, Isolated};
/// # struct Model;
/// # impl Model {
/// #     fn load() -> std::io::Result<Self> { Ok(Self) }
/// #     fn score(&self, texts: &[String]) -> std::io::Result<Vec<f32>> { Ok(vec![0.0; texts.len()]) }
/// # }
/// fn main() -> Result<(), BoxError> {
///     let mut score = Isolated::new("score", || {
///         let model = Model::load()?; // once in each child
///         Ok(move |texts: Vec<String>| Ok(model.score(&texts)?))
///     });
///     let scores = score.run(std::io::stdin().lines().map_while(Result::ok))?;
///     println!("{:?}", &scores[..]);
///     Ok(())
/// }
/// ```
///
/// A step may run more than once for an item, but each result is delivered once, in order. The
/// child stays for the next job, until this is dropped.
#[must_use = "nothing happens until a job is run"]
pub struct Isolated<T, R> {
    worker: Worker,
    options: Options,
    length: Box<dyn FnMut(&T) -> usize + Send>,
    results: PhantomData<fn() -> R>,
}

impl<T, R> Isolated<T, R>
where
    T: Serialize + DeserializeOwned,
    R: Serialize + DeserializeOwned,
{
    /// A step that `setup` makes, once in each child. `name` tells a program's steps apart.
    pub fn new<Step>(name: &str, setup: impl FnOnce() -> Result<Step, BoxError>) -> Self
    where
        Step: FnMut(Vec<T>) -> Result<Vec<R>, BoxError>,
    {
        let name = unique(name);
        if step_to_serve().as_ref() == Some(&name) {
            let served = Parent::connect().and_then(|parent| serve(parent, setup));
            if let Err(error) = &served {
                // The parent reads this, and the line to it is what has failed.
                let _ = writeln!(io::stderr(), "the worker for {name:?} stopped: {error}");
            }
            process::exit(served.is_err().into());
        }
        Self {
            worker: Worker::new(move || this_program(&name)),
            options: Options::default(),
            length: Box::new(|_| 1),
            results: PhantomData,
        }
    }

    /// As [`new`](Self::new), for a step on the device that `open` opens in each child.
    ///
    /// Results are delivered only once the work on the stream has completed, and the pool's cache
    /// is released before a smaller batch is tried.
    pub fn on_device<Device: Deref<Target = Context>, Step>(
        name: &str,
        open: impl FnOnce() -> gpu_core::Result<Device>,
        setup: impl FnOnce(Stream) -> Result<Step, BoxError>,
    ) -> Self
    where
        Step: FnMut(Vec<T>) -> Result<Vec<R>, BoxError>,
    {
        Self::new(name, || {
            let device = open()?;
            let stream = device.stream()?;
            let mut step = setup(stream.clone())?;
            Ok(move |items| {
                let returned = step(items);
                // A fault in the queued work is the cause of whatever the step saw.
                stream.synchronize().map_err(BoxError::from).and(returned).inspect_err(|error| {
                    let verdict = Classifier::for_program().verdict(&failure(error));
                    if verdict.class.smaller_batch_can_help() {
                        let _ = device.trim(0);
                    }
                })
            })
        })
    }

    /// Sets [`Worker::time_limit`], for one batch.
    pub fn time_limit(self, limit: Duration) -> Self {
        self.worker(|worker| worker.time_limit(limit))
    }

    /// Changes the worker's other settings.
    pub fn worker(self, change: impl FnOnce(Worker) -> Worker) -> Self {
        Self { worker: change(self.worker), ..self }
    }

    /// Changes the options of every job, such as the bounds on a batch.
    pub fn options(mut self, change: impl FnOnce(&mut Options)) -> Self {
        change(&mut self.options);
        self
    }

    /// Gives items a length (tokens, atoms, points), so that batches are sized by padded size.
    pub fn lengths(self, length: impl FnMut(&T) -> usize + Send + 'static) -> Self {
        Self { length: Box::new(length), ..self }
    }

    /// Runs the step over all the `items`, and returns its results in their order.
    ///
    /// If a call ended the job, [`JobError::step_error`] tells what became of the worker.
    pub fn run(
        &mut self,
        items: impl IntoIterator<Item: Borrow<T>>,
    ) -> Result<Results<R>, JobError<WorkerError>> {
        let mut values = Vec::new();
        let report = self.run_into(items, |_, result| {
            values.push(result);
            Ok(())
        })?;
        Ok(Results::new(values, report))
    }

    /// As [`run`](Self::run), but hands each result to `sink`, with its item's index, as soon as
    /// its turn comes. An error of the sink ends the job.
    pub fn run_into(
        &mut self,
        items: impl IntoIterator<Item: Borrow<T>>,
        mut sink: impl FnMut(usize, R) -> SinkResult,
    ) -> Result<Report, JobError<WorkerError>> {
        let mut job =
            self.job().map_err(|error| JobError::outside(Stop::Setup, error, Report::default()))?;
        let Self { worker, length, .. } = self;
        let mut source = items.into_iter().map(|item| {
            let length = length(item.borrow());
            (item, length)
        });
        loop {
            let next = job.next(0, None, &mut source);
            let delivered = job.ready().try_for_each(|(index, result)| sink(index, result));
            let end = |stop, error: BoxError| JobError::outside(stop, error, job.report().clone());
            delivered.map_err(|error| end(Stop::Sink, error))?;
            match next? {
                Next::Run(attempt) => match call(worker, attempt.items()) {
                    Ok(Ok(results)) => {
                        job.succeeded(attempt, results, Outcome::new(worker.last_call()));
                    }
                    Ok(Err(error)) => worker.recover_as(&mut job, attempt, error, Fault::step)?,
                    Err(error) => return Err(end(Stop::Failed, error)),
                },
                Next::Wait(pause) => std::thread::sleep(pause),
                Next::Idle | Next::Done => return Ok(job.report().clone()),
            }
            // Before `next`, which may block on the source.
            let delivered = job.ready().try_for_each(|(index, result)| sink(index, result));
            delivered
                .map_err(|error| JobError::outside(Stop::Sink, error, job.report().clone()))?;
        }
    }

    fn job<Item>(&self) -> gpu_core::Result<Job<Item, R, WorkerError>> {
        if let Some(name) = step_to_serve() {
            return Err(gpu_core::Error::invalid_input(format!(
                "the worker for {name:?} tried to run a job itself; make every `Isolated` before \
                 running any"
            )));
        }
        Job::new(self.options.clone().with_env()?, vec![Box::new(Adaptive::new())])
    }
}

/// The outer error is one of encoding or decoding.
fn call<T: Serialize, R: DeserializeOwned>(
    worker: &mut Worker,
    items: &[impl Borrow<T>],
) -> Result<Result<Vec<R>, WorkerError>, BoxError> {
    let items: Vec<&T> = items.iter().map(Borrow::borrow).collect();
    Ok(match worker.call(&rmp_serde::to_vec_named(&items)?, || true) {
        Ok(reply) => Ok(rmp_serde::from_slice(&reply)?),
        Err(error) => Err(error),
    })
}

fn this_program(name: &str) -> Command {
    // Unlike the program's path, this still names the running build after a rebuild.
    let mut command = Command::new("/proc/self/exe");
    let mut arguments = env::args_os();
    command.arg0(arguments.next().unwrap_or_default()).args(arguments);
    command.env(ROLE_VARIABLE, format!("{}:{name}", process::id()));
    command
}

/// Numbers the steps that share a name, as those made in a loop do. Otherwise the worker for each
/// would serve the first.
fn unique(name: &str) -> String {
    static MADE: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());
    let mut made = MADE.lock().unwrap_or_else(PoisonError::into_inner);
    let count = made.entry(name.into()).or_default();
    *count += 1;
    format!("{name} #{count}")
}

/// `None` unless this process is a worker. A program that a worker starts inherits the variable,
/// but has another parent.
fn step_to_serve() -> Option<String> {
    let role = env::var(ROLE_VARIABLE).ok()?;
    role.strip_prefix(&format!("{}:", parent_id())).map(Into::into)
}

/// The child's whole life.
fn serve<T: DeserializeOwned, R: Serialize, Step: FnMut(Vec<T>) -> Result<Vec<R>, BoxError>>(
    mut parent: Parent,
    setup: impl FnOnce() -> Result<Step, BoxError>,
) -> io::Result<()> {
    let mut step = match setup() {
        Ok(step) => step,
        Err(error) => return complain(&mut parent, &error),
    };
    let mut answer = |request: Vec<u8>| -> Result<_, BoxError> {
        let items = rmp_serde::from_slice(&request)?;
        drop(request);
        Ok(rmp_serde::to_vec_named(&step(items)?)?)
    };
    while let Some(request) = parent.receive()? {
        match answer(request) {
            Ok(reply) => parent.reply(&reply)?,
            Err(error) => complain(&mut parent, &error)?,
        }
    }
    Ok(())
}

/// Classifies the error here, where its types and codes are still at hand.
fn complain(parent: &mut Parent, error: &BoxError) -> io::Result<()> {
    let failure = failure(error);
    let causes: Vec<_> = failure.causes().map(ToString::to_string).collect();
    parent.fail(&causes.join(": "), Classifier::for_program().classify(&failure), &[])
}

fn failure(error: &BoxError) -> Failure<'_> {
    Failure::default().with_error(&**error)
}
