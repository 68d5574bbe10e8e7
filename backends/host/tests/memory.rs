//! Limits and resident memory. These belong to a whole process, so each test gets its own.

use std::process::Command;
use std::{env, fs, iter, thread};

use gpu_core::{Device, ErrorKind};
use gpu_headroom_host::HostDevice;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const MIB: u64 = 1 << 20;

fn in_own_process(test: impl FnOnce()) {
    const IS_CHILD: &str = "HOST_TEST_CHILD";
    if env::var_os(IS_CHILD).is_some() {
        return test();
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap()]).env(IS_CHILD, "1");
    let output = command.output().unwrap();
    let log = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && log.contains("1 passed"), "{}\n{log}", output.status);
}

fn status(key: &str) -> u64 {
    let text = fs::read_to_string("/proc/self/status").unwrap();
    let value = text.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    value.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}

fn touch(device: &dyn Device, address: u64, bytes: u64) {
    let stream = device.create_stream().unwrap();
    // SAFETY: the range is mapped, and the stream is ours.
    unsafe {
        device.fill(address, 1, bytes, stream).unwrap();
        device.synchronize(stream).unwrap();
        device.destroy_stream(stream).unwrap();
    }
}

#[test]
fn untouched_allocations_count_against_the_machine() {
    in_own_process(|| {
        let device = HostDevice::with_capacity(u64::MAX).unwrap();
        let other = HostDevice::with_capacity(u64::MAX).unwrap();
        let most = device.memory().unwrap().free / 4 * 3;
        let address = device.allocate(most).unwrap();
        assert_eq!(other.allocate(most).unwrap_err().kind(), ErrorKind::OutOfMemory);
        let pinned = other.allocate_pinned(most as usize);
        assert_eq!(pinned.unwrap_err().kind(), ErrorKind::HostOutOfMemory);
        // SAFETY: nothing uses it.
        unsafe { device.free(address, most) }.unwrap();
        other.allocate(most).unwrap();
    });
}

#[test]
fn a_page_that_moves_is_resident_once_and_then_returns_to_the_kernel() {
    in_own_process(|| {
        const PAGE: u64 = 64 * MIB;
        let device = HostDevice::with_capacity(PAGE).unwrap();
        let paging = device.paging().unwrap();
        let (start, page) = (paging.reserve(4 * PAGE).unwrap(), paging.create_page(PAGE).unwrap());
        assert_eq!(paging.create_page(2 * MIB).unwrap_err().kind(), ErrorKind::OutOfMemory);
        let before = status("RssAnon:");
        let pages_resident = || (status("RssAnon:") + PAGE / 2 - before) / PAGE;
        for address in (0..4).map(|slot| start + slot * PAGE) {
            // SAFETY: the range is reserved, and idle again once it has been touched.
            unsafe {
                paging.map(address, page, PAGE).unwrap();
                touch(&*device, address, PAGE);
                assert_eq!(pages_resident(), 1);
                paging.unmap(address, PAGE).unwrap();
            }
            assert_eq!(pages_resident(), 0);
        }
    });
}

fn exhaust_under(resource: Resource, key: &str) {
    let current = Some(status(key) + 256 * MIB);
    setrlimit(resource, Rlimit { current, ..getrlimit(resource) }).unwrap();
    let device = HostDevice::with_capacity(u64::MAX).unwrap();
    assert!(device.memory().unwrap().free < 256 * MIB);
    assert_eq!(device.paging().is_some(), resource == Resource::Data);

    let taken: Vec<_> = iter::from_fn(|| device.allocate(8 * MIB).ok()).collect();
    assert!(taken.len() >= 24, "only {} blocks", taken.len());
    assert_eq!(device.allocate(8 * MIB).unwrap_err().kind(), ErrorKind::OutOfMemory);
    touch(&*device, taken[0], 8 * MIB);
    assert!(Vec::<u8>::new().try_reserve(16 << 20).is_ok(), "the program's heap has no room");
}

#[test]
fn the_address_space_limit_gives_an_error() {
    in_own_process(|| exhaust_under(Resource::As, "VmSize:"));
}

#[test]
fn the_data_limit_gives_an_error() {
    in_own_process(|| exhaust_under(Resource::Data, "VmData:"));
}
