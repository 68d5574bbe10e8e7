//! Running a closure over buffers, safely.

use std::marker::PhantomData;
use std::ptr::{self, NonNull};

use gpu_core::{Buffer, Error, Pod, Result, Slice, SliceMut, Stream, Submission};

use crate::HostDevice;
use crate::mapping::pointer;
use sealed::{Operand, Reading, Unborrowed, Writing};

/// Queues `kernel` on a host stream, to be called with `operands` as plain slices.
///
/// It runs on the stream's thread, after earlier work there and after conflicting uses of its
/// buffers elsewhere. The buffers may be dropped at once. In a capture it becomes part of the
/// graph, and runs on every launch.
///
/// A panic in `kernel` loses the device, as a faulting kernel does on a GPU: no later work runs,
/// and calls return [`DeviceLost`](gpu_core::ErrorKind::DeviceLost) with the panic's message.
///
/// ```
/// # use gpu_core::{Result, Stream};
/// # use gpu_headroom_host as host;
/// fn squares(stream: &Stream, values: &[f32]) -> Result<Vec<f32>> {
///     let input = stream.alloc_from(values)?;
///     let mut output = stream.alloc::<f32>(values.len())?;
///     host::launch(stream, (&input, &mut output), |(input, output)| {
///         input.iter().zip(output).for_each(|(x, square)| *square = x * x);
///     })?;
///     stream.read(&output)
/// }
/// ```
pub fn launch<O: Operands>(
    stream: &Stream,
    operands: O,
    kernel: impl FnMut(<O::Unborrowed as Unborrowed>::View<'_>) + Send + 'static,
) -> Result<()> {
    let context = stream.context();
    let device = context.device_as::<HostDevice>().ok_or_else(|| {
        Error::invalid_input(format!("a closure needs a host stream, not one of {context:?}"))
    })?;
    let submission = stream.submission();
    let unborrowed = operands.unborrow(&submission)?;
    // SAFETY: the stream is alive and this device's. The buffers know that it uses them, so they
    // stay valid and nothing conflicts while the kernel runs. They were borrowed together, so one
    // that is written overlaps no other.
    unsafe { device.queue(bind(unborrowed, kernel), stream.raw()) }
}

/// # Safety
///
/// Whenever the result is called, the operands' memory is valid and is used by nothing that conflicts.
unsafe fn bind<L: Unborrowed>(
    unborrowed: L,
    mut kernel: impl FnMut(L::View<'_>) + Send + 'static,
) -> impl FnMut() + Send + 'static {
    // SAFETY: the caller's promise, and the kernel cannot keep the view.
    move || kernel(unsafe { unborrowed.view() })
}

/// What [`launch`] can lend to a closure.
///
/// | Given | The closure gets |
/// |---|---|
/// | `&Buffer<T>` or `Slice<T>` | `&[T]` |
/// | `&mut Buffer<T>` or `SliceMut<T>` | `&mut [T]` |
/// | a tuple of up to eight of these, or `()` | a tuple of the same shape |
pub trait Operands: Operand {}

impl<O: Operand> Operands for O {}

mod sealed {
    use super::*;

    pub trait Operand {
        type Unborrowed: Unborrowed;

        fn unborrow(self, submission: &Submission<'_>) -> Result<Self::Unborrowed>;
    }

    /// Operands without their borrow, on their way to a stream's thread.
    pub trait Unborrowed: Send + 'static {
        type View<'a>;

        /// # Safety
        ///
        /// During `'a` the memory is valid, and is used by nothing that conflicts.
        unsafe fn view<'a>(&self) -> Self::View<'a>;
    }

    pub struct Reading<T> {
        pub(super) address: u64,
        pub(super) len: usize,
        pub(super) element: PhantomData<fn() -> T>,
    }

    pub struct Writing<T>(pub(super) Reading<T>);
}

impl<T> Reading<T> {
    fn new(address: u64, len: usize) -> Self {
        Self { address, len, element: PhantomData }
    }

    fn elements(&self) -> *mut [T] {
        // An empty buffer need not have an address.
        let is_empty = self.len == 0 || size_of::<T>() == 0;
        let first = if is_empty { NonNull::dangling().as_ptr() } else { pointer(self.address) };
        ptr::slice_from_raw_parts_mut(first, self.len)
    }
}

impl<T: Pod> Unborrowed for Reading<T> {
    type View<'a> = &'a [T];

    unsafe fn view<'a>(&self) -> &'a [T] {
        // SAFETY: the caller's promise. Buffers are aligned, mapped memory is initialised, and any
        // bytes are a valid `T`.
        unsafe { &*self.elements() }
    }
}

impl<T: Pod> Unborrowed for Writing<T> {
    type View<'a> = &'a mut [T];

    unsafe fn view<'a>(&self) -> &'a mut [T] {
        // SAFETY: as for reading.
        unsafe { &mut *self.0.elements() }
    }
}

impl<T: Pod> Operand for Slice<'_, T> {
    type Unborrowed = Reading<T>;

    fn unborrow(self, submission: &Submission<'_>) -> Result<Reading<T>> {
        Ok(Reading::new(submission.read(self)?, self.len()))
    }
}

impl<T: Pod> Operand for SliceMut<'_, T> {
    type Unborrowed = Writing<T>;

    fn unborrow(self, submission: &Submission<'_>) -> Result<Writing<T>> {
        let len = self.len();
        Ok(Writing(Reading::new(submission.write(self)?, len)))
    }
}

impl<T: Pod> Operand for &Buffer<T> {
    type Unborrowed = Reading<T>;

    fn unborrow(self, submission: &Submission<'_>) -> Result<Reading<T>> {
        Slice::from(self).unborrow(submission)
    }
}

impl<T: Pod> Operand for &mut Buffer<T> {
    type Unborrowed = Writing<T>;

    fn unborrow(self, submission: &Submission<'_>) -> Result<Writing<T>> {
        SliceMut::from(self).unborrow(submission)
    }
}

macro_rules! tuples {
    ($(($($Part:ident $index:tt),*))*) => {$(
        #[allow(unused_variables)]
        impl<$($Part: Operand),*> Operand for ($($Part,)*) {
            type Unborrowed = ($($Part::Unborrowed,)*);

            fn unborrow(self, submission: &Submission<'_>) -> Result<Self::Unborrowed> {
                Ok(($(self.$index.unborrow(submission)?,)*))
            }
        }

        #[allow(unused_unsafe, clippy::unused_unit)]
        impl<$($Part: Unborrowed),*> Unborrowed for ($($Part,)*) {
            type View<'a> = ($($Part::View<'a>,)*);

            unsafe fn view<'a>(&self) -> Self::View<'a> {
                // SAFETY: the caller's promise covers every part.
                unsafe { ($(self.$index.view(),)*) }
            }
        }
    )*};
}

tuples! {
    ()
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}
