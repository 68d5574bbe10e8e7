//! A stand-in for the Ascend runtime and its operator library. `stand-in-core` lists its settings
//! and commands. `ARCH` is the chip's name, and `VERSION=11500` is ACL 1.15.0.
//!
//! To the core's rules it adds those of ACL's headers and documentation:
//!
//! - `aclInit` comes first, and only once. Most calls need a current context, which lives while its
//!   device has been set more often than reset. A thread cannot be unbound.
//! - No size is zero, a copy on the device is between multiples of 64 bytes, and a free waits for
//!   nothing.
//! - A stream is used in its own context, has its failure mode set once, and is idle when it is
//!   destroyed. So is a model.
//! - Only an event with `ACL_EVENT_SYNC` can be waited for by a stream.
//! - A device has 1984 streams and 65536 pending events; an `Ascend310P` has 1024 and 1023.
//! - A failure leaves text on its thread, which piles up until it is read.

mod device;
mod graphs;
mod header;
mod memory;
mod operators;
mod streams;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use stand_in_core::{Driver, Machine, Outcome, Refusal, Vendor};

use crate::header::*;

static DRIVER: Driver<Acl> = Driver::new();

stand_in_core::export_controls!(DRIVER);

thread_local! {
    static UNREAD: RefCell<String> = const { RefCell::new(String::new()) };
}

#[derive(Default)]
struct Acl {
    is_initialised: bool,
    /// How often each device has been set, less how often it has been reset.
    references: HashMap<usize, u32>,
    /// Each stream's device, and whether its failure mode has been set.
    streams: HashMap<aclrtStream, (usize, bool)>,
    sync_events: HashSet<aclrtEvent>,
    /// For each device, the events that may still hold one of the hardware's.
    recorded: HashMap<usize, HashSet<aclrtEvent>>,
    /// An event of the stand-in's own behind each model's latest launch.
    launches: HashMap<aclmdlRI, u64>,
    operators: operators::Books,
}

impl Vendor for Acl {
    const NAME: &str = "Stand-in Ascend NPU";
    const ARCHITECTURE: &str = "Ascend910B3";
    const VERSION: i32 = 11500;

    fn status(refusal: Refusal) -> i32 {
        match refusal {
            Refusal::BadValue => ACL_ERROR_RT_PARAM_INVALID,
            Refusal::BadHandle => ACL_ERROR_RT_INVALID_HANDLE,
            Refusal::BadDevice => ACL_ERROR_RT_INVALID_DEVICEID,
            Refusal::NotBound => ACL_ERROR_RT_CONTEXT_NULL,
            Refusal::OutOfMemory => ACL_ERROR_RT_MEMORY_ALLOCATION,
            Refusal::Lost => ACL_ERROR_RT_AICORE_EXCEPTION,
            Refusal::Unsupported => ACL_ERROR_RT_FEATURE_NOT_SUPPORT,
            Refusal::Capturing => ACL_ERROR_RT_STREAM_CAPTURED,
            Refusal::CaptureSpoilt => ACL_ERROR_RT_STREAM_CAPTURE_INVALIDATED,
            Refusal::Unknown => ACL_ERROR_RT_INTERNAL_ERROR,
            Refusal::Status(status) => status,
        }
    }
}

impl Acl {
    fn is_set(&self, device: usize) -> bool {
        self.references.get(&device).is_some_and(|&references| references > 0)
    }
}

/// Enters a function that may be called at any time.
fn any_time(function: &'static str, body: impl FnOnce(&mut Machine, &mut Acl) -> Outcome) -> i32 {
    let status = DRIVER.enter(function, body);
    if let Some((_, text)) = words(status).filter(|_| status != ACL_SUCCESS) {
        let line = format!("{function}: {}\n", text.to_string_lossy());
        // A buffer may drop while its thread's other locals do.
        _ = UNREAD.try_with(|unread| unread.borrow_mut().push_str(&line));
    }
    status
}

/// Enters a function that must follow `aclInit`.
fn after_init(function: &'static str, body: impl FnOnce(&mut Machine, &mut Acl) -> Outcome) -> i32 {
    any_time(function, |machine, acl| match acl.is_initialised {
        true => body(machine, acl),
        false => Err(machine.violation(Refusal::Status(ACL_ERROR_UNINITIALIZE), "no aclInit yet")),
    })
}

/// Enters a function that needs a current context, and gives it that context's device.
fn in_context(
    function: &'static str,
    body: impl FnOnce(&mut Machine, (&mut Acl, usize)) -> Outcome,
) -> i32 {
    after_init(function, |machine, acl| match machine.bound()? {
        device if acl.is_set(device) => body(machine, (acl, device)),
        _ => Err(machine.violation(Refusal::NotBound, "the thread's device was reset")),
    })
}
