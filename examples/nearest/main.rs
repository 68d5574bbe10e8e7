//! The exact k nearest neighbours of each query, whose distance matrix does not fit in memory.

mod gemm;
mod matrix;
mod npy;
mod search;
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use gpu_headroom::batch::Report;
use gpu_headroom::{Gpu, GpuBuilder, display_size};
use gpu_headroom_examples::{DeviceArgs, note};
use indicatif::{ProgressBar, ProgressStyle};

use matrix::Matrix;
use search::{Kernels, Search};

const SEEDED_ROWS: usize = 100_000;
const SEEDED_WIDTH: usize = 64;
const SEEDED_QUERIES: usize = 10_000;
/// With no input there is a budget by default, so that the job does not fit on any machine.
const SEEDED_BUDGET: u64 = 256 << 20;
/// cuBLAS allocates its workspace outside the pool.
const CUBLAS_RESERVE: u64 = 128 << 20;
const QUERIES_SHOWN: usize = 3;

/// Finds the exact k nearest neighbours (Euclidean) of each query.
#[derive(Parser)]
struct Args {
    /// The points to search, one a row: float16, 32 or 64 [default: seeded points]
    #[arg(long, value_name = "X.npy")]
    data: Option<PathBuf>,
    /// The points to find neighbours for [default: the data, or seeded points]
    #[arg(long, value_name = "Q.npy")]
    queries: Option<PathBuf>,
    /// How many neighbours to find
    #[arg(short, default_value = "10")]
    k: NonZeroUsize,
    #[command(flatten)]
    device: DeviceArgs,
    /// Where to write int64 indices, one row of K a query, nearest first [default: show a few]
    #[arg(long, value_name = "I.npy")]
    out: Option<PathBuf>,
}

fn main() -> ExitCode {
    match run(Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            note(format_args!("error: {error:#}"));
            ExitCode::from(2)
        }
    }
}

fn run(mut args: Args) -> Result<()> {
    let start = Instant::now();
    let (data, queries) = inputs(&args)?;
    let (queries, k) = (queries.as_ref().unwrap_or(&data), args.k.get());
    let (width, query_width) = (data.width(), queries.width());
    ensure!(
        width == query_width,
        "the data has {width} columns but the queries have {query_width}"
    );
    ensure!(k <= data.rows(), "-k is {k}, but the data has only {} rows", data.rows());
    let create = |path| npy::Output::create(path, queries.rows(), k);
    let mut out = args.out.as_deref().map(create).transpose()?;

    if args.data.is_none() {
        args.device.memory.get_or_insert(SEEDED_BUDGET);
    }
    let reserve = |backend: &str, builder: GpuBuilder| match backend {
        "cuda" => builder.reserve(CUBLAS_RESERVE),
        _ => builder,
    };
    let (gpu, kernels) = args.device.open(reserve, Kernels::load)?;
    describe(&gpu, &data, queries);
    let search = Search::new(&gpu, kernels, &data, queries, k)?;

    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} queries, {msg} at a time")?;
    let bar = ProgressBar::new(queries.rows() as u64).with_style(style);
    let mut shown = String::new();
    let job = gpu.batches(0..queries.rows()).max_size(search.largest_batch()).on_progress(|now| {
        bar.set_message(now.size.to_string());
        bar.set_position(now.done as u64);
    });
    let report = job.run_into(
        |batch| search.neighbours(batch.stream(), batch.items()),
        |query, neighbours| {
            match &mut out {
                Some(out) => out.push(&neighbours)?,
                None if query < QUERIES_SHOWN => {
                    shown += &format!("query {query}: {neighbours:?}\n")
                }
                None => {}
            }
            Ok(())
        },
    );
    bar.finish_and_clear();
    let report = report.context("the search stopped")?;
    out.map(npy::Output::finish).transpose()?;
    _ = io::stdout().write_all(shown.as_bytes());
    summarise(&gpu, &report, start);
    Ok(())
}

/// The data, and the queries unless they are the data.
fn inputs(args: &Args) -> Result<(Matrix, Option<Matrix>)> {
    let read = |path: &Option<PathBuf>| path.as_deref().map(npy::read).transpose();
    let (data, queries) = rayon::join(|| read(&args.data), || read(&args.queries));
    Ok(match (data?, queries?) {
        (Some(data), queries) => (data, queries),
        (None, queries) => {
            let queries =
                queries.unwrap_or_else(|| Matrix::seeded(SEEDED_QUERIES, SEEDED_WIDTH, 1));
            let rows = SEEDED_ROWS * SEEDED_WIDTH / queries.width();
            (Matrix::seeded(rows, queries.width(), 0), Some(queries))
        }
    })
}

fn describe(gpu: &Gpu, data: &Matrix, queries: &Matrix) {
    let (queries, rows, width) = (queries.rows(), data.rows(), data.width());
    let distances = display_size((queries as u64).saturating_mul(4 * rows as u64));
    let budget = display_size(gpu.stats().budget);
    note(format_args!("{queries} queries against {rows} points of {width} dimensions on {gpu:?}"));
    note(format_args!("the distance matrix is {distances}, and the budget {budget}"));
}

fn summarise(gpu: &Gpu, report: &Report, start: Instant) {
    let sizes: Vec<_> = report.sizes.iter().map(usize::to_string).collect();
    note(format_args!("done in {:.2?}, in {} batches", start.elapsed(), report.batches));
    note(format_args!("batch sizes tried: {}", sizes.join(", ")));
    note(format_args!("failures survived: {}", report.failures));
    note(format_args!("peak memory: {}", display_size(gpu.stats().peak_reserved)));
}
