//! The dot product of every query with every point.

use anyhow::bail;
use gpu_headroom::cuda::cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use gpu_headroom::cuda::cudarc::cublas::{Gemm as _, GemmConfig};
use gpu_headroom::{Buffer, Error, ErrorKind, Gpu, Result, Stream, cuda, host};
use rayon::prelude::*;

/// The points that one task on the host multiplies with a run of queries.
const POINTS_PER_TASK: usize = 256;
const QUERIES_PER_TASK: usize = 1024;

pub(crate) enum Gemm {
    Host,
    Cuda,
}

impl Gemm {
    pub(crate) fn load(gpu: &Gpu) -> anyhow::Result<Self> {
        match gpu.info().backend {
            "host" => Ok(Self::Host),
            "cuda" => Ok(cuda::lend(&gpu.stream()?, |lender| lender.blas().map(|_| Self::Cuda))?),
            _ => bail!("this example has kernels only for host and cuda"),
        }
    }

    /// Queues `queries * transpose(points)`. Both have `depth` values a row, and a row at least.
    pub(crate) fn products(
        &self,
        on: &Stream,
        queries: &Buffer<f32>,
        points: &Buffer<f32>,
        depth: usize,
    ) -> Result<Buffer<f32>> {
        let (rows, width) = (queries.len() / depth, points.len() / depth);
        let mut out = on.alloc(rows.saturating_mul(width))?;
        match self {
            Self::Host => host::launch(on, (queries, points, &mut out), move |(q, p, out)| {
                on_every_core(q, p, depth, out);
            })?,
            Self::Cuda => cuda::lend(on, |lender| {
                let config = cublas_config(rows, width, depth)?;
                let (queries, points) = (lender.read(queries)?, lender.read(points)?);
                let (mut out, blas) = (lender.write(&mut out)?, lender.blas()?);
                // SAFETY: the three buffers have the sizes in `config`.
                unsafe { blas.gemm(config, &points, &queries, &mut out) }.map_err(cuda::error)
            })?,
        }
        Ok(out)
    }
}

/// cuBLAS is column-major, so it sees each matrix transposed and computes the transposed product.
fn cublas_config(rows: usize, width: usize, depth: usize) -> Result<GemmConfig<f32>> {
    let [Ok(n), Ok(m), Ok(k)] = [rows, width, depth].map(i32::try_from) else {
        return Err(Error::new(ErrorKind::TooLarge, "a dimension does not fit 32 bits"));
    };
    let (transa, transb) = (CUBLAS_OP_T, CUBLAS_OP_N);
    Ok(GemmConfig { transa, transb, m, n, k, alpha: 1.0, lda: k, ldb: k, beta: 0.0, ldc: m })
}

/// Splits by points rather than by queries, so that each point is fetched from memory once.
fn on_every_core(queries: &[f32], points: &[f32], depth: usize, out: &mut [f32]) {
    struct Tiles(*mut f32);
    // SAFETY: each task writes its own columns.
    unsafe impl Sync for Tiles {}

    let width = points.len() / depth;
    assert_eq!(out.len(), queries.len() / depth * width);
    let runs = queries.par_chunks(QUERIES_PER_TASK * depth);
    runs.zip(out.par_chunks_mut(QUERIES_PER_TASK * width)).for_each(|(queries, out)| {
        let tiles = &Tiles(out.as_mut_ptr());
        points.par_chunks(POINTS_PER_TASK * depth).enumerate().for_each(|(tile, points)| {
            let (m, n, stride) = (queries.len() / depth, points.len() / depth, depth as isize);
            // SAFETY: the sizes and strides are those of the slices, and the tile lies in `out`.
            unsafe {
                let (a, b, c) =
                    (queries.as_ptr(), points.as_ptr(), tiles.0.add(tile * POINTS_PER_TASK));
                matrixmultiply::sgemm(
                    m,
                    depth,
                    n,
                    1.0,
                    a,
                    stride,
                    1,
                    b,
                    1,
                    stride,
                    0.0,
                    c,
                    width as isize,
                    1,
                );
            }
        });
    });
}

#[test]
fn cublas_is_asked_for_the_same_product_as_the_host_computes() {
    let products = |backend| -> anyhow::Result<Vec<f32>> {
        let gpu = gpu_headroom::open(backend)?;
        let on = gpu.stream()?;
        let queries = on.alloc_from(&[1.0, 2.0, 3.0, 4.0])?;
        let points = on.alloc_from(&[1.0, 0.0, 0.0, 1.0, 10.0, 100.0])?;
        Ok(on.read(&Gemm::load(&gpu)?.products(&on, &queries, &points, 2)?)?)
    };
    stand_in_launcher::in_child("cuda", &[], |_| {
        for backend in ["host", "cuda"] {
            assert_eq!(products(backend).unwrap(), [1.0, 2.0, 210.0, 3.0, 4.0, 430.0]);
        }
    });
}
