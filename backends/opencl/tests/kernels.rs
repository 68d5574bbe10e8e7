//! Real kernels on a real driver.

#![allow(clippy::undocumented_unsafe_blocks, reason = "each launch is of a kernel in this file")]

use std::sync::Arc;

use gpu_core::ErrorKind::{InvalidInput, TooLarge};
use gpu_core::pool::PoolOptions;
use gpu_core::{Context, ErrorKind, Result, registry};
use gpu_headroom_opencl::{self as opencl, Argument, Kernel, Launch, Program};
use gpu_pool::Pool;

const SOURCE: &str = "
    kernel void scale(global const int* x, global int* y, int by) {
        y[get_global_id(0)] = by * x[get_global_id(0)];
    }
    kernel void reverse(global int* x, local int* copy) {
        copy[get_local_id(0)] = x[get_local_id(0)];
        barrier(CLK_LOCAL_MEM_FENCE);
        x[get_local_id(0)] = copy[get_local_size(0) - 1 - get_local_id(0)];
    }";

fn open(kernel: &str) -> Result<(Context, Kernel)> {
    let pool = Pool::new(registry::backend("opencl")?.open(0)?, &PoolOptions::default())?;
    let gpu = Context::new(Arc::new(pool));
    let kernel = Program::build(&gpu, SOURCE, "")?.kernel(kernel)?;
    Ok((gpu, kernel))
}

#[track_caller]
fn refused<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

#[test]
#[ignore = "needs an OpenCL driver; .ci/opencl runs it"]
fn a_kernel_gets_the_parts_that_were_lent_in_order_across_streams() -> Result<()> {
    const LEN: usize = 1 << 20;
    let (gpu, scale) = open("scale")?;
    let (writer, worker, reader) = (gpu.stream()?, gpu.stream()?, gpu.stream()?);
    let (mut x, mut y) = (writer.alloc::<i32>(LEN + 3)?, reader.zeros::<i32>(LEN + 1)?);
    for round in 1..=20 {
        writer.fill(&mut x, round)?;
        opencl::lend(&worker, |lender| {
            let (x, y) = (lender.read(x.slice(3..)?)?, lender.write(y.slice_mut(1..)?)?);
            let shape = Launch::new([LEN as u32 / 64, 1, 1], [64, 1, 1]);
            unsafe { scale.launch(lender, shape, &[&x, &y, &-1]) }
        })?;
        let found = reader.read(&y)?;
        assert!(found[0] == 0 && found[1..] == vec![-i32::from_ne_bytes([round; 4]); LEN]);
    }
    Ok(())
}

#[test]
#[ignore = "needs an OpenCL driver; .ci/opencl runs it"]
fn shared_bytes_are_the_last_argument() -> Result<()> {
    let (gpu, reverse) = open("reverse")?;
    let stream = gpu.stream()?;
    let mut x = stream.alloc_from(&[1, 2, 3, 4])?;
    let mut shape = Launch::new([1; 3], [4, 1, 1]);
    shape.shared_bytes = 16;
    opencl::lend(&stream, |on| unsafe { reverse.launch(on, shape, &[&on.write(&mut x)?]) })?;
    assert_eq!(stream.read(&x)?, [4, 3, 2, 1]);
    Ok(())
}

#[test]
#[ignore = "needs an OpenCL driver; .ci/opencl runs it"]
fn a_kernel_that_cannot_run_says_why() -> Result<()> {
    let (gpu, scale) = open("scale")?;
    refused(Program::build(&gpu, "kernel void f() { mistake; }", ""), InvalidInput, "mistake");
    refused(open("scael"), InvalidInput, "no kernel \"scael\"");

    let (stream, other) = (gpu.stream()?, gpu.stream()?);
    let (x, mut y) = (stream.zeros::<i32>(1)?, stream.zeros::<i32>(1)?);
    opencl::lend(&stream, |lender| {
        let (x, y, one) = (lender.read(&x)?, lender.write(&mut y)?, Launch::new([1; 3], [1; 3]));
        let launch = |shape, with: &[&dyn Argument]| unsafe { scale.launch(lender, shape, with) };
        launch(one, &[&x, &y, &2])?;
        refused(launch(one, &[&x, &y]), InvalidInput, "takes 3 arguments, not 2");
        refused(launch(one, &[&x, &y, &2_u8]), InvalidInput, "CL_INVALID_ARG_SIZE");
        refused(launch(Launch::new([1 << 30; 3], [8; 3]), &[&x, &y, &2]), TooLarge, "grid");
        let elsewhere = opencl::lend(&other, |on| unsafe { scale.launch(on, one, &[&x, &y, &2]) });
        refused(elsewhere, InvalidInput, "lent for another stream");
        Ok(())
    })
}
