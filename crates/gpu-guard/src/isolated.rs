//! A batch job whose step is Rust code in a worker process.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::error::Error as StdError;
use std::io::{self, Write};
use std::marker::PhantomData;
use std::ops::Deref;
use std::os::unix::process::{CommandExt, parent_id};
use std::path::PathBuf;
use std::process::{self, Command};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{env, fs};

use gpu_batch::job::{Attempt, Fault, Settled};
use gpu_batch::meter::{DeviceMeter, HostMeter, Meter, Refusal};
use gpu_batch::{
    Called, Drive, Feed, JobError, Options, Report, Results, Runner, SinkResult, Sizer,
    catch_out_of_memory,
};
use gpu_classify::Classifier;
use gpu_core::classify::{Class, Failure};
use gpu_core::policy::{BatchShape, Headroom, Outcome};
use gpu_core::{Context, ErrorClassifier, Stream};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::worker::{Parent, Readings, Worker, WorkerError};

/// Tells a worker its parent's id and the step to serve.
const ROLE_VARIABLE: &str = "HEADROOM_WORKER";

/// What a step or its setup fails with. `?` turns any error into it.
pub type BoxError = Box<dyn StdError + Send + Sync>;

/// A step from items `T` to results `R` that runs in a child process, where an abort, a kill, a
/// hang or a lost device costs one batch and not the job.
///
/// The child is this same program with the same arguments. In it, the constructor runs the step
/// and never returns, so **make every `Isolated` at the top of `main`**: what comes before it
/// runs again in each child. If that has created a file, which each child would empty again, jobs
/// are refused.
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
/// child, and what was learned of sizes, stay for the next job.
#[must_use = "nothing happens until a job is run"]
pub struct Isolated<T, R> {
    worker: Worker,
    /// A file that the program had created before it made this.
    created_earlier: Option<PathBuf>,
    sizer: Sizer,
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
        Self::serving(name, || Ok((setup()?, HostMeter::new(Refusal::Aborts))))
    }

    fn serving<Step, M: Meter>(
        name: &str,
        setup: impl FnOnce() -> Result<(Step, M), BoxError>,
    ) -> Self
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
            created_earlier: file_being_written(),
            sizer: Sizer::default(),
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
        Self::serving(name, || {
            let device = open()?;
            let (stream, meter) = (device.stream()?, DeviceMeter::new((*device).clone()));
            let mut step = setup(stream.clone())?;
            let settled_step = move |items| {
                let _stays_open = &device;
                match (step(items), stream.synchronize()) {
                    (Ok(_), Err(error)) => Err(error.into()),
                    // Whatever the step made of a lost device, the loss is the cause.
                    (_, Err(lost)) if Class::from(lost.kind()) == Class::DeviceLost => {
                        Err(lost.into())
                    }
                    (returned, _) => returned,
                }
            };
            Ok((settled_step, meter))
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
        self.drive(items.into_iter())?.into_results()
    }

    /// As [`run`](Self::run), but hands each result to `sink`, with its item's index, as soon as
    /// its turn comes. An error of the sink ends the job.
    pub fn run_into(
        &mut self,
        items: impl IntoIterator<Item: Borrow<T>>,
        sink: impl FnMut(usize, R) -> SinkResult,
    ) -> Result<Report, JobError<WorkerError>> {
        self.drive(items.into_iter())?.into_sink(sink)
    }

    #[expect(clippy::type_complexity, reason = "it is only ever run")]
    fn drive<I: Iterator<Item: Borrow<T>>>(
        &mut self,
        items: I,
    ) -> Result<Drive<'_, I, R, WorkerError, InWorker<'_, T>, &mut Sizer>, JobError<WorkerError>>
    {
        if let Some(name) = step_to_serve() {
            return Err(JobError::setup(gpu_core::Error::invalid_input(format!(
                "the worker for {name:?} tried to run a job itself; make every `Isolated` before \
                 running any"
            ))));
        }
        if let Some(file) = &self.created_earlier {
            return Err(JobError::setup(gpu_core::Error::invalid_input(format!(
                "{} was opened for writing before this `Isolated` was made, so each worker would \
                 open it again and could empty it; make every `Isolated` at the top of `main`",
                file.display()
            ))));
        }
        let Self { worker, sizer, options, length, .. } = self;
        sizer.set_max_restarts(worker.max_restarts);
        let feed = Feed::new(items, |item| length(item.borrow()));
        Drive::new(feed, options.clone(), sizer, InWorker(worker, PhantomData))
    }
}

struct InWorker<'a, T>(&'a mut Worker, PhantomData<T>);

impl<T: Serialize, Item: Borrow<T>, R: DeserializeOwned> Runner<Item, R, WorkerError>
    for InWorker<'_, T>
{
    fn room(&mut self) -> Option<Headroom> {
        self.0.room()
    }

    fn call(&mut self, attempt: Attempt<Item>) -> Called<Item, R, WorkerError> {
        let items: Vec<&T> = attempt.items().iter().map(Borrow::borrow).collect();
        let shape =
            BatchShape::new(items.len(), attempt.lengths().iter().copied().fold(1, usize::max));
        let results = rmp_serde::to_vec_named(&items)
            .map_err(|error| Fault::outside(error, None))
            .and_then(|request| {
                self.0.call(&request, shape, || true).map_err(|error| {
                    let verdict = error.verdict().clone();
                    Fault::step(error, Some(verdict))
                })
            })
            .and_then(|reply| rmp_serde::from_slice(&reply).map_err(|it| Fault::outside(it, None)));
        let settled = Settled { results, outcome: self.0.outcome() };
        Called { attempt, settled, is_running: false }
    }
}

fn this_program(name: &str) -> Command {
    // Unlike the program's path, this still names the running build after a rebuild.
    let mut command = Command::new("/proc/self/exe");
    let mut arguments = env::args_os();
    command.arg0(arguments.next().unwrap_or_default()).args(arguments);
    command.env(ROLE_VARIABLE, format!("{}:{name}", process::id()));
    command
}

/// A file that this process has opened as `File::create` does. Inherited ones lack `O_CLOEXEC`.
fn file_being_written() -> Option<PathBuf> {
    fs::read_dir("/proc/self/fdinfo").ok()?.flatten().find_map(|entry| {
        let info = fs::read_to_string(entry.path()).ok()?;
        let flags = info.lines().find_map(|line| line.strip_prefix("flags:"))?;
        let flags = i32::from_str_radix(flags.trim(), 8).ok()?;
        let manner = flags & (libc::O_ACCMODE | libc::O_APPEND | libc::O_CLOEXEC);
        let path = fs::read_link(PathBuf::from("/proc/self/fd").join(entry.file_name())).ok()?;
        (manner == libc::O_WRONLY | libc::O_CLOEXEC && path.is_file()).then_some(path)
    })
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
fn serve<T: DeserializeOwned, R: Serialize, Step, M: Meter>(
    mut parent: Parent,
    setup: impl FnOnce() -> Result<(Step, M), BoxError>,
) -> io::Result<()>
where
    Step: FnMut(Vec<T>) -> Result<Vec<R>, BoxError>,
{
    let classifier = Classifier::for_program();
    classifier.compile();
    let (mut step, mut meter) = match setup() {
        Ok(made) => made,
        Err(error) => return complain(&mut parent, &error, |_| Readings::default()),
    };
    let mut answer = |request: Vec<u8>| -> Result<_, BoxError> {
        let items = rmp_serde::from_slice(&request)?;
        drop(request);
        Ok(rmp_serde::to_vec_named(&catch_out_of_memory(&classifier, || step(items))??)?)
    };
    while let Some(request) = parent.receive()? {
        meter.begin();
        let answered = answer(request);
        let outcome = meter.end(Outcome::default());
        match answered {
            Ok(reply) => parent.reply(&reply, Readings::new(&outcome, meter.room()))?,
            Err(error) => complain(&mut parent, &error, |may_be_memory| {
                may_be_memory.then(|| meter.release());
                Readings::new(&outcome, meter.room())
            })?,
        }
    }
    Ok(())
}

/// Classifies the error here, where its types and codes are still at hand. If that shows no
/// definite cause, the parent reads stderr too.
fn complain(
    parent: &mut Parent,
    error: &BoxError,
    read: impl FnOnce(bool) -> Readings,
) -> io::Result<()> {
    let failure = Failure::default().with_error(&**error);
    let causes: Vec<_> = failure.causes().map(ToString::to_string).collect();
    let verdict = Classifier::for_program().classify(&failure);
    let readings = read(verdict.as_ref().is_some_and(|it| it.class.smaller_batch_can_help()));
    let verdict = verdict.filter(|it| !matches!(it.class, Class::SuspectedOom | Class::Other));
    parent.fail(&causes.join(": "), verdict, &[], readings)
}
