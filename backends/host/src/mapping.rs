//! The kernel's virtual memory calls.

use std::ffi::c_void;
use std::{io, ptr};

use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};
use rustix::param::page_size;

/// The size of a transparent huge page, whose first touch costs one fault instead of 512.
pub(crate) const GRANULE: u64 = 2 << 20;

pub(crate) fn pointer<T>(address: u64) -> *mut T {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// Takes addresses with no access, and so no memory. Large ranges start on a granule.
pub(crate) fn reserve(bytes: u64) -> io::Result<u64> {
    let alignment = if bytes < GRANULE { page_size() as u64 } else { GRANULE };
    let slack = alignment - page_size() as u64;
    let padded = bytes.checked_add(slack).and_then(|padded| usize::try_from(padded).ok());
    let padded = padded.ok_or(io::ErrorKind::OutOfMemory)?;
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: the kernel picks addresses that nothing uses.
    let base = unsafe { mm::mmap_anonymous(ptr::null_mut(), padded, ProtFlags::empty(), flags) }?;
    let base = base.expose_provenance() as u64;
    let start = base.next_multiple_of(alignment);
    let end = start + bytes.next_multiple_of(page_size() as u64);
    for (at, excess) in [(base, start - base), (end, slack - (start - base))] {
        if excess > 0 {
            // SAFETY: the excess is part of the new mapping, outside what is returned.
            unsafe { release(at, excess) }?;
        }
    }
    // SAFETY: the advice changes no contents. A kernel without huge pages refuses it harmlessly.
    _ = unsafe { mm::madvise(pointer(start), bytes as usize, Advice::LinuxHugepage) };
    Ok(start)
}

/// Gives back addresses, and any memory behind them.
///
/// # Safety
///
/// The range is reserved, and nothing uses it any more.
pub(crate) unsafe fn release(address: u64, bytes: u64) -> io::Result<()> {
    // SAFETY: the caller's promise.
    Ok(unsafe { mm::munmap(pointer(address), bytes as usize) }?)
}

/// Makes a range usable. Memory arrives, zeroed, when it is first touched.
///
/// # Safety
///
/// The range is reserved.
pub(crate) unsafe fn commit(address: u64, bytes: u64) -> io::Result<()> {
    let access = MprotectFlags::READ | MprotectFlags::WRITE;
    // SAFETY: the caller's promise.
    Ok(unsafe { mm::mprotect(pointer(address), bytes as usize, access) }?)
}

/// Returns a range's memory to the kernel, and keeps its addresses.
///
/// # Safety
///
/// The range is reserved, and nothing uses it any more.
pub(crate) unsafe fn decommit(address: u64, bytes: u64) -> io::Result<()> {
    let (start, len) = (pointer(address), bytes as usize);
    // SAFETY: the caller's promise.
    unsafe {
        mm::madvise(start, len, Advice::LinuxDontNeed)?;
        Ok(mm::mprotect(start, len, MprotectFlags::empty())?)
    }
}

/// The bytes of a range that lie in wholly resident granules.
pub(crate) fn resident_bytes(address: u64, bytes: u64) -> u64 {
    let page = page_size();
    let mut flags = vec![0; (bytes as usize).div_ceil(page)];
    // SAFETY: the call only writes one flag a page, and leaves them zero if it fails.
    unsafe { libc::mincore(pointer::<c_void>(address), bytes as usize, flags.as_mut_ptr()) };
    let resident = flags.chunks(GRANULE as usize / page).filter(|flags| !flags.contains(&0));
    bytes.min(resident.map(|flags| (flags.len() * page) as u64).sum())
}
