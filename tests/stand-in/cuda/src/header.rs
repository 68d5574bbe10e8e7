//! Types and constants of `cuda.h`, under its names. CI checks them against the header.

#![allow(non_snake_case)]

use std::ffi::{c_int, c_uint, c_void};

pub(crate) type CUcontext = u64;
pub(crate) type CUdevice = c_int;
pub(crate) type CUdeviceptr = u64;
pub(crate) type CUevent = u64;
pub(crate) type CUfunction = u64;
pub(crate) type CUgraph = u64;
pub(crate) type CUgraphExec = u64;
pub(crate) type CUmemGenericAllocationHandle = u64;
pub(crate) type CUmodule = u64;
pub(crate) type CUresult = c_int;
pub(crate) type CUstream = u64;

pub(crate) const CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: c_uint = 16;
pub(crate) const CU_DEVICE_ATTRIBUTE_INTEGRATED: c_uint = 18;
pub(crate) const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: c_uint = 75;
pub(crate) const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: c_uint = 76;
pub(crate) const CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: c_uint = 102;
pub(crate) const CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED: c_uint = 110;
pub(crate) const CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: c_uint = 115;
pub(crate) const CU_EVENT_BLOCKING_SYNC: c_uint = 1;
pub(crate) const CU_EVENT_DISABLE_TIMING: c_uint = 2;
pub(crate) const CU_MEM_ACCESS_FLAGS_PROT_READWRITE: c_uint = 3;
pub(crate) const CU_MEM_ALLOC_GRANULARITY_RECOMMENDED: c_uint = 1;
pub(crate) const CU_MEM_ALLOCATION_TYPE_PINNED: c_uint = 1;
pub(crate) const CU_MEM_LOCATION_TYPE_DEVICE: c_uint = 1;
pub(crate) const CU_MEMHOSTALLOC_PORTABLE: c_uint = 1;
pub(crate) const CU_MEMHOSTALLOC_DEVICEMAP: c_uint = 2;
pub(crate) const CU_MEMHOSTALLOC_WRITECOMBINED: c_uint = 4;
pub(crate) const CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: c_uint = 4;
pub(crate) const CU_STREAM_NON_BLOCKING: c_uint = 1;
pub(crate) const CU_STREAM_PER_THREAD: CUstream = 2;

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct CUmemLocation {
    pub(crate) r#type: c_uint,
    pub(crate) id: c_int,
}

#[repr(C)]
pub(crate) struct CUmemAccessDesc {
    pub(crate) location: CUmemLocation,
    pub(crate) flags: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct CUmemAllocationProp {
    pub(crate) r#type: c_uint,
    pub(crate) requestedHandleTypes: c_uint,
    pub(crate) location: CUmemLocation,
    pub(crate) win32HandleMetaData: *mut c_void,
    pub(crate) allocFlags: [u8; 8],
}

stand_in_core::statuses! {
    CUDA_SUCCESS = 0, c"no error";
    CUDA_ERROR_INVALID_VALUE = 1, c"invalid argument";
    CUDA_ERROR_OUT_OF_MEMORY = 2, c"out of memory";
    CUDA_ERROR_NOT_INITIALIZED = 3, c"initialization error";
    CUDA_ERROR_NO_DEVICE = 100, c"no CUDA-capable device is detected";
    CUDA_ERROR_INVALID_DEVICE = 101, c"invalid device ordinal";
    CUDA_ERROR_INVALID_CONTEXT = 201, c"invalid device context";
    CUDA_ERROR_INVALID_HANDLE = 400, c"invalid resource handle";
    CUDA_ERROR_NOT_READY = 600, c"device not ready";
    CUDA_ERROR_ILLEGAL_ADDRESS = 700, c"an illegal memory access was encountered";
    CUDA_ERROR_CONTEXT_IS_DESTROYED = 709, c"context is destroyed";
    CUDA_ERROR_NOT_SUPPORTED = 801, c"operation not supported by a stand-in driver";
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED = 900, c"operation not permitted during a capture";
    CUDA_ERROR_STREAM_CAPTURE_INVALIDATED = 901, c"the capture has already failed";
    CUDA_ERROR_UNKNOWN = 999, c"unknown error";
}
