//! `xtask bundle`: the checks that need hardware, as one folder to copy to a GPU machine.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use gpu_headroom::display_size;
use stand_in_launcher::StandIn;

const LARGEST: u64 = 50 << 20;
const EXAMPLES: [&str; 3] = ["cudarc_kernel", "nearest", "topk_sweep"];
const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// Pack conformance, the benchmarks and the examples for a GPU machine with no Rust or network
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The folder to fill
    #[arg(long, value_name = "DIR", default_value = "target/bundle")]
    out: PathBuf,
    /// Leave out the Python package and its comparison with PyTorch's allocator
    #[arg(long)]
    no_python: bool,
}

pub(crate) fn run(Args { out, no_python }: Args) -> Result<u8> {
    let bin = out.join("bin");
    fs::create_dir_all(&bin).with_context(|| format!("cannot create {}", bin.display()))?;
    let mut files = vec![StandIn::build("cuda")?.export(&out.join("stand-in"))?];
    for program in build_programs()?.into_iter().chain([std::env::current_exe()?]) {
        files.push(copy_into(&bin, &program)?);
    }
    succeed(Command::new("strip").args(&files))?;

    let script = out.join("run");
    fs::write(&script, include_str!("run.sh"))?;
    fs::set_permissions(&script, fs::Permissions::from_mode(0o755))?;
    if !no_python {
        match add_python(&out.join("python")) {
            Ok(added) => files.extend(added),
            Err(error) => eprintln!("warning: the bundle has no Python package: {error:#}"),
        }
    }

    let bytes = files.iter().map(|file| Ok(file.metadata()?.len())).sum::<Result<u64>>()?;
    let (size, limit) = (display_size(bytes), display_size(LARGEST));
    // A debug bundle is larger, and serves only to test the script.
    let fits = bytes < LARGEST || cfg!(debug_assertions);
    ensure!(fits, "the bundle has {size}, and the limit is {limit}");
    println!("{} has {size}; copy it with its links, and start its `run`", out.display());
    Ok(0)
}

/// Builds the program and the examples in this program's profile, and returns their paths.
fn build_programs() -> Result<Vec<PathBuf>> {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(WORKSPACE).args(["build", "--message-format=json-render-diagnostics"]);
    cargo.args(["--profile", if cfg!(debug_assertions) { "dev" } else { "release" }]);
    cargo.args(["--workspace", "--bin", "gpu-headroom"]);
    let messages = succeed(cargo.args(EXAMPLES.map(|name| format!("--example={name}"))))?;
    let messages = serde_json::Deserializer::from_slice(&messages).into_iter::<serde_json::Value>();
    Ok(messages.flatten().filter_map(|it| it["executable"].as_str().map(PathBuf::from)).collect())
}

fn add_python(folder: &Path) -> Result<Vec<PathBuf>> {
    let package = Path::new(WORKSPACE).join("crates/gpu-python");
    let mut pip = Command::new("python3");
    pip.args(["-m", "pip", "wheel", "--no-deps", "--wheel-dir"]).args([folder, &package]);
    eprintln!("building the Python package");
    succeed(&mut pip)?;
    copy_into(folder, &package.join("benchmarks/compare_allocators.py"))?;
    fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}

fn copy_into(folder: &Path, file: &Path) -> Result<PathBuf> {
    let copy = folder.join(file.file_name().unwrap_or_default());
    fs::copy(file, &copy).with_context(|| format!("cannot copy {}", file.display()))?;
    Ok(copy)
}

/// Runs a command and returns its standard output.
fn succeed(command: &mut Command) -> Result<Vec<u8>> {
    let program = command.get_program().display().to_string();
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot start {program}"))?;
    ensure!(output.status.success(), "{program} ended with {}", output.status);
    Ok(output.stdout)
}
