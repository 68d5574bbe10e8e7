//! `xtask bindgen`: the bindings of `ascend-sys`, from Huawei's headers.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

/// Other versions write other text, which `--check` would take for a change.
const BINDGEN_VERSION: &str = "0.73.2";

/// The last release whose copy of the headers (ACL 1.15) is not under the CANN licence.
const WHEEL: &str = "torch-npu==2.10.0";
const HEADERS_IN_WHEEL: &str = "torch_npu/include/third_party/acl/inc";

const BINDINGS: &str = "backends/ascend-sys/src/bindings.rs";

const CONSTANTS: &str = "ACL_(SUCCESS|ERROR_.*|EVENT_.*|STOP_ON_FAILURE)";
const TYPES: &str = "aclDataType|aclFormat";
const FUNCTIONS: &[&str] = &[
    "aclGetRecentErrMsg",
    "aclInit",
    "aclmdlRICaptureBegin",
    "aclmdlRICaptureEnd",
    "aclmdlRICaptureGetInfo",
    "aclmdlRIDestroy",
    "aclmdlRIExecuteAsync",
    "aclrtCreateEventExWithFlag",
    "aclrtCreateStream",
    "aclrtDestroyEvent",
    "aclrtDestroyStream",
    "aclrtFree",
    "aclrtFreeHost",
    "aclrtFreePhysical",
    "aclrtGetCurrentContext",
    "aclrtGetDeviceCount",
    "aclrtGetDeviceInfo",
    "aclrtGetMemInfo",
    "aclrtGetRunMode",
    "aclrtGetSocName",
    "aclrtGetVersion",
    "aclrtMallocAlign32",
    "aclrtMallocHost",
    "aclrtMallocPhysical",
    "aclrtMapMem",
    "aclrtMemcpyAsync",
    "aclrtMemsetAsync",
    "aclrtQueryEventStatus",
    "aclrtRecordEvent",
    "aclrtReleaseMemAddress",
    "aclrtReserveMemAddress",
    "aclrtResetDevice",
    "aclrtSetCurrentContext",
    "aclrtSetDevice",
    "aclrtSetStreamFailureMode",
    "aclrtStreamQuery",
    "aclrtStreamWaitEvent",
    "aclrtSynchronizeEvent",
    "aclrtSynchronizeStream",
    "aclrtUnmapMem",
];

/// Generate the Ascend bindings
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Change nothing, and exit with 1 if the bindings are not current
    #[arg(long)]
    check: bool,
    /// The folder that holds acl/acl.h [default: from the torch-npu 2.10.0 wheel, by pip]
    #[arg(long, value_name = "DIR")]
    headers: Option<PathBuf>,
}

pub(crate) fn run(args: Args) -> anyhow::Result<u8> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let found = stdout(Command::new("bindgen").arg("--version")).unwrap_or_default();
    ensure!(
        found.split_whitespace().nth(1) == Some(BINDGEN_VERSION),
        "this needs libclang and bindgen {BINDGEN_VERSION}: \
         cargo install bindgen-cli --version {BINDGEN_VERSION} --locked"
    );
    let headers = args.headers.map_or_else(|| download(&root.join("target/torch-npu")), Ok)?;
    let (generated, path) = (generate(&headers, &root)?, root.join(BINDINGS));

    if !args.check {
        std::fs::write(&path, generated).with_context(|| format!("cannot write {BINDINGS}"))?;
        eprintln!("wrote {BINDINGS}");
        return Ok(0);
    }
    let committed =
        std::fs::read_to_string(&path).with_context(|| format!("cannot read {BINDINGS}"))?;
    let is_current = committed.lines().eq(generated.lines());
    eprintln!(
        "{BINDINGS} is {}",
        if is_current { "current" } else { "stale: run `cargo xtask bindgen`" }
    );
    Ok(u8::from(!is_current))
}

/// Unpacks the wheel into `folder`, unless it is there, and returns where its headers are.
fn download(folder: &Path) -> anyhow::Result<PathBuf> {
    let headers = folder.join(HEADERS_IN_WHEEL);
    if !headers.exists() {
        let pip =
            ["-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", WHEEL, "--target"];
        stdout(Command::new("python3").args(pip).arg(folder))?;
    }
    Ok(headers)
}

fn generate(headers: &Path, root: &Path) -> anyhow::Result<String> {
    let header = headers.join("acl/acl.h");
    ensure!(header.exists(), "there is no {}", header.display());
    let bindings = stdout(
        Command::new("bindgen")
            .arg(header)
            .args(["--dynamic-loading", "Acl", "--wrap-unsafe-ops", "--no-prepend-enum-name"])
            .args(["--rust-target", "1.85", "--rust-edition", "2024"])
            .args(["--allowlist-function", &FUNCTIONS.join("|")])
            .args(["--allowlist-var", CONSTANTS, "--allowlist-type", TYPES])
            // Huawei's prose stays out, and so does the one file that is under the CANN licence.
            .args(["--no-doc-comments", "--blocklist-file", ".*/ge/.*"])
            .arg("--rustfmt-configuration-file")
            .arg(root.join("rustfmt.toml"))
            .args(["--", "-x", "c++"]),
    )?;
    let missing = FUNCTIONS.iter().find(|name| !bindings.contains(&format!("fn {name}(")));
    ensure!(missing.is_none(), "those headers do not declare {}", missing.unwrap_or(&""));
    Ok(bindings)
}

fn stdout(command: &mut Command) -> anyhow::Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program} ended with {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}
