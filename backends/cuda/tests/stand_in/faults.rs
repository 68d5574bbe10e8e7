//! Driver failures reach the caller with their kind, and leave nothing behind.

use gpu_core::ErrorKind::{DeviceLost, HostOutOfMemory, Other, OutOfMemory};
use gpu_core::{DriverCode, Result};
use stand_in_launcher::{Controls, StandIn, in_child_with};

use crate::{MIB, assert_error, on_device, open};

#[test]
fn a_failure_at_each_step_of_growth_leaves_the_pool_whole() {
    on_device(&[], |gpu, driver| {
        let stream = gpu.stream()?;
        for function in ["cuMemAddressReserve", "cuMemCreate", "cuMemMap", "cuMemSetAccess"] {
            // The pool asks for ever fewer addresses before it gives up.
            let tries = if function == "cuMemAddressReserve" { 64 } else { 1 };
            (0..tries).for_each(|_| driver.fail_function(function, 999));
            let message = format!("{function} failed with CUDA_ERROR_UNKNOWN (999)");
            assert_error(stream.alloc::<u8>(8 * MIB), Other, &message);
            driver.clear_faults();

            assert_eq!(stream.read(stream.zeros::<u8>(8 * MIB)?.slice(..1)?)?, [0]);
            gpu.trim(0)?;
            assert_eq!(driver.live_bytes(0), 0, "after {function}");
        }
        Ok(())
    });
}

#[test]
fn lack_of_device_memory_and_of_pinned_memory_are_told_apart() {
    on_device(&[], |gpu, driver| {
        let device = gpu.device();
        driver.fail_function("cuMemAlloc_v2", 2);
        let error = assert_error(device.allocate(1 << 20), OutOfMemory, "asked for 1");
        assert_eq!(error.code(), Some(DriverCode::new("cuda", 2)));
        for status in [1, 2, 304] {
            driver.fail_function("cuMemHostAlloc", status);
            assert_error(device.allocate_pinned(MIB), HostOutOfMemory, "cannot pin");
        }
        Ok(())
    });
}

#[test]
fn a_status_from_a_newer_driver_keeps_its_number() {
    on_device(&[], |gpu, driver| {
        driver.fail_function("cuStreamCreate", 4321);
        let error = assert_error(gpu.stream(), Other, "cuStreamCreate failed with CUDA error 4321");
        assert_eq!(error.code(), Some(DriverCode::new("cuda", 4321)));
        Ok(())
    });
}

#[test]
fn a_poll_reports_a_lost_device_and_so_does_every_later_call() {
    on_device(&[], |gpu, driver| {
        let stream = gpu.stream()?;
        let event = stream.record()?;
        driver.lose(0);
        assert_error(event.is_complete(), DeviceLost, "CUDA_ERROR_ILLEGAL_ADDRESS");
        assert_error(stream.alloc::<u8>(1), DeviceLost, "cuEventQuery");
        assert_error(gpu.stream(), DeviceLost, "cuEventQuery");
        Ok(())
    });
}

#[test]
fn a_graph_that_cannot_be_instantiated_is_destroyed() {
    on_device(&[], |gpu, driver| {
        let capture = || gpu.capture(|on| -> Result<_> { on.zeros::<u8>(MIB) });
        driver.fail_function("cuGraphInstantiateWithFlags", 2);
        assert_error(capture(), OutOfMemory, "cuGraphInstantiateWithFlags");
        capture()?.0.launch(&gpu.stream()?)
    });
}

#[test]
fn an_uncorrectable_link_error_loses_the_device() {
    on_device(&[], |gpu, driver| {
        let stream = gpu.stream()?;
        driver.command("lose 0 220");
        assert_error(stream.synchronize(), DeviceLost, "220");
        Ok(())
    });
}

/// The handle is leaked with its dead context, so this does not look for leaks.
#[test]
fn a_lost_device_closes_without_a_panic_from_its_cublas_handle() {
    let stand_in = |command: &mut _, _: &_| _ = StandIn::build("cuda").unwrap().apply(command);
    in_child_with(stand_in, || {
        let stream = open(0).unwrap().stream().unwrap();
        gpu_headroom_cuda::lend(&stream, |lender| lender.blas().map(drop)).unwrap();
        Controls::attach().unwrap().lose(0);
        drop(stream);
    });
}
