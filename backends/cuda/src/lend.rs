//! Lending buffers and streams to cudarc, and borrowing other libraries' streams.

use std::cell::OnceCell;
use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::cublas::CudaBlas;
use cudarc::driver::sys::{CUdeviceptr, CUstream};
use cudarc::driver::{
    CudaContext, CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg,
    SyncOnDrop,
};
use gpu_core::device::RawStream;
use gpu_core::pool::Sharing;
use gpu_core::{Context, Error, Pod, Result, Slice, SliceMut, Stream};
use gpu_headroom_driver::output;

use crate::CudaDevice;
use crate::api::CU_STREAM_PER_THREAD;

/// Runs `work`, which queues cudarc's kernels, copies or cuBLAS calls on `stream`.
///
/// The device's context is current meanwhile. The stream may be capturing, but `work` must not
/// itself capture or launch a [`Graph`](gpu_core::Graph): that would wait for `work` to end.
pub fn lend<R>(stream: &Stream, work: impl FnOnce(&Lender<'_>) -> Result<R>) -> Result<R> {
    let device = CudaDevice::of(stream.context())?;
    let _submission = stream.submission();
    let _binding = device.bind()?;
    // SAFETY: the stream is this device's, and `adopt_stream` asks for the rest.
    let wrapper = unsafe { device.wrap(stream.raw()) };
    work(&Lender { device, stream, wrapper, blas: OnceCell::new() })
}

/// A stream as cudarc sees it, and the source of loans for work on that stream. See [`lend`].
#[derive(Debug)]
pub struct Lender<'a> {
    device: &'a CudaDevice,
    stream: &'a Stream,
    wrapper: Arc<CudaStream>,
    blas: OnceCell<CudaBlas>,
}

impl Lender<'_> {
    /// The stream. Clones may be kept: it is not destroyed before the last of them.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.wrapper
    }

    /// cudarc's handle to the device.
    pub fn context(&self) -> &Arc<CudaContext> {
        self.wrapper.context()
    }

    /// Lends a buffer, or part of one, to be read. The stream first waits for its latest write.
    pub fn read<'a, T: Pod>(&'a self, source: impl Into<Slice<'a, T>>) -> Result<Loan<'a, T>> {
        let source = source.into();
        Ok(self.loan(source.address(self.stream)?, source.len()))
    }

    /// Lends a buffer, or part of one, to be written. The stream first waits for all its uses.
    pub fn write<'a, T: Pod>(
        &'a self,
        target: impl Into<SliceMut<'a, T>>,
    ) -> Result<LoanMut<'a, T>> {
        let mut target = target.into();
        Ok(LoanMut(self.loan(target.address_mut(self.stream)?, target.len())))
    }

    fn loan<T>(&self, address: CUdeviceptr, len: usize) -> Loan<'_, T> {
        Loan { address, len, stream: &self.wrapper, buffer: PhantomData }
    }

    /// A cuBLAS handle that works on the stream, in the host pointer mode.
    ///
    /// The device keeps its handles for later loans, so put back any other setting that you change.
    /// Without cuBLAS this is [`Unavailable`](gpu_core::ErrorKind::Unavailable), where cudarc's
    /// constructor panics.
    pub fn blas(&self) -> Result<&CudaBlas> {
        if let Some(blas) = self.blas.get() {
            return Ok(blas);
        }
        let blas = self.device.blas.take(&self.wrapper)?;
        Ok(self.blas.get_or_init(|| blas))
    }
}

impl Drop for Lender<'_> {
    fn drop(&mut self) {
        if let Some(blas) = self.blas.take() {
            self.device.blas.put_back(blas, self.context());
        }
    }
}

/// Pool memory that cudarc may read: a kernel argument as `&loan`, and a [`DevicePtr`].
///
/// It is meant for the lender's stream. cudarc's copies and cuBLAS calls on another stream are
/// still ordered, by blocking until they finish; a kernel launched on another is not.
#[derive(Debug)]
pub struct Loan<'a, T> {
    address: CUdeviceptr,
    len: usize,
    stream: &'a Arc<CudaStream>,
    buffer: PhantomData<&'a [T]>,
}

/// Pool memory that cudarc may write: a kernel argument as `&mut loan`, and a [`DevicePtrMut`].
/// Otherwise like [`Loan`].
#[derive(Debug)]
pub struct LoanMut<'a, T>(Loan<'a, T>);

impl<T> DeviceSlice<T> for Loan<'_, T> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.stream
    }
}

impl<T> DeviceSlice<T> for LoanMut<'_, T> {
    fn len(&self) -> usize {
        self.0.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.0.stream
    }
}

impl<T> DevicePtr<T> for Loan<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        if *stream == **self.stream {
            return (self.address, SyncOnDrop::Sync(None));
        }
        // The pool knows nothing of this stream, so its work must end before the loan does.
        stream.context().record_err(stream.join(self.stream));
        (self.address, SyncOnDrop::sync_stream(stream))
    }
}

impl<T> DevicePtr<T> for LoanMut<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.0.device_ptr(stream)
    }
}

impl<T> DevicePtrMut<T> for LoanMut<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.0.device_ptr(stream)
    }
}

// SAFETY: the argument is a device address, which stays where it is for as long as the builder.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b Loan<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, loan: &'b Loan<'_, T>) -> &mut Self {
        self.arg(&loan.address)
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut LoanMut<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, loan: &'b mut LoanMut<'_, T>) -> &mut Self {
        self.arg(&loan.0.address)
    }
}

/// Wraps a stream that another library made and will destroy. Null is the legacy default stream.
///
/// The per-thread default handle is refused, because it names another stream on each thread and a
/// buffer may drop on any. So is a stream of another context.
///
/// # Safety
///
/// `stream` is alive. It outlives the result and its clones, every buffer and graph that was used
/// on it, and every clone of [`Lender::stream`].
pub unsafe fn adopt_stream(
    context: &Context,
    stream: CUstream,
    sharing: Sharing,
) -> Result<Stream> {
    let device = CudaDevice::of(context)?;
    if stream.addr() == CU_STREAM_PER_THREAD {
        return Err(Error::invalid_input(
            "the per-thread default stream cannot be adopted: it is another stream on each thread",
        ));
    }
    // SAFETY: the caller's promise, and the out-parameter is a local.
    let owner = device.call(|api| output(|owner| unsafe { api.cuStreamGetCtx(stream, owner) }))?;
    if owner != device.context().cu_ctx() {
        let message = format!("the stream is not in the primary context of {context:?}");
        return Err(Error::invalid_input(message));
    }
    // SAFETY: the caller's promise, and the checks above.
    unsafe { context.adopt_stream(RawStream(stream as u64), sharing) }
}
