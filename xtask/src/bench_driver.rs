//! `xtask bench-driver`.

/// Compare the pool with the CUDA driver's allocators
#[derive(clap::Args)]
pub(crate) struct Args {}

pub(crate) fn run(_args: Args) -> anyhow::Result<u8> {
    anyhow::bail!("not built yet")
}
