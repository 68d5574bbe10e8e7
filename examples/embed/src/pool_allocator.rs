//! Our pool as ONNX Runtime's allocator for the CPU.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, PoisonError};

use gpu_headroom::{Buffer, Stream};
use ort::AsPointer;
use ort::environment::Environment;
use ort::memory::{AllocationDevice, AllocatorType, MemoryInfo, MemoryType};
use ort::sys::{OrtAllocator, OrtMemoryInfo};

#[repr(C)]
struct PoolAllocator {
    /// First, so that a pointer to it is a pointer to the whole.
    table: OrtAllocator,
    info: MemoryInfo<'static>,
    /// No work is ever queued on it, so a block is ready at once.
    stream: Stream,
    /// By address, which is all that comes back.
    blocks: Mutex<HashMap<u64, Buffer>>,
}

unsafe extern "system" {
    /// In `throw.cpp`. Only ONNX Runtime calls it, so the exception crosses no Rust.
    fn embed_alloc_or_throw(this: *mut OrtAllocator, bytes: usize) -> *mut c_void;
}

/// Has the sessions that ask for the environment's allocators allocate on `stream`, the host's.
pub fn register(environment: &Environment, stream: Stream) -> ort::Result<()> {
    let table = OrtAllocator {
        Alloc: Some(embed_alloc_or_throw),
        Free: Some(free),
        Info: Some(info),
        // SAFETY: every function that this version of the table needs is set above.
        ..unsafe { OrtAllocator::default() }
    };
    let info =
        MemoryInfo::new(AllocationDevice::CPU, 0, AllocatorType::Device, MemoryType::Default)?;
    let allocator = Box::new(PoolAllocator { table, info, stream, blocks: Mutex::default() });
    // SAFETY: the allocator is never freed, so it outlives the environment.
    unsafe {
        let (environment, allocator) = (environment.ptr().cast_mut(), Box::into_raw(allocator));
        ort::Error::result_from_status((ort::api().RegisterAllocator)(
            environment,
            allocator.cast(),
        ))
    }
}

impl PoolAllocator {
    fn blocks(&self) -> MutexGuard<'_, HashMap<u64, Buffer>> {
        self.blocks.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[unsafe(no_mangle)]
extern "C" fn embed_alloc_or_null(this: &PoolAllocator, bytes: usize) -> *mut c_void {
    let Ok(buffer) = this.stream.alloc(bytes) else { return std::ptr::null_mut() };
    let address = buffer.raw_address();
    this.blocks().insert(address, buffer);
    address as _
}

unsafe extern "system" fn free(this: *mut OrtAllocator, block: *mut c_void) {
    // SAFETY: the table is that of a `PoolAllocator`.
    unsafe { &*this.cast::<PoolAllocator>() }.blocks().remove(&(block as u64));
}

unsafe extern "system" fn info(this: *const OrtAllocator) -> *const OrtMemoryInfo {
    // SAFETY: as above.
    unsafe { &*this.cast::<PoolAllocator>() }.info.ptr()
}
