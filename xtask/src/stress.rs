//! `xtask stress`.

/// Run seeded random work
#[derive(clap::Args)]
pub(crate) struct Args {}

pub(crate) fn run(_args: Args) -> anyhow::Result<u8> {
    anyhow::bail!("not built yet")
}
