//! A driver that will not do gives a reason.

use std::path::Path;
use std::process::Command;

use gpu_core::ErrorKind::{InvalidInput, Unavailable};
use gpu_core::device::DriverKind;
use gpu_headroom_cuda as cuda;
use gpu_headroom_cuda::cudarc::driver::DriverError;
use gpu_headroom_cuda::cudarc::driver::sys::{self, CUresult};
use stand_in_launcher::{StandIn, in_child, in_child_with};

use crate::{assert_error, backend, open};

#[track_caller]
fn assert_unavailable(reason: &str) {
    assert_error(backend().probe(), Unavailable, reason);
    assert_error(backend().open(0), Unavailable, reason);
}

fn lacking(symbol: &str) -> impl FnOnce(&mut Command, &Path) {
    move |command, folder| {
        StandIn::build("cuda").unwrap().without_symbol(symbol, folder).unwrap().apply(command);
    }
}

#[test]
fn a_probe_describes_each_device_and_makes_no_context() {
    let settings = [("HEADROOM_STAND_IN_NAME", "H100"), ("HEADROOM_STAND_IN_CAPACITY", "80GiB")];
    in_child("cuda", &settings, |_| {
        let devices = backend().probe().unwrap();
        assert_eq!(devices.iter().map(|info| info.index).collect::<Vec<_>>(), [0, 1]);
        let info = &devices[1];
        assert_eq!((&*info.name, info.total_memory), ("H100", 80 << 30));
        assert_eq!(info.architecture.as_deref(), Some("sm_90"));
        assert_eq!(info.driver, DriverKind::StandIn);

        let (mut flags, mut is_active) = (0, 1);
        unsafe { sys::cuDevicePrimaryCtxGetState(0, &mut flags, &mut is_active) }.result().unwrap();
        assert_eq!(is_active, 0);
        assert_error(backend().open(2), InvalidInput, "no device 2");
    });
}

#[test]
fn a_library_that_cannot_be_loaded() {
    // The loader stops at these files, so the test holds on a machine with a driver too.
    let damage = |command: &mut Command, folder: &Path| {
        for name in ["libcuda.so", "libcuda.so.1"] {
            std::fs::write(folder.join(name), "").unwrap();
        }
        command.env("LD_LIBRARY_PATH", folder);
    };
    in_child_with(damage, || {
        assert_unavailable("the NVIDIA driver cannot be loaded");
        assert_unavailable("libcuda.so.1");
        // cudarc panics on formatting this error here.
        let error = cuda::error(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY));
        assert_eq!(format!("{error:?}"), "OutOfMemory: a CUDA call failed with CUDA error 2");
    });
}

#[test]
fn a_driver_that_is_too_old() {
    in_child("cuda", &[("HEADROOM_STAND_IN_VERSION", "11030")], |_| {
        assert_unavailable("too old: its API is 11.3, and 11.4 is needed");
    });
}

#[test]
fn a_driver_short_of_a_symbol() {
    in_child_with(lacking("cuMemSetAccess"), || assert_unavailable("the symbol cuMemSetAccess"));
}

#[test]
fn a_driver_short_of_a_symbol_that_only_cudarc_calls() {
    const SYMBOL: &str = "cuDevicePrimaryCtxRelease_v2";
    in_child_with(lacking(SYMBOL), || assert_unavailable(SYMBOL));
}

#[test]
fn a_cublas_short_of_a_symbol() {
    in_child_with(lacking("cublasCreate_v2"), || {
        let stream = open(0).unwrap().stream().unwrap();
        let handle = cuda::lend(&stream, |lender| lender.blas().map(drop));
        assert_error(handle, Unavailable, "cuBLAS lacks the symbol cublasCreate_v2");
    });
}

#[test]
fn a_driver_with_no_device() {
    in_child("cuda", &[("HEADROOM_STAND_IN_DEVICES", "0")], |_| {
        assert_unavailable("sees no device: cuInit failed with CUDA_ERROR_NO_DEVICE (100)");
    });
}

#[test]
fn the_toolkits_stub() {
    in_child("cuda", &[("HEADROOM_STAND_IN_FAIL", "cuDriverGetVersion=34")], |_| {
        assert_unavailable("take its `stubs` folder off the library path");
    });
}

#[test]
fn a_driver_that_does_not_match_its_kernel_module() {
    in_child("cuda", &[("HEADROOM_STAND_IN_FAIL", "cuInit=803")], |_| {
        assert_unavailable("cannot be used: cuInit failed with CUDA error 803");
    });
}
