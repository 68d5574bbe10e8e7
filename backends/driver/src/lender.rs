//! Streams and buffers as a vendor's C functions take them.

use std::any::type_name;
use std::ffi::c_void;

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

/// A stream's handle, and the addresses of buffers for work on that stream.
///
/// Queue the work that uses an address before the lender drops, and do not capture or launch a
/// [`Graph`](gpu_core::Graph) meanwhile: that would wait for the lender.
pub struct Lender<'a> {
    stream: &'a Stream,
    _submission: Submission<'a>,
}

impl<'a> Lender<'a> {
    /// Starts lending on `stream`.
    pub fn new(stream: &'a Stream) -> Self {
        Self { stream, _submission: stream.submission() }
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

    /// The device address of a buffer, or part of one, to be read. The stream first waits for its
    /// latest write.
    pub fn read<'b, T: Pod>(&self, source: impl Into<Slice<'b, T>>) -> Result<*const T> {
        Ok(source.into().address(self.stream)? as *const T)
    }

    /// The device address of a buffer, or part of one, to be written. The stream first waits for
    /// all its uses.
    pub fn write<'b, T: Pod>(&self, target: impl Into<SliceMut<'b, T>>) -> Result<*mut T> {
        Ok(target.into().address_mut(self.stream)? as *mut T)
    }
}

impl std::fmt::Debug for Lender<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Lender").field(self.stream).finish()
    }
}
