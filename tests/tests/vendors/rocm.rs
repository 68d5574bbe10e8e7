//! HIP's devices, per-thread state, events and kernels.

use gpu_headroom::ErrorKind::{DeviceLost, InvalidInput, OutOfMemory, TooLarge, Unsupported};
use gpu_headroom::rocm::{self, Kernel, Launch, Module};
use gpu_headroom::{Buffer, Gpu, Repeatable, Result, Stream};
use stand_in_launcher::in_child;

use crate::{MANUAL, MIB, SMALL, ask, function, on, refused, round_trip, tell};

const ONE_THREAD: Launch = Launch::new([1; 3], [1; 3]);

/// The stand-in loads any code. Of its kernels only `stand_in_copy` can be launched.
fn kernel(gpu: &Gpu, name: &str) -> Result<Kernel> {
    unsafe { Module::load(gpu, &b"at an odd address"[1..]) }?.kernel(name)
}

fn copy(kernel: &Kernel, shape: Launch, from: &Buffer, to: &mut Buffer, on: &Stream) -> Result<()> {
    rocm::lend(on, |lender| {
        let (bytes, from, to) = (from.len() as u64, lender.read(from)?, lender.write(to)?);
        unsafe { kernel.launch(lender, shape, &[&to, &from, &bytes]) }
    })
}

#[test]
fn the_architecture_is_the_target_id_without_its_features() {
    on("rocm", &[("HEADROOM_STAND_IN_ARCH", "gfx950:sramecc+:xnack-")], |gpu, _| {
        assert_eq!(gpu.info().architecture.as_deref(), Some("gfx950"));
        Ok(())
    });
}

#[test]
fn a_device_that_will_not_name_itself_still_works_and_captures() {
    let nameless = [("HEADROOM_STAND_IN_ARCH", "unknown"), ("HEADROOM_STAND_IN_NAME", "")];
    on("rocm", &nameless, |gpu, _| {
        assert_eq!((&*gpu.info().name, &gpu.info().architecture), ("AMD GPU", &None));
        assert_eq!(gpu.info().why_no_graphs(), None);
        round_trip(gpu)
    });
}

fn assert_captures(variables: &[(&str, &str)], expected: bool) {
    on("rocm", variables, |gpu, _| {
        let (stream, mut work) = (gpu.stream()?, Repeatable::new());
        let mut values = stream.zeros::<u8>(2)?;
        work.replay(&stream, &mut values, |on, values| on.fill(values, 7))?;
        assert_eq!((work.is_captured(), stream.read(&values)?), (expected, vec![7, 7]));
        Ok(())
    });
}

#[test]
fn hip_6_1_runs_work_uncaptured() {
    assert_captures(&[("HEADROOM_STAND_IN_VERSION", "60140093")], false);
}

#[test]
fn hip_6_1_can_be_made_to_capture() {
    assert_captures(
        &[("HEADROOM_STAND_IN_VERSION", "60140093"), ("HEADROOM_FORCE_GRAPHS", "1")],
        true,
    );
}

#[test]
fn hip_6_2_captures() {
    assert_captures(&[("HEADROOM_STAND_IN_VERSION", "60241133")], true);
}

#[test]
fn the_threads_device_is_ours_only_while_lending() {
    in_child("rocm", &[], |driver| {
        tell("hipSetDevice", 1);
        let gpu = gpu_headroom::open("rocm").unwrap();
        round_trip(&gpu).unwrap();
        assert_eq!(driver.calls(1, "Allocate"), 0);
        let inside = rocm::lend(&gpu.stream().unwrap(), |_| Ok(ask::<i32>("hipGetDevice")));
        drop(gpu);
        assert_eq!((inside.unwrap(), ask::<i32>("hipGetDevice")), (0, 1));
    });
}

#[test]
fn our_failures_are_not_left_for_another_library_to_find() {
    on("rocm", &[MANUAL, SMALL, ("HEADROOM_STAND_IN_VERSION", "60342134")], |gpu, _| {
        let last_error = function::<extern "C" fn() -> i32>("hipGetLastError");
        refused(gpu.device().allocate(1 << 30), OutOfMemory, "hipErrorOutOfMemory (2)");
        assert_eq!(last_error(), 0);
        assert!(!gpu.stream()?.record()?.is_complete()?);
        assert_eq!(last_error(), 0);
        Ok(())
    });
}

#[test]
fn another_librarys_global_capture_is_not_spoilt() {
    on("rocm", &[], |gpu, _| unsafe {
        let (theirs, mut graph) = (gpu.device().create_stream()?, 0);
        function::<unsafe extern "C" fn(u64, u32) -> i32>("hipStreamBeginCapture")(theirs.0, 0);
        let work = || round_trip(gpu).map(|()| ask::<u32>("hipThreadExchangeStreamCaptureMode"));
        let mode = std::thread::scope(|scope| scope.spawn(work).join().unwrap())?;
        assert_eq!(mode, 0, "the thread's mode was not put back");
        let end = function::<unsafe extern "C" fn(u64, &mut u64) -> i32>("hipStreamEndCapture");
        assert_eq!(end(theirs.0, &mut graph), 0);
        tell("hipGraphDestroy", graph);
        gpu.device().destroy_stream(theirs)
    });
}

#[test]
fn a_busy_stream_is_destroyed_later() {
    on("rocm", &[MANUAL], crate::a_busy_stream_is_destroyed_later);
}

#[test]
fn an_event_keeps_its_idle_stream() {
    on("rocm", &[], |gpu, _| {
        let stream = gpu.stream()?;
        let event = stream.record()?;
        stream.synchronize()?;
        drop((stream, gpu.stream()?));
        assert!(event.is_complete()?);
        Ok(())
    });
}

#[test]
fn a_kernel_is_ordered_against_other_streams_and_can_be_captured() {
    on("rocm", &[MANUAL], |gpu, _| {
        let (kernel, writer, runner) =
            (kernel(gpu, "stand_in_copy")?, gpu.stream()?, gpu.stream()?);
        let (mut from, mut to) = (writer.zeros(MIB)?, writer.zeros(MIB)?);
        writer.fill(&mut from, 1)?;
        copy(&kernel, ONE_THREAD, &from, &mut to, &runner)?;
        assert_eq!(writer.read(to.slice(MIB - 2..)?)?, [1, 1]);

        let (mut graph, ()) = gpu.capture(|on| copy(&kernel, ONE_THREAD, &from, &mut to, on))?;
        drop(kernel);
        writer.fill(&mut from, 2)?;
        graph.launch(&runner)?;
        assert_eq!(writer.read(to.slice(..2)?)?, [2, 2]);
        Ok(())
    });
}

#[test]
fn a_kernel_that_cannot_run_says_why() {
    on("rocm", &[], |gpu, driver| {
        driver.fail_function("hipModuleLoadData", 209);
        refused(kernel(gpu, "topk"), Unsupported, "cannot load code for gfx950");
        driver.fail_function("hipModuleGetFunction", 500);
        refused(kernel(gpu, "tpok"), InvalidInput, "no kernel \"tpok\"");
        refused(kernel(gpu, "to\0pk"), InvalidInput, "no kernel");
        refused(kernel(&gpu_headroom::open("host")?, "topk"), Unsupported, "is no RocmDevice");

        let stream = gpu.stream()?;
        let (from, mut to) = (stream.zeros(8)?, stream.zeros(8)?);
        let mut launch = |kernel: Kernel, shape| copy(&kernel, shape, &from, &mut to, &stream);
        refused(launch(kernel(gpu, "topk")?, ONE_THREAD), Unsupported, "stand-in");
        let second = Gpu::builder().backend("rocm").device(1).open()?;
        refused(launch(kernel(&second, "topk")?, ONE_THREAD), InvalidInput, "another device");
        Ok(())
    });
}

#[test]
fn a_pending_poll_leaves_another_librarys_unread_error_on_hip_7() {
    on("rocm", &[MANUAL], |gpu, _| {
        let event = gpu.stream()?.record()?;
        assert_eq!(function::<extern "C" fn(i32) -> i32>("hipSetDevice")(9), 101);
        assert!(!event.is_complete()?);
        assert_eq!(function::<extern "C" fn() -> i32>("hipGetLastError")(), 101);
        Ok(())
    });
}

#[test]
fn too_many_threads_along_any_axis_are_too_large() {
    on("rocm", &[], |gpu, _| {
        let (stream, kernel) = (gpu.stream()?, kernel(gpu, "stand_in_copy")?);
        let (from, mut to) = (stream.zeros(8)?, stream.zeros(8)?);
        for axis in 0..3 {
            let mut vast = ONE_THREAD;
            (vast.grid[axis], vast.block[axis]) = (1 << 24, 256);
            refused(copy(&kernel, vast, &from, &mut to, &stream), TooLarge, "grid is too large");
        }
        Ok(())
    });
}

#[test]
fn a_block_above_the_launch_bounds_is_told_from_a_fault() {
    on("rocm", &[], |gpu, driver| {
        let (stream, kernel) = (gpu.stream()?, kernel(gpu, "stand_in_copy")?);
        let (from, mut to) = (stream.zeros(8)?, stream.zeros(8)?);
        let wide = Launch::new([1; 3], [512, 1, 1]);
        refused(copy(&kernel, wide, &from, &mut to, &stream), InvalidInput, "launch bounds");
        let captured = gpu.capture(|on| copy(&kernel, wide, &from, &mut to, on));
        refused(captured, InvalidInput, "launch bounds");
        round_trip(gpu)?;

        driver.command("lose 0 719");
        refused(copy(&kernel, ONE_THREAD, &from, &mut to, &stream), DeviceLost, "719");
        Ok(())
    });
}
