//! A stand-in for `libamdhip64`. `stand-in-core` lists its settings and commands.
//!
//! To the core's rules it adds those of HIP's header and source. A thread starts on device 0, and
//! keeps its last error, which before HIP 7 may be "not ready". A free waits for the whole device, and destroying a stream waits for its
//! work. An event needs the stream that it was recorded on, alive and not capturing.
//!
//! It also has the defects that were found in ROCm's virtual memory:
//!
//! | Where | Defect |
//! |---|---|
//! | always | access is refused to a mapping whose size is not that of the first |
//! | `VERSION` below 60400000 | a fill may not leave its mapping |
//! | `VERSION=60443482` (ROCm 6.4.0) | released memory never returns |
//! | `ARCH=gfx1201` | the first fill after a mapping is lost |

mod device;
mod header;
mod launches;
mod memory;
mod streams;

use std::cell::Cell;
use std::collections::HashMap;

use stand_in_core::{Driver, Machine, Outcome, Refusal, SimBuilder, Vendor};

use crate::header::*;

const ROCM_6_4: i32 = 60_400_000;
const ROCM_7: i32 = 70_000_000;

static DRIVER: Driver<Hip> = Driver::new();

stand_in_core::export_controls!(DRIVER);

thread_local! {
    static LAST_ERROR: Cell<hipError_t> = const { Cell::new(hipSuccess) };
}

#[derive(Default)]
struct Hip {
    recorded_on: HashMap<hipEvent_t, hipStream_t>,
    first_mapping_size: Option<usize>,
    has_fresh_mapping: bool,
}

impl Vendor for Hip {
    const NAME: &str = "Stand-in AMD GPU";
    const ARCHITECTURE: &str = "gfx950:sramecc+:xnack-";
    const VERSION: i32 = 70_125_424;

    fn status(refusal: Refusal) -> i32 {
        match refusal {
            Refusal::BadValue => hipErrorInvalidValue,
            Refusal::BadHandle => hipErrorInvalidHandle,
            Refusal::BadDevice | Refusal::NotBound => hipErrorInvalidDevice,
            Refusal::OutOfMemory => hipErrorOutOfMemory,
            Refusal::Lost => hipErrorIllegalAddress,
            Refusal::Unsupported => hipErrorNotSupported,
            Refusal::Capturing => hipErrorStreamCaptureUnsupported,
            Refusal::CaptureSpoilt => hipErrorStreamCaptureInvalidated,
            Refusal::Unknown => hipErrorUnknown,
            Refusal::Status(status) => status,
        }
    }

    fn tune(device: SimBuilder) -> SimBuilder {
        device.free_completes_all(true)
    }
}

/// Enters a function that needs no device.
fn any_time(function: &'static str, body: impl FnOnce(&mut Machine, &mut Hip) -> Outcome) -> i32 {
    let mut is_hip_7 = true;
    let status = DRIVER.enter(function, |machine, hip| {
        is_hip_7 = machine.settings().version >= ROCM_7;
        body(machine, hip)
    });
    if status != hipSuccess && !(is_hip_7 && status == hipErrorNotReady) {
        LAST_ERROR.set(status);
    }
    status
}

/// Enters any other function, and gives it the thread's device.
fn on_device(
    function: &'static str,
    body: impl FnOnce(&mut Machine, (&mut Hip, usize)) -> Outcome,
) -> i32 {
    any_time(function, |machine, hip| {
        let first = machine.device(0).or(Err(Refusal::Status(hipErrorNoDevice)))?;
        body(machine, (hip, machine.current().unwrap_or(first)))
    })
}
