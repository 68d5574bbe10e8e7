//! A simulated accelerator for tests: seeded, deterministic and of any capacity.
//!
//! It copies and fills real data, runs no kernels and starts no threads. Work advances as
//! [`Progress`] says, calls fail on request, and a checker lists every [`Violation`] of the
//! contract of [`Device`]. The same seed and the same calls give the same run.
//!
//! ```
//! use gpu_core::{Device, ErrorKind};
//! use gpu_headroom_sim::{Call, SimDevice};
//!
//! let sim = SimDevice::builder().capacity(80 << 30).seed(7).build();
//! sim.fail_next(Call::Allocate, ErrorKind::OutOfMemory);
//! assert!(sim.allocate(1 << 30).is_err());
//! assert!(sim.allocate(1 << 30).is_ok());
//! assert_eq!(sim.live().bytes, 1 << 30);
//! assert_eq!(sim.violations(), []);
//! ```

mod builder;
mod checker;
mod contents;
mod control;
mod device;
mod faults;
mod memory;
mod report;
mod state;
mod timeline;
mod work;

use std::sync::Arc;

use gpu_core::device::DeviceInfo;
use gpu_core::registry::Backend;
use gpu_core::{Device, Error, Result};

pub use builder::{Progress, SimBuilder};
pub use checker::{Violation, ViolationKind};
pub use device::SimDevice;
pub use report::{Call, Counters, Live};
pub use work::Access;

const NAME: &str = "sim";
const DEVICES: usize = 2;

/// Every `open` makes a new device with default settings, so tests never share one by accident.
struct Sim;

gpu_core::register_backend!(Sim);

impl Backend for Sim {
    fn name(&self) -> &'static str {
        NAME
    }

    fn priority(&self) -> Option<i32> {
        None
    }

    fn probe(&self) -> Result<Vec<DeviceInfo>> {
        (0..DEVICES).map(|index| Ok(self.open(index)?.info().clone())).collect()
    }

    fn open(&self, index: usize) -> Result<Arc<dyn Device>> {
        if index >= DEVICES {
            return Err(Error::invalid_input(format!("sim has no device {index}, only 0 and 1")));
        }
        Ok(SimDevice::builder().info(|info| info.index = index).build())
    }
}
