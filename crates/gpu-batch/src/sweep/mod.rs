//! Running many test or benchmark cases, each in the memory that the last one gave back.
//!
//! A case is a plain description, such as a shape, so listing cases allocates nothing on the
//! device. Only the step allocates, and it must free all of it before the next case starts.
//!
//! ```
//! # use std::sync::Arc;
//! # use gpu_core::{Context, ErrorClassifier, Result};
//! use gpu_batch::sweep::Sweep;
//!
//! # fn test(device: &Context, classifier: Arc<dyn ErrorClassifier>) -> Result<()> {
//! let summary = Sweep::new(device, classifier).run([1 << 10, 1 << 20], |&len, trial| {
//!     let zeros = trial.stream().zeros::<u32>(len)?;
//!     trial.expect_equal("zeros", &trial.stream().read(&zeros)?, &vec![0; len]);
//!     Result::<()>::Ok(())
//! });
//! summary.write_to(std::io::stdout());
//! summary.into_result()
//! # }
//! ```

mod summary;
mod trial;

use std::any::Any;
use std::error::Error as StdError;
use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::Instant;

use gpu_core::classify::{Class, Failure};
use gpu_core::{Context, ErrorClassifier};

use crate::StepError;
pub use summary::{CaseReport, Status, Summary};
pub use trial::{Tolerance, Trial};

/// A sweep that is being set up.
///
/// It reads leaks and peaks from the device's pool, so nothing else should allocate there while it
/// runs.
#[must_use = "nothing happens until the sweep is run"]
pub struct Sweep<'a> {
    context: Context,
    classifier: Arc<dyn ErrorClassifier>,
    progress: Box<dyn FnMut(&CaseReport) + 'a>,
}

/// A status, and what explains it.
type Finding = (Status, String);

impl<'a> Sweep<'a> {
    /// A sweep on a device. The classifier tells "did not fit" from other errors.
    pub fn new(context: &Context, classifier: Arc<dyn ErrorClassifier>) -> Self {
        Self { context: context.clone(), classifier, progress: Box::new(|_| ()) }
    }

    /// Has `progress` called after every case. A panic in it is ignored.
    pub fn on_progress(self, progress: impl FnMut(&CaseReport) + 'a) -> Self {
        Self { progress: Box::new(progress), ..self }
    }

    /// Runs `step` once for each case, whatever became of the cases before it.
    pub fn run<C: Display, E: StepError<M>, M>(
        mut self,
        cases: impl IntoIterator<Item = C>,
        mut step: impl FnMut(&C, &mut Trial) -> Result<(), E>,
    ) -> Summary {
        let reports = cases.into_iter().map(|case| {
            let report = self.measure(case.to_string(), |trial| step(&case, trial));
            _ = panic::catch_unwind(AssertUnwindSafe(|| (self.progress)(&report)));
            report
        });
        Summary::new(reports.collect())
    }

    fn measure<E: StepError<M>, M>(
        &self,
        name: String,
        step: impl FnOnce(&mut Trial) -> Result<(), E>,
    ) -> CaseReport {
        let live_before = self.context.stats().live;
        let (scope, start) = (self.context.measure_peak(), Instant::now());
        let (mut status, mut detail) = self.attempt(step);
        let (elapsed, peak) = (start.elapsed(), scope.finish());

        let leaked = self.context.stats().live.saturating_sub(live_before);
        if leaked > 0 && matches!(status, Status::Passed | Status::DidNotFit) {
            (status, detail) = (Status::Leaked, String::new());
        }
        // Cached memory of one shape could crowd out the next, and a busy machine wants it back.
        if let Err(error) = self.context.trim(0) {
            tracing::debug!(%error, "could not release cached memory");
        }
        let peak = peak.map(|peak| peak.saturating_sub(live_before));
        CaseReport { name, status, detail, peak, leaked, elapsed }
    }

    fn attempt<E: StepError<M>, M>(
        &self,
        step: impl FnOnce(&mut Trial) -> Result<(), E>,
    ) -> Finding {
        let mut trial = match self.context.stream() {
            Ok(stream) => Trial::new(stream),
            Err(error) => return self.judge(&error),
        };
        let returned = match panic::catch_unwind(AssertUnwindSafe(|| step(&mut trial))) {
            Ok(returned) => returned.err().map(|error| self.judge(error.as_error())),
            Err(payload) => Some((Status::Failed, format!("panicked: {}", message(&*payload)))),
        };
        let queued = trial.stream().synchronize().err().map(|error| self.judge(&error));
        // Running out of memory must not hide anything worse.
        let errors = returned.into_iter().chain(queued);
        let error = errors.min_by_key(|(status, _)| *status == Status::DidNotFit);
        match (trial.finding(), error) {
            (wrong @ (Status::Wrong, _), _) => wrong,
            (finding, error) => error.unwrap_or(finding),
        }
    }

    fn judge(&self, error: &(dyn StdError + 'static)) -> Finding {
        let failure = Failure::default().with_error(error);
        let status = match self.classifier.classify(&failure).map(|verdict| verdict.class) {
            // A suspicion is not enough: the failure may as well be a bug.
            Some(Class::DeviceOom | Class::HostOom) => Status::DidNotFit,
            _ => Status::Failed,
        };
        let mut causes: Vec<_> = failure.causes().map(ToString::to_string).collect();
        causes.dedup();
        (status, causes.join(": "))
    }
}

fn message(panic: &dyn Any) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
