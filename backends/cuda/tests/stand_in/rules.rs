//! The stand-in rejects what `cuda.h` forbids. Without that, passing on it would prove nothing.

use std::ptr::null_mut;

use gpu_headroom_cuda::cudarc::driver::sys::CUresult::*;
use gpu_headroom_cuda::cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
use gpu_headroom_cuda::cudarc::driver::sys::*;
use gpu_headroom_cuda::cudarc::driver::{CudaContext, result};
use stand_in_launcher::{Controls, in_child};

use crate::{MANUAL, MIB, backend, on_device};

#[track_caller]
fn assert_broke(driver: &Controls, rule: &str) {
    let violations = driver.take_violations();
    assert!(violations.iter().any(|it| it.contains(rule)), "{rule:?} is not in {violations:?}");
}

#[test]
fn calls_need_an_initialised_driver_and_a_context_that_is_current_and_retained() {
    in_child("cuda", &[], |driver| unsafe {
        assert_eq!(cuDeviceGetCount(&mut 0), CUDA_ERROR_NOT_INITIALIZED);
        assert_broke(driver, "cuInit");
        assert_eq!(cuInit(0), CUDA_SUCCESS);
        assert_eq!(cuMemAlloc_v2(&mut 0, 1), CUDA_ERROR_INVALID_CONTEXT);
        assert_broke(driver, "not bound");
        drop(CudaContext::new(0).unwrap());
        assert_eq!(cuMemAlloc_v2(&mut 0, 1), CUDA_ERROR_CONTEXT_IS_DESTROYED);
        assert_broke(driver, "released");
    });
}

#[test]
fn handles_must_be_alive_and_of_the_current_context() {
    in_child("cuda", &[], |driver| unsafe {
        let elsewhere = CudaContext::new(1).unwrap().new_stream().unwrap();
        let context = CudaContext::new(0).unwrap();
        assert_eq!(cuStreamSynchronize(elsewhere.cu_stream()), CUDA_ERROR_INVALID_HANDLE);
        assert_broke(driver, "another context's");

        let stream = context.new_stream().unwrap().cu_stream();
        assert_eq!(cuStreamSynchronize(stream), CUDA_ERROR_INVALID_HANDLE);
        assert_broke(driver, "no stream");
        let event = context.new_event(None).unwrap().cu_event();
        assert_eq!(cuEventQuery(event), CUDA_ERROR_INVALID_HANDLE);
        assert_broke(driver, "no event");

        let address = result::malloc_sync(256).unwrap();
        assert_eq!(driver.leaks(), ["allocations: 1", "streams: 1"]);
        assert_eq!(cuMemFree_v2(address), CUDA_SUCCESS);
        assert_eq!(cuMemFree_v2(address), CUDA_ERROR_INVALID_VALUE);
        assert_broke(driver, "no allocation");
    });
}

#[test]
fn memory_is_not_reused_or_freed_in_flight() {
    in_child("cuda", &[MANUAL], |driver| unsafe {
        let context = CudaContext::new(0).unwrap();
        let streams = [(); 2].map(|()| context.new_stream().unwrap());
        let address = result::malloc_sync(256).unwrap();
        for stream in &streams {
            assert_eq!(cuMemsetD8Async(address, 1, 256, stream.cu_stream()), CUDA_SUCCESS);
        }
        assert_broke(driver, "Race");
        cuMemFree_v2(address);
        assert_broke(driver, "FreedInUse");
    });
}

#[test]
fn a_mapping_needs_access_and_goes_whole_before_its_page() {
    in_child("cuda", &[], |driver| unsafe {
        let device = backend().open(0).unwrap();
        let (paging, _current) = (device.paging().unwrap(), CudaContext::new(0).unwrap());
        let bytes = 4 * MIB;
        let address = paging.reserve(bytes as u64).unwrap();
        let page = paging.create_page(bytes as u64).unwrap();

        assert_eq!(cuMemMap(address, bytes, 0, page.0, 0), CUDA_SUCCESS);
        assert_eq!(cuMemsetD8Async(address, 1, 1, null_mut()), CUDA_ERROR_INVALID_VALUE);
        assert_broke(driver, "access");
        assert_eq!(cuMemUnmap(address, bytes / 2), CUDA_ERROR_INVALID_VALUE);
        assert_broke(driver, "cuMemUnmap");
        assert_eq!(cuMemAddressFree(address, bytes), CUDA_ERROR_INVALID_VALUE);
        assert_broke(driver, "cuMemAddressFree");

        let statuses =
            [cuMemUnmap(address, bytes), cuMemRelease(page.0), cuMemAddressFree(address, bytes)];
        assert_eq!(statuses, [CUDA_SUCCESS; 3]);
    });
}

#[test]
fn allocating_spoils_a_strict_capture() {
    on_device(&[], |_, driver| unsafe {
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        stream.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        assert_eq!(cuMemAlloc_v2(&mut 0, 1), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        assert_broke(driver, "relaxed");
        let ended = cuStreamEndCapture(stream.cu_stream(), &mut null_mut());
        assert_eq!(ended, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        Ok(())
    });
}
