//! `gpu_headroom._native`: the Rust crates, as the Python package needs them. Nothing here is
//! public. `_native.pyi` declares it for type checkers.

mod job;
mod meter;
mod pool;
mod sizer;
mod tap;
mod verdict;
mod worker;

use std::ffi::OsString;

use gpu_headroom::{DeviceInfo, Error, ErrorKind};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        allows_graphs,
        job::{Job, Stopped, Turn},
        main,
        meter::{Device, HostMeter, release_heap},
        parse_size,
        pool::prepare_pool,
        sizer::Sizer,
        tap::{Tap, serve_tap},
        verdict::{Verdict, classify, prepare_classifier},
        worker::{Parent, Worker, WorkerFailure},
    };

    #[pymodule_export]
    const OWN_OVERHEAD: u64 = gpu_headroom::batch::meter::OWN_OVERHEAD;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}

fn to_python(error: Error) -> PyErr {
    match error.kind() {
        ErrorKind::InvalidInput => PyValueError::new_err(error.to_string()),
        _ => PyRuntimeError::new_err(error.to_string()),
    }
}

/// Runs the `gpu-headroom` program.
#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| gpu_headroom_cli::main(arguments))
}

#[pyfunction]
fn parse_size(text: &str) -> PyResult<u64> {
    gpu_headroom::parse_size(text).map_err(to_python)
}

/// The capture gate, for an NVIDIA device of this compute capability.
#[pyfunction]
fn allows_graphs(major: i32, minor: i32) -> bool {
    let mut device = DeviceInfo::new("cuda", 0, "", 0);
    device.graphs = gpu_headroom::cuda::graph_support(major, minor);
    device.why_no_graphs().is_none()
}
