//! What the examples share: choosing a device that they have kernels for, and top-k on it.

pub mod topk;

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result, bail, ensure};
use gpu_headroom::{DeviceInfo, DriverKind, Gpu, GpuBuilder, parse_size};

/// The flags that choose a device.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct DeviceArgs {
    /// The most device memory to use, such as 512MiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub memory: Option<u64>,
    /// The backend to run on [default: the best one that can run this program]
    #[arg(long, value_name = "NAME", env = "HEADROOM_BACKEND")]
    pub backend: Option<String>,
}

impl DeviceArgs {
    /// Opens the backend that was named or else the best on which `load` finds its kernels.
    pub fn open<K>(
        &self,
        configure: impl Fn(&str, GpuBuilder) -> GpuBuilder,
        load: impl Fn(&Gpu) -> Result<K>,
    ) -> Result<(Gpu, K)> {
        let open = |name: &str| -> Result<_> {
            let builder = configure(name, Gpu::builder().backend(name));
            let gpu = self.memory.into_iter().fold(builder, GpuBuilder::budget).open()?;
            let is_real = gpu.info().driver != DriverKind::StandIn;
            ensure!(is_real, "its driver is a stand-in, which cannot run kernels");
            load(&gpu).map(|kernels| (gpu, kernels))
        };
        let named = self.backend.as_deref().map(str::trim).filter(|name| !name.is_empty());
        if let Some(name) = named {
            return open(&name.to_lowercase()).with_context(|| format!("cannot run on {name}"));
        }
        for backend in gpu_headroom::backends()? {
            // The host's own kernels are the better way to a CPU.
            let is_fit = |devices: Vec<DeviceInfo>| devices[0].driver != DriverKind::Cpu;
            if backend.priority().is_some() && backend.probe().is_ok_and(is_fit) {
                match open(backend.name()) {
                    Ok(opened) => return Ok(opened),
                    Err(why) => note(format_args!("not using {}: {why:#}", backend.name())),
                }
            }
        }
        bail!("no backend can run this program")
    }
}

/// Writes a line to stderr. Unlike `eprintln!`, it survives a closed pipe.
pub fn note(line: impl Display) {
    _ = writeln!(io::stderr(), "{line}");
}
