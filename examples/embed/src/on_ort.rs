//! Embedding on ONNX Runtime, which takes its weights and its working memory from our pool. A batch
//! that passes the budget fails with an error, and runs again smaller.
//!
//! `ORT_DYLIB_PATH` names `libonnxruntime.so`.

mod pool_allocator;

use anyhow::{Context, Result};
use clap::Parser;
use embed::{Args, embed};
use gpu_headroom::{Gpu, GpuBuilder};
use ort::session::Session;
use ort::value::TensorRef;

fn main() -> Result<()> {
    let args = Args::parse();
    let library = std::env::var_os("ORT_DYLIB_PATH").unwrap_or("libonnxruntime.so".into());
    let environment = ort::init_from(library)?.with_telemetry(false).build()?;
    let gpu =
        args.memory.into_iter().fold(Gpu::builder().backend("host"), GpuBuilder::budget).open()?;
    pool_allocator::register(&environment, gpu.stream()?)?;

    let load = || -> ort::Result<Session> {
        // A pattern is one block for a whole shape, and no two batches have the same.
        let builder = Session::builder(&environment)?.with_env_allocators()?;
        builder.with_memory_pattern(false)?.commit_from_file(args.model.join("onnx/model.onnx"))
    };
    let mut session = load().context("cannot load the model")?;

    embed(&args, &gpu, |tokens| {
        let types = vec![0_i64; tokens.ids.len()];
        let tensor = |values| TensorRef::<i64>::from_array_view((tokens.shape, values));
        let outputs = session.run(ort::inputs![
            "input_ids" => tensor(&*tokens.ids)?,
            "attention_mask" => tensor(&*tokens.mask)?,
            "token_type_ids" => tensor(&*types)?,
        ])?;
        Ok(tokens.pool(outputs[0].try_extract_tensor()?.1))
    })
}
