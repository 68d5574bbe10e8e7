//! The part of `cuda.h` that the backend uses, under its own names. CI checks it against the header.
//!
//! cudarc has these calls too. But it panics on a missing symbol, returns a closed enum that a newer
//! driver's status does not fit, and changes the structs with the toolkit version that it picks.

#![allow(non_camel_case_types, non_snake_case)]

use std::ffi::{c_char, c_int, c_uchar, c_uint, c_ulonglong, c_void};

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdeviceptr, CUevent, CUgraph, CUgraphExec, CUmemGenericAllocationHandle,
    CUstream,
};
use gpu_core::Result;
use gpu_headroom_driver::entry_points;

use crate::status;

pub(crate) type CUresult = c_int;
pub(crate) type CUdevice_attribute = c_uint;
type CUmemAccess_flags = c_uint;
type CUmemAllocationGranularity_flags = c_uint;
type CUmemAllocationHandleType = c_uint;
type CUmemAllocationType = c_uint;
type CUmemLocationType = c_uint;
pub(crate) type CUstreamCaptureMode = c_uint;
type CUstreamCaptureStatus = c_uint;

pub(crate) const CUDA_ERROR_STUB_LIBRARY: CUresult = 34;
pub(crate) const CUDA_ERROR_NO_DEVICE: CUresult = 100;
pub(crate) const CUDA_ERROR_OPERATING_SYSTEM: CUresult = 304;
pub(crate) const CUDA_ERROR_NOT_READY: CUresult = 600;
pub(crate) const CUDA_ERROR_STREAM_CAPTURE_IMPLICIT: CUresult = 906;

pub(crate) const CU_DEVICE_ATTRIBUTE_INTEGRATED: c_uint = 18;
pub(crate) const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: c_uint = 75;
pub(crate) const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: c_uint = 76;
pub(crate) const CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: c_uint = 102;
pub(crate) const CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED: c_uint = 110;
pub(crate) const CU_EVENT_DISABLE_TIMING: c_uint = 2;
pub(crate) const CU_EVENT_WAIT_DEFAULT: c_uint = 0;
pub(crate) const CU_MEM_ACCESS_FLAGS_PROT_READWRITE: c_uint = 3;
pub(crate) const CU_MEM_ALLOC_GRANULARITY_MINIMUM: c_uint = 0;
pub(crate) const CU_MEM_ALLOCATION_TYPE_PINNED: c_uint = 1;
pub(crate) const CU_MEM_LOCATION_TYPE_DEVICE: c_uint = 1;
pub(crate) const CU_MEMHOSTALLOC_PORTABLE: c_uint = 1;
pub(crate) const CU_STREAM_CAPTURE_MODE_RELAXED: c_uint = 2;
pub(crate) const CU_STREAM_CAPTURE_STATUS_NONE: c_uint = 0;
pub(crate) const CU_STREAM_NON_BLOCKING: c_uint = 1;
pub(crate) const CU_STREAM_PER_THREAD: usize = 2;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct CUmemLocation {
    pub(crate) r#type: CUmemLocationType,
    pub(crate) id: c_int,
}

#[repr(C)]
pub(crate) struct CUmemAccessDesc {
    pub(crate) location: CUmemLocation,
    pub(crate) flags: CUmemAccess_flags,
}

#[repr(C)]
#[derive(Default)]
pub(crate) struct CUmemAllocationProp {
    pub(crate) r#type: CUmemAllocationType,
    pub(crate) requestedHandleTypes: CUmemAllocationHandleType,
    pub(crate) location: CUmemLocation,
    pub(crate) win32HandleMetaData: *mut c_void,
    pub(crate) allocFlags: [c_uchar; 8],
}

entry_points! {
    pub(crate) struct Api checked by Api::check => Result<()>;

    fn cuInit(flags: c_uint);
    fn cuGetErrorName(status: CUresult, name: *mut *const c_char);
    fn cuGetErrorString(status: CUresult, text: *mut *const c_char);

    fn cuDeviceGetCount(count: *mut c_int);
    fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    fn cuDeviceGetName(name: *mut c_char, capacity: c_int, device: CUdevice);
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
    fn cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
    fn cuCtxGetCurrent(context: *mut CUcontext);
    fn cuCtxSetCurrent(context: CUcontext);
    fn cuCtxSynchronize();

    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    fn cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize);
    fn cuMemFree_v2(address: CUdeviceptr);
    fn cuMemHostAlloc(memory: *mut *mut c_void, bytes: usize, flags: c_uint);
    fn cuMemFreeHost(memory: *mut c_void);

    fn cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    fn cuStreamDestroy_v2(stream: CUstream);
    fn cuStreamGetCtx(stream: CUstream, context: *mut CUcontext);
    fn cuStreamSynchronize(stream: CUstream);
    fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    fn cuEventCreate(event: *mut CUevent, flags: c_uint);
    fn cuEventDestroy_v2(event: CUevent);
    fn cuEventRecord(event: CUevent, stream: CUstream);
    fn cuEventQuery(event: CUevent);
    fn cuEventSynchronize(event: CUevent);

    fn cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, bytes: usize, on: CUstream);
    fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, bytes: usize, on: CUstream);
    fn cuMemcpyDtoDAsync_v2(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, on: CUstream);
    fn cuMemsetD8Async(address: CUdeviceptr, value: c_uchar, bytes: usize, on: CUstream);

    fn cuMemGetAllocationGranularity(
        bytes: *mut usize,
        kind: *const CUmemAllocationProp,
        which: CUmemAllocationGranularity_flags,
    );
    fn cuMemAddressReserve(
        address: *mut CUdeviceptr,
        bytes: usize,
        alignment: usize,
        hint: CUdeviceptr,
        flags: c_ulonglong,
    );
    fn cuMemAddressFree(address: CUdeviceptr, bytes: usize);
    fn cuMemCreate(
        page: *mut CUmemGenericAllocationHandle,
        bytes: usize,
        kind: *const CUmemAllocationProp,
        flags: c_ulonglong,
    );
    fn cuMemRelease(page: CUmemGenericAllocationHandle);
    fn cuMemMap(
        address: CUdeviceptr,
        bytes: usize,
        offset: usize,
        page: CUmemGenericAllocationHandle,
        flags: c_ulonglong,
    );
    fn cuMemSetAccess(address: CUdeviceptr, bytes: usize, to: *const CUmemAccessDesc, count: usize);
    fn cuMemUnmap(address: CUdeviceptr, bytes: usize);

    fn cuThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode);
    fn cuStreamBeginCapture_v2(stream: CUstream, mode: CUstreamCaptureMode);
    fn cuStreamIsCapturing(stream: CUstream, status: *mut CUstreamCaptureStatus);
    fn cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
    fn cuGraphInstantiateWithFlags(ready: *mut CUgraphExec, graph: CUgraph, flags: c_ulonglong);
    fn cuGraphDestroy(graph: CUgraph);
    fn cuGraphLaunch(ready: CUgraphExec, on: CUstream);
    fn cuGraphExecDestroy(ready: CUgraphExec);
}

impl Api {
    #[inline]
    pub(crate) fn check(&self, function: &str, code: CUresult) -> Result<()> {
        if code == 0 { Ok(()) } else { Err(status::failure(Some(self), function, code)) }
    }
}
