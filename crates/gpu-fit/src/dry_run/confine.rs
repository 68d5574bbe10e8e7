//! Has the kernel refuse the writes that `python/files.py` cannot divert: those of native code and
//! of other programs.

use std::path::Path;
use std::{panic, thread};

use gpu_core::{Error, ErrorKind, Result};
use landlock::{
    ABI, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError, RulesetStatus,
    path_beneath_rules,
};

/// Calls `start` so that the processes it starts can write only within `folder` and `/dev`.
pub(super) fn writes_to<T: Send>(folder: &Path, start: impl FnOnce() -> T + Send) -> Result<T> {
    let confined = || match restrict_this_thread(folder) {
        Ok(RulesetStatus::NotEnforced) => Err(Error::new(
            ErrorKind::Unavailable,
            "this kernel has no Landlock (Linux 5.13), so native code such as h5py could write \
             invented values to your files. With --unconfined, only Python's writes are diverted",
        )),
        Ok(_) => Ok(start()),
        Err(cause) => {
            Err(Error::new(ErrorKind::Other, "cannot confine the dry run").with_source(cause))
        }
    };
    // Landlock binds one thread for good, and the children of that thread.
    thread::scope(|scope| scope.spawn(confined).join()).unwrap_or_else(|e| panic::resume_unwind(e))
}

fn restrict_this_thread(folder: &Path) -> Result<RulesetStatus, RulesetError> {
    let writes = AccessFs::from_write(ABI::V3);
    let allowed = path_beneath_rules([folder, Path::new("/dev")], writes);
    let ruleset = Ruleset::default().handle_access(writes)?.create()?.add_rules(allowed)?;
    Ok(ruleset.restrict_self()?.ruleset)
}
