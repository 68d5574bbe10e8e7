//! `xtask sanitize`: the tests again, under tools that see what a passing run can hide.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use clap::ValueEnum;

/// Run tests under shuttle, ThreadSanitizer and Miri. A tool that is not installed is skipped
#[derive(clap::Args)]
pub(crate) struct Args {
    /// [default: all]
    tools: Vec<Tool>,
    /// The standard library's source, if it is not the toolchain's `rust-src` component
    #[arg(long, env = "RUST_SRC_PATH", value_name = "DIR")]
    rust_src: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Tool {
    /// The locks of the safe layer and the pool, under seeded schedules
    Shuttle,
    /// The host backend and a stress test on it, under ThreadSanitizer
    Thread,
    /// The safe layer and the pool on the simulated device, under Miri
    Miri,
}

/// What to run, or why it cannot be.
type Plan = std::result::Result<Command, &'static str>;

pub(crate) fn run(args: Args) -> Result<u8> {
    let tools = if args.tools.is_empty() { Tool::value_variants() } else { &args.tools };
    let (mut summary, mut has_failed) = (Vec::new(), false);
    for tool in tools {
        let plan = match tool {
            Tool::Shuttle => Ok(shuttle()),
            Tool::Thread => thread(args.rust_src.clone())?,
            Tool::Miri => miri(),
        };
        let name = format!("{tool:?}").to_lowercase();
        let outcome = match plan {
            Ok(mut cargo) => {
                // Its flags would otherwise make the next ordinary build start again.
                cargo.env("CARGO_TARGET_DIR", workspace().join("target/sanitize").join(&name));
                let has_passed = cargo.status().context("cannot run cargo")?.success();
                has_failed |= !has_passed;
                if has_passed { "passed" } else { "FAILED" }.to_owned()
            }
            Err(reason) => format!("skipped: {reason}"),
        };
        summary.push(format!("{name}: {outcome}"));
    }
    println!("{}", summary.join("\n"));
    Ok(has_failed.into())
}

fn workspace() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

fn cargo(arguments: &str) -> Command {
    let mut cargo = Command::new("cargo");
    cargo.current_dir(workspace()).args(arguments.split_whitespace());
    cargo
}

fn rustc_prints(what: &str) -> Result<String> {
    let output = Command::new("rustc").args(["--print", what]).output();
    Ok(String::from_utf8(output.context("cannot run rustc")?.stdout)?.trim().to_owned())
}

fn shuttle() -> Command {
    let mut cargo = cargo("test -p gpu-pool --lib races");
    cargo.env("RUSTFLAGS", "--cfg shuttle");
    cargo
}

/// The standard library is built again, or the sanitizer would take its locks for races.
fn thread(rust_src: Option<PathBuf>) -> Result<Plan> {
    let installed = Path::new(&rustc_prints("sysroot")?).join("lib/rustlib/src/rust/library");
    let source = std::path::absolute(rust_src.unwrap_or(installed))?;
    if !source.join("std").is_dir() {
        return Ok(Err("it needs the `rust-src` component, or --rust-src"));
    }
    let mut libraries = std::fs::read_dir(rustc_prints("target-libdir")?)?.flatten();
    if !libraries.any(|file| file.file_name().to_string_lossy().ends_with("tsan.a")) {
        return Ok(Err("this toolchain has no ThreadSanitizer runtime"));
    }
    let mut cargo = cargo("test -Zbuild-std -p gpu-headroom-host -p gpu-conformance");
    cargo.args(["--test", "streams", "--test", "stress", "--target", &rustc_prints("host-tuple")?]);
    cargo.env("RUSTC_BOOTSTRAP", "1").env("RUSTFLAGS", "-Zsanitizer=thread");
    // Cargo's only way to name the source.
    cargo.env("__CARGO_TESTS_ONLY_SRC_ROOT", source);
    Ok(Ok(cargo))
}

fn miri() -> Plan {
    let mut probe = cargo("+nightly miri --version");
    if !probe.stdout(Stdio::null()).stderr(Stdio::null()).status().is_ok_and(|s| s.success()) {
        return Err("it needs the nightly toolchain's `miri` component");
    }
    // The other tests would take hours there.
    Ok(cargo("+nightly miri test -p gpu-pool --test pool -- guests raw_parts drivers"))
}
