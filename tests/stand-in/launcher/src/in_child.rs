//! Tests whose body runs in a child process, under a stand-in.

use std::path::Path;
use std::process::{Command, Output};
use std::{env, thread};

use crate::{Controls, StandIn};

const CHILD_VARIABLE: &str = "HEADROOM_STAND_IN_TEST";

/// Runs `body` in a child process that sees `backend`'s stand-in and `variables`. The calling
/// `#[test]` fails if `body` panics, breaks one of the driver's rules or leaks.
pub fn in_child(backend: &str, variables: &[(&str, &str)], body: impl FnOnce(&Controls)) {
    let prepare = |command: &mut Command, _: &Path| {
        let stand_in = StandIn::build(backend).unwrap_or_else(|error| panic!("{error}"));
        stand_in.apply(command).envs(variables.iter().copied());
    };
    in_child_with(prepare, || {
        let controls = Controls::attach().unwrap_or_else(|error| panic!("{error}"));
        body(&controls);
        assert_eq!(controls.take_violations(), [""; 0], "the driver's rules were broken");
        assert_eq!(controls.leaks(), [""; 0], "the test leaked");
    });
}

/// Runs `body` in a child process set up by `prepare`, which also gets a folder that lasts as long
/// as the child. The calling `#[test]` fails if `body` panics.
pub fn in_child_with(prepare: impl FnOnce(&mut Command, &Path), body: impl FnOnce()) {
    let folder = tempfile::tempdir().expect("there is room for a temporary folder");
    let Some(Output { status, stdout, stderr }) =
        rerun_current_test(|command| prepare(command, folder.path()))
    else {
        return body();
    };
    let (stdout, stderr) = (String::from_utf8_lossy(&stdout), String::from_utf8_lossy(&stderr));
    let passed = status.success() && stdout.contains("1 passed");
    assert!(passed, "the child ended with {status}\n{stdout}{stderr}");
}

/// Runs the calling `#[test]` again, alone, in a child process set up by `prepare`, and returns
/// how that went. In the child it returns `None`.
pub fn rerun_current_test(prepare: impl FnOnce(&mut Command)) -> Option<Output> {
    if env::var_os(CHILD_VARIABLE).is_some() {
        return None;
    }
    let thread = thread::current();
    let test = thread.name().expect("the test harness names each thread after its test");
    let mut command = Command::new(env::current_exe().expect("the test program has a path"));
    command.args([test, "--exact", "--include-ignored", "--nocapture"]).env(CHILD_VARIABLE, test);
    prepare(&mut command);
    Some(command.output().expect("the test program starts"))
}
