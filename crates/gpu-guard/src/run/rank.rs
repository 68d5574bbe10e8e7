//! Tells whether this process is one rank of a distributed job.

/// The variable in which a launcher gives each rank its number, and the one with their count.
/// `SLURM_NTASKS` will not do: a batch script has it too, and may wrap the whole `srun`.
const LAUNCHERS: [(&str, &str); 6] = [
    ("RANK", "WORLD_SIZE"),
    ("LOCAL_RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
];

/// The variables that show it, such as `RANK=1 WORLD_SIZE=4`.
pub(super) fn evidence() -> Option<String> {
    let number = |name| std::env::var(name).ok()?.trim().parse::<u32>().ok();
    let counted = LAUNCHERS.iter().find_map(|&(rank_name, count_name)| {
        let (rank, count) = (number(rank_name)?, number(count_name)?);
        Some((count > 1).then(|| format!("{rank_name}={rank} {count_name}={count}")))
    });
    counted.unwrap_or_else(|| number("LOCAL_RANK").map(|rank| format!("LOCAL_RANK={rank}")))
}
