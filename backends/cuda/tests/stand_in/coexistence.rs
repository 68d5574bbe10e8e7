//! Sharing a process with other users of the driver.

use std::{ptr, thread};

use gpu_core::ErrorKind::InvalidInput;
use gpu_core::Result;
use gpu_core::pool::Sharing::Shared;
use gpu_headroom_cuda::cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
use gpu_headroom_cuda::cudarc::driver::{CudaContext, result, sys};
use gpu_headroom_cuda::{self as cuda, adopt_stream};
use stand_in_launcher::in_child;

use crate::{MANUAL, MIB, assert_error, on_device, open};

fn use_a_device_from_open_to_close() -> Result<()> {
    let stream = open(0)?.stream()?;
    assert_eq!(stream.read(&stream.alloc_from(&[1, 2])?)?, [1, 2]);
    cuda::lend(&stream, |lender| lender.blas().map(drop))
}

#[test]
fn the_threads_current_context_is_left_as_it_was() {
    in_child("cuda", &[], |_| {
        use_a_device_from_open_to_close().unwrap();
        assert_eq!(result::ctx::get_current().unwrap(), None);

        let theirs = CudaContext::new(1).unwrap();
        use_a_device_from_open_to_close().unwrap();
        assert_eq!(result::ctx::get_current().unwrap(), Some(theirs.cu_ctx()));
    });
}

#[test]
fn another_threads_strict_capture_is_not_spoilt() {
    on_device(&[], |gpu, _| {
        let theirs = CudaContext::new(0).unwrap().new_stream().unwrap();
        theirs.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        let work = || -> Result<()> {
            let stream = gpu.stream()?;
            assert_eq!(stream.read(&stream.alloc_from(&[1, 2])?)?, [1, 2]);
            stream.record()?.is_complete()?;
            gpu.trim(0)?;

            let mut mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
            unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result().unwrap();
            assert_eq!(mode, CU_STREAM_CAPTURE_MODE_GLOBAL, "the thread's mode was not put back");
            Ok(())
        };
        thread::scope(|scope| scope.spawn(work).join().unwrap())?;
        unsafe {
            result::stream::end_capture(theirs.cu_stream()).and_then(|g| result::graph::destroy(g))
        }
        .map_err(cuda::error)
    });
}

#[test]
fn an_adopted_stream_is_ordered_like_our_own_and_left_to_its_owner() {
    on_device(&[MANUAL], |gpu, _| {
        let (ours, theirs) = (gpu.stream()?, CudaContext::new(0).unwrap().new_stream().unwrap());
        for handle in [theirs.cu_stream(), ptr::null_mut()] {
            let adopted = unsafe { adopt_stream(gpu, handle, Shared) }?;
            let mut values = ours.zeros::<u8>(MIB)?;
            adopted.fill(&mut values, 9)?;
            assert_eq!(ours.read(values.slice(..2)?)?, [9, 9]);
        }
        theirs.synchronize().map_err(cuda::error)
    });
}

#[test]
fn a_stream_that_the_pool_cannot_follow_is_not_adopted() {
    on_device(&[], |gpu, _| {
        let elsewhere = CudaContext::new(1).unwrap().new_stream().unwrap();
        let per_thread = CudaContext::new(0).unwrap().per_thread_stream();
        for (stream, why) in [(elsewhere, "not in the primary context"), (per_thread, "per-thread")]
        {
            assert_error(
                unsafe { adopt_stream(gpu, stream.cu_stream(), Shared) },
                InvalidInput,
                why,
            );
        }
        Ok(())
    });
}
