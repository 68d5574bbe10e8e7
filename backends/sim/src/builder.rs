//! The settings of a simulated device.

use std::sync::Arc;

use gpu_core::device::{DeviceInfo, GraphSupport};

use crate::{NAME, SimDevice};

/// When queued work runs. A blocking wait always runs the work that it waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// Any driver call may advance any stream, as the seed decides.
    #[default]
    Seeded,
    /// Work runs as soon as it is queued.
    Eager,
    /// Nothing runs by itself. Every recorded event stays pending, even on an empty stream, until
    /// [`SimDevice::complete`] or one of its relatives, or a blocking wait.
    Manual,
}

/// Describes a [`SimDevice`].
#[derive(Clone, Debug)]
#[must_use]
pub struct SimBuilder {
    pub(crate) info: DeviceInfo,
    pub(crate) seed: u64,
    pub(crate) progress: Progress,
    pub(crate) paging: bool,
    pub(crate) granularity: u64,
    pub(crate) pinned_capacity: u64,
    pub(crate) free_completes_all: bool,
}

impl Default for SimBuilder {
    fn default() -> Self {
        let mut info = DeviceInfo::new(NAME, 0, "Simulated device", 16 << 30);
        info.graphs = GraphSupport::Safe;
        Self {
            info,
            seed: 0,
            progress: Progress::Seeded,
            paging: true,
            granularity: 2 << 20,
            pinned_capacity: 4 << 30,
            free_completes_all: false,
        }
    }
}

impl SimBuilder {
    /// The bytes of device memory, 16 GiB by default. Only data that was copied in costs any.
    pub fn capacity(self, bytes: u64) -> Self {
        self.info(|info| info.total_memory = bytes)
    }

    /// The bytes of pinned host memory, 4 GiB by default. Pinned memory is real.
    pub fn pinned_capacity(self, bytes: u64) -> Self {
        Self { pinned_capacity: bytes, ..self }
    }

    /// The seed of [`Progress::Seeded`] and of random faults, 0 by default.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// When queued work runs, [`Progress::Seeded`] by default.
    pub fn progress(self, progress: Progress) -> Self {
        Self { progress, ..self }
    }

    /// Whether the device has virtual memory, as it does by default.
    pub fn paging(self, paging: bool) -> Self {
        Self { paging, ..self }
    }

    /// The smallest page, 2 MiB by default, rounded up to a power of two. Plain allocations take
    /// whole granules of the capacity too.
    pub fn granularity(self, bytes: u64) -> Self {
        Self { granularity: power_of_two(bytes), ..self }
    }

    /// Sets [`DeviceInfo::alignment`], rounded up to a power of two.
    pub fn alignment(self, bytes: u64) -> Self {
        self.info(|info| info.alignment = power_of_two(bytes))
    }

    /// Sets [`DeviceInfo::padding`].
    pub fn padding(self, bytes: u64) -> Self {
        self.info(|info| info.padding = bytes)
    }

    /// Whether graphs can be captured, [`GraphSupport::Safe`] by default.
    pub fn graphs(self, support: GraphSupport) -> Self {
        self.info(|info| info.graphs = support)
    }

    /// Makes `free` complete the work of every stream, as some drivers' does. That is not counted
    /// as a blocking wait.
    pub fn free_completes_all(self, completes: bool) -> Self {
        Self { free_completes_all: completes, ..self }
    }

    /// Changes anything that the device says about itself.
    pub fn info(mut self, change: impl FnOnce(&mut DeviceInfo)) -> Self {
        change(&mut self.info);
        self
    }

    /// Makes the device. Keep one handle to steer it, and give a clone to the code under test.
    pub fn build(self) -> Arc<SimDevice> {
        Arc::new(SimDevice::new(self))
    }
}

fn power_of_two(bytes: u64) -> u64 {
    bytes.checked_next_power_of_two().unwrap_or(1 << 63)
}
