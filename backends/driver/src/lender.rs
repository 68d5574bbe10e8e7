//! Streams and buffers as a vendor's library takes them.

use std::any::type_name;
use std::ffi::c_void;
use std::marker::PhantomData;

use gpu_core::{
    Buffer, Context, Device, Error, ErrorKind, Pod, Result, Slice, SliceMut, Stream, Submission,
};

/// The device behind `context`. Another backend's is [`ErrorKind::Unsupported`].
pub fn device_of<D: Device>(context: &Context) -> Result<&D> {
    context.device_as().ok_or_else(|| {
        let wanted = type_name::<D>().rsplit("::").next().unwrap_or_default();
        Error::new(ErrorKind::Unsupported, format!("{context:?} is no {wanted}"))
    })
}

/// A stream's handle, and the source of loans for work on that stream.
///
/// Every vendor has the same rule: *queue the work on the lender's stream while its loans are
/// alive*. That work then runs after the conflicting uses of each buffer on other streams, and the
/// memory is not reused before it has finished. A loan borrows both the buffer and the lender, so
/// the compiler keeps the rule wherever the loan itself is passed:
///
/// ```compile_fail,E0505
/// # fn queue(_: &impl Sized) {}
/// # fn f(lender: &gpu_headroom_driver::Lender<'_>) -> gpu_core::Result<()> {
/// let mut buffer = lender.scratch(8)?;
/// let loan = lender.write(&mut buffer)?;
/// drop(buffer);
/// queue(&loan);
/// # Ok(()) }
/// ```
pub struct Lender<'a> {
    stream: &'a Stream,
    submission: Submission<'a>,
}

impl<'a> Lender<'a> {
    /// Starts lending on `stream`.
    pub fn new(stream: &'a Stream) -> Self {
        Self { stream, submission: stream.submission() }
    }

    /// The device that runs the stream.
    pub fn context(&self) -> &Context {
        self.stream.context()
    }

    /// The vendor's handle to the stream.
    pub fn stream(&self) -> *mut c_void {
        self.stream.raw().0 as *mut c_void
    }

    /// Allocates working memory on the stream. It may drop as soon as the work is queued.
    #[track_caller]
    pub fn scratch(&self, bytes: usize) -> Result<Buffer> {
        self.stream.alloc(bytes)
    }

    /// Lends a buffer, or part of one, to be read. The stream first waits for its latest write.
    pub fn read<'b, T: Pod>(&'b self, source: impl Into<Slice<'b, T>>) -> Result<Loan<'b, T>> {
        let source = source.into();
        Ok(self.loan(source.len(), self.submission.read(source)?))
    }

    /// Lends a buffer, or part of one, to be written. The stream first waits for all its uses.
    pub fn write<'b, T: Pod>(
        &'b self,
        target: impl Into<SliceMut<'b, T>>,
    ) -> Result<LoanMut<'b, T>> {
        let target = target.into();
        Ok(LoanMut(self.loan(target.len(), self.submission.write(target)?)))
    }

    fn loan<T>(&self, len: usize, address: u64) -> Loan<'_, T> {
        Loan { address, len, stream: self.stream, buffer: PhantomData }
    }

    pub(crate) fn is_on(&self, stream: &Stream) -> bool {
        self.stream == stream
    }
}

impl std::fmt::Debug for Lender<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Lender").field(self.stream).finish()
    }
}

/// Device memory that work on a [`Lender`]'s stream may read.
#[derive(Debug)]
pub struct Loan<'a, T> {
    address: u64,
    len: usize,
    pub(crate) stream: &'a Stream,
    buffer: PhantomData<&'a [T]>,
}

impl<T> Loan<'_, T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device address, where a launch that takes pointers to its arguments can find it.
    pub fn address(&self) -> &u64 {
        &self.address
    }

    /// The device pointer, for work that is queued while this loan is alive.
    pub fn as_ptr(&self) -> *const T {
        self.address as *const T
    }
}

/// Device memory that work on a [`Lender`]'s stream may read and write.
#[derive(Debug)]
pub struct LoanMut<'a, T>(Loan<'a, T>);

impl<T> LoanMut<'_, T> {
    /// As [`Loan::as_ptr`], for writing.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.as_ptr().cast_mut()
    }
}

impl<'a, T> std::ops::Deref for LoanMut<'a, T> {
    type Target = Loan<'a, T>;

    fn deref(&self) -> &Loan<'a, T> {
        &self.0
    }
}
