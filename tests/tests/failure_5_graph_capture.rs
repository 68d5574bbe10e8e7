//! Failure 5: the optimisation that killed the server.
//!
//! On a Tesla T4, graph capture aborted the process below any error handler. Here the stand-in for
//! `libcuda` does the same.

use std::os::unix::process::ExitStatusExt;

use gpu_headroom::{ErrorKind, GraphSupport, Repeatable, Result, cuda};
use stand_in_launcher::{StandIn, in_child, rerun_current_test};

const ARCH: &str = "HEADROOM_STAND_IN_ARCH";
const FORCE: &str = "HEADROOM_FORCE_GRAPHS";
const T4: [(&str, &str); 4] = [
    ("HEADROOM_STAND_IN_NAME", "Tesla T4"),
    (ARCH, "sm_75"),
    ("HEADROOM_STAND_IN_ABORT_ON_CAPTURE", "1"),
    (FORCE, "0"),
];

/// Answers three requests with one piece of work. Returns whether that ran as a graph.
fn serve(backend: &str) -> Result<bool> {
    let stream = gpu_headroom::open(backend)?.stream()?;
    let (mut input, mut output) = (stream.alloc::<u32>(2)?, stream.alloc(2)?);
    let mut step = Repeatable::new();
    for request in [[1, 2], [3, 4], [5, 6]] {
        stream.write(&request, &mut input)?;
        step.replay(&stream, (&input, &mut output), |on, (input, output)| {
            let mut scratch = on.alloc(2)?;
            on.copy(input, &mut scratch)?;
            on.copy(&scratch, output)
        })?;
        assert_eq!(stream.read(&output)?, request);
    }
    Ok(step.is_captured())
}

#[test]
fn a_t4_that_aborts_on_capture_runs_to_the_end() {
    in_child("cuda", &T4, |_| assert!(!serve("cuda").unwrap()));
}

#[test]
fn a_t4_refuses_an_explicit_capture_and_says_why() {
    in_child("cuda", &T4, |_| {
        let gpu = gpu_headroom::open("cuda").unwrap();
        let refusal = gpu.capture(|on| on.zeros::<u8>(1)).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Unsupported);
        assert!(
            ["sm_75", FORCE].iter().all(|word| refusal.to_string().contains(word)),
            "{refusal}"
        );
    });
}

#[test]
fn a_t4_aborts_when_capture_is_forced() {
    let child = rerun_current_test(|command| {
        StandIn::build("cuda").unwrap().apply(command).envs(T4).env(FORCE, "1");
    });
    let Some(child) = child else { return drop(serve("cuda")) };
    let stderr = String::from_utf8_lossy(&child.stderr);
    assert_eq!(child.status.signal(), Some(libc::SIGABRT), "{stderr}");
    assert!(stderr.contains("Tesla T4 aborts on graph capture"), "{stderr}");
}

#[test]
fn capture_is_off_below_sm_80_and_on_from_there() {
    for (major, minor) in [(6, 1), (7, 0), (7, 5)] {
        assert!(matches!(cuda::graph_support(major, minor), GraphSupport::Hazardous(_)));
    }
    for (major, minor) in [(8, 0), (8, 6), (8, 9), (9, 0), (12, 0)] {
        assert_eq!(cuda::graph_support(major, minor), GraphSupport::Safe, "{major}.{minor}");
    }
}

#[test]
fn the_same_work_is_captured_on_a_later_device() {
    in_child("cuda", &[(ARCH, "sm_120"), (FORCE, "0")], |driver| {
        assert!(serve("cuda").unwrap());
        assert_eq!((driver.calls(0, "BeginCapture"), driver.calls(0, "Launch")), (1, 3));
    });
}

#[test]
fn the_gate_fails_open_when_the_probe_fails() {
    in_child("cuda", &[(ARCH, "unknown"), (FORCE, "0")], |_| assert!(serve("cuda").unwrap()));
}

#[test]
fn the_gate_fails_open_on_a_device_that_reports_nonsense() {
    in_child("cuda", &[(ARCH, "sm_00"), (FORCE, "0")], |_| assert!(serve("cuda").unwrap()));
}

#[test]
fn with_no_nvidia_device_other_backends_still_capture() {
    in_child("cuda", &[("HEADROOM_STAND_IN_DEVICES", "0"), (ARCH, "sm_75"), (FORCE, "0")], |_| {
        assert_eq!(serve("cuda").unwrap_err().kind(), ErrorKind::Unavailable);
        assert!(serve("sim").unwrap());
    });
}
