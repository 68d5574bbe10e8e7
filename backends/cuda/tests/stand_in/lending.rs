//! Buffers and streams in cudarc's hands.

use std::sync::Arc;

use gpu_core::ErrorKind::{InvalidInput, OutOfMemory, Unsupported};
use gpu_core::{Buffer, Result, Stream};
use gpu_headroom_cuda::cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use gpu_headroom_cuda::cudarc::cublas::sys::cublasPointerMode_t::CUBLAS_POINTER_MODE_DEVICE;
use gpu_headroom_cuda::cudarc::cublas::{Gemm, GemmConfig};
use gpu_headroom_cuda::cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
use gpu_headroom_cuda::cudarc::driver::{result, sys};
use gpu_headroom_cuda::{self as cuda, CudaDevice};
use stand_in_launcher::in_child;

use crate::{MANUAL, assert_error, kernel, launch, on_device, open};

/// The product of a 2 x 3 and a 3 x 1 matrix, column-major.
fn multiply(on: &Stream, a: &Buffer<f32>, b: &Buffer<f32>) -> Result<Vec<f32>> {
    let (transa, transb) = (CUBLAS_OP_N, CUBLAS_OP_N);
    let config = GemmConfig {
        transa,
        transb,
        m: 2,
        n: 1,
        k: 3,
        alpha: 1.,
        lda: 2,
        ldb: 3,
        beta: 0.,
        ldc: 2,
    };
    let mut product = on.alloc(2)?;
    cuda::lend(on, |lender| {
        let (a, b, mut c) = (lender.read(a)?, lender.read(b)?, lender.write(&mut product)?);
        unsafe { lender.blas()?.gemm(config, &a, &b, &mut c) }.map_err(cuda::error)
    })?;
    on.read(&product)
}

#[test]
fn a_kernel_gets_the_parts_that_were_lent_after_their_writes_on_other_streams() {
    on_device(&[MANUAL], |gpu, _| {
        let (writer, worker, reader) = (gpu.stream()?, gpu.stream()?, gpu.stream()?);
        let (from, mut to) = (writer.alloc_from(&[1, 2, 3, 4])?, reader.zeros(4)?);
        launch(&kernel(gpu, "stand_in_copy")?, &worker, from.slice(2..)?, to.slice_mut(1..3)?)?;
        assert_eq!(reader.read(&to)?, [0, 3, 4, 0]);
        Ok(())
    });
}

#[test]
fn a_lent_buffer_is_not_reused_while_its_kernel_is_unfinished() {
    on_device(&[MANUAL], |gpu, _| {
        let (owner, worker) = (gpu.stream()?, gpu.stream()?);
        let (from, mut to) = (owner.alloc_from(&[7; 4])?, worker.alloc(4)?);
        launch(&kernel(gpu, "stand_in_copy")?, &worker, (&from).into(), (&mut to).into())?;
        drop(from);
        assert_eq!(owner.read(&owner.zeros::<u32>(4)?)?, [0; 4]);
        assert_eq!(worker.read(&to)?, [7; 4]);
        Ok(())
    });
}

#[test]
fn the_stand_in_refuses_a_real_kernel() {
    on_device(&[], |gpu, _| {
        let stream = gpu.stream()?;
        let (from, mut to) = (stream.zeros(1)?, stream.zeros(1)?);
        let launched = launch(&kernel(gpu, "saxpy")?, &stream, (&from).into(), (&mut to).into());
        assert_error(launched, Unsupported, "stand-in");
        Ok(())
    });
}

#[test]
fn cudarc_copies_from_a_loan_in_order_even_on_a_stream_of_its_own() {
    on_device(&[MANUAL], |gpu, _| {
        let stream = gpu.stream()?;
        let theirs = CudaDevice::of(gpu)?.context().new_stream().map_err(cuda::error)?;
        let values = stream.alloc_from(&[1_u32, 2, 3])?;
        let copy = cuda::lend(&stream, |lender| {
            theirs.clone_dtoh(&lender.read(&values)?).map_err(cuda::error)
        })?;
        assert_eq!(copy, [1, 2, 3]);
        Ok(())
    });
}

#[test]
fn a_stream_lives_as_long_as_cudarc_holds_it() {
    on_device(&[], |gpu, driver| {
        let slice = cuda::lend(&gpu.stream()?, |lender| {
            lender.stream().clone_htod(&[1_u8, 2]).map_err(cuda::error)
        })?;
        assert_eq!(driver.calls(0, "DestroyStream"), 0);
        assert_eq!(Arc::clone(slice.stream()).clone_dtoh(&slice).unwrap(), [1, 2]);
        drop(slice);
        drop(gpu.stream()?);
        assert_eq!(driver.calls(0, "DestroyStream"), 2);
        Ok(())
    });
}

#[test]
fn one_cublas_handle_follows_the_work_from_stream_to_stream() {
    on_device(&[MANUAL], |gpu, driver| {
        let home = gpu.stream()?;
        let a = home.alloc_from(&[1., 2., 3., 4., 5., 6.])?;
        cuda::lend(&home, |lender| {
            lender.blas()?.set_pointer_mode(CUBLAS_POINTER_MODE_DEVICE).map_err(cuda::error)
        })?;
        driver.fail_function("cublasCreate_v2", 1);
        for scale in [1., 2.] {
            let stream = gpu.stream()?;
            let b = stream.alloc_from(&[scale, 0., 10.])?;
            assert_eq!(multiply(&stream, &a, &b)?, [50. + scale, 60. + 2. * scale]);
        }
        Ok(())
    });
}

#[test]
fn cublas_without_memory_is_out_of_memory() {
    on_device(&[], |gpu, driver| {
        driver.fail_function("cublasCreate_v2", 3);
        let handle = cuda::lend(&gpu.stream()?, |lender| lender.blas().map(drop));
        assert_error(handle, OutOfMemory, "CUBLAS_STATUS_ALLOC_FAILED");
        Ok(())
    });
}

#[test]
fn closing_a_device_releases_its_context_with_whatever_was_lent() {
    in_child("cuda", &[], |_| {
        let stream = open(0).unwrap().stream().unwrap();
        cuda::lend(&stream, |lender| lender.blas().map(drop)).unwrap();
        drop(stream);
        let (mut flags, mut is_active) = (0, 1);
        unsafe { sys::cuDevicePrimaryCtxGetState(0, &mut flags, &mut is_active) }.result().unwrap();
        assert_eq!(is_active, 0);
    });
}

#[test]
fn another_devices_buffer_is_not_lent() {
    on_device(&[], |gpu, _| {
        let elsewhere = open(1)?.stream()?.alloc::<u8>(1)?;
        let loan = cuda::lend(&gpu.stream()?, |lender| lender.read(&elsewhere).map(drop));
        assert_error(loan, InvalidInput, "another device");
        Ok(())
    });
}

#[test]
fn a_capture_that_cudarc_begins_gets_none_of_our_work() {
    on_device(&[], |gpu, _| {
        let stream = gpu.stream()?;
        let mut values = stream.zeros::<u8>(2)?;
        let theirs = cuda::lend(&stream, |lender| Ok(Arc::clone(lender.stream())))?;
        theirs.begin_capture(CU_STREAM_CAPTURE_MODE_RELAXED).map_err(cuda::error)?;
        assert_error(stream.fill(&mut values, 7), InvalidInput, "another library is capturing");
        let loan = cuda::lend(&stream, |lender| lender.write(&mut values).map(drop));
        assert_error(loan, InvalidInput, "another library is capturing");
        unsafe {
            result::stream::end_capture(theirs.cu_stream()).and_then(|g| result::graph::destroy(g))
        }
        .map_err(cuda::error)?;
        assert_eq!(stream.read(&values)?, [0, 0]);
        Ok(())
    });
}

#[test]
fn a_capture_that_cudarc_begins_under_a_loan_yields_no_graph() {
    on_device(&[], |gpu, driver| {
        let stream = gpu.stream()?;
        let mut values = stream.zeros::<u8>(2)?;
        cuda::lend(&stream, |lender| {
            let (theirs, mut loan) = (lender.stream(), lender.write(&mut values)?);
            theirs.begin_capture(CU_STREAM_CAPTURE_MODE_RELAXED).map_err(cuda::error)?;
            _ = theirs.memset_zeros(&mut loan);
            assert!(unsafe { result::stream::end_capture(theirs.cu_stream()) }.is_err());
            Ok(())
        })?;
        assert_eq!(driver.take_violations().len(), 1, "the capture is spoilt on purpose");
        Ok(())
    });
}
