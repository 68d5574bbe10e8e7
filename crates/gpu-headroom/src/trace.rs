//! Recording a program's allocations when `HEADROOM_TRACE` names a file.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use gpu_core::device::DeviceInfo;
use gpu_core::observe::Observer;
use gpu_trace::Recorder;

/// A recorder for a new pool, if one is asked for. A recording that cannot start is a warning,
/// since it must not stop the program that it was meant to watch.
pub(crate) fn observer(device: &DeviceInfo) -> Option<Arc<dyn Observer>> {
    static POOLS: AtomicUsize = AtomicUsize::new(0);

    let pattern = PathBuf::from(env::var_os("HEADROOM_TRACE").filter(|path| !path.is_empty())?);
    let path = path_for(&pattern, POOLS.fetch_add(1, Ordering::Relaxed));
    let recorder =
        Recorder::create(path, device).inspect_err(|error| tracing::warn!("{error}")).ok()?;
    Some(recorder.limit(limit()).flush_at_exit())
}

fn limit() -> usize {
    let Ok(text) = env::var("HEADROOM_TRACE_EVENTS") else { return Recorder::DEFAULT_LIMIT };
    text.trim().parse().unwrap_or_else(|_| {
        tracing::warn!("HEADROOM_TRACE_EVENTS should be a whole number, not {text:?}");
        Recorder::DEFAULT_LIMIT
    })
}

/// A file holds one pool, so the later pools of a process get `run.1.csv`, `run.2.csv` and so on.
fn path_for(pattern: &Path, pool: usize) -> PathBuf {
    let Some(name) = pattern.file_name() else { return pattern.into() };
    let mut name = name.to_string_lossy().replace("{pid}", &std::process::id().to_string());
    if pool > 0 {
        name.insert_str(name.find('.').unwrap_or(name.len()), &format!(".{pool}"));
    }
    pattern.with_file_name(name)
}
