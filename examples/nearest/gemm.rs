//! The dot product of every query with every point.

use anyhow::bail;
use gpu_headroom::cuda::cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use gpu_headroom::cuda::cudarc::cublas::{Gemm as _, GemmConfig};
use gpu_headroom::opencl::{self, Kernel, Launch, Program};
use gpu_headroom::{Buffer, Error, ErrorKind, Gpu, Result, Stream, cuda, host};
use matrixmultiply::sgemm;
use rayon::prelude::*;

/// The rows of a tile, which is what one task on the host takes from each matrix.
const TILE: usize = 256;

/// On OpenCL, the queries that one thread takes, and the threads of a work-group.
const STRIP: u32 = 8;
const GROUP: u32 = 64;

pub(crate) enum Gemm {
    Host,
    Cuda,
    OpenCl(Kernel),
}

impl Gemm {
    pub(crate) fn load(gpu: &Gpu) -> anyhow::Result<Self> {
        match gpu.info().backend {
            "host" => Ok(Self::Host),
            "cuda" => Ok(cuda::lend(&gpu.stream()?, |lender| lender.blas().map(|_| Self::Cuda))?),
            "opencl" => {
                let (source, options) = (include_str!("products.cl"), format!("-DSTRIP={STRIP}"));
                Ok(Self::OpenCl(Program::build(gpu, source, &options)?.kernel("products")?))
            }
            _ => bail!("this example has kernels only for host, cuda and opencl"),
        }
    }

    /// Queues putting a matrix with `depth` values a row into the order that `products` reads.
    ///
    /// On the host each tile is transposed, once. Otherwise matrixmultiply would gather its values
    /// one by one in every product, which costs half as much as multiplying them.
    pub(crate) fn arrange(
        &self,
        on: &Stream,
        matrix: &mut Buffer<f32>,
        depth: usize,
    ) -> Result<()> {
        match self {
            Self::Host => host::launch(on, matrix, move |matrix| {
                matrix.par_chunks_mut(TILE * depth).for_each(|tile| transpose(tile, depth));
            }),
            Self::Cuda | Self::OpenCl(_) => Ok(()),
        }
    }

    /// Queues `queries * transpose(points)`. Both are arranged, and have a row at least.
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
            Self::OpenCl(kernel) => opencl::lend(on, |lender| {
                let [rows, width, depth] =
                    in_32_bits([rows, width, depth])?.map(i32::cast_unsigned);
                let (queries, points) = (lender.read(queries)?, lender.read(points)?);
                let out = lender.write(&mut out)?;
                let shape =
                    Launch::new([width.div_ceil(GROUP), rows.div_ceil(STRIP), 1], [GROUP, 1, 1]);
                // SAFETY: the kernel takes these arguments, and the buffers have those sizes.
                unsafe {
                    kernel.launch(lender, shape, &[&queries, &points, &out, &rows, &width, &depth])
                }
            })?,
        }
        Ok(out)
    }
}

fn in_32_bits(sizes: [usize; 3]) -> Result<[i32; 3]> {
    match sizes.map(i32::try_from) {
        [Ok(rows), Ok(width), Ok(depth)] => Ok([rows, width, depth]),
        _ => Err(Error::new(ErrorKind::TooLarge, "a dimension does not fit 32 bits")),
    }
}

/// cuBLAS is column-major, so it sees each matrix transposed and computes the transposed product.
fn cublas_config(rows: usize, width: usize, depth: usize) -> Result<GemmConfig<f32>> {
    let [n, m, k] = in_32_bits([rows, width, depth])?;
    let (transa, transb) = (CUBLAS_OP_T, CUBLAS_OP_N);
    Ok(GemmConfig { transa, transb, m, n, k, alpha: 1.0, lda: k, ldb: k, beta: 0.0, ldc: m })
}

fn transpose(tile: &mut [f32], depth: usize) {
    let rows = tile.to_vec();
    for (at, column) in tile.chunks_mut(rows.len() / depth).enumerate() {
        column.iter_mut().zip(rows.chunks(depth)).for_each(|(value, row)| *value = row[at]);
    }
}

/// Each task takes one tile of points past all the queries, so it is fetched from memory once.
fn on_every_core(queries: &[f32], points: &[f32], depth: usize, out: &mut [f32]) {
    struct Out(*mut f32);
    // SAFETY: each task writes its own columns.
    unsafe impl Sync for Out {}

    let width = points.len() / depth;
    assert_eq!(out.len(), queries.len() / depth * width);
    let out = &Out(out.as_mut_ptr());
    points.par_chunks(TILE * depth).enumerate().for_each(|(across, points)| {
        queries.par_chunks(TILE * depth).enumerate().for_each(|(down, queries)| {
            let (m, n) = (queries.len() / depth, points.len() / depth);
            let (a, b) = (queries.as_ptr(), points.as_ptr());
            let [a_step, b_step, c_step] = [m, n, width].map(usize::cast_signed);
            // SAFETY: the sizes and steps are those of the tiles, and their product lies in `out`.
            unsafe {
                let c = out.0.add((down * width + across) * TILE);
                sgemm(m, depth, n, 1.0, a, 1, a_step, b, b_step, 1, 0.0, c, c_step, 1);
            }
        });
    });
}

#[test]
fn cublas_is_asked_for_the_same_product_as_the_host_computes() {
    let products = |backend| -> anyhow::Result<Vec<f32>> {
        let gpu = gpu_headroom::open(backend)?;
        let on = gpu.stream()?;
        let gemm = Gemm::load(&gpu)?;
        let mut queries = on.alloc_from(&[1.0, 2.0, 3.0, 4.0])?;
        let mut points = on.alloc_from(&[1.0, 0.0, 0.0, 1.0, 10.0, 100.0])?;
        gemm.arrange(&on, &mut queries, 2)?;
        gemm.arrange(&on, &mut points, 2)?;
        Ok(on.read(&gemm.products(&on, &queries, &points, 2)?)?)
    };
    stand_in_launcher::in_child("cuda", &[], |_| {
        for backend in ["host", "cuda"] {
            assert_eq!(products(backend).unwrap(), [1.0, 2.0, 210.0, 3.0, 4.0, 430.0]);
        }
    });
}
