//! Runs one job of the `real_jobs` benchmark (crates/gpu-python/benchmarks) under a pool's budget.
//!
//! It reads the job as JSON on stdin, and writes an event a line as that benchmark's `trial.py`
//! describes. An argument fixes the batch size.

use std::thread;
use std::time::{Duration, Instant};

use gpu_headroom::batch::Sort;
use gpu_headroom::{Buffer, Gpu, Result, Stream};
use serde::Deserialize;
use serde_json::json;

/// The fields of `job.py`'s `Job`, which says what they mean.
#[derive(Deserialize)]
struct Job {
    room: u64,
    weights: Vec<usize>,
    pieces: usize,
    call_seconds: f64,
    byte_seconds: f64,
    fixed: usize,
    warm_up: usize,
    padded: bool,
    has_lengths: bool,
    step: usize,
    payload: usize,
    neighbour: usize,
    visits: Vec<(usize, usize)>,
}

struct Item {
    index: usize,
    _payload: Vec<u8>,
}

impl Job {
    fn weight(&self, batch: &[Item]) -> usize {
        let weights = batch.iter().map(|item| self.weights[item.index]);
        if self.padded { batch.len() * weights.max().unwrap_or(0) } else { weights.sum() }
    }

    fn neighbour_is_there(&self, done: usize) -> bool {
        self.visits.iter().any(|&(from, to)| (from..to).contains(&done))
    }

    /// Takes the batch's memory a piece at a time, and adds each piece's seconds to `cost`.
    fn call(&self, on: &Stream, batch: &[Item], is_first: bool, cost: &mut f64) -> Result<()> {
        let weight = self.weight(batch);
        let extra = self.fixed + if is_first { self.warm_up } else { 0 };
        let piece = (extra + weight.next_multiple_of(self.step)) / self.pieces;
        let seconds = (self.call_seconds + weight as f64 * self.byte_seconds) / self.pieces as f64;
        let mut held: Vec<Buffer<u8>> = Vec::new();
        for _ in 0..self.pieces {
            *cost += seconds;
            thread::sleep(Duration::from_secs_f64(seconds));
            held.push(on.alloc(piece)?);
        }
        Ok(())
    }
}

fn main() -> anyhow::Result<()> {
    let job: Job = serde_json::from_reader(std::io::stdin().lock())?;
    let gpu = Gpu::builder().backend("host").budget(job.room).open()?;
    let neighbours_stream = gpu.stream()?;
    let count = job.weights.len();
    let items = (0..count).map(|index| Item { index, _payload: vec![0; job.payload] });

    let mut batches = gpu.batches(items);
    if let Some(size) = std::env::args().nth(1) {
        batches = batches.fixed_size(size.parse()?);
    } else if job.has_lengths {
        batches = batches.lengths(|item| job.weights[item.index] >> 10).sort(Sort::Window(count));
    }
    let (start, mut done) = (Instant::now(), 0);
    let mut neighbour: Option<Buffer<u8>> = None;
    let results = batches.run(|batch| {
        println!("{}", json!({ "size": batch.items().len() }));
        let mut cost = 0.0;
        let outcome = job.call(batch.stream(), batch.items(), done == 0, &mut cost);
        println!("{}", json!({ "fitted": outcome.is_ok(), "cost": cost }));
        outcome?;
        done += batch.items().len();
        if !job.neighbour_is_there(done) {
            neighbour = None;
        } else if neighbour.is_none() {
            batch.stream().synchronize()?;
            neighbour = Some(neighbours_stream.alloc(job.neighbour)?);
        }
        Ok::<Vec<_>, gpu_headroom::Error>(batch.items().iter().map(|item| item.index).collect())
    })?;
    let seconds = start.elapsed().as_secs_f64();
    println!("{}", json!({ "seconds": seconds, "results": results.into_vec() }));
    Ok(())
}
