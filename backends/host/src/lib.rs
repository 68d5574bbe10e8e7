//! The CPU as a device, on Linux: threads are its streams, and closures its kernels.
//!
//! Its memory is the machine's. It refuses what the machine, the process's cgroups and its resource
//! limits cannot back, so running out is an error and not a kill. Run work with [`launch`].

mod device;
mod launch;
mod ledger;
mod limits;
mod mapping;
mod stream;

use std::sync::Arc;

use gpu_core::device::DeviceInfo;
use gpu_core::registry::Backend;
use gpu_core::{Device, Error, Result};

pub use device::HostDevice;
pub use launch::{Operands, launch};

const NAME: &str = "host";

struct Host;

gpu_core::register_backend!(Host);

impl Backend for Host {
    fn name(&self) -> &'static str {
        NAME
    }

    fn priority(&self) -> Option<i32> {
        Some(0)
    }

    fn probe(&self) -> Result<Vec<DeviceInfo>> {
        Ok(vec![self.open(0)?.info().clone()])
    }

    fn open(&self, index: usize) -> Result<Arc<dyn Device>> {
        if index != 0 {
            return Err(Error::invalid_input(format!("host has no device {index}, only 0")));
        }
        Ok(HostDevice::with_capacity(u64::MAX)?)
    }
}
