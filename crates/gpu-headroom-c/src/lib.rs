//! The pool for C, and for the allocator hooks of frameworks.
//!
//! This builds `libgpu_headroom_c.so`. Its header, `include/gpu_headroom.h`, describes each function
//! and states what the caller promises:
//!
#![doc = concat!("```c\n", include_str!("../include/gpu_headroom.h"), "```")]
#![allow(missing_docs, clippy::missing_safety_doc, reason = "the header has both")]

mod blocks;
mod status;

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;

use gpu_headroom::cuda::{self, CudaDevice};
use gpu_headroom::{Error, Gpu, GpuBuilder, RawStream, Result, Sharing, Stream};

use blocks::Blocks;
pub use status::{Status, headroom_last_error};

/// The text of `gpu_headroom.h`, for a program that compiles against it as it runs.
pub const HEADER: &str = include_str!("../include/gpu_headroom.h");

pub const HEADROOM_DEFAULT: u64 = u64::MAX;

/// `headroom_pool`.
pub struct PoolHandle {
    gpu: Gpu,
    blocks: Arc<Blocks>,
}

/// `headroom_stream`.
pub struct StreamHandle {
    stream: Stream,
    blocks: Arc<Blocks>,
}

/// `headroom_figures`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Figures {
    pub total: u64,
    pub budget: u64,
    pub reserve: u64,
    pub live: u64,
    pub pending: u64,
    pub reserved: u64,
    pub peak_live: u64,
    pub peak_reserved: u64,
    pub allocations: u64,
    pub failures: u64,
}

/// Where a function puts its result.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

#[inline]
fn given<T>(pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| Error::invalid_input("an argument is NULL"))
}

/// Puts what `make` gives in `out`.
#[inline]
fn giving<T>(out: Out<'_, T>, make: impl FnOnce() -> Result<T>) -> Status {
    Status::of(|| given(out).and_then(|out| make().map(|value| _ = out.write(value))))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn headroom_open(
    backend: *const c_char,
    device: usize,
    budget: u64,
    reserve: u64,
    segments: bool,
    pool: Out<'_, Box<PoolHandle>>,
) -> Status {
    // SAFETY: the name is a C string, unless it is null.
    let name = (!backend.is_null()).then(|| unsafe { CStr::from_ptr(backend) }.to_string_lossy());
    let chosen = |bytes| Some(bytes).filter(|&bytes| bytes != HEADROOM_DEFAULT);
    let builder = Gpu::builder().device(device).segments(segments);
    let builder = name.into_iter().fold(builder, GpuBuilder::backend);
    let builder = chosen(budget).into_iter().fold(builder, GpuBuilder::budget);
    let builder = chosen(reserve).into_iter().fold(builder, GpuBuilder::reserve);
    giving(pool, || Ok(Box::new(PoolHandle { gpu: builder.open()?, blocks: Blocks::new().into() })))
}

#[unsafe(no_mangle)]
pub extern "C" fn headroom_close(_pool: Option<Box<PoolHandle>>) {}

impl PoolHandle {
    fn wrap(&self, stream: Stream) -> Box<StreamHandle> {
        Box::new(StreamHandle { stream, blocks: Arc::clone(&self.blocks) })
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn headroom_create_stream(
    pool: Option<&PoolHandle>,
    stream: Out<'_, Box<StreamHandle>>,
) -> Status {
    giving(stream, || given(pool).and_then(|pool| Ok(pool.wrap(pool.gpu.stream()?))))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn headroom_adopt_stream(
    pool: Option<&PoolHandle>,
    handle: *mut c_void,
    stream: Out<'_, Box<StreamHandle>>,
) -> Status {
    giving(stream, || {
        let pool @ PoolHandle { gpu, .. } = given(pool)?;
        // SAFETY: the caller's promise.
        let adopted = unsafe {
            match gpu.info().backend {
                "cuda" => cuda::adopt_stream(gpu, handle.cast(), Sharing::Shared),
                "host" => Err(Error::invalid_input("the host has no streams of another library")),
                _ => gpu.adopt_stream(RawStream(handle as u64), Sharing::Shared),
            }
        };
        Ok(pool.wrap(adopted?))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn headroom_stream_handle(stream: Option<&StreamHandle>) -> *mut c_void {
    stream.map_or(0, |on| on.stream.raw().0) as _
}

#[unsafe(no_mangle)]
pub extern "C" fn headroom_synchronize(stream: Option<&StreamHandle>) -> Status {
    Status::of(|| given(stream)?.stream.synchronize())
}

#[unsafe(no_mangle)]
pub extern "C" fn headroom_close_stream(_stream: Option<Box<StreamHandle>>) {}

#[unsafe(no_mangle)]
pub extern "C" fn headroom_alloc(
    stream: Option<&StreamHandle>,
    bytes: usize,
    address: Out<'_, *mut c_void>,
) -> Status {
    giving(address, || {
        let on = given(stream)?;
        Ok(if bytes == 0 { 0 } else { on.blocks.add(bytes, &on.stream)? } as _)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn headroom_record_use(
    stream: Option<&StreamHandle>,
    address: *mut c_void,
) -> Status {
    Status::of(|| {
        let on = given(stream)?;
        let absent =
            || Error::invalid_input(format!("the stream's pool has no block at {address:?}"));
        on.blocks.with(address as u64, |buffer| buffer.record_use(&on.stream)).ok_or_else(absent)?
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn headroom_free(pool: Option<&PoolHandle>, address: *mut c_void) -> usize {
    pool.and_then(|pool| pool.blocks.remove(address as u64)).map_or(0, |buffer| buffer.len())
}

#[unsafe(no_mangle)]
pub extern "C" fn headroom_size_of(pool: Option<&PoolHandle>, address: *mut c_void) -> usize {
    pool.and_then(|pool| pool.blocks.with(address as u64, |buffer| buffer.len())).unwrap_or(0)
}

#[unsafe(no_mangle)]
pub extern "C" fn headroom_trim(pool: Option<&PoolHandle>, keep: u64) -> Status {
    Status::of(|| given(pool)?.gpu.trim(keep).map(drop))
}

#[unsafe(no_mangle)]
pub extern "C" fn headroom_allow_peer(pool: Option<&PoolHandle>, peer: usize) -> Status {
    Status::of(|| CudaDevice::of(&given(pool)?.gpu)?.allow_peer(peer))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn headroom_read_figures(
    pool: Option<&PoolHandle>,
    figures: *mut Figures,
    bytes: usize,
) {
    let found = pool.map_or_else(Figures::default, |PoolHandle { gpu, .. }| {
        let stats = gpu.stats();
        Figures {
            total: gpu.info().total_memory,
            budget: stats.budget,
            reserve: stats.reserve,
            live: stats.live,
            pending: stats.pending,
            reserved: stats.reserved,
            peak_live: stats.peak_live,
            peak_reserved: stats.peak_reserved,
            allocations: stats.allocations,
            failures: stats.failures,
        }
    });
    if !figures.is_null() {
        // SAFETY: the caller has room for `bytes`. Its header may know of fewer figures, or more.
        unsafe {
            let (from, to) = ((&raw const found).cast::<u8>(), figures.cast::<u8>());
            to.write_bytes(0, bytes);
            to.copy_from_nonoverlapping(from, bytes.min(size_of::<Figures>()));
        }
    }
}
