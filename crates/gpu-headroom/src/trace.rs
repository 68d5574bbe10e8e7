//! Recording a program's allocations when `HEADROOM_TRACE` names a file.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, process};

use gpu_core::device::DeviceInfo;
use gpu_core::observe::Observer;
use gpu_trace::Recorder;

/// Where torchrun, Open MPI, MPICH and Slurm give a process its rank, and the number of ranks.
const RANK_VARIABLES: [(&str, &str); 4] = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
];

/// A recorder for a new pool, if one is asked for. A recording that cannot start is a warning,
/// since it must not stop the program that it was meant to watch.
pub(crate) fn observer(device: &DeviceInfo) -> Option<Arc<dyn Observer>> {
    static POOLS: AtomicUsize = AtomicUsize::new(0);

    let pattern = PathBuf::from(env::var_os("HEADROOM_TRACE").filter(|path| !path.is_empty())?);
    let path =
        path_for(&pattern, POOLS.fetch_add(1, Ordering::Relaxed), |name| env::var(name).ok());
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

/// A file holds one pool of one process, so that none overwrites another's. The name gets what
/// tells them apart, as in `run.attempt2.rank3.1.csv`, unless `{pid}` in it does so already.
fn path_for(pattern: &Path, pool: usize, variable: impl Fn(&str) -> Option<String>) -> PathBuf {
    let Some(name) = pattern.file_name().map(OsStr::to_string_lossy) else { return pattern.into() };
    let number = |name: &str| variable(name)?.trim().parse::<u32>().ok();
    let rank = RANK_VARIABLES
        .iter()
        .find_map(|(rank, size)| number(rank).filter(|_| number(size) > Some(1)));
    let process = [
        number("HEADROOM_ATTEMPT").filter(|&attempt| attempt > 1).map(|n| format!(".attempt{n}")),
        rank.map(|rank| format!(".rank{rank}")),
        variable("HEADROOM_WORKER").map(|_| format!(".worker{}", process::id())),
    ];
    let process = process.into_iter().filter(|_| !name.contains("{pid}"));
    let marks: String = process.chain([(pool > 0).then(|| format!(".{pool}"))]).flatten().collect();
    let mut name = name.replace("{pid}", &process::id().to_string());
    name.insert_str(name.find('.').unwrap_or(name.len()), &marks);
    pattern.with_file_name(name)
}

#[test]
fn no_two_processes_of_a_job_share_a_file() {
    let pid = process::id();
    for (pattern, variables, expected) in [
        ("a.b/t.csv", "HEADROOM_ATTEMPT=1 RANK=0 WORLD_SIZE=1", "a.b/t.csv".into()),
        ("t.csv.gz", "HEADROOM_ATTEMPT=2 RANK=3 WORLD_SIZE=4", "t.attempt2.rank3.csv.gz".into()),
        ("t.csv", "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2", "t.rank0.csv".into()),
        ("t.csv", "HEADROOM_WORKER=x", format!("t.worker{pid}.csv")),
        ("{pid}.csv", "HEADROOM_ATTEMPT=2", format!("{pid}.csv")),
    ] {
        let variable = |name: &str| {
            let value = |pair: &str| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned());
            variables.split(' ').find_map(value)
        };
        assert_eq!(path_for(pattern.as_ref(), 0, variable), expected);
    }
}
