//! Pages, segments and graphs under the pool.

use std::sync::Arc;

use gpu_core::ErrorKind::{InvalidInput, OutOfMemory};
use gpu_core::pool::PoolOptions;
use gpu_core::{Buffer, Context, Result, Stream};
use gpu_headroom_cuda::CudaDevice;
use gpu_headroom_cuda::cudarc::driver::sys;
use gpu_pool::Pool;
use stand_in_launcher::in_child;

use crate::{MANUAL, MIB, SMALL, assert_error, backend, kernel, launch, on_device, open};

/// Fills the device with blocks of 4 MiB, and frees every other one.
fn fragment(stream: &Stream) -> Result<Vec<Buffer>> {
    let blocks: Result<Vec<Buffer>> = (0..16).map(|_| stream.alloc(4 * MIB)).collect();
    Ok(blocks?.into_iter().step_by(2).collect())
}

#[test]
fn pages_move_to_serve_a_block_that_fits_in_no_hole() {
    on_device(&[SMALL, MANUAL], |gpu, driver| {
        let stream = gpu.stream()?;
        let mut kept = fragment(&stream)?;
        kept.iter_mut().try_for_each(|block| stream.fill(block, 1))?;
        let pages = driver.calls(0, "CreatePage");

        let mut large = stream.alloc::<u8>(32 * MIB)?;
        stream.fill(&mut large, 2)?;
        assert_eq!(stream.read(large.slice(2 * MIB - 1..2 * MIB + 1)?)?, [2, 2]);
        assert_eq!(stream.read(kept[7].slice(..2)?)?, [1, 1]);
        assert_eq!((driver.calls(0, "CreatePage"), driver.calls(0, "Allocate")), (pages, 0));

        drop((kept, large));
        gpu.trim(0)?;
        assert_eq!(driver.live_bytes(0), 0);
        Ok(())
    });
}

#[test]
fn a_device_with_no_virtual_memory_gets_segments() {
    on_device(&[SMALL, ("HEADROOM_STAND_IN_PAGING", "0")], |gpu, driver| {
        let stream = gpu.stream()?;
        assert_eq!(stream.read(&stream.alloc_from(&[1, 2, 3])?)?, [1, 2, 3]);
        assert_eq!((gpu.stats().page_size, driver.calls(0, "Allocate")), (None, 1));
        Ok(())
    });
}

#[test]
fn a_shortfall_names_what_others_hold() {
    on_device(&[SMALL], |gpu, driver| {
        let stream = gpu.stream()?;
        driver.co_tenant_take(0, 40 << 20);
        let error = assert_error(stream.alloc::<u8>(32 * MIB), OutOfMemory, "held by others");
        assert_eq!(error.shortfall().unwrap().held_by_others, 40 << 20);
        driver.co_tenant_return(0, 40 << 20);
        stream.alloc::<u8>(32 * MIB).map(drop)
    });
}

#[test]
fn a_graph_replays_kernels_on_memory_that_was_mapped_during_the_capture() {
    on_device(&[MANUAL], |gpu, driver| {
        let (stream, copy) = (gpu.stream()?, kernel(gpu, "stand_in_copy")?);
        let mut input = stream.alloc_from(&[0_u32; 3])?;
        let maps = driver.calls(0, "Map");
        let (mut graph, output) = gpu.capture(|on| -> Result<_> {
            let (mut scratch, mut output) = (on.alloc(4 * MIB)?, on.alloc(3)?);
            launch(&copy, on, (&input).into(), scratch.slice_mut(..3)?)?;
            launch(&copy, on, scratch.slice(..3)?, (&mut output).into())?;
            Ok(output)
        })?;
        assert!(driver.calls(0, "Map") > maps);

        for values in [[1, 2, 3], [4, 5, 6]] {
            stream.write(&values, &mut input)?;
            gpu.trim(0)?;
            graph.launch(&stream)?;
            assert_eq!(stream.read(&output)?, values);
        }
        Ok(())
    });
}

fn assert_segments_serve_where(refusal: &str) {
    on_device(&[("HEADROOM_STAND_IN_FAIL", refusal)], |gpu, _| {
        let stream = gpu.stream()?;
        assert_eq!(stream.read(&stream.alloc_from(&[1, 2, 3])?)?, [1, 2, 3]);
        assert_eq!(gpu.stats().page_size, None);
        Ok(())
    });
}

#[test]
fn a_device_that_claims_virtual_memory_but_reserves_none_gets_segments() {
    assert_segments_serve_where("cuMemAddressReserve=801");
}

#[test]
fn a_device_that_creates_no_page_gets_segments() {
    assert_segments_serve_where("cuMemCreate=801");
}

#[test]
fn a_device_that_grants_no_access_gets_segments() {
    assert_segments_serve_where("cuMemSetAccess=801");
}

#[test]
fn a_device_that_is_full_when_it_opens_still_pages() {
    in_child("cuda", &[SMALL], |driver| {
        driver.co_tenant_take(0, u64::MAX);
        assert!(open(0).unwrap().stats().page_size.is_some());
    });
}

fn assert_rdma_flag(architecture: &str, expected: u8) {
    on_device(&[("HEADROOM_STAND_IN_ARCH", architecture)], |gpu, _| unsafe {
        let paging = gpu.device().paging().unwrap();
        let page = paging.create_page(paging.granularity())?;
        let mut kind = std::mem::MaybeUninit::uninit();
        sys::cuMemGetAllocationPropertiesFromHandle(kind.as_mut_ptr(), page.0).result().unwrap();
        assert_eq!(kind.assume_init().allocFlags.gpuDirectRDMACapable, expected);
        paging.destroy_page(page, paging.granularity())
    });
}

#[test]
fn pages_are_fit_for_rdma_where_the_device_has_it() {
    assert_rdma_flag("sm_90", 1);
}

#[test]
fn pages_do_not_ask_for_rdma_elsewhere() {
    assert_rdma_flag("sm_89", 0);
}

#[test]
fn an_integrated_device_counts_what_the_host_can_reclaim() {
    let under_a_page_cache =
        [SMALL, ("HEADROOM_STAND_IN_UNREPORTED", "64MiB"), ("HEADROOM_STAND_IN_INTEGRATED", "1")];
    on_device(&under_a_page_cache, |gpu, _| {
        assert_eq!(gpu.memory()?.free, 64 << 20);
        Ok(())
    });
}

#[test]
fn memory_that_the_reading_leaves_out_is_still_used() {
    on_device(&[SMALL, ("HEADROOM_STAND_IN_UNREPORTED", "48MiB")], |gpu, _| {
        let stream = gpu.stream()?;
        let _most = stream.alloc::<u8>(56 * MIB)?;
        assert_error(stream.alloc::<u8>(16 * MIB), OutOfMemory, "asked for 16");
        Ok(())
    });
}

#[test]
fn a_reserve_is_kept_even_where_the_reading_is_low() {
    in_child("cuda", &[SMALL, ("HEADROOM_STAND_IN_UNREPORTED", "48MiB")], |driver| {
        let mut options = PoolOptions::default();
        options.reserve = 8 << 20;
        let pool = Pool::new(backend().open(0).unwrap(), &options).unwrap();
        let stream = Context::new(Arc::new(pool)).stream().unwrap();
        driver.co_tenant_take(0, 8 << 20);
        let _most = stream.alloc::<u8>(44 * MIB).unwrap();
        assert_error(stream.alloc::<u8>(8 * MIB), OutOfMemory, "asked for 8");
    });
}

#[test]
fn a_reading_that_fails_sets_no_limit() {
    on_device(&[("HEADROOM_STAND_IN_FAIL", "cuMemGetInfo_v2=1")], |gpu, _| {
        gpu.stream()?.alloc::<u8>(8 * MIB).map(drop)
    });
}

#[test]
fn what_the_context_takes_counts_as_held_by_others() {
    on_device(&[SMALL, ("HEADROOM_STAND_IN_CONTEXT", "24MiB")], |gpu, _| {
        let error = assert_error(gpu.stream()?.alloc::<u8>(48 * MIB), OutOfMemory, "asked for 48");
        assert_eq!(error.shortfall().unwrap().held_by_others, 24 << 20);
        Ok(())
    });
}

#[test]
fn a_peer_reaches_present_and_future_pages() {
    on_device(&[], |gpu, driver| {
        let stream = gpu.stream()?;
        let is_open = |to: &Buffer| driver.command(&format!("can-access 1 {}", to.raw_address()));
        let present = stream.alloc(MIB)?;
        assert_eq!(is_open(&present), "0");
        CudaDevice::of(gpu)?.allow_peer(1)?;
        assert_eq!([&present, &stream.alloc(8 * MIB)?].map(is_open), ["1", "1"]);
        assert_error(CudaDevice::of(gpu)?.allow_peer(2), InvalidInput, "no device 2");
        Ok(())
    });
}
