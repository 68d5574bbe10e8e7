//! Lending buffers and streams to cudarc, and borrowing other libraries' streams.

use std::cell::OnceCell;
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
use gpu_headroom_driver::{self as shared, output};

use crate::CudaDevice;
use crate::api::CU_STREAM_PER_THREAD;

/// Runs `work`, which queues cudarc's kernels, copies or cuBLAS calls on `stream`.
///
/// The device's context is current meanwhile, and the stream may be one that
/// [`Context::capture`] gave.
///
/// Graphs that cudarc makes are outside what the pool tracks, as they are for its own slices. So a
/// capture that cudarc begins gets none of our work and no loan, and one of ours is not for cudarc
/// to end.
pub fn lend<R>(stream: &Stream, work: impl FnOnce(&Lender<'_>) -> Result<R>) -> Result<R> {
    let device = CudaDevice::of(stream.context())?;
    let _binding = device.bind()?;
    // SAFETY: the stream is this device's, and `adopt_stream` asks for the rest.
    let wrapper = unsafe { device.wrap(stream.raw()) };
    device.refuse_another_librarys_capture(stream.raw())?;
    work(&Lender { device, loans: shared::Lender::new(stream), wrapper, blas: OnceCell::new() })
}

/// The [`Lender`](shared::Lender) of every vendor, and its rule, in cudarc's types. See [`lend`].
#[derive(Debug)]
pub struct Lender<'a> {
    device: &'a CudaDevice,
    loans: shared::Lender<'a>,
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
        Ok(Loan { lender: self, memory: self.loans.read(source)? })
    }

    /// Lends a buffer, or part of one, to be written. The stream first waits for all its uses.
    pub fn write<'a, T: Pod>(
        &'a self,
        target: impl Into<SliceMut<'a, T>>,
    ) -> Result<LoanMut<'a, T>> {
        Ok(LoanMut { lender: self, memory: self.loans.write(target)? })
    }

    /// Spoils a capture that cudarc has begun on the stream, since it is about to get an address.
    fn spoil_cudarcs_capture(&self) {
        let stream = self.wrapper.cu_stream();
        if self.device.refuse_another_librarys_capture(RawStream(stream as u64)).is_err() {
            // SAFETY: the stream is alive. Waiting for one that is capturing ends in an error.
            _ = self.device.call(|api| unsafe { api.cuStreamSynchronize(stream) });
        }
    }

    /// What keeps a loan's use on `stream` in order.
    fn guard<'a>(&self, stream: &'a CudaStream) -> SyncOnDrop<'a> {
        self.spoil_cudarcs_capture();
        if *stream == *self.wrapper {
            return SyncOnDrop::Sync(None);
        }
        // The pool knows nothing of this stream, so its work must end before the loan does.
        stream.context().record_err(stream.join(&self.wrapper));
        SyncOnDrop::sync_stream(stream)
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
    lender: &'a Lender<'a>,
    memory: shared::Loan<'a, T>,
}

/// Pool memory that cudarc may write: a kernel argument as `&mut loan`, and a [`DevicePtrMut`].
/// Otherwise like [`Loan`].
#[derive(Debug)]
pub struct LoanMut<'a, T> {
    lender: &'a Lender<'a>,
    memory: shared::LoanMut<'a, T>,
}

macro_rules! readable {
    ($($loan:ident)*) => {$(
        impl<T> DeviceSlice<T> for $loan<'_, T> {
            fn len(&self) -> usize {
                self.memory.len()
            }

            fn stream(&self) -> &Arc<CudaStream> {
                self.lender.stream()
            }
        }

        impl<T> DevicePtr<T> for $loan<'_, T> {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
                (*self.memory.address(), self.lender.guard(stream))
            }
        }
    )*};
}

readable!(Loan LoanMut);

impl<T> DevicePtrMut<T> for LoanMut<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        Self::device_ptr(self, stream)
    }
}

// SAFETY: the argument is a device address, which stays where it is for as long as the builder.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b Loan<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, loan: &'b Loan<'_, T>) -> &mut Self {
        loan.lender.spoil_cudarcs_capture();
        self.arg(loan.memory.address())
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut LoanMut<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, loan: &'b mut LoanMut<'_, T>) -> &mut Self {
        loan.lender.spoil_cudarcs_capture();
        self.arg(loan.memory.address())
    }
}

/// Wraps a stream that another library made and will destroy. Null is the legacy default stream.
///
/// The per-thread default handle is refused, because it names another stream on each thread and a
/// buffer may drop on any. So is a stream of another context.
///
/// # Safety
///
/// As for [`Context::adopt_stream`]. The stream also outlives every clone of [`Lender::stream`].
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
    device.note_shared_stream();
    // SAFETY: the caller's promise, and the checks above.
    unsafe { context.adopt_stream(RawStream(stream as u64), sharing) }
}
