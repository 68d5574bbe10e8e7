//! What each backend is tested on: hardware where there is some, else its stand-in.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, anyhow};
use gpu_conformance::Subject;
use gpu_core::device::DriverKind;
use gpu_core::{Error, registry};
use gpu_headroom::sim::SimDevice;
use serde::{Deserialize, Serialize};
use stand_in_launcher::{Controls, StandIn};

use super::child::ask;

/// A driver may take this long to start on a machine with many devices.
const PROBE_LIMIT: Duration = Duration::from_secs(120);

/// The options that say what to test.
#[derive(clap::Args)]
pub(crate) struct Choice {
    /// Test only these backends [default: all]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    backend: Vec<String>,
    /// The device to test, on a backend that has several
    #[arg(long, value_name = "INDEX", default_value = "0")]
    device: usize,
    /// Use a vendor's stand-in driver even where there is hardware
    #[arg(long)]
    stand_in: bool,
}

/// What a probe found.
#[derive(Serialize, Deserialize)]
pub(crate) enum Found {
    Device { name: String, driver: String },
    Nothing { reason: String },
}

/// A backend, and what its children run on.
pub(crate) struct Target {
    pub(crate) name: &'static str,
    pub(crate) found: Found,
    device: usize,
    stand_in: Option<StandIn>,
}

impl Choice {
    /// In the parent: the chosen backends, those with no vendor first.
    pub(crate) fn targets(&self) -> anyhow::Result<Vec<Target>> {
        let mut backends = match &self.backend[..] {
            [] => registry::backends()?,
            names => names.iter().map(|name| registry::backend(name)).collect::<Result<_, _>>()?,
        };
        backends.sort_by_key(|backend| (StandIn::exists_for(backend.name()), backend.name()));
        backends.dedup_by_key(|backend| backend.name());
        let find = |name| Target::find(name, self).with_context(|| format!("backend {name}"));
        backends.iter().map(|backend| find(backend.name())).collect()
    }

    fn backend(&self) -> anyhow::Result<&'static dyn registry::Backend> {
        Ok(registry::backend(self.backend.first().context("a child needs --backend")?)?)
    }

    /// In a child: the chosen device, or why the backend has none.
    pub(crate) fn probe(&self) -> anyhow::Result<Found> {
        let devices = match self.backend()?.probe() {
            Ok(devices) => devices,
            Err(reason) => return Ok(Found::Nothing { reason: reason.to_string() }),
        };
        let (index, count) = (self.device, devices.len());
        let info =
            devices.get(index).with_context(|| format!("no device {index} among {count}"))?;
        Ok(Found::Device { name: info.name.clone(), driver: info.driver.name().into() })
    }

    /// In a child: the chosen device, with the checks and the faults that its driver offers.
    pub(crate) fn subject(&self) -> anyhow::Result<Subject> {
        let backend = self.backend()?;
        let subject = Subject::new(backend).with_device(self.device);
        Ok(match backend.name() {
            _ if self.stand_in => on_stand_in(subject, Controls::attach()?),
            "sim" => on_sim(subject),
            _ => subject,
        })
    }
}

fn on_stand_in(subject: Subject, controls: Controls) -> Subject {
    subject
        .with_audit(move |_| controls.take_violations())
        .with_census(move || controls.leaks())
        .with_loss(move |device| {
            controls.lose(device.info().index);
            Ok(())
        })
}

fn on_sim(subject: Subject) -> Subject {
    subject
        .with_audit(|device| {
            let violations = SimDevice::of(device).into_iter().flat_map(SimDevice::violations);
            violations.map(|violation| violation.message).collect()
        })
        .with_loss(|device| {
            SimDevice::of(device).map(SimDevice::lose).ok_or_else(|| Error::invalid_input("no sim"))
        })
}

impl Target {
    /// Only children load a driver, since a process keeps the first that it loads.
    fn find(name: &'static str, choice: &Choice) -> anyhow::Result<Self> {
        let nothing = Found::Nothing { reason: String::new() };
        let mut target = Self { name, found: nothing, device: choice.device, stand_in: None };
        if choice.stand_in && StandIn::exists_for(name) {
            return target.use_stand_in(StandIn::build(name)?);
        }
        target.found = target.probe()?;
        if let Found::Nothing { reason } = &mut target.found
            && StandIn::exists_for(name)
        {
            match StandIn::build(name) {
                Ok(stand_in) => return target.use_stand_in(stand_in),
                // Under cargo a stand-in can be built, and a failure must not pass for a skip.
                Err(error) if std::env::var_os("CARGO").is_some() => return Err(error.into()),
                Err(error) => *reason = format!("{reason}; and there is no stand-in: {error}"),
            }
        }
        Ok(target)
    }

    fn use_stand_in(mut self, stand_in: StandIn) -> anyhow::Result<Self> {
        self.stand_in = Some(stand_in);
        self.found = self.probe()?;
        match self.obstacle() {
            Some(reason) => Err(anyhow!("it does not accept its stand-in: {reason}")),
            None => Ok(self),
        }
    }

    fn probe(&self) -> anyhow::Result<Found> {
        ask(&mut self.command("conformance")?, PROBE_LIMIT)?
            .map_err(|ending| anyhow!("cannot probe: {ending}"))
    }

    /// The options that choose this backend, device and driver.
    pub(crate) fn arguments(&self) -> Vec<String> {
        let mut arguments = vec![format!("--backend={}", self.name)];
        arguments.extend((self.device > 0).then(|| format!("--device={}", self.device)));
        arguments.extend(self.stand_in.as_ref().map(|_| "--stand-in".to_owned()));
        arguments
    }

    /// This program again, to run `task` on this backend.
    pub(crate) fn command(&self, task: &str) -> anyhow::Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(task).args(self.arguments());
        if let Some(stand_in) = &self.stand_in {
            stand_in.apply(&mut command);
        }
        Ok(command)
    }

    /// `hardware`, `cpu`, `stand-in` or `none`.
    pub(crate) fn driver(&self) -> &str {
        match &self.found {
            Found::Device { driver, .. } => driver,
            Found::Nothing { .. } => DriverKind::None.name(),
        }
    }

    /// Why nothing can run on this backend, if that is so.
    pub(crate) fn obstacle(&self) -> Option<&str> {
        match &self.found {
            Found::Device { .. } => None,
            Found::Nothing { reason } => Some(reason),
        }
    }
}

impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.found {
            Found::Device { name, driver } => write!(f, "{} ({name}, driver: {driver})", self.name),
            Found::Nothing { .. } => write!(f, "{} (no device)", self.name),
        }
    }
}
