//! A library that will not do gives a reason, and one that lacks only extras is still used.

use std::path::Path;
use std::process::Command;

use gpu_core::registry::backend;
use gpu_headroom::ErrorKind::Unavailable;
use gpu_headroom::{DriverKind, Gpu, GraphSupport};
use stand_in_launcher::{Controls, StandIn, in_child, in_child_with};

use crate::{function, refused, round_trip, tell};

#[track_caller]
fn assert_reason(name: &str, reason: &str) {
    refused(backend(name).unwrap().probe(), Unavailable, reason);
    refused(gpu_headroom::open(name), Unavailable, reason);
}

fn without(name: &str, symbol: &str, body: impl FnOnce()) {
    let prepare = |command: &mut Command, folder: &Path| {
        let whole = StandIn::build(name).unwrap();
        whole.without_symbol(symbol, folder).unwrap().apply(command);
    };
    in_child_with(prepare, body);
}

#[test]
fn an_ascend_library_that_cannot_be_loaded() {
    let prepare = |command: &mut Command, folder: &Path| {
        std::fs::write(folder.join("libacl_rt.so"), "").unwrap();
        std::fs::write(folder.join("libascendcl.so"), "").unwrap();
        command.env("LD_LIBRARY_PATH", folder);
    };
    in_child_with(prepare, || {
        assert_reason("ascend", "the Ascend runtime cannot be loaded: libacl_rt.so: ");
        let error = gpu_headroom::ascend::error("aclrtMalloc", 207001);
        assert_eq!(error.kind(), gpu_headroom::ErrorKind::OutOfMemory);
    });
}

#[test]
fn hip_5_is_too_old() {
    in_child("rocm", &[("HEADROOM_STAND_IN_VERSION", "50731921")], |_| {
        assert_reason("rocm", "too old: its API is 5.7, and 6.0 is needed");
    });
}

#[test]
fn hip_short_of_a_symbol() {
    without("rocm", "hipMemSetAccess", || {
        assert_reason("rocm", "lacks the symbol hipMemSetAccess")
    });
}

#[test]
fn hip_with_no_device() {
    in_child("rocm", &[("HEADROOM_STAND_IN_DEVICES", "0")], |_| {
        assert_reason("rocm", "sees no device: hipInit failed with hipErrorNoDevice (100)");
    });
}

#[test]
fn the_hip_runtime_that_is_in_the_process_already_is_preferred() {
    // Two copies: a HIP 7 that lacks a symbol, and a whole HIP 6.
    let prepare = |command: &mut Command, folder: &Path| {
        let whole = StandIn::build("rocm").unwrap();
        let broken = whole.without_symbol("hipMemSetAccess", folder).unwrap();
        let six = broken.folder().join("libamdhip64.so.6");
        std::fs::remove_file(&six).unwrap();
        std::fs::copy(whole.library(), &six).unwrap();
        broken.apply(command).env("HEADROOM_STAND_IN_LIBRARY", six);
    };
    in_child_with(prepare, || {
        Controls::attach().unwrap();
        round_trip(&gpu_headroom::open("rocm").unwrap()).unwrap();
    });
}

#[test]
fn acl_short_of_an_essential_symbol() {
    without("ascend", "aclrtCreateEventExWithFlag", || {
        let reason = "too old: this ACL 1.15.0 library lacks the symbol aclrtCreateEventExWithFlag";
        assert_reason("ascend", reason);
    });
}

#[test]
fn acl_with_no_device() {
    in_child("ascend", &[("HEADROOM_STAND_IN_DEVICES", "0")], |_| {
        assert_reason(
            "ascend",
            "sees no device: aclrtGetDeviceCount failed with error code 207004",
        );
    });
}

#[test]
fn acl_that_does_not_start() {
    in_child("ascend", &[("HEADROOM_STAND_IN_FAIL", "aclInit=500000")], |_| {
        assert_reason("ascend", "cannot be used: aclInit failed with error code 500000");
    });
}

#[test]
fn acl_that_another_library_has_started() {
    in_child("ascend", &[], |_| {
        tell("aclInit", std::ptr::null::<u8>());
        round_trip(&gpu_headroom::open("ascend").unwrap()).unwrap();
    });
}

#[test]
fn acl_without_capture_still_works() {
    without("ascend", "aclmdlRICaptureEnd", || {
        let gpu = gpu_headroom::open("ascend").unwrap();
        assert_eq!(gpu.info().graphs, GraphSupport::Absent);
        round_trip(&gpu).unwrap();
    });
}

#[test]
fn acl_without_virtual_memory_still_works() {
    without("ascend", "aclrtUnmapMem", || {
        let gpu = gpu_headroom::open("ascend").unwrap();
        assert!(gpu.device().paging().is_none());
        round_trip(&gpu).unwrap();
    });
}

#[test]
fn an_ascend_probe_opens_no_device() {
    in_child("ascend", &[("HEADROOM_STAND_IN_FAIL", "aclrtSetDevice=507033")], |_| {
        let info = backend("ascend").unwrap().probe().unwrap().remove(1);
        assert_eq!((&*info.name, info.total_memory), ("Ascend910B3", 4 << 30));
        assert_eq!((info.alignment, info.padding, info.driver), (64, 32, DriverKind::StandIn));
    });
}

#[test]
fn an_older_acl_is_probed_by_opening_a_device_for_a_moment() {
    without("ascend", "aclrtGetDeviceInfo", || {
        assert_eq!(backend("ascend").unwrap().probe().unwrap()[1].total_memory, 4 << 30);
        let current = function::<unsafe extern "C" fn(&mut u64) -> i32>("aclrtGetCurrentContext");
        assert_eq!(unsafe { current(&mut 0) }, 107002, "a device was left open");
    });
}

#[test]
fn on_an_older_acl_one_broken_device_leaves_the_others_usable() {
    without("ascend", "aclrtGetDeviceInfo", || {
        Controls::attach().unwrap().lose(0);
        round_trip(&Gpu::builder().backend("ascend").device(1).open().unwrap()).unwrap();
        assert_eq!(backend("ascend").unwrap().probe().unwrap().len(), 2);
    });
}

#[test]
fn opening_an_ascend_device_touches_no_other() {
    without("ascend", "aclrtGetDeviceInfo", || {
        Gpu::builder().backend("ascend").device(1).open().unwrap();
        assert_eq!(Controls::attach().unwrap().calls(0, "Memory"), 0);
    });
}
