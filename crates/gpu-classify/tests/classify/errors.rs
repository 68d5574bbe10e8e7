//! Driver codes, chains of causes and exit statuses.

use std::error::Error as StdError;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::{fmt, io};

use gpu_classify::Classifier;
use gpu_core::classify::{Class, Failure};
use gpu_core::{DriverCode, Error, ErrorClassifier, ErrorKind};

use crate::{BUG, NEUTRAL, OOM};

#[derive(Debug)]
struct Link(&'static str, Option<&'static Link>);

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl StdError for Link {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.1.map(|cause| cause as _)
    }
}

fn class(error: &(dyn StdError + 'static), stderr: &str) -> Class {
    NEUTRAL.verdict(&Failure::default().with_error(error).with_stderr(stderr.as_bytes())).class
}

#[test]
fn a_chain_is_searched_to_its_end_even_if_it_loops() {
    static OUTER: Link = Link("the step failed", Some(&INNER));
    static INNER: Link = Link(OOM, Some(&OUTER));
    assert_eq!(class(&OUTER, ""), Class::DeviceOom);
    assert_eq!(class(&io::Error::other(Link("in layer 3", Some(&INNER))), ""), Class::DeviceOom);
}

#[test]
fn stderr_explains_a_wrapper_but_does_not_overrule_a_cause() {
    let wrapper = Link("run_func_(...) API call failed at runner.cpp, line 7", None);
    assert_eq!(class(&wrapper, ""), Class::SuspectedOom);
    assert_eq!(class(&wrapper, OOM), Class::DeviceOom);
    assert_eq!(class(&wrapper, BUG), Class::Other);
    assert_eq!(class(&Link("no kernel image is available", None), OOM), Class::Unsupported);
}

#[test]
fn a_type_is_believed_over_any_text() {
    assert_eq!(class(&Error::invalid_input(OOM), ""), Class::Other);
    assert_eq!(class(&io::Error::from(io::ErrorKind::OutOfMemory), BUG), Class::HostOom);
    assert_eq!(class(&Vec::<u8>::new().try_reserve(usize::MAX).unwrap_err(), ""), Class::HostOom);
}

#[test]
fn a_code_is_read_by_its_own_backend() {
    let kind_of = |code| if code == 2 { ErrorKind::OutOfMemory } else { ErrorKind::Other };
    let classifier = Classifier::for_backend("acme", "", kind_of);
    let classify = |backend, code| {
        classifier.classify(&Failure::default().with_code(DriverCode::new(backend, code)))
    };
    let verdict = classify("acme", 2).unwrap();
    assert_eq!((verdict.class, verdict.vendor.as_deref()), (Class::DeviceOom, Some("acme")));
    assert_eq!((classify("acme", 3), classify("rival", 2)), (None, None));
}

#[test]
fn a_status_speaks_only_when_the_log_does_not() {
    let (killed, aborted, failed) =
        (ExitStatus::from_raw(9), ExitStatus::from_raw(6), ExitStatus::from_raw(3 << 8));
    for (log, status, expected) in [
        ("", killed, Class::SuspectedOom),
        ("", ExitStatus::from_raw(137 << 8), Class::SuspectedOom),
        ("", aborted, Class::Other),
        ("", failed, Class::Other),
        ("", ExitStatus::from_raw(9 << 8), Class::Other),
        ("  what():  std::bad_alloc", aborted, Class::HostOom),
        (OOM, killed, Class::DeviceOom),
        ("GPU out of memory, retrying with 8 items", failed, Class::Other),
    ] {
        let failure = Failure::default().with_stderr(log.as_bytes()).with_status(status);
        assert_eq!(NEUTRAL.verdict(&failure).class, expected, "{log:?}, {status}");
    }
}
