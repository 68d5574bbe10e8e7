//! What the PyTorch shim (`torch/shim/`) needs. It links to this module, which exports the
//! functions of `gpu_headroom.h`.

use pyo3::prelude::*;

/// Says why there is no NVIDIA driver, without starting one. Returns the text of that header.
#[pyfunction]
pub(crate) fn prepare_pool() -> PyResult<&'static str> {
    gpu_headroom::cuda::load_driver().map_err(crate::to_python)?;
    Ok(gpu_headroom_c::HEADER)
}
