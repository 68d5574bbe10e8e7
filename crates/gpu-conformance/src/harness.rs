//! The suite as a test program.

use std::env;
use std::process::{Command, ExitCode};
use std::time::Duration;

use libtest_mimic::{Arguments, Completion, Conclusion, Trial};

use crate::child::{REPLY_VARIABLE, ask};
use crate::{Outcome, Subject, case, cases, stress};

const STRESS_OPS: u64 = 10_000;
/// The names of the stress tests. Each one's position is its seed.
const STRESS: [&str; 2] = ["stress::on_one_thread", "stress::on_several_threads"];
/// Tells a child which one test to run.
const TEST_VARIABLE: &str = "HEADROOM_CONFORMANCE_TEST";
const TIME_LIMIT: Duration = Duration::from_secs(120);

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
/// Either way each case runs in a process of its own, so a crash or a hang fails that case alone.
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
    run(subject, Arguments::from_args(), Vec::new()).exit_code()
}

/// What [`conformance!`] calls under the standard harness. Returns whether nothing failed.
pub fn run_as_one_test(subject: &Subject) -> bool {
    let this_test = std::thread::current().name().unwrap_or("conformance").to_owned();
    !run(subject, Arguments::default(), vec![this_test, "--exact".into()]).has_failed()
}

/// `way_back` are the arguments with which this program comes here again.
fn run(subject: &Subject, mut arguments: Arguments, way_back: Vec<String>) -> Conclusion {
    if let (Ok(name), Some(reply)) = (env::var(TEST_VARIABLE), env::var_os(REPLY_VARIABLE)) {
        let written = std::fs::write(reply, encode(run_here(&name, subject)));
        std::process::exit(written.is_err().into());
    }
    // The cases share a device, and some read its free memory.
    arguments.test_threads = Some(1);
    let trial = |name: &'static str| {
        let way_back = way_back.clone();
        Trial::ignorable_test(name, move || {
            let mut child = Command::new(env::current_exe()?);
            let reply = ask(child.args(way_back).env(TEST_VARIABLE, name), TIME_LIMIT)??;
            match reply.split_once(' ') {
                Some(("passed", _)) => Ok(Completion::Completed),
                Some(("skipped", why)) => Ok(Completion::ignored_with(why)),
                _ => Err(reply.into()),
            }
        })
    };
    let names = cases().map(|case| case.name()).chain(STRESS);
    libtest_mimic::run(&arguments, names.map(trial).collect())
}

fn run_here(name: &str, subject: &Subject) -> Outcome {
    match (case(name), STRESS.iter().position(|&known| known == name)) {
        (Some(case), _) => case.run(subject),
        (None, Some(seed)) => stress(subject, seed as u64, STRESS_OPS).outcome,
        (None, None) => Outcome::Failed(format!("there is no test called {name}")),
    }
}

fn encode(outcome: Outcome) -> String {
    match outcome {
        Outcome::Passed => "passed ".into(),
        Outcome::Skipped(why) => format!("skipped {why}"),
        Outcome::Failed(why) => format!("failed: {why}"),
    }
}
