//! A service whose requests share one budget. A request that does not fit yet waits its turn.
//!
//! ```sh
//! cargo run --release --example tokio_service
//! ```

use std::time::{Duration, Instant};

use gpu_headroom::{Gpu, Result, display_size};
use tokio::task::JoinSet;

const MIB: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

/// Fills `bytes` of device memory with `value`, where a real service would launch its kernels,
/// and returns the last byte.
async fn handle(gpu: Gpu, bytes: usize, value: u8) -> Result<u8> {
    let stream = gpu.stream()?;
    // One allocation a request: two requests that each hold some and wait for more would time out.
    let mut scratch = stream.alloc_until::<u8>(bytes, Instant::now() + PATIENCE).await?;
    stream.fill(&mut scratch, value)?;
    let answer = stream.download(scratch.slice(bytes - 1..)?, gpu.pinned(1)?)?.await?;
    Ok(answer[0])
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let gpu = Gpu::builder().budget(64 << 20).open()?;

    let mut requests = JoinSet::new();
    for id in 0..32 {
        let answer = handle(gpu.clone(), (8 + usize::from(id)) * MIB, id);
        requests.spawn(async move { (id, answer.await) });
    }
    for (id, answer) in requests.join_all().await {
        anyhow::ensure!(answer? == id, "request {id} got another's answer");
    }
    let peak = display_size(gpu.stats().peak_reserved);
    println!("32 requests of 8 to 39 MiB were served from {peak} on {gpu:?}");

    // A request that can never fit does not wait.
    if let Err(refusal) = handle(gpu, 100 * MIB, 0).await {
        println!("one of 100 MiB was refused: {refusal}");
    }
    Ok(())
}

#[test]
fn every_request_is_served() {
    main().unwrap();
}
