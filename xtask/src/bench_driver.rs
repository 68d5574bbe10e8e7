//! `xtask bench-driver`: the pool beside CUDA's own two allocators, on one stream of one device.

use std::hint::black_box;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gpu_headroom::cuda::CudaDevice;
use gpu_headroom::cuda::cudarc::driver::result::{self as driver, mem_pool};
use gpu_headroom::cuda::cudarc::driver::sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
use gpu_headroom::cuda::cudarc::driver::sys::{CUdeviceptr, CUmemoryPool, CUstream};
use gpu_headroom::{Buffer, Gpu, Stream};
use serde_json::json;
use stand_in_launcher::{Controls, StandIn};

const ROUNDS: usize = 5;
const SHORTEST_ROUND: Duration = Duration::from_millis(50);
const PAIRS_BETWEEN_READINGS: u32 = 256;

const ALLOCATORS: [&str; 3] = ["pool", "cuMemAlloc", "cuMemAllocAsync"];
const ROWS: [(&str, Work); 4] = [
    ("same_4kib", Work::Replace { live: 1, size: |_| 4 << 10 }),
    ("same_4mib", Work::Replace { live: 1, size: |_| 4 << 20 }),
    // Log-uniform from 512 B to 8 MiB.
    (
        "random_live_1000",
        Work::Replace { live: 1000, size: |at| (9.0 + 14.0 * at).exp2() as usize },
    ),
    ("cold_64x16mib", Work::Grow { blocks: 64, size: 16 << 20 }),
];

/// Time the pool against cuMemAlloc and cuMemAllocAsync, in nanoseconds for each block
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The CUDA device to use
    #[arg(long, value_name = "INDEX", default_value = "0")]
    device: usize,
    /// Run on the stand-in driver, which tries this program out and measures nothing of use
    #[arg(long)]
    stand_in: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> Result<u8> {
    if args.stand_in && Controls::attach().is_err() {
        let mut again = Command::new(std::env::current_exe()?);
        let status =
            StandIn::build("cuda")?.apply(again.args(std::env::args_os().skip(1))).status()?;
        return Ok(status.code().map_or(1, |code| code as u8));
    }
    let gpu = Gpu::builder().backend("cuda").device(args.device).open()?;
    let rows = measure(&gpu)?;

    let (device, driver) = (&gpu.info().name, gpu.info().driver.name());
    let page_size = gpu.stats().page_size;
    if args.json {
        let rows = rows.iter().map(|(name, [pool, plain, ordered])| {
            json!({"name": name, "pool_ns": pool, "mem_alloc_ns": plain, "mem_alloc_async_ns": ordered})
        });
        let rows: Vec<_> = rows.collect();
        println!(
            "{}",
            json!({"device": device, "driver": driver, "page_size": page_size, "rows": rows})
        );
        return Ok(0);
    }
    let pages =
        page_size.map_or("none".into(), |size| gpu_headroom::display_size(size).to_string());
    println!("{device}, driver: {driver}, largest page: {pages}");
    println!("{:<18}{}", "ns a block", ALLOCATORS.map(|name| format!("{name:>17}")).concat());
    for (name, times) in rows {
        println!("{name:<18}{}", times.map(|ns| format!("{ns:>17}")).concat());
    }
    Ok(0)
}

/// The median of rounds in which the allocators take turns.
fn measure(gpu: &Gpu) -> Result<Vec<(&'static str, [u64; 3])>> {
    let context = CudaDevice::of(gpu)?.context();
    ensure!(context.has_async_alloc(), "{gpu:?} has no cuMemAllocAsync");
    context.bind_to_thread()?;
    let stream = gpu.stream()?;
    let ordered = Ordered::new(&stream)?;
    let row = |(name, work): (_, Work)| {
        let round = |_| Ok([work.time(&stream)?, work.time(&Plain)?, work.time(&ordered)?]);
        let mut rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
        let median = |allocator: usize| {
            rounds.sort_by_key(|times| times[allocator]);
            rounds[ROUNDS / 2][allocator].as_nanos() as u64
        };
        Ok((name, std::array::from_fn(median)))
    };
    ROWS.into_iter().map(row).collect()
}

#[derive(Clone, Copy)]
enum Work {
    /// Frees a random one of `live` blocks and allocates another, once that is warm. `size` gets a
    /// random fraction.
    Replace { live: usize, size: fn(f64) -> usize },
    /// Allocates with nothing cached.
    Grow { blocks: u32, size: usize },
}

impl Work {
    /// The time for each block. It starts and ends with nothing cached.
    fn time<A: Allocator>(self, allocator: &A) -> Result<Duration> {
        let mut blocks = Vec::new();
        let time = match self {
            Self::Replace { live, size } => replace(allocator, &mut blocks, live, size)?,
            Self::Grow { blocks: count, size } => {
                let start = Instant::now();
                blocks = (0..count).map(|_| allocator.allocate(size)).collect::<Result<_>>()?;
                start.elapsed() / count
            }
        };
        blocks.into_iter().try_for_each(|block| allocator.free(block))?;
        allocator.empty_cache()?;
        Ok(time)
    }
}

fn replace<A: Allocator>(
    allocator: &A,
    blocks: &mut Vec<A::Block>,
    live: usize,
    size: fn(f64) -> usize,
) -> Result<Duration> {
    let mut random = fastrand::Rng::with_seed(1);
    let steps: Vec<_> = (0..4096).map(|_| (random.usize(..live), size(random.f64()))).collect();
    *blocks = steps[..live].iter().map(|step| allocator.allocate(step.1)).collect::<Result<_>>()?;

    let mut steps = steps.iter().cycle();
    let mut round = || -> Result<Duration> {
        let (start, mut pairs) = (Instant::now(), 0);
        while start.elapsed() < SHORTEST_ROUND {
            for &(slot, bytes) in steps.by_ref().take(PAIRS_BETWEEN_READINGS as usize) {
                allocator.free(blocks.swap_remove(slot))?;
                blocks.push(black_box(allocator.allocate(bytes)?));
            }
            pairs += PAIRS_BETWEEN_READINGS;
        }
        Ok(start.elapsed() / pairs)
    };
    round()?;
    round()
}

trait Allocator {
    type Block;

    fn allocate(&self, bytes: usize) -> Result<Self::Block>;
    fn free(&self, block: Self::Block) -> Result<()>;
    fn empty_cache(&self) -> Result<()>;
}

impl Allocator for Stream {
    type Block = Buffer;

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        Ok(self.alloc(bytes)?)
    }

    fn free(&self, _block: Buffer) -> Result<()> {
        Ok(())
    }

    fn empty_cache(&self) -> Result<()> {
        Ok(self.context().trim(0).map(drop)?)
    }
}

/// `cuMemAlloc`.
struct Plain;

impl Allocator for Plain {
    type Block = CUdeviceptr;

    fn allocate(&self, bytes: usize) -> Result<CUdeviceptr> {
        // SAFETY: the memory is never read.
        Ok(unsafe { driver::malloc_sync(bytes) }?)
    }

    fn free(&self, block: CUdeviceptr) -> Result<()> {
        // SAFETY: each block is freed once, and no work touches it.
        Ok(unsafe { driver::free_sync(block) }?)
    }

    fn empty_cache(&self) -> Result<()> {
        Ok(())
    }
}

/// `cuMemAllocAsync` at its best: its pool keeps what is freed, which by default it does not.
struct Ordered<'a> {
    stream: &'a Stream,
    pool: CUmemoryPool,
}

impl<'a> Ordered<'a> {
    fn new(stream: &'a Stream) -> Result<Self> {
        let device = CudaDevice::of(stream.context())?.context().cu_device();
        let mut keep = u64::MAX;
        // SAFETY: the device is open, and the attribute is a 64-bit integer.
        unsafe {
            let pool = driver::device::get_default_mem_pool(device)?;
            mem_pool::set_attribute(
                pool,
                CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
                (&raw mut keep).cast(),
            )?;
            Ok(Self { stream, pool })
        }
    }

    fn handle(&self) -> CUstream {
        self.stream.raw().0 as CUstream
    }
}

impl Allocator for Ordered<'_> {
    type Block = CUdeviceptr;

    fn allocate(&self, bytes: usize) -> Result<CUdeviceptr> {
        // SAFETY: the stream is alive, and the memory is never read.
        Ok(unsafe { driver::malloc_async(self.handle(), bytes) }?)
    }

    fn free(&self, block: CUdeviceptr) -> Result<()> {
        // SAFETY: each block is freed once, on the stream that allocated it.
        Ok(unsafe { driver::free_async(block, self.handle()) }?)
    }

    fn empty_cache(&self) -> Result<()> {
        self.stream.synchronize()?;
        // SAFETY: a default pool lasts as long as its device.
        Ok(unsafe { mem_pool::trim_to(self.pool, 0) }?)
    }
}
