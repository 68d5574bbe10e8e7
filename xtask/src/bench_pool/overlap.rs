//! Double buffering on the host backend, with kernels that only sleep.

use std::thread::sleep;
use std::time::{Duration, Instant};

use gpu_headroom::{Result, host};

const ROUNDS: u32 = 20;
const KERNEL: Duration = Duration::from_millis(30);

/// The time to fill one buffer while reading the other, over that of a perfect pipeline.
pub(super) fn double_buffering() -> Result<f64> {
    let gpu = gpu_headroom::open("host")?;
    let (load, compute) = (gpu.stream()?, gpu.stream()?);
    let [mut ready, mut next] = [load.alloc::<u8>(4096)?, load.alloc(4096)?];
    let began = Instant::now();
    host::launch(&load, &mut ready, |_| sleep(KERNEL))?;
    for _ in 0..ROUNDS {
        host::launch(&load, &mut next, |_| sleep(KERNEL))?;
        host::launch(&compute, &ready, |_| sleep(KERNEL))?;
        std::mem::swap(&mut ready, &mut next);
    }
    compute.synchronize()?;
    Ok(began.elapsed().div_duration_f64(KERNEL * (ROUNDS + 1)))
}
