//! Whether virtual memory can be trusted. It is in beta, and releases of ROCm have lost writes to
//! fresh mappings, refused to grant access, and kept memory that was given back.

use gpu_core::device::{Paging, RawPage, is_switched_on};
use gpu_core::{Device, Error, ErrorKind, Result, display_size};
use gpu_headroom_driver::log_failure;
use scopeguard::{defer, guard};

use crate::RocmDevice;
use crate::paging::CHUNK;

const SWITCH: &str = "HEADROOM_ROCM_PAGING";

/// Large enough to show in the device's free memory beside other processes' small changes.
const PAGE: u64 = 8 * CHUNK;

/// How much is written and read on each side of a seam between two chunks.
const REACH: u64 = 2048;

/// `Ok` if paging is asked for and works. Otherwise the reason that it stays off.
pub(crate) fn vet_paging(device: &RocmDevice) -> Result<(), String> {
    if !is_switched_on(SWITCH) {
        return Err(format!("it is off unless {SWITCH}=1"));
    }
    run(device).map_err(|error| {
        tracing::warn!(%error, "{SWITCH} is ignored: virtual memory failed its self-test");
        format!("it failed its self-test: {error}")
    })
}

fn failure(what: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unsupported, what)
}

fn run(device: &RocmDevice) -> Result<()> {
    let granularity = device.runtime_granularity()?;
    if !CHUNK.is_multiple_of(granularity) {
        return Err(failure(format!("the runtime's pages are {}", display_size(granularity))));
    }
    // SAFETY: every handle is made here, `use_page` leaves its page idle and unmapped, and the
    // guards give things back in the reverse order of their making.
    unsafe {
        let base = device.reserve(2 * PAGE)?;
        defer!(log_failure("give back a reservation", device.unreserve(base, 2 * PAGE)));
        let page = device.create_page(PAGE)?;
        // The pool moves pages to fresh addresses, and back to used ones.
        let moves = [(base, 0x5A), (base + PAGE, 0xA5), (base, 0x3C)];
        let used = moves.into_iter().try_for_each(|(at, value)| use_page(device, page, at, value));

        // The pool keeps its addresses for good, so memory must come back while they are reserved.
        let before = device.memory();
        device.destroy_page(page, PAGE)?;
        used.and_then(|()| device.settle())?;
        if device.memory()?.free < before?.free + PAGE / 2 {
            return Err(failure("released memory does not return to the device"));
        }
    }
    Ok(())
}

/// Maps the page, checks work that crosses each seam in it, and unmaps it.
///
/// # Safety
///
/// The page is [`PAGE`] bytes, and so many are reserved and unmapped at `address`.
unsafe fn use_page(device: &RocmDevice, page: RawPage, address: u64, value: u8) -> Result<()> {
    const BYTES: usize = 2 * REACH as usize;
    // SAFETY: the caller's promise, and the stream is drained before anything is given back.
    unsafe {
        device.map(address, page, PAGE)?;
        defer!(log_failure("unmap a page", device.unmap(address, PAGE)));
        let host = device.allocate_pinned(BYTES)?;
        defer!(log_failure("free pinned memory", device.free_pinned(host, BYTES)));
        let stream = guard(device.create_stream()?, |stream| {
            log_failure("drain a stream", device.synchronize(stream));
            log_failure("destroy a stream", device.destroy_stream(stream));
        });

        // Each seam gets a fill, and then an upload that is copied on to the seam before.
        let seams = (1..PAGE / CHUNK).map(|index| address + index * CHUNK - REACH);
        let (bytes, on) = (BYTES as u64, *stream);
        let expect = |at, value: u8| {
            device.synchronize(on)?;
            host.write_bytes(!value, BYTES);
            device.copy_to_host(host.as_ptr(), at, bytes, on)?;
            device.synchronize(on)?;
            let is_there = host.cast::<[u8; BYTES]>().read() == [value; BYTES];
            is_there.then_some(()).ok_or_else(|| failure("a write to a fresh mapping was lost"))
        };
        for at in seams.clone() {
            device.fill(at, value, bytes, on)?;
            expect(at, value)?;
        }
        for ((earlier, at), value) in seams.clone().zip(seams.skip(1)).zip(value + 1..) {
            host.write_bytes(value, BYTES);
            device.copy_to_device(at, host.as_ptr(), bytes, on)?;
            device.copy_on_device(earlier, at, bytes, on)?;
            expect(earlier, value)?;
        }
    }
    Ok(())
}
