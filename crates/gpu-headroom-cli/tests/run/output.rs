//! The command's output, on its way through.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::process::Stdio;

use rustix::process::Signal;

use crate::{Running, Site, Terminal, expect_output};

#[test]
fn each_output_passes_through_byte_for_byte() {
    let site = Site::new();
    let mut bytes = vec![0; 300_000];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    fs::write(site.path("data"), &bytes).unwrap();
    let output = site.script("--batch 1", "cat data; printf 'no end' >&2").output().unwrap();
    assert!(output.stdout == bytes);
    assert_eq!(output.stderr, b"no end");
}

#[test]
fn outputs_that_share_a_file_stay_in_order() {
    let site = Site::new();
    let log = File::create(site.path("log")).unwrap();
    let mut command = site.script("--batch 1", "for n in $(seq 200); do echo o; echo e >&2; done");
    command.stdout(log.try_clone().unwrap()).stderr(log).status().unwrap();
    assert_eq!(site.read("log"), "o\ne\n".repeat(200));
}

#[test]
fn an_unfinished_line_is_not_held_back() {
    let site = Site::new();
    let mut command = site.script("--batch 1", "printf '\\r 10%%' >&2; idle");
    let mut running = Running::start(command.stderr(Stdio::piped()));
    expect_output(running.0.stderr.as_mut().unwrap(), "\r 10%");
}

#[test]
fn a_progress_bar_sees_a_terminal_of_the_right_size() {
    let site = Site::new();
    let script = "[ -t 1 ] && [ -t 2 ] || exit 3
                  trap 'stty size <&2; fits 1' WINCH
                  [ {batch} = 1 ] && exit
                  read name; printf '\\r%s ' $name; stty size <&2
                  until [ \"$(stty size <&2)\" = '24 60' ]; do sleep 0.01; done; fits 1";
    let (mut terminal, mut running) = Terminal::start(site.script("--batch 2", script));
    terminal.0.write_all(b"bar\n").unwrap();
    expect_output(&terminal.0, "bar\r\n\rbar 24 97\r\n");
    terminal.resize(60);
    assert_eq!((running.wait().code(), site.tried()), (Some(0), vec![2, 1]));
}

#[test]
fn output_without_end_does_not_grow_the_supervisor() {
    for printer in ["yes 'step 1: loss 0.5'", "cat /dev/zero", "yes 'CUDA error: out of memory'"] {
        let site = Site::new();
        let mut command = site.script("--batch 1", &format!("exec {printer} >&2"));
        let mut running = Running::start(command.stderr(Stdio::piped()));
        let mut output = running.0.stderr.take().unwrap();
        let mut memory_after = |bytes| {
            assert_eq!(io::copy(&mut (&mut output).take(bytes), &mut io::sink()).unwrap(), bytes);
            let status = fs::read_to_string(format!("/proc/{}/status", running.0.id())).unwrap();
            let line = status.lines().find(|line| line.starts_with("RssAnon:")).unwrap();
            line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
        };
        let (early, late) = (memory_after(512 << 10), memory_after(3 << 20));
        assert!(late < early + 1024, "{printer}: from {early} KiB to {late} KiB");
    }
}

#[test]
fn a_reader_that_leaves_ends_the_command_as_it_would_without_us() {
    let site = Site::new();
    let mut command = site.script("--batch 8", "complain; exec yes");
    let mut running = Running::start(command.stdout(Stdio::piped()));
    expect_output(running.0.stdout.take().unwrap(), "y\n");
    assert_eq!((running.wait().code(), site.tried()), (Some(141), vec![8]));
}

#[test]
fn a_reader_that_stalls_does_not_hold_up_a_signal() {
    let site = Site::new();
    let mut command = site.script("--batch 8", "head -c 100000 /dev/zero; : > ready; exec yes");
    let mut running = Running::start(command.stdout(Stdio::piped()));
    site.await_file("ready");
    running.signal(Signal::TERM);
    assert_eq!(running.wait().code(), Some(143));
}

#[test]
fn output_that_a_full_disk_refused_is_no_success() {
    let site = Site::new();
    let full = || File::create("/dev/full").unwrap();
    site.finish(site.script("--batch 2", "echo result").stdout(full()))
        .is(2, &[2])
        .says("No space");
    site.finish(site.script("--batch 2", "echo result").stdout(full()).stderr(full())).is(2, &[2]);
}

#[test]
fn our_own_messages_carry_no_escapes() {
    let site = Site::new();
    let ended = site.run("--batch 2 --sizes-file tried/a\x1b[2J", "fits 1").says("a\\u{1b}[2J");
    assert!(!ended.stderr.contains('\x1b'));
}
