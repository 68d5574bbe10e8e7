//! Enough of cuBLAS to follow a handle, its stream and its matrices.
//!
//! A small product is computed on the host once the stream has drained. A large one is refused,
//! like any kernel.

use std::ffi::{c_int, c_uint};

use stand_in_core::{Machine, Outcome, Refusal, exports};

use crate::header::{CUdeviceptr, CUstream};
use crate::streams::stream_in;
use crate::{Cuda, any_time};

const MOST_MULTIPLICATIONS: usize = 1 << 16;

const CUBLAS_OP_N: c_uint = 0;
const CUBLAS_POINTER_MODE_HOST: c_uint = 0;
const CUBLAS_STATUS_NOT_INITIALIZED: c_int = 1;
const CUBLAS_STATUS_INVALID_VALUE: c_int = 7;
const CUBLAS_STATUS_EXECUTION_FAILED: c_int = 13;
const CUBLAS_STATUS_NOT_SUPPORTED: c_int = 15;

pub(crate) struct Handle {
    device: usize,
    stream: CUstream,
    pointer_mode: c_uint,
}

/// Enters a function of cuBLAS, which works in the current context and has statuses of its own.
fn in_blas(
    function: &'static str,
    body: impl FnOnce(&mut Machine, (&mut Cuda, usize)) -> Outcome,
) -> i32 {
    any_time(function, |machine, cuda| {
        machine.bound().and_then(|device| body(machine, (cuda, device))).map_err(|refusal| {
            Refusal::Status(match refusal {
                Refusal::NotBound => CUBLAS_STATUS_NOT_INITIALIZED,
                Refusal::BadValue | Refusal::BadHandle => CUBLAS_STATUS_INVALID_VALUE,
                Refusal::Unsupported => CUBLAS_STATUS_NOT_SUPPORTED,
                _ => CUBLAS_STATUS_EXECUTION_FAILED,
            })
        })
    })
}

fn find<'a>(
    machine: &mut Machine,
    (cuda, device): (&'a mut Cuda, usize),
    handle: u64,
) -> Outcome<&'a mut Handle> {
    let found = cuda.blas.get_mut(&handle).filter(|handle| handle.device == device);
    found.ok_or_else(|| machine.violation(Refusal::NotBound, "the context has no such handle"))
}

/// A copy of a column-major matrix, indexed as it is after the operation.
struct Matrix {
    values: Vec<f32>,
    strides: [usize; 2],
}

impl Matrix {
    fn fetch(
        machine: &mut Machine,
        (address, leading, operation): (CUdeviceptr, c_int, c_uint),
        [rows, columns]: [usize; 2],
        stream: u64,
    ) -> Outcome<Self> {
        let leading = leading.max(0) as usize;
        let (strides, height) =
            if operation == CUBLAS_OP_N { ([1, leading], rows) } else { ([leading, 1], columns) };
        machine.require(leading >= height, "a leading dimension is too small")?;
        let mut values = vec![0.0; (rows - 1) * strides[0] + (columns - 1) * strides[1] + 1];
        let bytes = size_of_val(&*values) as u64;
        // SAFETY: the vector has that many bytes.
        unsafe { machine.copy_to_host(values.as_mut_ptr().cast(), address, bytes, stream) }?;
        Ok(Self { values, strides })
    }

    fn at(&mut self, row: usize, column: usize) -> &mut f32 {
        &mut self.values[row * self.strides[0] + column * self.strides[1]]
    }
}

exports! {
    use in_blas as |machine, (cuda, device)|;

    fn cublasCreate_v2(handle: *mut u64) {
        let created = machine.new_token("cuBLAS handles");
        cuda.blas.insert(created, Handle { device, stream: 0, pointer_mode: CUBLAS_POINTER_MODE_HOST });
        machine.write(handle, created)
    }

    fn cublasDestroy_v2(handle: u64) {
        find(machine, (cuda, device), handle)?;
        cuda.blas.remove(&handle);
        machine.drop_token(handle)?;
        // It waits for the device, and so learns of a fault.
        if machine.sim(device).is_lost() { Err(Refusal::Lost) } else { Ok(()) }
    }

    fn cublasSetStream_v2(handle: u64, stream: CUstream) {
        stream_in(machine, device, stream)?;
        find(machine, (cuda, device), handle).map(|handle| handle.stream = stream)
    }

    fn cublasSetPointerMode_v2(handle: u64, mode: c_uint) {
        find(machine, (cuda, device), handle).map(|handle| handle.pointer_mode = mode)
    }

    fn cublasSgemm_v2(
        handle: u64,
        operation_a: c_uint,
        operation_b: c_uint,
        m: c_int,
        n: c_int,
        k: c_int,
        alpha: *const f32,
        a: CUdeviceptr,
        leading_a: c_int,
        b: CUdeviceptr,
        leading_b: c_int,
        beta: *const f32,
        c: CUdeviceptr,
        leading_c: c_int,
    ) {
        let &mut Handle { stream, pointer_mode, .. } = find(machine, (cuda, device), handle)?;
        let on = stream_in(machine, device, stream)?;
        machine.require(m.min(n).min(k) >= 0, "a dimension is negative")?;
        let [m, n, k] = [m, n, k].map(|size| size as usize);
        let is_small = (1..=MOST_MULTIPLICATIONS).contains(&(m * n).saturating_mul(k));
        if !is_small || pointer_mode != CUBLAS_POINTER_MODE_HOST || machine.is_capturing(on) {
            return Err(Refusal::Unsupported);
        }
        let mut a = Matrix::fetch(machine, (a, leading_a, operation_a), [m, k], on)?;
        let mut b = Matrix::fetch(machine, (b, leading_b, operation_b), [k, n], on)?;
        let mut out = Matrix::fetch(machine, (c, leading_c, CUBLAS_OP_N), [m, n], on)?;
        for (row, column) in (0..m * n).map(|index| (index % m, index / m)) {
            let product: f32 = (0..k).map(|depth| *a.at(row, depth) * *b.at(depth, column)).sum();
            let earlier = if *beta == 0.0 { 0.0 } else { *beta * *out.at(row, column) };
            *out.at(row, column) = *alpha * product + earlier;
        }
        machine.copy_to_device(c, out.values.as_ptr().cast(), size_of_val(&*out.values) as u64, on)
    }
}
