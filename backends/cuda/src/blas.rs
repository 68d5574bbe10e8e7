//! A device's cuBLAS handles. They are kept, since making one is slow and destroying one waits for
//! the whole device.

use std::sync::{Arc, LazyLock};

use cudarc::cublas::CudaBlas;
use cudarc::cublas::sys::cublasPointerMode_t::CUBLAS_POINTER_MODE_HOST;
use cudarc::driver::sys::CUDA_VERSION;
use cudarc::driver::{CudaContext, CudaStream};
use gpu_core::Result;
use gpu_headroom_driver::{Library, log_failure};
use parking_lot::Mutex;

use crate::api::Api;
use crate::{driver, error};

/// What cudarc calls to hold a handle. It would panic without them, or without the library.
const NEEDED_BY_CUDARC: [&str; 4] =
    ["cublasCreate_v2", "cublasDestroy_v2", "cublasSetStream_v2", "cublasSetPointerMode_v2"];

static LOADED: LazyLock<Result<()>> = LazyLock::new(|| {
    // cudarc looks for these names in this order, and for no later major version.
    let newest = format!("libcublas.so.{}", CUDA_VERSION / 1000);
    let names = ["libcublas.so", &newest, "libcublas.so.12", "libcublas.so.11"];
    // SAFETY: cuBLAS may be loaded at any time, from any thread.
    let library = unsafe { Library::open("cuBLAS", &names) }?;
    driver::require_symbols(&library, &NEEDED_BY_CUDARC)
});

/// The handles that no lender holds. Every method needs the context to be current.
#[derive(Default)]
pub(crate) struct IdleHandles(Mutex<Vec<CudaBlas>>);

impl IdleHandles {
    /// A handle that works on `stream`, which is this device's.
    pub(crate) fn take(&self, stream: &Arc<CudaStream>) -> Result<CudaBlas> {
        let idle = self.0.lock().pop();
        let Some(mut blas) = idle else {
            LOADED.clone()?;
            return CudaBlas::new(Arc::clone(stream)).map_err(error);
        };
        // SAFETY: the handle and the stream are in one context.
        match unsafe { blas.set_stream(Arc::clone(stream)) } {
            Ok(()) => Ok(blas),
            Err(refusal) => {
                self.put_back(blas, stream.context());
                Err(error(refusal))
            }
        }
    }

    /// Takes a handle off its stream, which it would otherwise keep alive.
    pub(crate) fn put_back(&self, mut blas: CudaBlas, context: &Arc<CudaContext>) {
        // SAFETY: the handle is in this context.
        let reset = unsafe { blas.set_stream(context.default_stream()) }
            .and_then(|()| blas.set_pointer_mode(CUBLAS_POINTER_MODE_HOST));
        log_failure("reset a cuBLAS handle", reset.map_err(error));
        self.0.lock().push(blas);
    }

    /// Destroys the handles. cudarc panics where that fails, as it does after a fault, so then they
    /// are left to end with the process, like the context.
    pub(crate) fn discard_all(&mut self, api: &Api) {
        let handles = std::mem::take(self.0.get_mut());
        // SAFETY: the call takes nothing. Destroying a handle would wait in the same way.
        if !handles.is_empty() && unsafe { api.cuCtxSynchronize() }.is_err() {
            std::mem::forget(handles);
        }
    }
}
