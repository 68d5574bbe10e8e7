//! `gpu-headroom devices`.

/// List the backends and their devices
#[derive(clap::Args)]
pub(crate) struct Args {}

pub(crate) fn run(_args: Args) -> anyhow::Result<u8> {
    anyhow::bail!("not built yet")
}
