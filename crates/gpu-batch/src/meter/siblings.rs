//! Counting the jobs that share a limit, so that each takes only its part of the room.
//!
//! A job holds a read lock on one byte of a file of that limit. The kernel drops the lock however
//! the job ends, and nothing is written anywhere.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::path::Path;

use nix::fcntl::{FcntlArg, fcntl};

/// So many bytes can be claimed that two jobs will not draw the same one.
const PLACES: i64 = 1 << 40;

#[derive(Debug)]
pub(super) struct Siblings(File);

impl Siblings {
    pub(super) fn join(limit: &Path) -> Option<Self> {
        let place = RandomState::new().hash_one(std::process::id()).cast_signed() & (PLACES - 1);
        let file = File::open(limit).ok()?;
        fcntl(&file, FcntlArg::F_OFD_SETLK(&lock(libc::F_RDLCK, place..place + 1))).ok()?;
        Some(Self(file))
    }

    /// How many jobs there are, this one included.
    pub(super) fn count(&self) -> u64 {
        1 + self.count_within(0..PLACES)
    }

    /// The kernel names any one lock in a range, so the others lie on either side of it.
    fn count_within(&self, places: Range<i64>) -> u64 {
        let mut found = lock(libc::F_WRLCK, places.clone());
        if places.is_empty()
            || fcntl(&self.0, FcntlArg::F_OFD_GETLK(&mut found)).is_err()
            || i32::from(found.l_type) == libc::F_UNLCK
            || found.l_len != 1
        {
            return 0;
        }
        let at = found.l_start;
        1 + self.count_within(places.start..at) + self.count_within(at + 1..places.end)
    }
}

fn lock(kind: libc::c_int, places: Range<i64>) -> libc::flock {
    libc::flock {
        l_type: kind as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: places.start,
        l_len: places.end - places.start,
        l_pid: 0,
    }
}

#[test]
fn each_job_counts_the_others_for_as_long_as_they_last() {
    let limit = tempfile::NamedTempFile::new().unwrap();
    let mut jobs: Vec<_> = (0..5).map(|_| Siblings::join(limit.path()).unwrap()).collect();
    assert!(jobs.iter().all(|job| job.count() == 5));
    jobs.truncate(2);
    assert_eq!(jobs[0].count(), 2);
}
