//! The part of `CL/cl.h` that the backend uses, under its own names. CI checks it against the header.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_void};
use std::sync::OnceLock;

use gpu_core::{Error, Result};
use gpu_headroom_driver::{Library, entry_points};

use crate::{VENDOR, status};

// Handles are pointers to nothing that we read, and may go to any thread.
pub(crate) type cl_command_queue = usize;
pub(crate) type cl_context = usize;
pub(crate) type cl_device_id = usize;
pub(crate) type cl_event = usize;
pub(crate) type cl_kernel = usize;
pub(crate) type cl_platform_id = usize;
pub(crate) type cl_program = usize;
type Callback = Option<unsafe extern "system" fn()>;

/// `CL_PLATFORM_NOT_FOUND_KHR`, the loader's own status for a machine with no driver.
pub(crate) const NO_PLATFORM: i32 = -1001;

pub(crate) const CL_COMPLETE: i32 = 0;
pub(crate) const CL_CONTEXT_PLATFORM: usize = 0x1084;
pub(crate) const CL_DEVICE_GLOBAL_MEM_SIZE: u32 = 0x101F;
pub(crate) const CL_DEVICE_HOST_UNIFIED_MEMORY: u32 = 0x1035;
pub(crate) const CL_DEVICE_MAX_MEM_ALLOC_SIZE: u32 = 0x1010;
pub(crate) const CL_DEVICE_NAME: u32 = 0x102B;
pub(crate) const CL_DEVICE_SVM_CAPABILITIES: u32 = 0x1053;
pub(crate) const CL_DEVICE_SVM_COARSE_GRAIN_BUFFER: u64 = 1 << 0;
pub(crate) const CL_DEVICE_TYPE: u32 = 0x1000;
pub(crate) const CL_DEVICE_TYPE_ALL: u64 = 0xFFFF_FFFF;
pub(crate) const CL_DEVICE_TYPE_CPU: u64 = 1 << 1;
pub(crate) const CL_EVENT_COMMAND_EXECUTION_STATUS: u32 = 0x11D3;
pub(crate) const CL_FALSE: u32 = 0;
pub(crate) const CL_KERNEL_NUM_ARGS: u32 = 0x1191;
pub(crate) const CL_MEM_READ_WRITE: u64 = 1 << 0;
pub(crate) const CL_PROGRAM_BUILD_LOG: u32 = 0x1183;

entry_points! {
    pub(crate) struct Api checked by check => Result<()>;

    fn clGetPlatformIDs(room: u32, platforms: *mut cl_platform_id, count: *mut u32);
    fn clGetDeviceIDs(
        platform: cl_platform_id,
        kinds: u64,
        room: u32,
        devices: *mut cl_device_id,
        count: *mut u32,
    );
    fn clGetDeviceInfo(
        device: cl_device_id,
        which: u32,
        room: usize,
        value: *mut c_void,
        bytes: *mut usize,
    );
    fn clReleaseContext(context: cl_context);

    fn clReleaseCommandQueue(queue: cl_command_queue);
    fn clFlush(queue: cl_command_queue);
    fn clFinish(queue: cl_command_queue);
    fn clEnqueueMarkerWithWaitList(
        on: cl_command_queue,
        waits: u32,
        wait_for: *const cl_event,
        event: *mut cl_event,
    );
    fn clEnqueueBarrierWithWaitList(
        on: cl_command_queue,
        waits: u32,
        wait_for: *const cl_event,
        event: *mut cl_event,
    );
    fn clGetEventInfo(
        event: cl_event,
        which: u32,
        room: usize,
        value: *mut c_void,
        bytes: *mut usize,
    );
    fn clWaitForEvents(count: u32, events: *const cl_event);
    fn clReleaseEvent(event: cl_event);

    fn clEnqueueSVMMemcpy(
        on: cl_command_queue,
        blocks: u32,
        to: *mut c_void,
        from: *const c_void,
        bytes: usize,
        waits: u32,
        wait_for: *const cl_event,
        event: *mut cl_event,
    );
    fn clEnqueueSVMMemFill(
        on: cl_command_queue,
        memory: *mut c_void,
        pattern: *const c_void,
        pattern_bytes: usize,
        bytes: usize,
        waits: u32,
        wait_for: *const cl_event,
        event: *mut cl_event,
    );

    fn clBuildProgram(
        program: cl_program,
        count: u32,
        devices: *const cl_device_id,
        options: *const c_char,
        notify: Callback,
        data: *mut c_void,
    );
    fn clGetProgramBuildInfo(
        program: cl_program,
        device: cl_device_id,
        which: u32,
        room: usize,
        value: *mut c_void,
        bytes: *mut usize,
    );
    fn clReleaseProgram(program: cl_program);
    fn clGetKernelInfo(
        kernel: cl_kernel,
        which: u32,
        room: usize,
        value: *mut c_void,
        bytes: *mut usize,
    );
    fn clSetKernelArg(kernel: cl_kernel, index: u32, bytes: usize, value: *const c_void);
    fn clSetKernelArgSVMPointer(kernel: cl_kernel, index: u32, memory: *const c_void);
    fn clEnqueueNDRangeKernel(
        on: cl_command_queue,
        kernel: cl_kernel,
        axes: u32,
        offsets: *const usize,
        threads: *const usize,
        block: *const usize,
        waits: u32,
        wait_for: *const cl_event,
        event: *mut cl_event,
    );
    fn clReleaseKernel(kernel: cl_kernel);

    unchecked {
        fn clCreateContext(
            properties: *const usize,
            count: u32,
            devices: *const cl_device_id,
            notify: Callback,
            data: *mut c_void,
            status: *mut i32,
        ) -> cl_context;
        fn clCreateCommandQueueWithProperties(
            context: cl_context,
            device: cl_device_id,
            properties: *const u64,
            status: *mut i32,
        ) -> cl_command_queue;
        fn clCreateProgramWithSource(
            context: cl_context,
            count: u32,
            texts: *const *const c_char,
            lengths: *const usize,
            status: *mut i32,
        ) -> cl_program;
        fn clCreateKernel(program: cl_program, name: *const c_char, status: *mut i32) -> cl_kernel;
        fn clSVMAlloc(context: cl_context, flags: u64, bytes: usize, alignment: u32) -> *mut c_void;
        fn clSVMFree(context: cl_context, memory: *mut c_void) -> ();
    }
}

#[inline]
fn check(_: &Api, function: &str, code: i32) -> Result<()> {
    status::check(function, code)
}

impl Api {
    /// Loads the loader, once, or says why it cannot be used.
    pub(crate) fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        // SAFETY: the loader may be loaded at any time, and the types are the header's.
        let load = || unsafe {
            Self::look_up(&Library::open(VENDOR.library(), &["libOpenCL.so.1", "libOpenCL.so"])?)
        };
        API.get_or_init(load).as_ref().map_err(Error::clone)
    }
}

/// The handle from a `function` that reports through its last argument.
pub(crate) fn created(function: &str, create: impl FnOnce(*mut i32) -> usize) -> Result<usize> {
    let mut code = 0;
    let handle = create(&raw mut code);
    status::check(function, code).map(|()| handle)
}

/// The number that one of the `Info` functions gives. `ask` gets their last three arguments.
pub(crate) fn number<T: Default>(
    ask: impl FnOnce(usize, *mut c_void, *mut usize) -> Result<()>,
) -> Result<T> {
    gpu_headroom_driver::output(|value: *mut T| ask(size_of::<T>(), value.cast(), &mut 0))
}

/// As [`number`], for text.
pub(crate) fn text(ask: impl Fn(usize, *mut c_void, *mut usize) -> Result<()>) -> Result<String> {
    let mut bytes = vec![0; gpu_headroom_driver::output(|len| ask(0, std::ptr::null_mut(), len))?];
    ask(bytes.len(), bytes.as_mut_ptr().cast(), &mut 0)?;
    Ok(String::from_utf8_lossy(&bytes).trim_end_matches('\0').trim().to_owned())
}
