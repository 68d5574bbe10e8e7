//! A stand-in for `libcuda` and cuBLAS. `stand-in-core` lists its settings and commands.
//!
//! To the core's rules it adds those of `cuda.h`: `cuInit` comes first, most calls need a current
//! context that is still retained, a stream is used in its own context, flags and descriptions hold
//! only defined values, and no device has access to a new mapping.

mod blas;
mod device;
mod graphs;
mod header;
mod kernels;
mod memory;
mod streams;

use std::collections::HashMap;

use stand_in_core::{Driver, Machine, Outcome, Refusal, Vendor};

use crate::header::*;

static DRIVER: Driver<Cuda> = Driver::new();

stand_in_core::export_controls!(DRIVER);

#[derive(Default)]
struct Cuda {
    is_initialised: bool,
    /// How many references each device's primary context has.
    retained: HashMap<usize, u32>,
    /// Each page's device and flags.
    pages: HashMap<u64, (usize, [u8; 8])>,
    blas: HashMap<u64, blas::Handle>,
}

impl Vendor for Cuda {
    const NAME: &str = "Stand-in NVIDIA GPU";
    const ARCHITECTURE: &str = "sm_90";
    const VERSION: i32 = 13000;
    const RELAXED_MAY_WAIT: bool = true;

    fn status(refusal: Refusal) -> i32 {
        match refusal {
            Refusal::BadValue => CUDA_ERROR_INVALID_VALUE,
            Refusal::BadHandle => CUDA_ERROR_INVALID_HANDLE,
            Refusal::BadDevice => CUDA_ERROR_INVALID_DEVICE,
            Refusal::NotBound => CUDA_ERROR_INVALID_CONTEXT,
            Refusal::OutOfMemory => CUDA_ERROR_OUT_OF_MEMORY,
            Refusal::Lost => CUDA_ERROR_ILLEGAL_ADDRESS,
            Refusal::Unsupported => CUDA_ERROR_NOT_SUPPORTED,
            Refusal::Capturing => CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            Refusal::CaptureSpoilt => CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
            Refusal::Unknown => CUDA_ERROR_UNKNOWN,
            Refusal::Status(status) => status,
        }
    }
}

impl Cuda {
    fn is_retained(&self, device: usize) -> bool {
        self.retained.get(&device).is_some_and(|&references| references > 0)
    }
}

/// Enters a function that may be called at any time.
fn any_time(function: &'static str, body: impl FnOnce(&mut Machine, &mut Cuda) -> Outcome) -> i32 {
    DRIVER.enter(function, body)
}

/// Enters a function that must follow `cuInit`.
fn after_init(
    function: &'static str,
    body: impl FnOnce(&mut Machine, &mut Cuda) -> Outcome,
) -> i32 {
    any_time(function, |machine, cuda| {
        if !cuda.is_initialised {
            let refusal = Refusal::Status(CUDA_ERROR_NOT_INITIALIZED);
            return Err(machine.violation(refusal, "cuInit has not succeeded"));
        }
        body(machine, cuda)
    })
}

/// Enters a function that needs a current context, and gives it that context's device.
fn in_context(
    function: &'static str,
    body: impl FnOnce(&mut Machine, (&mut Cuda, usize)) -> Outcome,
) -> i32 {
    after_init(function, |machine, cuda| {
        let device = machine.bound()?;
        if !cuda.is_retained(device) {
            let refusal = Refusal::Status(CUDA_ERROR_CONTEXT_IS_DESTROYED);
            return Err(machine.violation(refusal, "the current context was released"));
        }
        body(machine, (cuda, device))
    })
}
