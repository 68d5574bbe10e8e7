//! Signals, and the processes that an attempt leaves behind.

use std::fs;
use std::io::Write;
use std::os::unix::process::{CommandExt, ExitStatusExt};

use rustix::process::{self, Pid, Signal};

use crate::{Running, Site, Terminal, eventually};

/// Starts a process that is no child of the command and is in none of its groups, as a rank is.
const STRAY: &str = "(setsid sh -c 'trap \"\" HUP; echo $$ > new; mv new stray; exec sleep 600' &)
                     until [ -e stray ]; do sleep 0.01; done";

fn is_alive(id: &str) -> bool {
    fs::read_to_string(format!("/proc/{}/stat", id.trim())).is_ok_and(|stat| !stat.contains(") Z"))
}

#[test]
fn a_request_to_stop_reaches_the_command_and_is_never_rerun() {
    for (signal, name) in [(Signal::INT, "INT"), (Signal::TERM, "TERM"), (Signal::HUP, "HUP")] {
        let site = Site::new();
        let script = format!("trap 'complain; exit 9' {name}; : > ready; idle");
        let mut running = Running::start(&mut site.script("--batch 8", &script));
        site.await_file("ready");
        running.signal(signal);
        assert_eq!((running.wait().code(), site.tried()), (Some(9), vec![8]), "{name}");
    }
}

#[test]
fn nor_is_one_that_went_straight_to_the_command() {
    Site::new().run("--batch 8 --retry-killed", "complain; kill -TERM $$").is(143, &[8]);
}

#[test]
fn a_schedulers_warning_reaches_the_command_and_stops_nothing() {
    let site = Site::new();
    let script = "[ {batch} = 4 ] && exit; trap 'fits 4' USR1; : > ready; idle";
    let mut running = Running::start(&mut site.script("--batch 8", script));
    site.await_file("ready");
    running.signal(Signal::USR1);
    assert_eq!((running.wait().code(), site.tried()), (Some(0), vec![8, 4]));
}

#[test]
fn a_signal_that_a_scheduler_sends_to_every_process_arrives_once() {
    let site = Site::new();
    let script = "trap 'echo >> warnings' USR1; trap exit TERM
                  echo $PPID > keeper; echo $$ > command; : > ready; idle";
    let mut running = Running::start(&mut site.script("--batch 8", script));
    site.await_file("ready");
    let warn = |name| {
        let id = Pid::from_raw(site.read(name).trim().parse().unwrap()).unwrap();
        process::kill_process(id, Signal::USR1).unwrap();
    };
    // Two that came together would merge into one.
    warn("command");
    site.await_file("warnings");
    warn("keeper");
    running.signal(Signal::USR1);
    running.signal(Signal::TERM);
    running.wait();
    assert_eq!(site.read("warnings"), "\n");
}

#[test]
fn a_signal_that_nohup_ignores_stays_ignored() {
    let site = Site::new();
    let mut command = site.script("--batch 8", "kill -HUP $$");
    // SAFETY: only a system call.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGHUP, libc::SIG_IGN);
            Ok(())
        })
    };
    site.finish(&mut command).is(0, &[8]);
}

#[test]
fn ctrl_c_arrives_once() {
    let site = Site::new();
    // The supervisor passes signals on in order, so a second SIGINT would precede the SIGTERM.
    let script = "trap 'echo >> interrupts' INT; trap 'complain; exit 9' TERM; : > ready; idle";
    let (mut terminal, mut running) = Terminal::start(site.script("--batch 8", script));
    site.await_file("ready");
    running.signal(Signal::STOP);
    terminal.0.write_all(b"\x03").unwrap();
    site.await_file("interrupts");
    running.signal(Signal::CONT);
    running.signal(Signal::TERM);
    assert_eq!((running.wait().code(), site.tried()), (Some(9), vec![8]));
    assert_eq!(site.read("interrupts"), "\n");
}

#[test]
fn a_command_that_dies_of_ctrl_c_takes_the_supervisor_with_it() {
    let site = Site::new();
    let command = site.script("--batch 8", "complain; : > ready; idle");
    let (mut terminal, mut running) = Terminal::start(command);
    site.await_file("ready");
    terminal.0.write_all(b"\x03").unwrap();
    assert_eq!((running.wait().signal(), site.tried()), (Some(libc::SIGINT), vec![8]));
}

#[test]
fn no_process_of_a_failed_attempt_lives_on_into_the_next() {
    for stubbornness in ["", "trap '' TERM"] {
        let script = format!(
            "[ {{batch}} = 1 ] && exec test ! -e /proc/$(cat stray)\n{stubbornness}\n{STRAY}; fits 1"
        );
        Site::new().run("--batch 2", &script).is(0, &[2, 1]);
    }
}

#[test]
fn a_daemon_of_a_successful_attempt_is_left_alone() {
    let site = Site::new();
    site.run("--batch 2", STRAY).is(0, &[2]);
    let stray = site.read("stray");
    assert!(is_alive(&stray));
    let id = Pid::from_raw(stray.trim().parse().unwrap()).unwrap();
    process::kill_process(id, Signal::KILL).unwrap();
}

#[test]
fn every_process_dies_with_the_supervisor() {
    for kill in [process::kill_process, process::kill_process_group] {
        let site = Site::new();
        let script = format!("echo $$ > command; {STRAY}; idle");
        let running = Running::start(&mut site.script("--batch 8", &script));
        site.await_file("stray");
        let processes = [site.read("command"), site.read("stray")];
        assert!(processes.iter().all(|id| is_alive(id)));
        kill(Pid::from_child(&running.0), Signal::KILL).unwrap();
        eventually("their deaths", || !processes.iter().any(|id| is_alive(id)));
    }
}
