//! The work of each row, through the public API on a simulated device whose work never finishes
//! by itself. The criterion benches time the same.

use std::hint::black_box;
use std::sync::Arc;

use gpu_headroom::sim::{Call, Progress, SimDevice};
use gpu_headroom::{Buffer, Gpu, Result, Stream};

/// Allocations, each with its free, in one call of a [`Work`].
pub(crate) const PAIRS: u32 = 1 << 14;
/// The simulator moves on once in so many pairs, since its own time is no part of the pool's.
const PAIRS_A_STEP: u32 = 16;

pub(crate) type Work = Box<dyn FnMut() -> Result<()> + Send>;
type SetUp = fn() -> Result<Work>;

pub(crate) const ROWS: [(&str, SetUp); 9] = [
    ("same_4kib", || same_size(4 << 10, plain_pairs)),
    ("same_4kib_bare", || same_size(4 << 10, bare_pairs)),
    ("same_4mib", || same_size(4 << 20, plain_pairs)),
    ("random_live_1000", || random_sizes(1000)),
    ("random_live_100000", || random_sizes(100_000)),
    ("record_pending_513", || record_pending(513)),
    ("plain_pending_513", || plain_pending(513)),
    ("record_pending_10000", || record_pending(10_000)),
    ("plain_pending_10000", || plain_pending(10_000)),
];

pub(crate) fn roomy_device() -> Result<(Arc<SimDevice>, Gpu)> {
    let sim = SimDevice::builder().capacity(16 << 40).progress(Progress::Manual).build();
    Ok((Arc::clone(&sim), Gpu::builder().open_device(sim)?))
}

pub(crate) fn plain_pairs(stream: &Stream, bytes: usize) -> Result<()> {
    for _ in 0..PAIRS {
        black_box(&stream.alloc::<u8>(black_box(bytes))?);
    }
    Ok(())
}

/// An allocation and its free, straight from the pool.
#[inline]
pub(crate) fn bare_pair(stream: &Stream, bytes: usize) -> Result<()> {
    let pool = stream.context().pool();
    let block = black_box(pool.try_alloc(black_box(bytes) as u64, stream.id())?);
    // SAFETY: the block is this pool's, and no work has used it.
    unsafe { pool.release(block, &[]) };
    Ok(())
}

pub(crate) fn bare_pairs(stream: &Stream, bytes: usize) -> Result<()> {
    (0..PAIRS).try_for_each(|_| bare_pair(stream, bytes))
}

fn same_size(bytes: usize, pairs: fn(&Stream, usize) -> Result<()>) -> Result<Work> {
    let stream = roomy_device()?.1.stream()?;
    Ok(Box::new(move || pairs(&stream, bytes)))
}

fn random_sizes(live: u32) -> Result<Work> {
    random_sizes_on(roomy_device()?.1.stream()?, live)
}

/// Replaces a random one of `live` blocks. Sizes are log-uniform from 512 B to 8 MiB.
pub(crate) fn random_sizes_on(stream: Stream, live: u32) -> Result<Work> {
    // Knuth's generator, so that an allocator in another language can be given the same requests.
    let mut state = 1_u64;
    let mut random = move || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 32) as u32
    };
    let size = |random: u32| (512.0 * (14.0 * f64::from(random) / 2_f64.powi(32)).exp2()) as u32;

    let blocks = (0..live).map(|_| stream.alloc(size(random()) as usize).map(Some));
    let mut blocks: Vec<Option<Buffer>> = blocks.collect::<Result<_>>()?;
    let steps: Vec<_> = (0..1 << 20).map(|_| (random() % live, size(random()))).collect();
    let mut next = 0;
    let mut work = move || {
        for &(slot, bytes) in &steps[next..next + PAIRS as usize] {
            blocks[slot as usize] = None;
            blocks[slot as usize] = Some(stream.alloc(bytes as usize)?);
        }
        next = (next + PAIRS as usize) % steps.len();
        Ok(())
    };
    (0..(3 * live).div_ceil(PAIRS)).try_for_each(|_| work())?;
    Ok(Box::new(work))
}

/// A stream, and a second one on which `pending` of its freed blocks are still in use.
fn with_backlog(gpu: &Gpu, pending: u64) -> Result<(Stream, Stream)> {
    let (stream, side) = (gpu.stream()?, gpu.stream()?);
    (0..pending).try_for_each(|_| stream.alloc::<u8>(4096)?.record_use(&side))?;
    Ok((stream, side))
}

fn plain_pending(pending: u64) -> Result<Work> {
    let streams = with_backlog(&roomy_device()?.1, pending)?;
    Ok(Box::new(move || {
        let (stream, _side) = &streams;
        plain_pairs(stream, 4096)
    }))
}

/// Each pair adds a pending free, and the second stream stays `pending` frees behind.
fn record_pending(pending: u64) -> Result<Work> {
    let (sim, gpu) = roomy_device()?;
    let (stream, side) = with_backlog(&gpu, pending)?;
    // The simulator counts progress in events. These are the ones that cover `pending` frees.
    let events = sim.counters().calls(Call::Record);
    Ok(Box::new(move || {
        for _ in 0..PAIRS / PAIRS_A_STEP {
            (0..PAIRS_A_STEP).try_for_each(|_| stream.alloc::<u8>(4096)?.record_use(&side))?;
            sim.complete_all_but(side.raw(), events);
        }
        Ok(())
    }))
}
