//! Recording a program's allocations when `HEADROOM_TRACE` names a file.

use std::sync::Arc;

use gpu_core::device::DeviceInfo;
use gpu_core::observe::Observer;

pub(crate) fn observer(_device: &DeviceInfo) -> Option<Arc<dyn Observer>> {
    None
}
