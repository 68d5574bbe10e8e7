//! Top-k on CUDA. The kernel is shipped as PTX, so running it needs only the driver.

use gpu_headroom::cuda::cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg};
use gpu_headroom::cuda::cudarc::nvrtc::Ptx;
use gpu_headroom::cuda::{self, CudaDevice};
use gpu_headroom::{Buffer, Gpu, Result, Stream};

use super::{Kernel, Largest, Shape, THREADS};

pub(super) struct Cuda(CudaFunction);

impl Cuda {
    pub(super) fn load(gpu: &Gpu) -> Result<Self> {
        let module =
            CudaDevice::of(gpu)?.context().load_module(Ptx::from_src(include_str!("topk.ptx")));
        module.and_then(|module| module.load_function("topk")).map(Self).map_err(cuda::error)
    }
}

impl Kernel for Cuda {
    fn queue(
        &self,
        on: &Stream,
        input: &Buffer<f32>,
        shape: Shape,
        out: &mut Largest,
    ) -> Result<()> {
        let [rows, width, k] = [shape.rows, shape.width, shape.k].map(|size| size as u32);
        let config = LaunchConfig {
            grid_dim: (rows, 1, 1),
            block_dim: (THREADS, 1, 1),
            shared_mem_bytes: 0,
        };
        cuda::lend(on, |lender| {
            let input = lender.read(input)?;
            let mut values = lender.write(&mut out.values)?;
            let mut columns = lender.write(&mut out.columns)?;
            let mut launch = lender.stream().launch_builder(&self.0);
            launch.arg(&input).arg(&mut values).arg(&mut columns).arg(&width).arg(&k);
            // SAFETY: the kernel takes these arguments, and the buffers have the shape's sizes.
            unsafe { launch.launch(config) }.map(drop).map_err(cuda::error)
        })
    }
}
