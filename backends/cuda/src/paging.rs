//! Virtual memory.

use cudarc::driver::sys::CUdevice;
use gpu_core::Result;
use gpu_core::device::{Paging, RawPage};
use gpu_headroom_driver::{log_failure, output};

use crate::api::{
    Api, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
    CU_MEM_ACCESS_FLAGS_PROT_READWRITE, CU_MEM_ALLOC_GRANULARITY_MINIMUM,
    CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_LOCATION_TYPE_DEVICE, CUmemAccessDesc,
    CUmemAllocationProp, CUmemLocation,
};
use crate::{CudaDevice, probe};

/// The smallest page, where the device has virtual memory.
pub(crate) fn granularity(api: &Api, device: CUdevice) -> Option<u64> {
    let supported = CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
    probe::attribute(api, device, supported).filter(|&yes| yes != 0)?;
    // SAFETY: both pointers are to locals.
    let bytes = output(|bytes| unsafe {
        api.cuMemGetAllocationGranularity(bytes, &page_on(device), CU_MEM_ALLOC_GRANULARITY_MINIMUM)
    });
    Some(bytes.ok()? as u64).filter(|bytes| bytes.is_power_of_two())
}

fn location(device: CUdevice) -> CUmemLocation {
    CUmemLocation { r#type: CU_MEM_LOCATION_TYPE_DEVICE, id: device }
}

/// Ordinary device memory, which this API calls pinned because it does not migrate.
fn page_on(device: CUdevice) -> CUmemAllocationProp {
    let (r#type, location) = (CU_MEM_ALLOCATION_TYPE_PINNED, location(device));
    CUmemAllocationProp { r#type, location, ..Default::default() }
}

// SAFETY: each method is the driver's call of the same meaning, and the driver lets copies and
// kernels cross from one mapping to the next within a reservation.
unsafe impl Paging for CudaDevice {
    fn granularity(&self) -> u64 {
        self.granularity
    }

    fn reserve(&self, bytes: u64) -> Result<u64> {
        let alignment = self.granularity as usize;
        self.call(|api| {
            // SAFETY: the out-parameter is a local.
            output(|address| unsafe {
                api.cuMemAddressReserve(address, bytes as _, alignment, 0, 0)
            })
        })
    }

    unsafe fn unreserve(&self, address: u64, bytes: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|api| unsafe { api.cuMemAddressFree(address, bytes as _) })
    }

    fn create_page(&self, bytes: u64) -> Result<RawPage> {
        let kind = page_on(self.context().cu_device());
        // SAFETY: both pointers are to locals.
        let create =
            |api: &Api| output(|page| unsafe { api.cuMemCreate(page, bytes as _, &kind, 0) });
        self.take(bytes, create).map(RawPage)
    }

    unsafe fn destroy_page(&self, page: RawPage, _bytes: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|api| unsafe { api.cuMemRelease(page.0) })
    }

    unsafe fn map(&self, address: u64, page: RawPage, bytes: u64) -> Result<()> {
        let location = location(self.context().cu_device());
        let access = CUmemAccessDesc { location, flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
        // SAFETY: the caller's promise, and no work can have used a mapping without access.
        self.call(|api| unsafe {
            api.cuMemMap(address, bytes as _, 0, page.0, 0)?;
            api.cuMemSetAccess(address, bytes as _, &access, 1)
                .inspect_err(|_| log_failure("undo a mapping", api.cuMemUnmap(address, bytes as _)))
        })
    }

    unsafe fn unmap(&self, address: u64, bytes: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|api| unsafe { api.cuMemUnmap(address, bytes as _) })
    }
}
