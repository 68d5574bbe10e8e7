//! Isolated steps, in real worker processes that abort, hang and lose their device.
#![cfg(target_os = "linux")]

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, Output};
use std::time::{Duration, Instant};
use std::{env, thread};

use gpu_headroom::batch::Stop;
use gpu_headroom::guard::worker::Fate;
use gpu_headroom::guard::{BoxError, Isolated};
use gpu_headroom::sim::SimDevice;
use gpu_headroom::{Class, Gpu};
use stand_in_launcher::rerun_current_test;

/// Runs `body` as a program of its own in an empty folder, so that its workers run this test
/// alone. Gives that program's stderr.
fn as_program(body: impl FnOnce()) -> Option<String> {
    let mut folder = None;
    let Some(Output { status, stderr, .. }) = rerun_current_test(|command| {
        command.current_dir(folder.insert(tempfile::tempdir().unwrap()));
    }) else {
        // SAFETY: a system call on a valid limit.
        unsafe { libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 }) };
        body();
        return None;
    };
    let stderr = String::from_utf8_lossy(&stderr).into_owned();
    assert!(status.success(), "{status}\n{stderr}");
    Some(stderr)
}

/// Notes that `event` has happened once more, in any process, and gives the count.
fn note(event: &str) -> u64 {
    File::options().append(true).create(true).open(event).unwrap().write_all(b".").unwrap();
    count(event)
}

fn count(event: &str) -> u64 {
    fs::metadata(event).map_or(0, |file| file.len())
}

/// A step that gives back its items, 16 at a time, unless `hazard` has other ideas.
fn echo(hazard: impl Fn(&[u32]) -> Result<(), BoxError>) -> Isolated<u32, u32> {
    let step = Isolated::new("echo", || {
        note("start");
        Ok(move |items: Vec<u32>| hazard(&items).map(|()| items))
    });
    step.options(|options| options.fixed_size = Some(16))
}

#[track_caller]
fn completes(step: &mut Isolated<u32, u32>) {
    assert_eq!(step.run(0..100).unwrap().into_vec(), Vec::from_iter(0..100));
}

fn hang() -> ! {
    loop {
        thread::park();
    }
}

fn kill(id: u32) {
    // SAFETY: a system call that involves no memory.
    unsafe { libc::kill(id as i32, libc::SIGKILL) };
}

#[test]
fn one_worker_serves_many_batches_and_jobs() {
    as_program(|| {
        let mut step = echo(|_| Ok(()));
        assert!(step.run(0..0).unwrap().is_empty());
        completes(&mut step);
        completes(&mut step);
        assert_eq!(count("start"), 1);
    });
}

#[test]
fn steps_that_share_a_name_get_their_own_workers() {
    as_program(|| {
        let steps = [2, 3].map(|factor| {
            Isolated::<u32, u32>::new("scale", || {
                Ok(move |items: Vec<u32>| Ok(items.iter().map(|item| item * factor).collect()))
            })
        });
        assert_eq!(steps.map(|mut step| step.run([10]).unwrap()[0]), [20, 30]);
    });
}

#[test]
fn a_job_that_runs_before_a_later_step_is_made_is_refused_in_its_worker() {
    let stderr = as_program(|| {
        completes(&mut echo(|_| Ok(())));
        assert!(echo(|_| Ok(())).run(0..100).is_err());
    });
    assert!(stderr.is_none_or(|stderr| stderr.contains("make every `Isolated` before")));
}

#[test]
fn a_program_that_a_worker_started_is_no_worker() {
    let inherited = rerun_current_test(|command| {
        command.env("HEADROOM_WORKER", "0:plain #1");
    });
    let Some(Output { status, stderr, .. }) = inherited else {
        return completes(&mut Isolated::new("plain", || Ok(|items: Vec<u32>| Ok(items))));
    };
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
}

/// Results are larger than a socket's buffer, so deaths also fall in the middle of a reply.
#[test]
fn a_hundred_aborts_at_random_moments_lose_and_repeat_nothing() {
    as_program(|| {
        let result_of = |item: u32| format!("{item:08}").repeat(8192);
        let step = Isolated::new("fragile", || {
            let mut random = fastrand::Rng::with_seed(note("start"));
            let mut calls_left = random.u32(1..4);
            Ok(move |items: Vec<u32>| {
                calls_left = calls_left.wrapping_sub(1);
                if calls_left == 0 && count("start") <= 100 {
                    let fuse = Duration::from_micros(random.u64(..3000));
                    thread::spawn(move || {
                        thread::sleep(fuse);
                        process::abort()
                    });
                }
                Ok(items.into_iter().map(result_of).collect::<Vec<_>>())
            })
        });
        let mut step = step
            .options(|options| (options.max_size, options.look_ahead) = (8, Some(8)))
            .worker(|worker| worker.max_restarts(100));
        let (mut taken, mut delivered) = (0, 0);
        let items = (0..).take_while(|_| count("start") <= 100).inspect(|_| taken += 1);
        let deliver = |index, result| {
            assert!(index == delivered && result == result_of(index as u32), "at {delivered}");
            delivered += 1;
            Ok(())
        };
        step.run_into(items, deliver).unwrap();
        assert_eq!((count("start"), delivered), (101, taken));
    });
}

#[test]
fn a_killed_worker_is_replaced_and_the_batch_stays() {
    as_program(|| {
        let mut step = echo(|items| {
            if items.contains(&40) && note("visit") == 1 {
                kill(process::id());
            }
            Ok(())
        });
        let results = step.run(0..96).unwrap();
        assert_eq!((results.len(), count("start")), (96, 2));
        assert_eq!(Vec::from_iter(&results.report().sizes), [&16]);
    });
}

#[test]
fn kills_that_follow_the_size_shrink_the_batch() {
    as_program(|| {
        completes(&mut echo(|items| {
            if items.len() > 4 {
                kill(process::id());
            }
            Ok(())
        }));
    });
}

#[test]
fn a_hang_ends_at_the_time_limit() {
    as_program(|| {
        let step = echo(|items| if items[0] == 32 && note("visit") == 1 { hang() } else { Ok(()) });
        completes(&mut step.time_limit(Duration::from_secs(2)));
        assert!(count("start") >= 2);
    });
}

#[test]
fn a_step_that_always_hangs_ends_the_job() {
    as_program(|| {
        let limit = Duration::from_millis(50);
        let error = echo(|_| hang()).time_limit(limit).run(0..100).unwrap_err();
        assert_eq!(error.step_error().unwrap().fate(), Fate::TimedOut(limit));
        assert_eq!(count("start"), 6);
    });
}

#[test]
fn so_does_a_setup_that_hangs() {
    as_program(|| {
        type Step<E> = fn(Vec<u8>) -> Result<Vec<u8>, E>;
        let step = Isolated::new("stuck", || -> Result<Step<_>, _> { hang() });
        let limit = Duration::from_millis(50);
        let error = step.worker(|worker| worker.start_limit(limit).max_restarts(1)).run([1]);
        assert!(format!("{:?}", error.unwrap_err()).contains("50ms while starting"));
    });
}

#[test]
fn restarts_without_progress_are_capped() {
    as_program(|| {
        let step = echo(|items| {
            if items.contains(&40) {
                eprintln!("last words");
                process::abort();
            }
            Ok(())
        });
        let error = step.worker(|worker| worker.max_restarts(2)).run(0..100).unwrap_err();
        assert!(matches!(error.stop(), Stop::GaveUp { .. }));
        assert!((32..=40).contains(&error.report().done) && count("start") < 12);
        let death = error.step_error().unwrap();
        assert!(
            matches!(death.fate(), Fate::Died(status) if status.signal() == Some(libc::SIGABRT))
        );
        assert!(death.to_string().ends_with("last words"), "{death}");
    });
}

#[test]
fn a_size_that_crashes_the_worker_is_given_up() {
    as_program(|| {
        let mut step = Isolated::<u32, u32>::new("narrow", || {
            note("start");
            Ok(|items: Vec<u32>| if items.len() > 300 { process::abort() } else { Ok(items) })
        });
        assert_eq!(step.run(0..5000).unwrap().into_vec(), Vec::from_iter(0..5000));
        assert_eq!(count("start"), 3);
    });
}

#[test]
fn a_panic_that_says_out_of_memory_shrinks_the_batch_in_the_same_worker() {
    as_program(|| {
        completes(&mut echo(|items| {
            assert!(items.len() <= 5, "CUDA out of memory. Tried to allocate 20.00 MiB");
            Ok(())
        }));
        assert_eq!(count("start"), 1);
    });
}

#[test]
fn a_workers_readings_keep_it_inside_a_limit_that_would_abort_it() {
    as_program(|| {
        let mut step = Isolated::<u32, u32>::new("hungry", || {
            note("start");
            let limit = libc::rlimit { rlim_cur: 300 << 20, rlim_max: 300 << 20 };
            // SAFETY: a system call on a valid limit.
            unsafe { libc::setrlimit(libc::RLIMIT_DATA, &limit) };
            Ok(|items: Vec<u32>| {
                assert_eq!(fs::read_to_string("/proc/self/oom_score_adj")?.trim(), "1000");
                std::hint::black_box(vec![1u8; items.len() << 20]);
                Ok(items)
            })
        });
        let results = step.run(0..600).unwrap();
        assert_eq!((results.len(), count("start")), (600, 1));
        assert!(results.report().batches < 40, "{:?}", results.report());
    });
}

#[test]
fn a_file_that_each_worker_would_empty_is_named() {
    as_program(|| {
        let _output = File::create("results.txt").unwrap();
        let error = echo(|_| Ok(())).run(0..9).unwrap_err();
        assert!(format!("{error:?}").contains("results.txt was opened for writing"), "{error:?}");
    });
}

#[test]
fn a_bug_runs_once() {
    as_program(|| {
        let mut step = echo(|items| {
            note("call");
            if items[0] == 0 { Err("shapes differ".into()) } else { panic!("no such layer") }
        });
        let error = step.run(0..100).unwrap_err();
        assert_eq!((error.class(), count("call")), (Class::Other, 1));
        assert!(format!("{error:?}").contains("shapes differ"));
        assert_eq!((step.run(1..100).unwrap_err().stop(), count("call")), (Stop::Failed, 2));
    });
}

#[test]
fn a_setup_that_fails_says_why() {
    as_program(|| {
        let mut step = Isolated::new("broken", || {
            note("start");
            File::open("weights.bin")?;
            Ok(|items: Vec<u8>| Ok(items))
        });
        assert!(format!("{:?}", step.run([1]).unwrap_err()).contains("No such file"));
        assert_eq!(count("start"), 1);
    });
}

#[test]
fn the_cause_of_an_opaque_error_is_read_from_stderr_and_not_hidden() {
    let stderr = as_program(|| {
        let mut steps =
            ["the forward pass returned -1", "RuntimeError: the call failed"].map(|words| {
                echo(move |items| {
                    if items.len() > 8 {
                        eprintln!("memory allocation of 4096 bytes failed");
                        return Err(words.into());
                    }
                    Ok(())
                })
            });
        steps.iter_mut().for_each(completes);
        assert_eq!(count("start"), 2);
    });
    assert!(stderr.is_none_or(|stderr| stderr.contains("4096 bytes failed")));
}

#[test]
fn a_full_device_shrinks_the_batch_and_a_lost_one_gets_a_new_process() {
    as_program(|| {
        let open = || Gpu::builder().open_device(SimDevice::builder().capacity(64 << 20).build());
        let step = Isolated::on_device("sim", open, |stream| {
            let life = note("start");
            Ok(move |items: Vec<u32>| {
                if life < 3 && items.contains(&(life as u32 * 30)) {
                    stream.context().device_as::<SimDevice>().unwrap().lose();
                }
                stream.alloc::<u8>(items.len() << 22)?;
                Ok(items)
            })
        });
        let results = step.options(|options| options.fixed_size = Some(20)).run(0..100).unwrap();
        assert!(results.report().failures > 0);
        assert_eq!((results.into_vec(), count("start")), (Vec::from_iter(0..100), 3));
    });
}

#[test]
fn a_worker_dies_with_its_parent() {
    let mut folder = None;
    let Some(output) = rerun_current_test(|command| {
        let path = folder.insert(tempfile::tempdir().unwrap()).path().join("worker");
        command.env("WORKER_FILE", path).stdout(process::Stdio::null());
    }) else {
        let mut step = Isolated::<u8, u8>::new("orphan", || {
            Ok(|_| {
                fs::write(env::var("WORKER_FILE")?, format!("/proc/{}/stat", process::id()))?;
                kill(std::os::unix::process::parent_id());
                hang()
            })
        });
        return drop(step.run([1]));
    };
    assert_eq!(output.status.signal(), Some(libc::SIGKILL));
    let stat = fs::read_to_string(folder.unwrap().path().join("worker")).unwrap();
    let start = Instant::now();
    while fs::read_to_string(&stat).is_ok_and(|stat| !stat.contains(") Z")) {
        assert!(start.elapsed() < Duration::from_secs(60), "the worker lives on");
        thread::sleep(Duration::from_millis(10));
    }
}
