//! Tensors, and operators in their two steps: plan, then start.
//!
//! No code is ever run, so `aclnnTopk` checks its arguments and then refuses to start. The exception
//! lets tests follow tensors and the workspace through an operator: `aclnnStandInCopy(from, to)`
//! copies bytes by way of a workspace as large as they are.
//!
//! The headers that CI has do not declare this API, so its types are from Huawei's documentation.

use std::collections::HashMap;
use std::ffi::c_void;

use stand_in_core::{Machine, Outcome, Refusal, exports};

use crate::header::*;
use crate::streams::stream_in;
use crate::{any_time, in_context};

const INVALID: Refusal = Refusal::Status(161_002);

const TOPK_WORKSPACE: u64 = 1 << 20;

#[derive(Default)]
pub(crate) struct Books {
    tensors: HashMap<u64, Tensor>,
    plans: HashMap<u64, Plan>,
}

#[derive(Clone)]
struct Tensor {
    shape: Vec<i64>,
    data_type: i32,
    address: u64,
}

struct Plan {
    workspace: u64,
    /// From where to where, if it is a copy.
    copy: Option<[u64; 2]>,
    is_repeatable: bool,
}

impl Books {
    fn tensor(&self, machine: &mut Machine, handle: u64) -> Outcome<Tensor> {
        let found = self.tensors.get(&handle).cloned();
        found.ok_or_else(|| machine.violation(INVALID, "there is no such tensor"))
    }

    unsafe fn plan(
        &mut self,
        machine: &mut Machine,
        (workspace, copy): (u64, Option<[u64; 2]>),
        (bytes, plan): (*mut u64, *mut u64),
    ) -> Outcome {
        let handle = machine.new_token("operator plans");
        self.plans.insert(handle, Plan { workspace, copy, is_repeatable: false });
        // SAFETY: the caller passes an operator's out-parameters.
        unsafe { machine.write(bytes, workspace).and(machine.write(plan, handle)) }
    }

    fn take_plan(&mut self, machine: &mut Machine, handle: u64) -> Outcome<Plan> {
        machine.drop_token(handle)?;
        self.plans.remove(&handle).ok_or(INVALID)
    }

    fn start(&mut self, machine: &mut Machine, at: u64, bytes: u64, plan: u64, on: u64) -> Outcome {
        let plan = self.take_plan(machine, plan)?;
        machine.require(bytes >= plan.workspace && at != 0, "the workspace is too small")?;
        let [from, to] = plan.copy.ok_or(Refusal::Unsupported)?;
        machine.copy_on_device(at, from, plan.workspace, on)?;
        machine.copy_on_device(to, at, plan.workspace, on)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn aclCreateTensor(
    view_shape: *const i64,
    view_rank: u64,
    data_type: i32,
    strides: *const i64,
    offset: i64,
    format: i32,
    storage_shape: *const i64,
    storage_rank: u64,
    data: *mut c_void,
) -> u64 {
    // SAFETY: each array has as many entries as its rank.
    let [shape, strides, storage] =
        [(view_shape, view_rank), (strides, view_rank), (storage_shape, storage_rank)]
            .map(|(at, rank)| unsafe { std::slice::from_raw_parts(at, rank as usize) }.to_vec());
    let is_dense = (0..shape.len()).all(|axis| strides[axis] == shape[axis + 1..].iter().product());
    let mut handle = 0;
    any_time("aclCreateTensor", |machine, acl| {
        let is_plain = is_dense && storage == shape && offset == 0 && format == ACL_FORMAT_ND;
        machine.require(is_plain, "the stand-in knows only dense, row-major tensors")?;
        handle = machine.new_token("tensors");
        acl.operators.tensors.insert(handle, Tensor { shape, data_type, address: data as u64 });
        Ok(())
    });
    handle
}

exports! {
    use in_context as |machine, (acl, device)|;

    fn aclDestroyTensor(tensor: u64) {
        acl.operators.tensors.remove(&tensor);
        machine.drop_token(tensor)
    }

    fn aclSetAclOpExecutorRepeatable(plan: u64) {
        acl.operators.plans.get_mut(&plan).map(|plan| plan.is_repeatable = true).ok_or(INVALID)
    }

    fn aclDestroyAclOpExecutor(plan: u64) {
        let plan = acl.operators.take_plan(machine, plan)?;
        machine.require(plan.is_repeatable, "the plan is not repeatable")
    }

    fn aclnnTopkGetWorkspaceSize(
        input: u64,
        k: i64,
        axis: i64,
        largest: bool,
        sorted: bool,
        values: u64,
        indices: u64,
        bytes: *mut u64,
        plan: *mut u64,
    ) {
        let [input, values, indices] = [input, values, indices].map(|it| acl.operators.tensor(machine, it));
        let (mut expected, values, indices) = (input?, values?, indices?);
        let axis = if axis < 0 { axis + expected.shape.len() as i64 } else { axis };
        let size = expected.shape.get_mut(axis as usize).filter(|size| (0..=**size).contains(&k));
        *size.ok_or(INVALID)? = k;
        let agrees = [&values.shape, &indices.shape] == [&expected.shape; 2]
            && (values.data_type, indices.data_type) == (expected.data_type, ACL_INT64);
        if !agrees || !sorted {
            return Err(INVALID);
        }
        acl.operators.plan(machine, (TOPK_WORKSPACE, None), (bytes, plan))
    }

    fn aclnnTopk(workspace: u64, bytes: u64, plan: u64, on: aclrtStream) {
        let on = stream_in(machine, device, on)?;
        acl.operators.start(machine, workspace, bytes, plan, on)
    }

    fn aclnnStandInCopyGetWorkspaceSize(from: u64, to: u64, bytes: *mut u64, plan: *mut u64) {
        let (from, to) = (acl.operators.tensor(machine, from)?, acl.operators.tensor(machine, to)?);
        let size = from.shape.iter().product::<i64>() as u64;
        acl.operators.plan(machine, (size, Some([from.address, to.address])), (bytes, plan))
    }

    fn aclnnStandInCopy(workspace: u64, bytes: u64, plan: u64, on: aclrtStream) {
        let on = stream_in(machine, device, on)?;
        acl.operators.start(machine, workspace, bytes, plan, on)
    }
}
