//! The backend's real calls, answered by the stand-in for `libcuda`. Each test runs in a child
//! process, and fails if it breaks one of the driver's rules or leaks.

#![allow(clippy::undocumented_unsafe_blocks, reason = "the stand-in checks every call")]

mod coexistence;
mod faults;
mod lending;
mod loading;
mod memory;
mod rules;

use std::sync::Arc;

use gpu_core::pool::PoolOptions;
use gpu_core::registry::{self, Backend};
use gpu_core::{Context, Error, ErrorKind, Result};
use gpu_headroom_cuda::CudaDevice;
use gpu_headroom_cuda::cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg};
use gpu_headroom_cuda::cudarc::nvrtc::Ptx;
use gpu_pool::Pool;
use stand_in_launcher::{Controls, in_child};

const MIB: usize = 1 << 20;

/// Queued work runs only when something waits for it, so a missing wait shows.
const MANUAL: (&str, &str) = ("HEADROOM_STAND_IN_PROGRESS", "manual");
const SMALL: (&str, &str) = ("HEADROOM_STAND_IN_CAPACITY", "64MiB");

fn backend() -> &'static dyn Backend {
    registry::backend("cuda").unwrap()
}

fn open(index: usize) -> Result<Context> {
    Ok(Context::new(Arc::new(Pool::new(backend().open(index)?, &PoolOptions::default())?)))
}

/// Runs `body` on the stand-in's first device.
fn on_device(variables: &[(&str, &str)], body: impl FnOnce(&Context, &Controls) -> Result<()>) {
    in_child("cuda", variables, |driver| body(&open(0).unwrap(), driver).unwrap());
}

#[track_caller]
fn assert_error<T>(result: Result<T>, kind: ErrorKind, words: &str) -> Error {
    let Err(error) = result else { panic!("expected {kind:?} with {words:?}") };
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    error
}

/// The stand-in loads any image. Of its kernels only `stand_in_copy` can be launched.
fn kernel(gpu: &Context, name: &str) -> Result<CudaFunction> {
    let module = CudaDevice::of(gpu)?.context().load_module(Ptx::from_src(""));
    module.and_then(|module| module.load_function(name)).map_err(gpu_headroom_cuda::error)
}

fn launch(
    kernel: &CudaFunction,
    on: &gpu_core::Stream,
    from: gpu_core::Slice<'_, u32>,
    to: gpu_core::SliceMut<'_, u32>,
) -> Result<()> {
    gpu_headroom_cuda::lend(on, |lender| {
        let bytes = 4 * from.len() as u64;
        let (from, mut to) = (lender.read(from)?, lender.write(to)?);
        let mut launch = lender.stream().launch_builder(kernel);
        launch.arg(&mut to).arg(&from).arg(&bytes);
        let launched = unsafe { launch.launch(LaunchConfig::for_num_elems(1)) };
        launched.map(drop).map_err(gpu_headroom_cuda::error)
    })
}
