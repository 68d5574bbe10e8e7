//! ACL's contexts, limits, alignment and error text.

use gpu_headroom::ErrorKind::{DeviceLost, Other, OutOfMemory, Unsupported};
use gpu_headroom::{Class, Failure, Gpu, Result, ascend};
use stand_in_launcher::in_child;

use crate::{MANUAL, MIB, SMALL, ask, on, refused, round_trip, tell};

/// An inference chip, which has 1024 streams and 1023 events.
const SCARCE: (&str, &str) = ("HEADROOM_STAND_IN_ARCH", "Ascend310P3");

fn pattern(len: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    std::iter::repeat_with(|| random.u8(..)).take(len).collect()
}

#[test]
fn another_librarys_context_stays_current_and_alive() {
    in_child("ascend", &[], |_| {
        tell("aclInit", std::ptr::null::<u8>());
        tell("aclrtSetDevice", 1);
        let theirs = ask::<u64>("aclrtGetCurrentContext");
        for index in [0, 1] {
            let gpu = Gpu::builder().backend("ascend").device(index).open().unwrap();
            round_trip(&gpu).unwrap();
            let stream = gpu.stream().unwrap();
            let inside = ascend::lend(&stream, |_| Ok(ask::<u64>("aclrtGetCurrentContext")));
            assert_eq!(inside.unwrap() == theirs, index == 1);
            drop((stream, gpu));
            assert_eq!(ask::<u64>("aclrtGetCurrentContext"), theirs);
        }
    });
}

#[test]
fn every_block_is_aligned_and_followed_by_its_padding() {
    on("ascend", &[], |gpu, _| {
        let stream = gpu.stream()?;
        let buffers = [1, 32, 33, 64, 480, 481, 512, MIB, 2 * MIB].repeat(2).into_iter();
        let buffers = buffers.map(|len| stream.alloc::<u8>(len)).collect::<Result<Vec<_>>>()?;
        let mut spans = Vec::new();
        for buffer in &buffers {
            let (start, len) = (buffer.address(&stream)?, buffer.len() as u64);
            assert_eq!(start % 64, 0);
            let padded = len.next_multiple_of(32) + 32;
            unsafe { gpu.device().fill(start, 0, padded, stream.raw()) }?;
            spans.push((start, start + padded));
        }
        spans.sort();
        assert!(spans.array_windows().all(|[a, b]| a.1 <= b.0), "{spans:x?}");
        Ok(())
    });
}

#[test]
fn a_long_unaligned_copy_is_staged_in_pieces() {
    on("ascend", &[MANUAL], |gpu, _| {
        let (stream, data) = (gpu.stream()?, pattern(2 * MIB + 77));
        let (from, mut to) = (stream.alloc_from(&data)?, stream.zeros(data.len())?);
        stream.copy(from.slice(5..)?, to.slice_mut(..data.len() - 5)?)?;
        assert!(stream.read(&to)? == [&data[5..], &[0; 5]].concat());
        Ok(())
    });
}

#[test]
fn a_copy_that_is_in_step_stages_only_its_head() {
    on("ascend", &[], |gpu, driver| {
        let (stream, data) = (gpu.stream()?, pattern(3 * MIB));
        let (from, mut to) = (stream.alloc_from(&data)?, stream.alloc(data.len())?);
        stream.copy(from.slice(5..)?, to.slice_mut(5..)?)?;
        assert_eq!(["CopyToHost", "CopyOnDevice"].map(|call| driver.calls(0, call)), [1, 1]);
        assert!(stream.read(to.slice(5..)?)? == data[5..]);
        Ok(())
    });
}

#[test]
fn a_captured_unaligned_copy_has_staging_of_its_own() {
    on("ascend", &[MANUAL], |gpu, driver| unsafe {
        let (device, capture) = (gpu.device(), gpu.device().capture().unwrap());
        let stream = gpu.stream()?;
        let mut buffer = stream.alloc_from(&[1_u8, 2, 0, 0])?;
        let at = buffer.address_mut(&stream)?;
        stream.synchronize()?;

        let recorder = device.create_stream()?;
        device.copy_on_device(at + 2, at, 1, recorder)?;
        let pinned = driver.calls(0, "AllocatePinned");
        capture.begin(recorder)?;
        device.copy_on_device(at + 3, at + 1, 1, recorder)?;
        let graph = capture.end(recorder)?;
        assert_eq!(driver.calls(0, "AllocatePinned"), pinned + 1);
        device.synchronize(recorder)?;
        device.destroy_stream(recorder)?;

        capture.launch(graph, stream.raw())?;
        capture.destroy(graph)?;
        assert_eq!(stream.read(&buffer)?, [1, 2, 1, 2]);
        Ok(())
    });
}

#[test]
fn a_busy_stream_is_destroyed_later() {
    on("ascend", &[MANUAL], crate::a_busy_stream_is_destroyed_later);
}

#[test]
fn with_no_hardware_event_left_a_record_waits_for_its_stream() {
    on("ascend", &[MANUAL, SCARCE], |gpu, _| {
        let (hog, stream) = (gpu.stream()?, gpu.stream()?);
        let held = (0..1023).map(|_| hog.record()).collect::<Result<Vec<_>>>()?;
        let mut buffer = stream.alloc::<u8>(2)?;
        stream.fill(&mut buffer, 7)?;
        assert!(stream.record()?.is_complete()?);
        assert!(!held[0].is_complete()?, "it waited for more than its stream");
        assert_eq!(gpu.stream()?.read(&buffer)?, [7, 7]);
        Ok(())
    });
}

#[test]
fn with_no_stream_left_the_dropped_ones_are_waited_for() {
    on("ascend", &[MANUAL, SCARCE], |gpu, _| unsafe {
        let device = gpu.device();
        let mut streams = (0..1023).map(|_| device.create_stream()).collect::<Result<Vec<_>>>()?;
        let error = refused(device.create_stream(), Other, "ACL_ERROR_RT_NO_STREAM_RESOURCE");
        let verdict = gpu.classifier().classify(&Failure::default().with_error(&error));
        assert_eq!(verdict.unwrap().class, Class::Other);

        let event = device.create_event()?;
        device.record(event, streams[0])?;
        device.destroy_event(event)?;
        device.destroy_stream(streams[0])?;
        streams[0] = device.create_stream()?;
        streams.into_iter().try_for_each(|stream| device.destroy_stream(stream))
    });
}

#[test]
fn a_stream_that_would_run_on_after_a_failure_is_refused() {
    on("ascend", &[], |gpu, driver| {
        driver.fail_function("aclrtSetStreamFailureMode", 207000);
        refused(gpu.stream(), Unsupported, "aclrtSetStreamFailureMode");
        round_trip(gpu)
    });
}

#[test]
fn an_error_carries_the_runtimes_text_for_that_failure_alone() {
    on("ascend", &[SMALL], |gpu, driver| {
        let full =
            "207001 (ACL_ERROR_RT_MEMORY_ALLOCATION): aclrtMallocAlign32: there is not enough";
        refused(gpu.device().allocate(1 << 30), OutOfMemory, full);
        driver.fail_function("aclrtGetMemInfo", 507015);
        let error = refused(gpu.device().memory(), DeviceLost, "a task has failed");
        assert!(!error.to_string().contains("enough"), "{error}");
        Ok(())
    });
}

#[test]
fn a_product_that_refuses_virtual_memory_uses_segments() {
    on("ascend", &[("HEADROOM_STAND_IN_PAGING", "0")], |gpu, _| {
        assert!(gpu.device().paging().is_none());
        round_trip(gpu)
    });
}

#[test]
fn a_device_that_is_full_when_it_opens_still_pages() {
    in_child("ascend", &[SMALL], |driver| {
        driver.co_tenant_take(0, u64::MAX);
        assert!(gpu_headroom::open("ascend").unwrap().device().paging().is_some());
    });
}

#[test]
fn the_first_910s_do_not_capture() {
    on("ascend", &[("HEADROOM_STAND_IN_ARCH", "Ascend910B")], |gpu, _| {
        refused(gpu.capture(|_| Result::Ok(())), Unsupported, "cannot capture");
        Ok(())
    });
}

#[test]
fn a_chip_that_will_not_name_itself_captures() {
    on("ascend", &[("HEADROOM_STAND_IN_ARCH", "unknown")], |gpu, _| {
        assert_eq!(gpu.info().name, "Ascend NPU");
        gpu.capture(|_| Ok(())).map(drop)
    });
}

fn assert_a_task_that_fails_loses_the_device(status: &str) {
    on("ascend", &[], |gpu, driver| {
        let stream = gpu.stream()?;
        driver.command(&format!("lose 0 {status}"));
        refused(stream.synchronize(), DeviceLost, status);
        Ok(())
    });
}

#[test]
fn a_task_schedulers_error_loses_the_device() {
    assert_a_task_that_fails_loses_the_device("507001");
}

#[test]
fn a_status_that_we_do_not_know_loses_the_device_if_it_stays() {
    assert_a_task_that_fails_loses_the_device("507999");
}

#[test]
fn a_status_that_does_not_stay_leaves_the_device_usable() {
    on("ascend", &[], |gpu, driver| {
        driver.fail_function("aclrtSynchronizeStream", 507999);
        refused(gpu.stream()?.synchronize(), Other, "507999");
        round_trip(gpu)
    });
}

#[test]
fn a_long_fill_is_spread_by_copies_on_the_device() {
    on("ascend", &[MANUAL], |gpu, driver| {
        let (stream, len) = (gpu.stream()?, 9 * MIB + 77);
        let mut values = stream.alloc_from(&vec![1_u8; len])?;
        stream.fill(values.slice_mut(5..len - 3)?, 7)?;
        assert_ne!(driver.calls(0, "CopyOnDevice"), 0);
        assert!(stream.read(&values)? == [vec![1; 5], vec![7; len - 8], vec![1; 3]].concat());
        Ok(())
    });
}
