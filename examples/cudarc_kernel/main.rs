//! A cudarc kernel over 256 MiB of rows, in 32 MiB of device memory and with no batch size chosen.
//!
//!     cargo run --release --example cudarc_kernel

use gpu_headroom::cuda::cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg};
use gpu_headroom::cuda::cudarc::nvrtc::Ptx;
use gpu_headroom::cuda::{self, CudaDevice};
use gpu_headroom::{Gpu, Result, Stream};

const ROWS: usize = 16_384;
const WIDTH: usize = 4096;

fn main() -> anyhow::Result<()> {
    let gpu = Gpu::builder().backend("cuda").budget(32 << 20).open()?;
    let ptx = Ptx::from_src(include_str!("sum_squares.ptx"));
    let kernel = CudaDevice::of(&gpu)?.context().load_module(ptx)?.load_function("sum_squares")?;

    // Small whole numbers, whose sums are exact in any order.
    let values: Vec<f32> = (0..ROWS * WIDTH).map(|index| (index % 13) as f32).collect();
    let sums = gpu
        .batches(values.chunks(WIDTH))
        .run(|batch| sum_squares(&kernel, batch.stream(), &batch.items().concat()))?;

    let expected = values.chunks(WIDTH).map(|row| row.iter().map(|x| x * x).sum::<f32>());
    anyhow::ensure!(sums.iter().copied().eq(expected), "the device and the host disagree");
    let report = sums.report();
    println!("{ROWS} rows are right on {gpu:?}, in batches of {:?}", report.sizes);
    Ok(())
}

/// Running out of memory anywhere in here is an error that makes the job try a smaller batch.
fn sum_squares(kernel: &CudaFunction, stream: &Stream, rows: &[f32]) -> Result<Vec<f32>> {
    let count = rows.len() / WIDTH;
    let (rows, mut sums) = (stream.alloc_from(rows)?, stream.zeros(count)?);
    let config = LaunchConfig {
        grid_dim: (count as u32, 1, 1),
        block_dim: (256, 1, 1),
        shared_mem_bytes: 0,
    };
    cuda::lend(stream, |lender| {
        let (rows, mut sums, width) = (lender.read(&rows)?, lender.write(&mut sums)?, WIDTH as u32);
        let mut launch = lender.stream().launch_builder(kernel);
        launch.arg(&rows).arg(&mut sums).arg(&width);
        // SAFETY: the kernel takes these arguments, and there is a row and a sum for each block.
        unsafe { launch.launch(config) }.map_err(cuda::error)
    })?;
    stream.read(&sums)
}
