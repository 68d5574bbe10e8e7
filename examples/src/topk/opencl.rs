//! Top-k on OpenCL. The driver builds the kernel from its source.

use gpu_headroom::opencl::{self, Launch, Program};
use gpu_headroom::{Buffer, Gpu, Result, Stream};

use super::{Kernel, Largest, Shape, THREADS};

pub(super) struct OpenCl(opencl::Kernel);

impl OpenCl {
    pub(super) fn load(gpu: &Gpu) -> Result<Self> {
        Program::build(gpu, include_str!("topk.cu"), "")?.kernel("topk").map(Self)
    }
}

impl Kernel for OpenCl {
    fn queue(
        &self,
        on: &Stream,
        input: &Buffer<f32>,
        shape: Shape,
        out: &mut Largest,
    ) -> Result<()> {
        let [rows, width, k] = [shape.rows, shape.width, shape.k].map(|size| size as u32);
        opencl::lend(on, |lender| {
            let (input, values) = (lender.read(input)?, lender.write(&mut out.values)?);
            let columns = lender.write(&mut out.columns)?;
            let launch = Launch::new([rows, 1, 1], [THREADS, 1, 1]);
            // SAFETY: the kernel takes these arguments, and the buffers have the shape's sizes.
            unsafe { self.0.launch(lender, launch, &[&input, &values, &columns, &width, &k]) }
        })
    }
}
