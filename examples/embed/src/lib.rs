//! All of embedding a file with a BERT model, but for the framework that runs it.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use gpu_headroom::batch::Sort;
use gpu_headroom::{Gpu, display_size, parse_size};
use tokenizers::{Tokenizer, TruncationParams};

/// What the sentence-transformers models are trained for.
const MOST_TOKENS: usize = 256;
/// The texts that are sorted by length together, whose vectors wait for their turn.
const WINDOW: usize = 2048;

/// Prints a vector of unit length for each line of a file.
#[derive(clap::Parser)]
pub struct Args {
    /// The folder of the model, such as a download of all-MiniLM-L6-v2
    pub model: PathBuf,
    /// The texts, one a line
    pub texts: PathBuf,
    /// The budget, such as 256MiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub memory: Option<u64>,
}

/// A batch of texts as a model takes it.
pub struct Tokens {
    /// Rows, and tokens in each.
    pub shape: [usize; 2],
    pub ids: Vec<i64>,
    /// 1 for a token, and 0 for padding.
    pub mask: Vec<i64>,
}

impl Tokens {
    fn pad(texts: &[Vec<u32>], longest: usize) -> Self {
        let places = || texts.iter().flat_map(|text| (0..longest).map(|at| text.get(at)));
        Self {
            shape: [texts.len(), longest],
            ids: places().map(|id| id.map_or(0, |&id| id.into())).collect(),
            mask: places().map(|id| id.is_some().into()).collect(),
        }
    }

    /// For each row, the direction of the mean of its tokens' `states`.
    pub fn pool(&self, states: &[f32]) -> Vec<Vec<f32>> {
        let (longest, width) = (self.shape[1], states.len() / self.ids.len());
        let direction = |(states, mask): (&[f32], &[i64])| {
            let mut sum = vec![0.0; width];
            for (state, _) in states.chunks(width).zip(mask).filter(|(_, is_token)| **is_token == 1)
            {
                sum.iter_mut().zip(state).for_each(|(sum, value)| *sum += value);
            }
            let length = sum.iter().map(|value| value * value).sum::<f32>().sqrt();
            sum.into_iter().map(|value| value / length).collect()
        };
        states.chunks(longest * width).zip(self.mask.chunks(longest)).map(direction).collect()
    }
}

fn tokenize(args: &Args) -> Result<Vec<Vec<u32>>> {
    let path = args.model.join("tokenizer.json");
    let mut tokenizer = Tokenizer::from_file(&path).map_err(|why| anyhow!("{path:?}: {why}"))?;
    let cut = TruncationParams { max_length: MOST_TOKENS, ..Default::default() };
    tokenizer.with_padding(None).with_truncation(Some(cut)).map_err(anyhow::Error::from_boxed)?;
    let texts =
        std::fs::read_to_string(&args.texts).with_context(|| format!("{:?}", args.texts))?;
    let ids = texts.lines().map(|text| Ok(tokenizer.encode_fast(text, true)?.get_ids().to_vec()));
    ids.collect::<Result<_, _>>().map_err(anyhow::Error::from_boxed)
}

/// Runs `model` over the texts, in batches as large as the memory allows.
pub fn embed(
    args: &Args,
    gpu: &Gpu,
    mut model: impl FnMut(&Tokens) -> Result<Vec<Vec<f32>>>,
) -> Result<()> {
    let mut out = BufWriter::new(io::stdout());
    let job = gpu.batches(tokenize(args)?).lengths(Vec::len).sort(Sort::Window(WINDOW));
    let report = job.run_into(
        |batch| model(&Tokens::pad(batch.items(), batch.longest())),
        |_, vector| {
            let values: Vec<_> = vector.iter().map(f32::to_string).collect();
            Ok(writeln!(out, "{}", values.join(" "))?)
        },
    )?;
    out.flush()?;
    let (largest, pooled) = (report.sizes.last().unwrap_or(&0), gpu.stats().peak_reserved);
    eprintln!(
        "{} texts in {} batches of up to {largest}; {} failures survived; {} of the pool used",
        report.done,
        report.batches,
        report.failures,
        display_size(pooled),
    );
    Ok(())
}
