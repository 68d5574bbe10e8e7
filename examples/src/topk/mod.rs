//! The largest values of each row of a matrix, on every backend that can run kernels.

mod ascend;
mod cuda;
mod host;
mod opencl;
mod rocm;

use anyhow::bail;
use gpu_headroom::{Buffer, Error, ErrorKind, Gpu, Result, Stream};

/// The threads of one block, which `topk.cu` is written for.
const THREADS: u32 = 256;

/// For each row, its `k` largest values and their columns, in any order.
#[derive(Debug)]
pub struct Largest {
    /// `k` values a row.
    pub values: Buffer<f32>,
    /// The column of each value.
    pub columns: Buffer<i64>,
}

/// The size of a problem. Each part fits an `i32`, and `k` is from 1 to `width`.
#[derive(Clone, Copy)]
struct Shape {
    rows: usize,
    width: usize,
    k: usize,
}

trait Kernel {
    fn queue(
        &self,
        on: &Stream,
        input: &Buffer<f32>,
        shape: Shape,
        out: &mut Largest,
    ) -> Result<()>;
}

/// A device's top-k kernel, ready to launch.
pub struct TopK(Box<dyn Kernel>);

impl TopK {
    /// Loads the kernel for this device.
    pub fn load(gpu: &Gpu) -> anyhow::Result<Self> {
        Ok(Self(match gpu.info().backend {
            "host" => Box::new(host::Host),
            "cuda" => Box::new(cuda::Cuda::load(gpu)?),
            "rocm" => Box::new(rocm::Rocm::load(gpu)?),
            "opencl" => Box::new(opencl::OpenCl::load(gpu)?),
            "ascend" => Box::new(ascend::Ascend::load()?),
            other => bail!("there is no top-k kernel for {other}"),
        }))
    }

    /// Queues the search of `input`, which has `width` values a row and no NaN.
    pub fn largest(
        &self,
        on: &Stream,
        input: &Buffer<f32>,
        width: usize,
        k: usize,
    ) -> Result<Largest> {
        if !(1..=width).contains(&k) || input.is_empty() || !input.len().is_multiple_of(width) {
            let message = format!("no top {k} of {} values in rows of {width}", input.len());
            return Err(Error::invalid_input(message));
        }
        let rows = input.len() / width;
        if i32::try_from(rows.max(width)).is_err() {
            return Err(Error::new(ErrorKind::TooLarge, "a dimension does not fit 32 bits"));
        }
        let mut out = Largest { values: on.alloc(rows * k)?, columns: on.alloc(rows * k)? };
        self.0.queue(on, input, Shape { rows, width, k }, &mut out)?;
        Ok(out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A stand-in checks a launch and its arguments, and then says that it cannot run kernels.
    fn launch_on_stand_in(backend: &str) {
        stand_in_launcher::in_child(backend, &[], |_| {
            let gpu = gpu_headroom::open(backend).unwrap();
            let (on, topk) = (gpu.stream().unwrap(), TopK::load(&gpu).unwrap());
            let error = topk.largest(&on, &on.zeros(3 * 100).unwrap(), 100, 7).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
        });
    }

    #[test]
    fn the_cuda_launch_is_well_formed() {
        launch_on_stand_in("cuda");
    }

    #[test]
    #[ignore = "needs a clang that knows gfx950, in HIP_CLANG_PATH"]
    fn the_rocm_kernel_compiles_and_its_launch_is_well_formed() {
        launch_on_stand_in("rocm");
    }

    #[test]
    fn the_ascend_launch_is_well_formed() {
        launch_on_stand_in("ascend");
    }
}
