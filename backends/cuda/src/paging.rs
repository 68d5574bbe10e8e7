//! Virtual memory.

use std::collections::BTreeMap;

use cudarc::driver::sys::CUdevice;
use gpu_core::Result;
use gpu_core::device::{Paging, RawPage};
use gpu_headroom_driver::{log_failure, output};
use parking_lot::Mutex;

use crate::api::{
    Api, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    CU_MEM_ALLOC_GRANULARITY_MINIMUM, CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_LOCATION_TYPE_DEVICE,
    CUmemAccessDesc, CUmemAllocationProp, CUmemLocation,
};
use crate::{CudaDevice, VENDOR, probe};

/// Where `gpuDirectRDMACapable` is among an allocation's flags.
const RDMA_FLAG: usize = 1;

/// A device's virtual memory.
#[derive(Default)]
pub(crate) struct Pages {
    /// The smallest page, or 0 without virtual memory.
    pub(crate) granularity: u64,
    /// Network cards and drives can reach only the pages that ask for it.
    has_rdma: bool,
    mappings: Mutex<Mappings>,
}

#[derive(Default)]
struct Mappings {
    /// Sizes by address.
    present: BTreeMap<u64, u64>,
    /// The other devices that get access to each.
    peers: Vec<CUdevice>,
}

impl Pages {
    /// What the device says that it has.
    pub(crate) fn claimed_by(api: &Api, device: CUdevice) -> Self {
        let has = |attribute| probe::attribute(api, device, attribute).is_some_and(|yes| yes != 0);
        if !has(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) {
            return Self::default();
        }
        let has_rdma = has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
        let pages = Self { has_rdma, ..Self::default() };
        let (kind, which) = (pages.kind(device), CU_MEM_ALLOC_GRANULARITY_MINIMUM);
        // SAFETY: both pointers are to locals.
        let bytes = output(|at| unsafe { api.cuMemGetAllocationGranularity(at, &kind, which) });
        let granularity = bytes.ok().filter(|bytes| bytes.is_power_of_two()).unwrap_or(0) as u64;
        Self { granularity, ..pages }
    }

    /// Ordinary device memory, which this API calls pinned because it does not migrate.
    fn kind(&self, device: CUdevice) -> CUmemAllocationProp {
        let (r#type, location) = (CU_MEM_ALLOCATION_TYPE_PINNED, location(device));
        let mut kind = CUmemAllocationProp { r#type, location, ..Default::default() };
        kind.allocFlags[RDMA_FLAG] = self.has_rdma.into();
        kind
    }
}

fn location(device: CUdevice) -> CUmemLocation {
    CUmemLocation { r#type: CU_MEM_LOCATION_TYPE_DEVICE, id: device }
}

/// # Safety
///
/// The range is one whole mapping.
unsafe fn grant(api: &Api, address: u64, bytes: u64, to: &[CUdevice]) -> Result<()> {
    let flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let to: Vec<_> =
        to.iter().map(|&it| CUmemAccessDesc { location: location(it), flags }).collect();
    // SAFETY: the caller's promise, and the list is as long as the driver is told.
    unsafe { api.cuMemSetAccess(address, bytes as _, to.as_ptr(), to.len()) }
}

impl CudaDevice {
    /// Lets device number `peer` read and write this device's pages, present and future.
    ///
    /// Enabling peer access between contexts, which is the caller's part, covers only segments.
    pub fn allow_peer(&self, peer: usize) -> Result<()> {
        VENDOR.require_device(peer, probe::count(self.api)?)?;
        // SAFETY: the out-parameter is a local.
        let peer = output(|device| unsafe { self.api.cuDeviceGet(device, peer as _) })?;
        let Mappings { present, peers } = &mut *self.pages.mappings.lock();
        if peer == self.context().cu_device() || peers.contains(&peer) {
            return Ok(());
        }
        for (&address, &bytes) in &*present {
            // SAFETY: the mapping is whole, and the lock keeps it in place.
            self.call(|api| unsafe { grant(api, address, bytes, &[peer]) })?;
        }
        peers.push(peer);
        Ok(())
    }
}

// SAFETY: each method is the driver's call of the same meaning, and the driver lets copies and
// kernels cross from one mapping to the next within a reservation.
unsafe impl Paging for CudaDevice {
    fn granularity(&self) -> u64 {
        self.pages.granularity
    }

    fn reserve(&self, bytes: u64) -> Result<u64> {
        let alignment = self.pages.granularity as usize;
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
        let kind = self.pages.kind(self.context().cu_device());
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
        let Mappings { present, peers } = &mut *self.pages.mappings.lock();
        let users = [&[self.context().cu_device()], &peers[..]].concat();
        // SAFETY: the caller's promise, and no work can have used a mapping without access.
        self.call(|api| unsafe {
            api.cuMemMap(address, bytes as _, 0, page.0, 0)?;
            grant(api, address, bytes, &users)
                .inspect_err(|_| log_failure("undo a mapping", api.cuMemUnmap(address, bytes as _)))
        })?;
        present.insert(address, bytes);
        Ok(())
    }

    unsafe fn unmap(&self, address: u64, bytes: u64) -> Result<()> {
        let present = &mut self.pages.mappings.lock().present;
        // SAFETY: the caller's promise.
        self.call(|api| unsafe { api.cuMemUnmap(address, bytes as _) })?;
        present.remove(&address);
        Ok(())
    }
}
