//! The functions of `hip_runtime_api.h` that the backend calls. CI checks them against the header.

use std::ffi::{c_char, c_int, c_uint, c_ulonglong, c_void};

use gpu_core::Result;
use gpu_headroom_driver::entry_points;

use crate::status::check;
use crate::types::*;

entry_points! {
    pub(crate) struct Api checked by check => Result<()>;

    fn hipInit(flags: c_uint);
    fn hipGetLastError();
    fn hipGetDeviceCount(count: *mut c_int);
    fn hipGetDevicePropertiesR0600(properties: *mut hipDeviceProp_tR0600, device: c_int);
    fn hipGetDevice(device: *mut c_int);
    fn hipSetDevice(device: c_int);

    fn hipMemGetInfo(free: *mut usize, total: *mut usize);
    fn hipMalloc(memory: *mut *mut c_void, bytes: usize);
    fn hipFree(memory: *mut c_void);
    fn hipHostMalloc(memory: *mut *mut c_void, bytes: usize, flags: c_uint);
    fn hipHostFree(memory: *mut c_void);

    fn hipStreamCreateWithFlags(stream: *mut hipStream_t, flags: c_uint);
    fn hipStreamDestroy(stream: hipStream_t);
    fn hipStreamQuery(stream: hipStream_t);
    fn hipStreamSynchronize(stream: hipStream_t);
    fn hipStreamWaitEvent(stream: hipStream_t, event: hipEvent_t, flags: c_uint);
    fn hipEventCreateWithFlags(event: *mut hipEvent_t, flags: c_uint);
    fn hipEventDestroy(event: hipEvent_t);
    fn hipEventRecord(event: hipEvent_t, stream: hipStream_t);
    fn hipEventQuery(event: hipEvent_t);
    fn hipEventSynchronize(event: hipEvent_t);

    fn hipMemcpyAsync(
        to: *mut c_void,
        from: *const c_void,
        bytes: usize,
        kind: hipMemcpyKind,
        on: hipStream_t,
    );
    fn hipMemsetAsync(memory: *mut c_void, value: c_int, bytes: usize, on: hipStream_t);

    fn hipMemGetAllocationGranularity(
        bytes: *mut usize,
        kind: *const hipMemAllocationProp,
        which: hipMemAllocationGranularity_flags,
    );
    fn hipMemAddressReserve(
        address: *mut *mut c_void,
        bytes: usize,
        alignment: usize,
        hint: *mut c_void,
        flags: c_ulonglong,
    );
    fn hipMemAddressFree(address: *mut c_void, bytes: usize);
    fn hipMemCreate(
        page: *mut hipMemGenericAllocationHandle_t,
        bytes: usize,
        kind: *const hipMemAllocationProp,
        flags: c_ulonglong,
    );
    fn hipMemRelease(page: hipMemGenericAllocationHandle_t);
    fn hipMemMap(
        address: *mut c_void,
        bytes: usize,
        offset: usize,
        page: hipMemGenericAllocationHandle_t,
        flags: c_ulonglong,
    );
    fn hipMemSetAccess(address: *mut c_void, bytes: usize, to: *const hipMemAccessDesc, n: usize);
    fn hipMemUnmap(address: *mut c_void, bytes: usize);

    fn hipThreadExchangeStreamCaptureMode(mode: *mut hipStreamCaptureMode);
    fn hipStreamBeginCapture(stream: hipStream_t, mode: hipStreamCaptureMode);
    fn hipStreamIsCapturing(stream: hipStream_t, status: *mut hipStreamCaptureStatus);
    fn hipStreamEndCapture(stream: hipStream_t, graph: *mut hipGraph_t);
    fn hipGraphInstantiateWithFlags(
        ready: *mut hipGraphExec_t,
        graph: hipGraph_t,
        flags: c_ulonglong,
    );
    fn hipGraphDestroy(graph: hipGraph_t);
    fn hipGraphLaunch(ready: hipGraphExec_t, on: hipStream_t);
    fn hipGraphExecDestroy(ready: hipGraphExec_t);

    fn hipModuleLoadData(module: *mut hipModule_t, image: *const c_void);
    fn hipModuleUnload(module: hipModule_t);
    fn hipModuleGetFunction(kernel: *mut hipFunction_t, module: hipModule_t, name: *const c_char);
    fn hipModuleLaunchKernel(
        kernel: hipFunction_t,
        grid_x: c_uint,
        grid_y: c_uint,
        grid_z: c_uint,
        block_x: c_uint,
        block_y: c_uint,
        block_z: c_uint,
        shared_bytes: c_uint,
        on: hipStream_t,
        arguments: *mut *mut c_void,
        extra: *mut *mut c_void,
    );
}
