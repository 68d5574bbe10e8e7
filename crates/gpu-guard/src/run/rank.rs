//! Tells whether this process is one rank of a distributed job.

use std::{env, fs, process};

/// The variable in which a launcher gives each rank its number, the one with their count, and
/// whether a process that has them is alone all the same.
type Launcher = (&'static str, &'static str, fn() -> bool);

/// `SLURM_NTASKS` will not do: a batch script has it too, and may wrap the whole `srun`.
const LAUNCHERS: [Launcher; 6] = [
    ("LOCAL_RANK", "WORLD_SIZE", || false),
    ("RANK", "WORLD_SIZE", is_the_only_pod),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", || false),
    ("PMI_RANK", "PMI_SIZE", is_in_sruns_shell),
    ("HOROVOD_RANK", "HOROVOD_SIZE", || false),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", is_in_sruns_shell),
];

/// The variables that show it, such as `RANK=1 WORLD_SIZE=4`.
pub(super) fn evidence() -> Option<String> {
    let counted = LAUNCHERS.iter().find_map(|&(rank_name, count_name, is_alone)| {
        let (rank, count) = (number(rank_name)?, number(count_name)?);
        Some((count > 1 && !is_alone()).then(|| format!("{rank_name}={rank} {count_name}={count}")))
    });
    counted.unwrap_or_else(|| number("LOCAL_RANK").map(|rank| format!("LOCAL_RANK={rank}")))
}

fn number(name: &str) -> Option<u32> {
    env::var(name).ok()?.trim().parse().ok()
}

/// Kubeflow's `WORLD_SIZE` counts the processes that torchrun has yet to start.
fn is_the_only_pod() -> bool {
    env::var("PET_NNODES").is_ok_and(|range| range.split(':').all(|count| count.trim() == "1"))
}

/// Whether this was typed into the shell of `srun --pty`. The steps that are started from that
/// shell inherit its variable, but their tasks have no terminal.
fn is_in_sruns_shell() -> bool {
    let is_the_shell = |task| {
        let input = fs::read_link(format!("/proc/{task}/fd/0"));
        task != process::id() && input.is_ok_and(|path| path.starts_with("/dev/pts"))
    };
    env::var_os("SLURM_PTY_PORT").is_some() && number("SLURM_TASK_PID").is_none_or(is_the_shell)
}
