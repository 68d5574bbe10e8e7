//! The pool beside a capture that another library has begun on one of its streams.

use gpu_headroom::{Gpu, Result};

use crate::{MANUAL, MIB, function, on, tell};

const RELAXED: u32 = 2;

/// The names are those of the vendor's functions that begin, end and destroy a capture.
fn the_capture_survives(gpu: &Gpu, [begin, end, destroy]: [&str; 3]) -> Result<()> {
    let (captured, other) = (gpu.stream()?, gpu.stream()?);
    let (freed_before, freed_within) = (captured.zeros::<u8>(8 * MIB)?, other.alloc::<u8>(MIB)?);
    drop(freed_before);
    let handle = captured.raw().0;

    assert_eq!(function::<extern "C" fn(u64, u32) -> i32>(begin)(handle, RELAXED), 0);
    let work = || -> Result<()> {
        freed_within.record_use(&captured)?;
        drop(freed_within);
        drop((other.alloc::<u8>(32 * MIB)?, captured.alloc::<u8>(16 * MIB)?));
        gpu.trim(0).map(drop)
    };
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())?;
    let mut graph = 0;
    assert_eq!(function::<extern "C" fn(u64, &mut u64) -> i32>(end)(handle, &mut graph), 0);
    tell(destroy, graph);

    gpu.trim(0)?;
    assert_eq!(gpu.stats().reserved, 0, "what was freed meanwhile never came back");
    Ok(())
}

#[test]
fn on_cuda() {
    let names = ["cuStreamBeginCapture_v2", "cuStreamEndCapture", "cuGraphDestroy"];
    on("cuda", &[MANUAL], |gpu, _| {
        let ours = gpu_headroom::cuda::CudaDevice::of(gpu)?.context();
        ours.bind_to_thread().map_err(gpu_headroom::cuda::error)?;
        the_capture_survives(gpu, names)
    });
}

#[test]
fn on_rocm() {
    let names = ["hipStreamBeginCapture", "hipStreamEndCapture", "hipGraphDestroy"];
    on("rocm", &[MANUAL], |gpu, _| the_capture_survives(gpu, names));
}

#[test]
fn on_ascend() {
    let names = ["aclmdlRICaptureBegin", "aclmdlRICaptureEnd", "aclmdlRIDestroy"];
    on("ascend", &[MANUAL], |gpu, _| the_capture_survives(gpu, names));
}
