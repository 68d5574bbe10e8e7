//! `xtask bundle`.

/// Pack the hardware checks for a machine with no Rust
#[derive(clap::Args)]
pub(crate) struct Args {}

pub(crate) fn run(_args: Args) -> anyhow::Result<u8> {
    anyhow::bail!("not built yet")
}
