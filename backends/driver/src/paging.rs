//! Whether a device that offers virtual memory really has it.

use gpu_core::device::Paging;
use gpu_core::{ErrorKind, Result};
use scopeguard::defer;

use crate::log_failure;

/// Whether one page can be mapped. Virtual GPUs and some products have the calls, but refuse them.
pub fn can_page(paging: &dyn Paging) -> bool {
    try_a_page(paging).inspect_err(|error| tracing::debug!(%error, "using plain segments")).is_ok()
}

fn try_a_page(paging: &dyn Paging) -> Result<()> {
    let bytes = paging.granularity();
    // SAFETY: the reservation and the page are new, and go in the reverse order of their making.
    unsafe {
        let address = paging.reserve(bytes)?;
        defer!(log_failure("give back a reservation", paging.unreserve(address, bytes)));
        let page = match paging.create_page(bytes) {
            // A device that is merely full still pages.
            Err(full) if full.kind() == ErrorKind::OutOfMemory => return Ok(()),
            page => page?,
        };
        defer!(log_failure("give back a page", paging.destroy_page(page, bytes)));
        paging.map(address, page, bytes)?;
        paging.unmap(address, bytes)
    }
}
