//! The suite as a test program.

use std::process::ExitCode;

use libtest_mimic::{Arguments, Completion, Conclusion, Trial};

use crate::{Outcome, Subject, cases, stress};

const STRESS_OPS: u64 = 10_000;

/// Makes a test file run every case, and a short stress test, on a backend.
///
/// ```no_run
/// use gpu_headroom_sim as _;
///
/// gpu_conformance::conformance!("sim");
/// ```
///
/// It takes the name of a registered backend, or a [`Subject`](crate::Subject).
///
/// Give the file `harness = false` in `Cargo.toml`. Each case is then a test of its own, and a
/// skipped one is reported as ignored, with its reason. Otherwise the suite is a single test.
#[macro_export]
macro_rules! conformance {
    ($name:literal $(,)?) => {
        $crate::conformance!($crate::Subject::named($name).unwrap_or_else(|why| panic!("{why}")));
    };
    ($subject:expr $(,)?) => {
        fn main() -> ::std::process::ExitCode {
            $crate::run_as_main(&$subject)
        }

        #[test]
        fn conformance() {
            assert!($crate::run_as_one_test(&$subject), "some cases failed");
        }
    };
}

/// What [`conformance!`] calls where it is the test harness.
pub fn run_as_main(subject: &Subject) -> ExitCode {
    run(subject, Arguments::from_args()).exit_code()
}

/// What [`conformance!`] calls under the standard harness. Returns whether nothing failed.
pub fn run_as_one_test(subject: &Subject) -> bool {
    !run(subject, Arguments::default()).has_failed()
}

fn run(subject: &Subject, mut arguments: Arguments) -> Conclusion {
    // The cases share a driver, and some read its free memory or lose its device.
    arguments.test_threads = Some(1);
    let stress = [("stress::on_one_thread", 0), ("stress::on_several_threads", 1)]
        .map(|(name, seed)| trial(name, subject, move |it| stress(it, seed, STRESS_OPS).outcome));
    let mut trials: Vec<_> = cases().map(|it| trial(it.name(), subject, |on| it.run(on))).collect();
    let before_the_loss = trials.len() - 1;
    trials.splice(before_the_loss..before_the_loss, stress);
    libtest_mimic::run(&arguments, trials)
}

fn trial(
    name: &str,
    subject: &Subject,
    run: impl FnOnce(&Subject) -> Outcome + Send + 'static,
) -> Trial {
    let subject = subject.clone();
    Trial::ignorable_test(name, move || match run(&subject) {
        Outcome::Passed => Ok(Completion::Completed),
        Outcome::Skipped(why) => Ok(Completion::ignored_with(why)),
        Outcome::Failed(why) => Err(why.into()),
    })
}
