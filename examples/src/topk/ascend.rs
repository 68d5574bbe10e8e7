//! Top-k on Ascend, by CANN's own operator.

use gpu_headroom::ascend::{self, Operator, RawPlan, RawTensor, Tensor};
use gpu_headroom::{Buffer, Result, Stream};

use super::{Kernel, Largest, Shape};

type PlanTopk = unsafe extern "C" fn(
    input: RawTensor,
    k: i64,
    dim: i64,
    largest: bool,
    sorted: bool,
    values: RawTensor,
    indices: RawTensor,
    workspace_bytes: *mut u64,
    plan: *mut RawPlan,
) -> i32;

pub(super) struct Ascend(Operator<PlanTopk>);

impl Ascend {
    pub(super) fn load() -> Result<Self> {
        // SAFETY: that is the type of `aclnnTopkGetWorkspaceSize`.
        unsafe { Operator::load("aclnnTopk") }.map(Self)
    }
}

impl Kernel for Ascend {
    fn queue(
        &self,
        on: &Stream,
        input: &Buffer<f32>,
        shape: Shape,
        out: &mut Largest,
    ) -> Result<()> {
        let Shape { rows, width, k } = shape;
        ascend::lend(on, |lender| {
            let input = Tensor::read(lender, input, &[rows, width])?;
            let values = Tensor::write(lender, &mut out.values, &[rows, k])?;
            let columns = Tensor::write(lender, &mut out.columns, &[rows, k])?;
            let (x, v, c) = (input.raw(), values.raw(), columns.raw());
            // SAFETY: the operator reads the first tensor and writes the others. It always sorts.
            unsafe {
                self.0.run(lender, |plan, bytes, out| {
                    plan(x, k as i64, 1, true, true, v, c, bytes, out)
                })
            }
        })
    }
}
