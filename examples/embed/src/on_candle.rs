//! Embedding on candle.
//!
//! candle has no hook for an allocator, and aborts when it runs out. So the budget is a limit on
//! the process, as a container's would be, and the job keeps under it by the process's readings.

use std::fs;

use anyhow::{Context, Result};
use candle_core::{Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::bert::{BertModel, DTYPE};
use clap::Parser;
use embed::{Args, embed};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

fn main() -> Result<()> {
    let args = Args::parse();
    let config = args.model.join("config.json");
    let config =
        serde_json::from_slice(&fs::read(&config).with_context(|| format!("{config:?}"))?)?;
    let weights = [args.model.join("model.safetensors")];
    // SAFETY: nothing changes the file while it is mapped.
    let weights = unsafe { VarBuilder::from_mmaped_safetensors(&weights, DTYPE, &Device::Cpu) }?;
    let model = BertModel::load(weights, &config)?;

    let gpu = gpu_headroom::open("host")?;
    if args.memory.is_some() {
        setrlimit(Resource::Data, Rlimit { current: args.memory, ..getrlimit(Resource::Data) })?;
    }
    embed(&args, &gpu, |tokens| {
        let tensor = |values| Tensor::from_slice(values, &tokens.shape, &Device::Cpu);
        let (ids, mask) = (tensor(&tokens.ids)?, tensor(&tokens.mask)?);
        let states = model.forward(&ids, &ids.zeros_like()?, Some(&mask))?;
        Ok(tokens.pool(&states.flatten_all()?.to_vec1()?))
    })
}
