//! Building programs, and launching their kernels on our buffers and streams.

use std::ffi::CString;
use std::ptr::{null, null_mut};

use gpu_core::device::RawStream;
use gpu_core::{Context, Error, Result, Stream};
use gpu_headroom_driver::{Argument, Launch, Lender, Value, explained, log_failure, values_for};
use parking_lot::Mutex;

use crate::OpenClDevice;
use crate::api::*;

/// Runs `work`, which queues kernels or an OpenCL library's calls on `stream`.
pub fn lend<R>(stream: &Stream, work: impl FnOnce(&Lender<'_>) -> Result<R>) -> Result<R> {
    OpenClDevice::of(stream.context())?;
    work(&Lender::new(stream))
}

/// OpenCL C, built for one device.
#[derive(Debug)]
pub struct Program {
    context: Context,
    handle: cl_program,
}

impl Program {
    /// Builds `source` with the compiler's `options`. A failure quotes the compiler.
    pub fn build(context: &Context, source: &str, options: &str) -> Result<Self> {
        let &OpenClDevice { api, context: within, device, .. } = OpenClDevice::of(context)?;
        let (source, options) = (c_string("source", source)?, c_string("options", options)?);
        // SAFETY: there is one text, a C string.
        let handle = created("clCreateProgramWithSource", |status| unsafe {
            (api.clCreateProgramWithSource)(within, 1, &source.as_ptr(), null(), status)
        })?;
        let program = Self { context: context.clone(), handle };
        // SAFETY: the program is new, and `text` gives as much room as it says.
        unsafe {
            api.clBuildProgram(handle, 1, &device, options.as_ptr(), None, null_mut()).map_err(
                |error| {
                    let log = text(|room, at, bytes| {
                        api.clGetProgramBuildInfo(
                            handle,
                            device,
                            CL_PROGRAM_BUILD_LOG,
                            room,
                            at,
                            bytes,
                        )
                    });
                    explained(
                        &error,
                        error.kind(),
                        log.unwrap_or("the program does not build".into()),
                    )
                },
            )?;
        }
        Ok(program)
    }

    /// The kernel called `name`.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let (api, symbol) = (Api::get()?, c_string("name", name)?);
        // SAFETY: the program is built.
        let create = |status| unsafe { (api.clCreateKernel)(self.handle, symbol.as_ptr(), status) };
        let handle = created("clCreateKernel", create)
            .map_err(|error| explained(&error, error.kind(), format_args!("no kernel {name:?}")))?;
        Ok(Kernel { context: self.context.clone(), handle: Mutex::new(handle) })
    }
}

fn c_string(what: &str, text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::invalid_input(format!("a zero byte is in the {what}")))
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: this is our one reference. Kernels hold their own.
        let released = Api::get().and_then(|api| unsafe { api.clReleaseProgram(self.handle) });
        log_failure("release a program", released);
    }
}

/// One of a [`Program`]'s kernels.
#[derive(Debug)]
pub struct Kernel {
    context: Context,
    /// Its arguments are part of it until it is queued.
    handle: Mutex<cl_kernel>,
}

impl Kernel {
    /// Queues the kernel on the lender's stream, with a copy of each argument. A block is a
    /// work-group, and shared bytes, if there are any, are one more argument: a `local` pointer.
    ///
    /// # Safety
    ///
    /// The arguments have the kernel's order and types. It touches only the memory of the loans
    /// among them, and writes only what was lent to be written.
    pub unsafe fn launch(
        &self,
        lender: &Lender<'_>,
        shape: Launch,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        let (device, values) =
            (OpenClDevice::of(&self.context)?, values_for(lender, &self.context, arguments)?);
        let [threads, block] = [shape.threads()?, shape.block].map(|axes| axes.map(|n| n as usize));
        let (api, kernel) = (device.api, self.handle.lock());
        // SAFETY: the kernel is alive, and `number` gives as much room as it says.
        let wanted: u32 = number(|room, at, bytes| unsafe {
            api.clGetKernelInfo(*kernel, CL_KERNEL_NUM_ARGS, room, at, bytes)
        })?;
        // One that is left out would keep its value from an earlier launch.
        let given = values.len() + usize::from(shape.shared_bytes > 0);
        if given != wanted as usize {
            return Err(Error::invalid_input(format!(
                "the kernel takes {wanted} arguments, not {given}"
            )));
        }
        // SAFETY: the caller's promise, and the driver copies each argument at once.
        unsafe {
            for (index, value) in (0..).zip(values) {
                match value {
                    Value::Plain(it) => {
                        api.clSetKernelArg(*kernel, index, it.len(), it.as_ptr().cast())
                    }
                    Value::Lent(&address, _) => {
                        api.clSetKernelArgSVMPointer(*kernel, index, address as _)
                    }
                }?;
            }
            if shape.shared_bytes > 0 {
                api.clSetKernelArg(*kernel, wanted - 1, shape.shared_bytes as _, null())?;
            }
            let (threads, block) = (threads.as_ptr(), block.as_ptr());
            device.queue(RawStream(lender.stream() as u64), |api, on| {
                api.clEnqueueNDRangeKernel(
                    on,
                    *kernel,
                    3,
                    null(),
                    threads,
                    block,
                    0,
                    null(),
                    null_mut(),
                )
            })
        }
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        let handle = *self.handle.get_mut();
        // SAFETY: this is our one reference. Queued launches hold their own.
        log_failure(
            "release a kernel",
            Api::get().and_then(|api| unsafe { api.clReleaseKernel(handle) }),
        );
    }
}
