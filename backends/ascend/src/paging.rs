//! Virtual memory.

use std::ptr::null_mut;

use ascend_sys::*;
use gpu_core::device::{Paging, RawPage};
use gpu_core::{Device, Result};
use gpu_headroom_driver::{memory_refused, output};

use crate::AscendDevice;
use crate::runtime::acl;

/// The granule of `ACL_HBM_MEM_HUGE`. The call that would say so is newer than the others.
const HUGE_PAGE: u64 = 2 << 20;

// SAFETY: each method is the runtime's call of the same meaning, and the runtime lets copies and
// kernels cross from one mapping to the next within a reservation.
unsafe impl Paging for AscendDevice {
    fn granularity(&self) -> u64 {
        HUGE_PAGE
    }

    fn reserve(&self, bytes: u64) -> Result<u64> {
        let address = self.call(|acl| {
            // SAFETY: the out-parameter is a local. The alignment must be 0.
            output(|at| unsafe {
                acl!(acl.aclrtReserveMemAddress(at, bytes as _, 0, null_mut(), 0))
            })
        })?;
        Ok(address as u64)
    }

    unsafe fn unreserve(&self, address: u64, _bytes: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|acl| unsafe { acl!(acl.aclrtReleaseMemAddress(address as _)) })
    }

    fn create_page(&self, bytes: u64) -> Result<RawPage> {
        let id = self.info().index as u32;
        let kind = aclrtPhysicalMemProp {
            handleType: ACL_MEM_HANDLE_TYPE_NONE,
            allocationType: ACL_MEM_ALLOCATION_TYPE_PINNED,
            memAttr: ACL_HBM_MEM_HUGE,
            location: aclrtMemLocation { id, type_: ACL_MEM_LOCATION_TYPE_DEVICE },
            reserve: 0,
        };
        let page = self.call(|acl| {
            // SAFETY: both pointers are to locals.
            output(|page| unsafe { acl!(acl.aclrtMallocPhysical(page, bytes as _, &kind, 0)) })
        });
        Ok(RawPage(page.map_err(|error| memory_refused(error, bytes, self.info()))? as u64))
    }

    unsafe fn destroy_page(&self, page: RawPage, _bytes: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|acl| unsafe { acl!(acl.aclrtFreePhysical(page.0 as _)) })
    }

    unsafe fn map(&self, address: u64, page: RawPage, bytes: u64) -> Result<()> {
        // SAFETY: the caller's promise. A new mapping needs no grant of access.
        self.call(|acl| unsafe {
            acl!(acl.aclrtMapMem(address as _, bytes as _, 0, page.0 as _, 0))
        })
    }

    unsafe fn unmap(&self, address: u64, _bytes: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|acl| unsafe { acl!(acl.aclrtUnmapMem(address as _)) })
    }
}
