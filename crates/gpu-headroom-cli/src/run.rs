//! `gpu-headroom run`.

/// Run a command, with a smaller batch after it runs out of memory
#[derive(clap::Args)]
pub(crate) struct Args {}

pub(crate) fn run(_args: Args) -> anyhow::Result<u8> {
    anyhow::bail!("not built yet")
}
