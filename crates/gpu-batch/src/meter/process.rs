//! What this process and its children hold of host memory.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use gpu_limits::Limits;

/// Below this, even the holes that blocks of under 1 MiB leave take much of the room.
const SMALL_ROOM: u64 = 128 << 20;

/// In bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Usage {
    /// Touched, and backed by no file. A cgroup kills for this.
    pub(super) anonymous: u64,
    /// Mapped to be written, touched or not. A resource limit refuses this.
    pub(super) data: u64,
    /// Touched, files included.
    pub(super) resident: u64,
}

/// One process's `statm`, kept open because it is read many times a call.
#[derive(Debug)]
pub(super) struct Process(File);

impl Process {
    pub(super) fn own() -> Option<Self> {
        Self::of("self")
    }

    fn of(id: &str) -> Option<Self> {
        File::open(format!("/proc/{id}/statm")).ok().map(Self)
    }

    /// It allocates nothing, so it works when memory is full.
    pub(super) fn usage(&self) -> Option<Usage> {
        let mut text = [0; 160];
        let length = self.0.read_at(&mut text, 0).ok()?;
        let page = rustix::param::page_size() as u64;
        let fields = str::from_utf8(&text[..length]).ok()?.split(' ');
        let mut bytes = fields.map(|pages| pages.parse().ok().map(|pages: u64| pages * page));
        let (resident, shared, data) = (bytes.nth(1)??, bytes.next()??, bytes.nth(2)??);
        Some(Usage { anonymous: resident.saturating_sub(shared), data, resident })
    }
}

/// The most that was ever resident. Resetting it would spoil the program's own figure.
pub(super) fn high_water_mark() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    line.trim().trim_end_matches(" kB").parse().ok().map(|kibibytes: u64| kibibytes << 10)
}

/// The anonymous memory of all the descendants of the process `id`.
pub(super) fn held_by_descendants(id: &str) -> u64 {
    let threads = fs::read_dir(format!("/proc/{id}/task")).into_iter().flatten().flatten();
    let lists = threads.filter_map(|it| fs::read_to_string(it.path().join("children")).ok());
    let held = |child: &str| {
        let own = Process::of(child).and_then(|process| process.usage()).unwrap_or_default();
        own.anonymous + held_by_descendants(child)
    };
    lists.map(|list| list.split_whitespace().map(held).sum::<u64>()).sum()
}

/// Has `malloc` give back what it holds idle, which would serve a call without showing in its peak.
pub(super) fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes the allocator's locks, and touches only free chunks.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Trims the heap, before a job and after a call has run out.
///
/// glibc serves blocks of up to 32 MiB from its heap, whose holes a resource limit counts as used.
/// A few calls of a CNN fill the whole room with them, for good. So where such a limit is set, large
/// blocks are mapped on their own from now on.
pub fn release_heap() {
    static LIMITS: LazyLock<Limits> = LazyLock::new(Limits::find);

    if let Some(room) = LIMITS.refusing() {
        let least_mapped = if room.free < SMALL_ROOM { 128 << 10 } else { 1 << 20 };
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        // SAFETY: it sets one parameter of the allocator, under its lock.
        unsafe {
            libc::mallopt(libc::M_MMAP_THRESHOLD, least_mapped);
        }
    }
    trim_heap();
}

/// glibc gives memory back between calls, and faults it in again, unless the program has once freed
/// a block of half that size. This is such a block, never touched, and the largest that counts.
pub(super) fn keep_heap_between_calls() {
    let mut block = Vec::<u8>::new();
    let _ = block.try_reserve_exact(31 << 20);
    std::hint::black_box(block);
}

/// The address space that `malloc` holds idle, which a resource limit counts as used.
pub(super) fn idle_heap() -> u64 {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes the allocator's locks, and only reads. The count wraps, which understates it.
    return unsafe { libc::mallinfo() }.fordblks.cast_unsigned().into();
    #[cfg(not(all(target_os = "linux", target_env = "gnu")))]
    0
}
