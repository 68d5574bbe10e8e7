//! ROCm's virtual memory: the self-test, and pages that are made of chunks.

use gpu_headroom::ErrorKind::{Other, OutOfMemory};
use gpu_headroom::rocm::RocmDevice;

use crate::{MIB, SMALL, on, refused, round_trip};

const PAGING: (&str, &str) = ("HEADROOM_ROCM_PAGING", "1");

/// Four chunks.
const PAGE: u64 = 8 * MIB as u64;

fn assert_segments_are_used(variables: &[(&str, &str)], reason: &str) {
    on("rocm", variables, |gpu, driver| {
        let why = RocmDevice::of(gpu)?.why_no_paging().unwrap();
        assert!(why.contains(reason), "{why}");
        round_trip(gpu)?;
        assert_ne!(driver.calls(0, "Allocate"), 0);
        Ok(())
    });
}

#[test]
fn it_is_off_unless_asked_for() {
    assert_segments_are_used(&[("HEADROOM_ROCM_PAGING", "0")], "off unless HEADROOM_ROCM_PAGING=1");
}

#[test]
fn a_runtime_that_keeps_released_memory_fails_the_self_test() {
    let rocm_6_4_0 = ("HEADROOM_STAND_IN_VERSION", "60443482");
    assert_segments_are_used(&[PAGING, rocm_6_4_0], "released memory does not return");
}

#[test]
fn a_runtime_that_loses_writes_fails_the_self_test() {
    assert_segments_are_used(&[PAGING, ("HEADROOM_STAND_IN_ARCH", "gfx1201")], "was lost");
}

#[test]
fn a_runtime_that_refuses_access_fails_the_self_test() {
    let refusal = ("HEADROOM_STAND_IN_FAIL", "hipMemSetAccess=1");
    assert_segments_are_used(&[PAGING, refusal], "hipMemSetAccess failed");
}

#[test]
fn a_device_without_virtual_memory_fails_the_self_test() {
    assert_segments_are_used(&[PAGING, ("HEADROOM_STAND_IN_PAGING", "0")], "hipErrorNotSupported");
}

#[test]
fn a_sound_runtime_pages_and_the_self_test_leaves_nothing_behind() {
    on("rocm", &[PAGING], |gpu, driver| {
        assert_eq!((RocmDevice::of(gpu)?.why_no_paging(), driver.live_bytes(0)), (None, 0));
        // Large enough for the pool's pages to grow.
        drop(gpu.stream()?.zeros::<u8>(1024 * MIB)?);
        assert_eq!(driver.calls(0, "Allocate"), 0);
        Ok(())
    });
}

#[test]
fn a_page_that_only_partly_fits_takes_nothing() {
    on("rocm", &[PAGING, SMALL], |gpu, driver| {
        driver.co_tenant_take(0, 60 * MIB as u64);
        refused(gpu.device().paging().unwrap().create_page(PAGE), OutOfMemory, "asked for 8");
        assert_eq!(driver.live_bytes(0), 0);
        Ok(())
    });
}

#[test]
fn a_failure_among_a_pages_chunks_never_leaves_it_half_done() {
    on("rocm", &[PAGING], |gpu, driver| unsafe {
        let paging = gpu.device().paging().unwrap();
        let (address, page) = (paging.reserve(PAGE)?, paging.create_page(PAGE)?);
        driver.command("fail 0 Map Other 3");
        refused(paging.map(address, page, PAGE), Other, "hipMemMap");
        paging.map(address, page, PAGE)?;

        // The chunks that stay mapped go before anything else is mapped.
        driver.command("fail 0 Unmap Other 2");
        paging.unmap(address, PAGE)?;
        driver.fail_next(0, "Unmap", "Other");
        refused(paging.map(address, page, PAGE), Other, "hipMemUnmap");
        paging.map(address, page, PAGE)?;
        paging.unmap(address, PAGE)?;

        driver.command("fail 0 DestroyPage Other 3");
        paging.destroy_page(page, PAGE)?;
        assert_eq!(driver.live_bytes(0), PAGE / 2);
        paging.unreserve(address, PAGE)?;
        assert_eq!(driver.live_bytes(0), 0);
        Ok(())
    });
}

#[test]
fn a_runtime_that_confines_a_fill_to_one_mapping_fails_the_self_test() {
    let rocm_6_3 = ("HEADROOM_STAND_IN_VERSION", "60342134");
    assert_segments_are_used(&[PAGING, rocm_6_3], "hipMemsetAsync failed");
}

#[test]
fn the_self_test_tries_every_kind_of_work() {
    on("rocm", &[PAGING], |_, driver| {
        for call in ["Fill", "CopyToDevice", "CopyOnDevice", "CopyToHost"] {
            assert_ne!(driver.calls(0, call), 0, "{call}");
        }
        Ok(())
    });
}
