//! What is particular to ROCm and to Ascend, on their stand-ins. Each test runs in a child process,
//! and fails if it breaks one of the driver's rules or leaks.

#![allow(clippy::undocumented_unsafe_blocks, reason = "the stand-ins check every call")]

mod ascend;
mod ascend_operators;
mod loading;
mod others_captures;
mod rocm;
mod rocm_paging;

use gpu_headroom::{Error, ErrorKind, Gpu, Result};
use stand_in_launcher::{Controls, in_child};

const MIB: usize = 1 << 20;

/// Queued work runs only when something waits for it, so both a missing wait and a needless one show.
const MANUAL: (&str, &str) = ("HEADROOM_STAND_IN_PROGRESS", "manual");
const SMALL: (&str, &str) = ("HEADROOM_STAND_IN_CAPACITY", "64MiB");

/// Runs `body` on the first device of `backend`'s stand-in.
fn on(backend: &str, variables: &[(&str, &str)], body: impl FnOnce(&Gpu, &Controls) -> Result<()>) {
    in_child(backend, variables, |driver| {
        body(&gpu_headroom::open(backend).unwrap(), driver).unwrap();
    });
}

#[track_caller]
fn refused<T>(result: Result<T>, kind: ErrorKind, words: &str) -> Error {
    let error = result.err().unwrap_or_else(|| panic!("nothing failed with {words:?}"));
    assert_eq!((error.kind(), error.to_string().contains(words)), (kind, true), "{error}");
    error
}

/// One of the stand-in's own functions, as another library in the process would call it.
fn function<F: Copy>(name: &str) -> F {
    let path = std::env::var_os("HEADROOM_STAND_IN_LIBRARY").unwrap();
    let library = Box::leak(Box::new(unsafe { libloading::Library::new(path) }.unwrap()));
    *unsafe { library.get(name) }.unwrap()
}

/// Calls a function whose only argument is an out-parameter, and returns what it wrote.
fn ask<T: Default>(name: &str) -> T {
    let mut answer = T::default();
    assert_eq!(unsafe { function::<unsafe extern "C" fn(&mut T) -> i32>(name)(&mut answer) }, 0);
    answer
}

/// Calls a function with one argument that must succeed.
fn tell<T>(name: &str, argument: T) {
    assert_eq!(unsafe { function::<unsafe extern "C" fn(T) -> i32>(name)(argument) }, 0);
}

fn round_trip(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    assert_eq!(stream.read(&stream.alloc_from(&[1, 2, 3])?)?, [1, 2, 3]);
    stream.record()?.is_complete()?;
    gpu.trim(0).map(drop)
}

/// Dropping a busy stream must not wait, and the stream must still go once it is idle.
fn a_busy_stream_is_destroyed_later(gpu: &Gpu, driver: &Controls) -> Result<()> {
    let device = gpu.device();
    unsafe {
        let (busy, event) = (device.create_stream()?, device.create_event()?);
        device.record(event, busy)?;
        let before = driver.calls(0, "DestroyStream");
        device.destroy_stream(busy)?;
        assert!(!device.poll(event)?, "destroying the stream waited for it");
        assert_eq!(driver.calls(0, "DestroyStream"), before);

        device.wait(event)?;
        device.destroy_event(event)?;
        let next = device.create_stream()?;
        assert_eq!(driver.calls(0, "DestroyStream"), before + 1);
        device.destroy_stream(next)
    }
}
