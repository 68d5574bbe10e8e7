//! Runs the user's command with `python/` in front of the script.

mod confine;
mod package;

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use gpu_core::{Error, ErrorKind, Result};
use serde::Deserialize;
use serde_json::json;
use tempfile::TempDir;

use crate::{Card, LIBRARY_BYTES, Recording};

const PLACEHOLDER: &str = "{batch}";
/// What a script is told when no card was named.
const ROOMY_CARD: u64 = 1 << 40;
const LINES_OF_OUTPUT: usize = 15;

/// Runs a Python script on a card that is not there.
#[derive(Debug)]
pub struct DryRun {
    /// The card that the script sees.
    pub card: Option<Card>,
    /// How many ranks the job has. The script runs as the first.
    pub ranks: u32,
    /// When to stop a script, and answer for what it did until then.
    pub timeout: Duration,
    /// Whether the script's output goes to stderr.
    pub shows_output: bool,
    /// Whether the kernel refuses the writes that Python cannot divert.
    pub is_confined: bool,
    command: Vec<OsString>,
    /// Where the script, or `-m`, stands in `command`.
    script: usize,
    /// Holds the package, and what the runs download.
    home: TempDir,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    Recorded(Recording),
    Refused(String),
    Failed(String),
}

impl DryRun {
    /// `command` is `python SCRIPT ...` or `python -m MODULE ...`, after any wrapper such as
    /// `uv run`.
    pub fn new(command: Vec<OsString>) -> Result<Self> {
        let script = find_script(&command)?;
        let home = TempDir::with_prefix("gpu-headroom-fit-").map_err(no_scratch)?;
        package::unpack(home.path()).map_err(no_scratch)?;
        Ok(Self {
            card: None,
            ranks: 1,
            timeout: Duration::from_secs(600),
            shows_output: false,
            is_confined: true,
            command,
            script,
            home,
        })
    }

    /// Whether `{batch}` stands anywhere in the command.
    pub fn takes_batch(&self) -> bool {
        self.command.iter().any(|word| word.to_string_lossy().contains(PLACEHOLDER))
    }

    /// Runs the script once, with `batch` in place of `{batch}`.
    pub fn record(&self, batch: Option<u32>) -> Result<Recording> {
        let scratch = TempDir::new_in(self.home.path()).map_err(no_scratch)?;
        let (output, outcome) = (scratch.path().join("output"), scratch.path().join("outcome"));
        let mut command = self.command(batch, scratch.path(), &outcome);
        if self.shows_output {
            command.stdout(io::stderr());
        } else {
            let file = File::create(&output).map_err(no_scratch)?;
            command.stdout(file.try_clone().map_err(no_scratch)?).stderr(file);
        }
        let status = if self.is_confined {
            confine::writes_to(self.home.path(), || command.status())?
        } else {
            command.status()
        };
        let status = status.map_err(|cause| {
            Error::invalid_input(format!("cannot run {:?}", self.command[0])).with_source(cause)
        })?;
        match fs::read(outcome).ok().and_then(|json| serde_json::from_slice(&json).ok()) {
            Some(Outcome::Recorded(recording)) => Ok(recording),
            Some(Outcome::Refused(why)) => Err(Error::new(ErrorKind::Unsupported, why)),
            Some(Outcome::Failed(how)) => Err(Error::invalid_input(how + &last_lines(&output))),
            None => Err(Error::invalid_input(ending(status) + &last_lines(&output))),
        }
    }

    fn command(&self, batch: Option<u32>, scratch: &Path, outcome: &Path) -> Command {
        let fill = |word: &OsString| match (word.to_str(), batch) {
            (Some(text), Some(batch)) => text.replace(PLACEHOLDER, &batch.to_string()).into(),
            _ => word.clone(),
        };
        let card = self.card.unwrap_or(Card::with_memory(ROOMY_CARD));
        let plan = json!({
            "card": card,
            "outside_bytes": card.context_bytes() + LIBRARY_BYTES,
            "ranks": self.ranks,
            "seconds": self.timeout.as_secs_f64(),
            "scratch": scratch.to_string_lossy(),
            "downloads": self.home.path().join("downloads").to_string_lossy(),
            "outcome": outcome.to_string_lossy(),
        });
        let mut command = Command::new(&self.command[0]);
        command
            .args(self.command[1..self.script].iter().map(fill))
            .arg(self.home.path().join(package::ENTRY))
            .arg(plan.to_string())
            .args(self.command[self.script..].iter().map(fill))
            .stdin(Stdio::null())
            .env("TMPDIR", scratch)
            // glibc then maps every large tensor afresh: zeros that cost nothing until written.
            .env("MALLOC_MMAP_THRESHOLD_", "262144");
        command
    }
}

/// The position of the first word after Python and its own options.
fn find_script(command: &[OsString]) -> Result<usize> {
    let is_python = |word: &OsString| {
        let name = Path::new(word).file_name().and_then(OsStr::to_str).unwrap_or_default();
        name.strip_prefix("python").is_some_and(|rest| rest.chars().all(|c| !c.is_alphabetic()))
    };
    let usage = || {
        Error::invalid_input(
            "the command must be `python SCRIPT ...` or `python -m MODULE ...`. \
             In place of torchrun or accelerate launch, give --ranks N",
        )
    };
    let mut position = command.iter().position(is_python).ok_or_else(usage)? + 1;
    loop {
        match command.get(position).ok_or_else(usage)?.to_string_lossy().as_ref() {
            "-c" | "-" => return Err(usage()),
            "-W" | "-X" => position += 2,
            "-m" => {
                let module = command.get(position + 1).ok_or_else(usage)?.to_string_lossy();
                let launchers = ["torch.distributed.", "accelerate.commands."];
                let launches = launchers.iter().any(|launcher| module.starts_with(launcher));
                return if launches { Err(usage()) } else { Ok(position) };
            }
            option if option.starts_with('-') => position += 1,
            _ => return Ok(position),
        }
    }
}

fn no_scratch(cause: io::Error) -> Error {
    Error::new(ErrorKind::Other, "cannot write to the temporary directory").with_source(cause)
}

fn ending(status: ExitStatus) -> String {
    match status.signal() {
        Some(_) => format!("the dry run was ended by {status}"),
        None => format!("the dry run left no record, and ended with {status}"),
    }
}

fn last_lines(output: &Path) -> String {
    let output = fs::read(output).unwrap_or_default();
    let output = String::from_utf8_lossy(&output);
    let lines: Vec<_> = output.lines().filter(|line| !line.trim().is_empty()).collect();
    let last = &lines[lines.len().saturating_sub(LINES_OF_OUTPUT)..];
    last.iter().flat_map(|line| ["\n  | ", line.rsplit('\r').next().unwrap_or_default()]).collect()
}
