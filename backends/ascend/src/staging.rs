//! Copies on the device between addresses that are not aligned.
//!
//! The runtime wants both at multiples of 64 bytes, but a slice starts anywhere. So such a copy goes
//! out to pinned memory and back, on the same stream, which keeps one area for that.

use std::collections::HashMap;
use std::ptr::NonNull;

use ascend_sys::{ACL_MEMCPY_DEVICE_TO_HOST, ACL_MEMCPY_HOST_TO_DEVICE};
use gpu_core::device::RawStream;
use gpu_core::{Device, Result};
use gpu_headroom_driver::log_failure;
use parking_lot::Mutex;

use crate::AscendDevice;

const AREA_BYTES: u64 = 1 << 20;

/// [`AREA_BYTES`] of pinned memory.
pub(crate) struct Area(NonNull<u8>);

// SAFETY: only the device touches the memory.
unsafe impl Send for Area {}

#[derive(Default)]
pub(crate) struct Staging(Mutex<HashMap<RawStream, Areas>>);

#[derive(Default)]
struct Areas {
    current: Option<Area>,
    /// The stream's own, while it captures. A graph runs on other streams, so it gets another.
    set_aside: Option<Area>,
}

impl Staging {
    pub(crate) fn begin_capture(&self, stream: RawStream) {
        self.0.lock().entry(stream).and_modify(|areas| areas.set_aside = areas.current.take());
    }

    /// The area that the captured work uses, if any.
    pub(crate) fn end_capture(&self, stream: RawStream) -> Option<Area> {
        let mut streams = self.0.lock();
        let areas = streams.get_mut(&stream)?;
        std::mem::replace(&mut areas.current, areas.set_aside.take())
    }

    pub(crate) fn remove(&self, stream: RawStream) -> Option<Area> {
        self.0.lock().remove(&stream)?.current
    }

    pub(crate) fn take_all(&self) -> Vec<Area> {
        self.0.lock().drain().filter_map(|(_, areas)| areas.current).collect()
    }
}

impl AscendDevice {
    /// # Safety
    ///
    /// As for [`Device::copy_on_device`].
    pub(crate) unsafe fn copy_through_host(
        &self,
        to: u64,
        from: u64,
        bytes: u64,
        on: RawStream,
    ) -> Result<()> {
        // Held throughout, so that no other thread's copy comes between the two halves of a piece.
        let mut streams = self.staging.0.lock();
        let area = match &mut streams.entry(on).or_default().current {
            Some(area) => area,
            none => none.insert(Area(self.allocate_pinned(AREA_BYTES as usize)?)),
        };
        let area = area.0.as_ptr() as u64;
        // SAFETY: the caller's promise, and the stream's order keeps the area's uses apart.
        (0..bytes).step_by(AREA_BYTES as usize).try_for_each(|done| unsafe {
            let piece = AREA_BYTES.min(bytes - done);
            self.copy(area, from + done, piece, ACL_MEMCPY_DEVICE_TO_HOST, on)?;
            self.copy(to + done, area, piece, ACL_MEMCPY_HOST_TO_DEVICE, on)
        })
    }

    /// # Safety
    ///
    /// No unfinished work touches the area.
    pub(crate) unsafe fn free_area(&self, area: Option<Area>) {
        if let Some(Area(memory)) = area {
            // SAFETY: the caller's promise.
            log_failure("free pinned memory", unsafe {
                self.free_pinned(memory, AREA_BYTES as usize)
            });
        }
    }
}
