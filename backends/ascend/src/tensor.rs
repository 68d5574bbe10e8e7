//! Buffers as operators take them.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::OnceLock;

use ascend_sys::*;
use gpu_core::{Error, ErrorKind, Pod, Result, Slice, SliceMut};
use gpu_headroom_driver::{Lender, Loan, log_failure};

use crate::status::check;
use crate::{AscendDevice, libraries};

/// An `aclTensor *`.
pub type RawTensor = *mut c_void;

/// A type that tensors can hold.
///
/// # Safety
///
/// An element of that data type has the size of `Self`.
pub unsafe trait Element: Pod {
    /// Its `aclDataType`.
    const DATA_TYPE: i32;
}

macro_rules! elements {
    ($($type:ty = $data_type:ident),*) => {$(
        // SAFETY: the two are the same type.
        unsafe impl Element for $type {
            const DATA_TYPE: i32 = $data_type;
        }
    )*};
}

elements!(f32 = ACL_FLOAT, f64 = ACL_DOUBLE);
elements!(i8 = ACL_INT8, i16 = ACL_INT16, i32 = ACL_INT32, i64 = ACL_INT64);
elements!(u8 = ACL_UINT8, u16 = ACL_UINT16, u32 = ACL_UINT32, u64 = ACL_UINT64);

#[derive(Debug)]
struct Functions {
    create: unsafe extern "C" fn(
        view_shape: *const i64,
        view_rank: u64,
        data_type: aclDataType,
        strides: *const i64,
        offset: i64,
        format: aclFormat,
        storage_shape: *const i64,
        storage_rank: u64,
        data: *mut c_void,
    ) -> RawTensor,
    destroy: unsafe extern "C" fn(RawTensor) -> i32,
}

impl Functions {
    fn get() -> Result<&'static Self> {
        static FUNCTIONS: OnceLock<Result<Functions>> = OnceLock::new();
        // SAFETY: the types are those that Huawei documents.
        let load = || unsafe {
            let library = libraries::base()?;
            let create = library.function("aclCreateTensor")?;
            Ok(Self { create, destroy: library.function("aclDestroyTensor")? })
        };
        FUNCTIONS.get_or_init(load).as_ref().map_err(Error::clone)
    }
}

/// A buffer, or part of one, described to operators as a dense array in row-major order.
#[derive(Debug)]
pub struct Tensor<'a> {
    raw: RawTensor,
    functions: &'static Functions,
    buffer: PhantomData<&'a ()>,
}

impl<'a> Tensor<'a> {
    /// Lends `source` to be read. The stream first waits for its latest write.
    ///
    /// `shape` accounts for every element.
    pub fn read<T: Element>(
        lender: &'a Lender<'_>,
        source: impl Into<Slice<'a, T>>,
        shape: &[usize],
    ) -> Result<Self> {
        Self::new(lender, &lender.read(source)?, shape)
    }

    /// Lends `target` to be written. The stream first waits for all its uses.
    ///
    /// `shape` accounts for every element.
    pub fn write<T: Element>(
        lender: &'a Lender<'_>,
        target: impl Into<SliceMut<'a, T>>,
        shape: &[usize],
    ) -> Result<Self> {
        Self::new(lender, &*lender.write(target)?, shape)
    }

    /// The tensor takes over the loan's borrows.
    fn new<T: Element>(lender: &Lender<'_>, loan: &Loan<'a, T>, shape: &[usize]) -> Result<Self> {
        let (len, at) = (loan.len(), loan.as_ptr().cast_mut());
        AscendDevice::of(lender.context())?;
        let Some((shape, strides)) = dense_layout(shape, len) else {
            return Err(Error::invalid_input(format!(
                "{len} elements do not have the shape {shape:?}"
            )));
        };
        let (functions, sizes, rank) = (Functions::get()?, shape.as_ptr(), shape.len() as u64);
        // SAFETY: the arrays have `rank` entries, and the library copies them.
        let raw = unsafe {
            let (strides, format) = (strides.as_ptr(), ACL_FORMAT_ND);
            (functions.create)(
                sizes,
                rank,
                T::DATA_TYPE,
                strides,
                0,
                format,
                sizes,
                rank,
                at.cast(),
            )
        };
        if raw.is_null() {
            return Err(Error::new(ErrorKind::Other, "aclCreateTensor returned no tensor"));
        }
        Ok(Self { raw, functions, buffer: PhantomData })
    }

    /// The handle for an operator's argument, valid while this is.
    pub fn raw(&self) -> RawTensor {
        self.raw
    }
}

/// The sizes and strides of a row-major array, if it has `len` elements.
fn dense_layout(shape: &[usize], len: usize) -> Option<(Vec<i64>, Vec<i64>)> {
    let shape: Vec<i64> = shape.iter().map(|&size| size.try_into().ok()).collect::<Option<_>>()?;
    let (mut strides, mut elements) = (vec![0; shape.len()], 1_i64);
    for (stride, &size) in strides.iter_mut().zip(&shape).rev() {
        *stride = elements;
        elements = elements.checked_mul(size)?;
    }
    (elements as usize == len).then_some((shape, strides))
}

impl Drop for Tensor<'_> {
    fn drop(&mut self) {
        // SAFETY: the tensor is alive. Queued work does not need its description.
        let status = unsafe { (self.functions.destroy)(self.raw) };
        log_failure("destroy a tensor", check("aclDestroyTensor", status));
    }
}
