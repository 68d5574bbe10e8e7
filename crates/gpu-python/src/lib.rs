//! `gpu_headroom._native`: the Rust crates, as the Python package needs them. Nothing here is
//! public. `_native.pyi` declares it for type checkers.

mod job;
mod policy;
mod pool;
mod tap;
mod verdict;
mod worker;

use std::ffi::OsString;

use gpu_headroom::host::HostDevice;
use gpu_headroom::{Device, DeviceInfo, Error, ErrorKind};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        allows_graphs, host_memory,
        job::{Job, Stopped},
        main, parse_size,
        policy::Policy,
        pool::configure_pool,
        tap::{Tap, serve_tap},
        verdict::{Verdict, classify},
        worker::{Parent, Worker, WorkerFailure},
    };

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

/// The free and total bytes under the tightest of the machine, the cgroups and the rlimits.
#[pyfunction]
fn host_memory() -> PyResult<(u64, u64)> {
    static HOST: std::sync::LazyLock<gpu_headroom::Result<std::sync::Arc<HostDevice>>> =
        std::sync::LazyLock::new(|| HostDevice::with_capacity(u64::MAX));
    let memory = HOST.clone().and_then(|host| host.memory()).map_err(to_python)?;
    Ok((memory.free, memory.total))
}

/// The capture gate, for an NVIDIA device of this compute capability.
#[pyfunction]
fn allows_graphs(major: i32, minor: i32) -> bool {
    let mut device = DeviceInfo::new("cuda", 0, "", 0);
    device.graphs = gpu_headroom::cuda::graph_support(major, minor);
    device.why_no_graphs().is_none()
}
