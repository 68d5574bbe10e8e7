//! `aclnn` operators on our buffers and streams.

use gpu_headroom::ErrorKind::{InvalidInput, OutOfMemory, Unavailable, Unsupported};
use gpu_headroom::ascend::{self, Operator, RawPlan, RawTensor, Tensor};
use gpu_headroom::{Buffer, Result, Stream};
use stand_in_launcher::{StandIn, in_child_with};

use crate::{MANUAL, MIB, SMALL, on, refused};

type PlanCopy = unsafe extern "C" fn(RawTensor, RawTensor, *mut u64, *mut RawPlan) -> i32;

type PlanTopK = unsafe extern "C" fn(
    RawTensor,
    i64,
    i64,
    bool,
    bool,
    RawTensor,
    RawTensor,
    *mut u64,
    *mut RawPlan,
) -> i32;

/// The stand-in's one operator that runs. It goes by way of a workspace as large as the buffers.
fn copy(from: &Buffer, to: &mut Buffer, shape: &[usize], on: &Stream) -> Result<()> {
    let copy = unsafe { Operator::<PlanCopy>::load("aclnnStandInCopy") }?;
    ascend::lend(on, |lender| {
        let (from, to) = (Tensor::read(lender, from, shape)?, Tensor::write(lender, to, shape)?);
        unsafe { copy.run(lender, |plan, bytes, out| plan(from.raw(), to.raw(), bytes, out)) }
    })
}

#[test]
fn an_operator_is_ordered_against_other_streams_and_can_be_captured() {
    on("ascend", &[MANUAL], |gpu, _| {
        let (writer, runner, shape) = (gpu.stream()?, gpu.stream()?, [4, 8, 32]);
        let (mut from, mut to) = (writer.zeros(1024)?, writer.zeros(1024)?);
        writer.fill(&mut from, 1)?;
        copy(&from, &mut to, &shape, &runner)?;
        assert_eq!(writer.read(&to)?, [1; 1024]);

        let (mut graph, ()) = gpu.capture(|on| copy(&from, &mut to, &shape, on))?;
        writer.fill(&mut from, 2)?;
        graph.launch(&runner)?;
        assert_eq!(writer.read(&to)?, [2; 1024]);
        Ok(())
    });
}

#[test]
fn a_workspace_that_does_not_fit_is_a_lack_of_memory_and_leaks_no_plan() {
    on("ascend", &[SMALL], |gpu, _| {
        let stream = gpu.stream()?;
        let (from, mut to) = (stream.alloc(24 * MIB)?, stream.alloc(24 * MIB)?);
        refused(copy(&from, &mut to, &[24 * MIB], &stream), OutOfMemory, "asked for 24");
        Ok(())
    });
}

#[test]
fn a_shape_must_account_for_the_buffer() {
    on("ascend", &[], |gpu, _| {
        let stream = gpu.stream()?;
        let (from, mut to) = (stream.zeros(6)?, stream.zeros(6)?);
        for shape in [&[2, 4][..], &[5], &[], &[usize::MAX], &[(1 << 62) + 1, 4, 6]] {
            refused(copy(&from, &mut to, shape, &stream), InvalidInput, "do not have the shape");
        }
        Ok(())
    });
}

#[test]
fn top_k_is_planned_but_a_stand_in_does_not_run_it() {
    on("ascend", &[], |gpu, _| {
        refused(unsafe { Operator::<PlanTopK>::load("aclnnTpok") }, Unavailable, "aclnnTpok");
        let (top, stream) = (unsafe { Operator::<PlanTopK>::load("aclnnTopk") }?, gpu.stream()?);
        let input = stream.zeros::<f32>(3 * 8)?;
        let (mut values, mut columns) = (stream.alloc::<f32>(3 * 2)?, stream.alloc::<i64>(3 * 2)?);
        ascend::lend(&stream, |lender| {
            let x = Tensor::read(lender, &input, &[3, 8])?;
            let v = Tensor::write(lender, &mut values, &[3, 2])?;
            let c = Tensor::write(lender, &mut columns, &[3, 2])?;
            let run = |k| unsafe {
                top.run(lender, |plan, n, out| {
                    plan(x.raw(), k, 1, true, true, v.raw(), c.raw(), n, out)
                })
            };
            refused(
                run(3),
                InvalidInput,
                "aclnnTopkGetWorkspaceSize failed with error code 161002",
            );
            refused(run(2), Unsupported, "aclnnTopk: not supported by a stand-in");
            Ok(())
        })
    });
}

#[test]
fn an_older_cann_has_every_operator_in_one_library() {
    let prepare = |command: &mut _, root: &std::path::Path| {
        let older = StandIn::build("ascend").unwrap().without_symbol("aclnnTopk", root).unwrap();
        let folder = older.folder();
        std::fs::rename(folder.join("libopapi_math.so"), folder.join("libopapi.so")).unwrap();
        older.apply(command);
    };
    in_child_with(prepare, || {
        let stream = gpu_headroom::open("ascend").unwrap().stream().unwrap();
        let (from, mut to) = (stream.alloc_from(&[7; 64]).unwrap(), stream.zeros(64).unwrap());
        copy(&from, &mut to, &[64], &stream).unwrap();
        assert_eq!(stream.read(&to).unwrap(), [7; 64]);
    });
}
