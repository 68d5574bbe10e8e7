//! The pool behind a table of C functions, for the PyTorch shim (`torch/shim.cpp`).
//!
//! Nothing here touches Python or unwinds: a call returns a status, and the shim throws.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CString, c_char};

use gpu_headroom::cuda::cudarc::driver::sys::CUstream;
use gpu_headroom::{Buffer, ErrorKind, Gpu, GpuBuilder, Result, Sharing, Stream, cuda};
use parking_lot::RwLock;
use pyo3::prelude::*;

/// Never emptied, since tensors are freed until the very end of the process.
static OPEN: RwLock<Open> =
    RwLock::new(Open { builder: None, devices: BTreeMap::new(), streams: BTreeMap::new() });

struct Open {
    builder: Option<GpuBuilder>,
    devices: BTreeMap<usize, Gpu>,
    /// By device and handle.
    streams: BTreeMap<(usize, usize), Stream>,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

#[repr(C)]
enum Status {
    Ok,
    OutOfMemory,
    Failed,
}

#[repr(C)]
#[derive(Default)]
struct Figures {
    reserved: u64,
    pending: u64,
    budget: u64,
    reserve: u64,
    total: u64,
    is_paged: bool,
}

#[repr(C)]
struct Block {
    address: u64,
    buffer: Box<Buffer>,
}

/// `PoolApi` in the shim. Streams are PyTorch's own, which it never destroys.
#[repr(C)]
struct Api {
    alloc: unsafe extern "C" fn(usize, CUstream, usize, *mut Block) -> Status,
    record_use: unsafe extern "C" fn(&Buffer, usize, CUstream) -> Status,
    free: extern "C" fn(Box<Buffer>),
    trim: extern "C" fn() -> Status,
    figures: extern "C" fn(usize) -> Figures,
    last_error: extern "C" fn() -> *const c_char,
}

static API: Api = Api { alloc, record_use, free, trim, figures, last_error };

/// Sets how each device is opened on its first use, and returns the address of the table.
#[pyfunction]
pub(crate) fn configure_pool(budget: Option<u64>, reserve: u64, segments: bool) -> PyResult<usize> {
    let backend = gpu_core::registry::backend("cuda").map_err(crate::to_python)?;
    backend.probe().map_err(crate::to_python)?;
    let builder = Gpu::builder().backend("cuda").reserve(reserve).segments(segments);
    OPEN.write().builder = Some(budget.into_iter().fold(builder, GpuBuilder::budget));
    Ok((&raw const API).expose_provenance())
}

/// # Safety
///
/// `handle` is a stream of `device` that is never destroyed.
unsafe fn stream(device: usize, handle: CUstream) -> Result<Stream> {
    let key = (device, handle.addr());
    if let Some(known) = OPEN.read().streams.get(&key) {
        return Ok(known.clone());
    }
    let mut open = OPEN.write();
    let gpu = open.builder.clone().unwrap_or_default().device(device).open()?;
    // SAFETY: the caller's promise.
    let adopted = unsafe { cuda::adopt_stream(&gpu, handle, Sharing::Shared) }?;
    open.devices.insert(device, gpu);
    Ok(open.streams.entry(key).or_insert(adopted).clone())
}

fn status(work: impl FnOnce() -> Result<()>) -> Status {
    let Err(error) = work() else { return Status::Ok };
    LAST_ERROR.set(CString::new(error.to_string()).unwrap_or_default());
    match error.kind() {
        ErrorKind::OutOfMemory | ErrorKind::TooLarge => Status::OutOfMemory,
        _ => Status::Failed,
    }
}

unsafe extern "C" fn alloc(device: usize, on: CUstream, bytes: usize, out: *mut Block) -> Status {
    status(|| {
        // SAFETY: the shim passes only PyTorch's own streams.
        let on = unsafe { stream(device, on) }?;
        let buffer = Box::new(on.alloc(bytes)?);
        let address = buffer.address(&on)?;
        // SAFETY: the shim passes a local.
        unsafe { out.write(Block { address, buffer }) };
        Ok(())
    })
}

unsafe extern "C" fn record_use(buffer: &Buffer, device: usize, on: CUstream) -> Status {
    // SAFETY: the shim passes only PyTorch's own streams.
    status(|| buffer.record_use(&unsafe { stream(device, on) }?))
}

extern "C" fn free(_buffer: Box<Buffer>) {}

extern "C" fn trim() -> Status {
    let devices: Vec<_> = OPEN.read().devices.values().cloned().collect();
    status(|| devices.iter().try_for_each(|gpu| gpu.trim(0).map(drop)))
}

/// All zero for a device that has not been used.
extern "C" fn figures(device: usize) -> Figures {
    OPEN.read().devices.get(&device).map_or_else(Figures::default, |gpu| {
        let stats = gpu.stats();
        Figures {
            reserved: stats.reserved,
            pending: stats.pending,
            budget: stats.budget,
            reserve: stats.reserve,
            total: gpu.info().total_memory,
            is_paged: stats.page_size.is_some(),
        }
    })
}

/// Why this thread's last call failed.
extern "C" fn last_error() -> *const c_char {
    LAST_ERROR.with_borrow(|message| message.as_ptr())
}
