//! Failure 2: a C++ library runs out of memory and throws, and the process aborts.
#![cfg(target_os = "linux")]

use std::env;
use std::mem::ManuallyDrop;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output};

use gpu_headroom::guard::{Isolated, catch_cpp};
use gpu_headroom::sim::SimDevice;
use gpu_headroom::{Class, Device, ErrorKind, Gpu};
use libloading::Library;
use stand_in_launcher::rerun_current_test;

const MIB: u64 = 1 << 20;

type Function = unsafe extern "C-unwind" fn(usize);

/// Runs `body` in a process of its own with the library's function `name`, and tells how it went.
fn with_function(name: &str, body: impl FnOnce(Function)) -> Option<Output> {
    let mut folder = None;
    let output = rerun_current_test(|command| {
        let library = folder.insert(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        let path = library.path().join("scratch.so");
        let arguments = ["-shared", "-fPIC", "tests/failure_2/scratch.cpp", "-o"];
        assert!(Command::new("c++").args(arguments).arg(&path).status().unwrap().success());
        // Any core dump goes away with the folder.
        command.env("SCRATCH_LIBRARY", &path).current_dir(library);
    });
    if output.is_none() {
        // SAFETY: the library has no initialisers of its own.
        let library = unsafe { Library::new(env::var("SCRATCH_LIBRARY").unwrap()) }.unwrap();
        // Unwinding must not unload the code of the exception in flight.
        let library = ManuallyDrop::new(library);
        // SAFETY: each of its functions has this type, and it stays loaded.
        body(*unsafe { library.get::<Function>(name) }.unwrap());
    }
    output
}

/// Checks that the process passed, and gives its stderr.
#[track_caller]
fn passed(Output { status, stderr, .. }: Output) -> String {
    let stderr = String::from_utf8_lossy(&stderr).into_owned();
    assert!(status.success(), "{status}\n{stderr}");
    stderr
}

fn call(function: Function, items: usize) {
    // SAFETY: the library's functions take any number.
    unsafe { function(items) }
}

#[test]
fn unguarded_the_exception_aborts_the_process() {
    if let Some(output) = with_function("with_scratch", |function| call(function, 64)) {
        assert_eq!(output.status.signal(), Some(libc::SIGABRT));
    }
}

#[test]
fn guarded_it_is_an_error_that_shrinks_the_batch() {
    with_function("with_scratch", |function| {
        let exception = catch_cpp(|| call(function, 64)).unwrap_err();
        assert_eq!(exception.verdict().class, Class::DeviceOom);

        let gpu = gpu_headroom::open("host").unwrap();
        let results = gpu.batches(0..500).fixed_size(64).run(|batch| {
            catch_cpp(|| call(function, batch.items().len())).map(|()| batch.items().to_vec())
        });
        let results = results.unwrap();
        assert!(results.report().failures > 0);
        assert_eq!(results.into_vec(), Vec::from_iter(0..500));
    })
    .map(passed);
}

#[test]
fn where_it_cannot_be_caught_a_worker_dies_and_the_job_goes_on() {
    let output = with_function("in_a_destructor", |function| {
        let step = Isolated::new("flush", || {
            Ok(move |items: Vec<u32>| {
                catch_cpp(|| call(function, items.len()))?;
                Ok(items)
            })
        });
        let results = step.options(|options| options.fixed_size = Some(64)).run(0..200).unwrap();
        assert_eq!(results.report().failures, 1);
        assert_eq!(results.into_vec(), Vec::from_iter(0..200));
    });
    if let Some(stderr) = output.map(passed) {
        assert_eq!(stderr.matches("thrust::system::system_error'").count(), 1, "{stderr}");
    }
}

#[test]
fn a_reserve_leaves_room_for_a_library_that_allocates_for_itself() {
    let library_finds_room = |reserve, paging| {
        let device = SimDevice::builder().capacity(256 * MIB).paging(paging).build();
        let gpu = Gpu::builder().reserve(reserve).open_device(device.clone()).unwrap();
        let (stream, mut held) = (gpu.stream().unwrap(), Vec::new());
        let refusal = loop {
            match stream.alloc::<u8>(4 * MIB as usize) {
                Ok(buffer) => held.push(buffer),
                Err(error) => break error,
            }
        };
        assert_eq!(refusal.kind(), ErrorKind::OutOfMemory);
        assert!(held.len() >= 40, "the pool gave only {} buffers", held.len());
        device.allocate(64 * MIB).is_ok()
    };
    for paging in [true, false] {
        assert!(!library_finds_room(0, paging));
        assert!(library_finds_room(64 * MIB, paging));
    }
}
