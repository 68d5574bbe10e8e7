//! `gpu-headroom devices`.

use std::io::{self, Write};

use gpu_headroom::{Backend, DeviceInfo, DriverKind, display_size};
use serde::Serialize;

/// List the backends and their devices, or why a backend has none
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    backends: Vec<BackendRow>,
}

#[derive(Serialize)]
struct BackendRow {
    name: &'static str,
    available: bool,
    reason: Option<String>,
    devices: Vec<DeviceRow>,
}

#[derive(Serialize)]
struct DeviceRow {
    index: usize,
    name: String,
    architecture: Option<String>,
    total_bytes: u64,
    driver: &'static str,
    graphs: bool,
    graphs_reason: Option<String>,
}

impl BackendRow {
    fn probe(backend: &dyn Backend) -> Self {
        let (devices, reason) = match backend.probe() {
            Ok(devices) => (devices.iter().map(DeviceRow::from).collect(), None),
            Err(reason) => (Vec::new(), Some(format!("{:#}", anyhow::Error::new(reason)))),
        };
        Self { name: backend.name(), available: reason.is_none(), reason, devices }
    }

    fn print(&self, out: &mut impl Write) -> io::Result<()> {
        if let Some(reason) = &self.reason {
            return writeln!(out, "{:<9} unavailable: {reason}", self.name);
        }
        for device in &self.devices {
            let label = format!("{}:{}", self.name, device.index);
            write!(out, "{label:<9} {}, {}", device.name, display_size(device.total_bytes))?;
            if let Some(architecture) = &device.architecture {
                write!(out, ", {architecture}")?;
            }
            if device.driver == DriverKind::StandIn.name() {
                write!(out, ", a stand-in driver and not hardware")?;
            } else if device.driver == DriverKind::Cpu.name() {
                write!(out, ", a driver on the CPU")?;
            }
            match &device.graphs_reason {
                Some(reason) => writeln!(out, ", graphs off: {reason}")?,
                None => writeln!(out, ", graphs on")?,
            }
        }
        Ok(())
    }
}

impl From<&DeviceInfo> for DeviceRow {
    fn from(info: &DeviceInfo) -> Self {
        let graphs_reason = info.why_no_graphs().map(str::to_owned);
        Self {
            index: info.index,
            name: info.name.clone(),
            architecture: info.architecture.clone(),
            total_bytes: info.total_memory,
            driver: info.driver.name(),
            graphs: graphs_reason.is_none(),
            graphs_reason,
        }
    }
}

pub(crate) fn run(args: Args) -> anyhow::Result<u8> {
    let backends = gpu_headroom::backends()?.into_iter().map(BackendRow::probe).collect();
    let report = Report { backends };
    let mut out = io::stdout().lock();
    if args.json {
        writeln!(out, "{}", serde_json::to_string(&report)?)?;
    } else {
        report.backends.iter().try_for_each(|backend| backend.print(&mut out))?;
    }
    Ok(0)
}
