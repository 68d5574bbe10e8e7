//! How much more memory the kernel will let this process use, less a margin.

use std::path::Path;

use gpu_core::{Error, ErrorKind, Result};
use gpu_limits::{Limits, Room};
use rustix::process::{Resource, getrlimit};

/// Kept free for the program's own heap, stacks and page tables.
const LEAST_MARGIN: u64 = 32 << 20;

/// The limits at one moment.
pub(crate) struct Reading {
    /// The machine and the cgroups, which count memory once it is touched.
    pub(crate) resident: Vec<Room>,
    /// The tightest resource limit, which counts memory once it is mapped.
    pub(crate) mapped: Option<Room>,
    /// The process's resident anonymous memory.
    pub(crate) anonymous: u64,
}

impl Reading {
    /// How much more may be touched. Passing these limits ends in a kill, so the margin is wide.
    pub(crate) fn room_to_touch(&self) -> u64 {
        let margin = |room: &Room| (room.total / 16).clamp(LEAST_MARGIN, 1 << 30);
        let spare = self.resident.iter().map(|room| room.free.saturating_sub(margin(room)));
        spare.fold(u64::MAX, u64::min)
    }

    /// How much more may be mapped. Passing these limits is only an error.
    pub(crate) fn room_to_map(&self) -> u64 {
        self.mapped.map_or(u64::MAX, |room| room.free.saturating_sub(LEAST_MARGIN))
    }
}

/// Where the limits are written.
pub(crate) struct Sources(Limits);

impl Sources {
    pub(crate) fn find(proc: &Path) -> Self {
        Self(Limits::under(proc))
    }

    pub(crate) fn read(&self) -> Result<Reading> {
        let unreadable = |error| Error::new(ErrorKind::Unavailable, format!("{error}"));
        Ok(Reading {
            resident: self.0.all_fatal().map_err(unreadable)?,
            mapped: self.0.refusing(),
            anonymous: self.0.anonymous().unwrap_or(u64::MAX),
        })
    }
}

pub(crate) fn addresses_are_limited() -> bool {
    getrlimit(Resource::As).current.is_some()
}
