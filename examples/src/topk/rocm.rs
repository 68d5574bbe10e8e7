//! Top-k on ROCm. A code object fits one architecture, so ROCm's clang builds it when it is needed.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, ensure};
use gpu_headroom::rocm::{self, Launch, Module};
use gpu_headroom::{Buffer, Gpu, Result, Stream};

use super::{Kernel, Largest, Shape, THREADS};

pub(super) struct Rocm(rocm::Kernel);

impl Rocm {
    pub(super) fn load(gpu: &Gpu) -> anyhow::Result<Self> {
        let architecture = gpu.info().architecture.as_deref();
        let code = compile(architecture.context("the device's architecture is unknown")?)?;
        // SAFETY: the code is as clang wrote it.
        Ok(Self(unsafe { Module::load(gpu, &code) }?.kernel("topk")?))
    }
}

/// Where hipcc looks for it.
fn clang() -> PathBuf {
    let rocm = env::var_os("ROCM_PATH").unwrap_or("/opt/rocm".into());
    let folder = env::var_os("HIP_CLANG_PATH").map(PathBuf::from);
    folder.unwrap_or(Path::new(&rocm).join("llvm/bin")).join("clang")
}

fn compile(architecture: &str) -> anyhow::Result<Vec<u8>> {
    let (folder, clang) = (tempfile::tempdir()?, clang());
    let [source, code] = ["topk.hip", "topk.hsaco"].map(|name| folder.path().join(name));
    fs::write(&source, include_str!("topk.cu"))?;
    let output = Command::new(&clang)
        .args(["-O2", "-nogpuinc", "-nogpulib", "--offload-device-only", "--no-gpu-bundle-output"])
        .arg(format!("--offload-arch={architecture}"))
        .args([&source, Path::new("-o"), &code])
        .output()
        .with_context(|| format!("cannot run {}; set ROCM_PATH", clang.display()))?;
    ensure!(output.status.success(), "clang failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(fs::read(code)?)
}

impl Kernel for Rocm {
    fn queue(
        &self,
        on: &Stream,
        input: &Buffer<f32>,
        shape: Shape,
        out: &mut Largest,
    ) -> Result<()> {
        let [rows, width, k] = [shape.rows, shape.width, shape.k].map(|size| size as u32);
        rocm::lend(on, |lender| {
            let (input, values) = (lender.read(input)?, lender.write(&mut out.values)?);
            let columns = lender.write(&mut out.columns)?;
            let launch = Launch::new([rows, 1, 1], [THREADS, 1, 1]);
            // SAFETY: the kernel takes these arguments, and the buffers have the shape's sizes.
            unsafe { self.0.launch(lender, launch, &[&input, &values, &columns, &width, &k]) }
        })
    }
}
