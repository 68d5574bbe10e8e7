//! Top-k on the CPU: one pass that skips whatever cannot beat the k-th value so far.

use gpu_headroom::{Buffer, Result, Stream, host};
use rayon::prelude::*;

use super::{Kernel, Largest, Shape};

/// Values are tested against the threshold this many at a time, which compiles to SIMD.
const LANES: usize = 32;

pub(super) struct Host;

impl Kernel for Host {
    fn queue(
        &self,
        on: &Stream,
        input: &Buffer<f32>,
        shape: Shape,
        out: &mut Largest,
    ) -> Result<()> {
        let Shape { width, k, .. } = shape;
        let operands = (input, &mut out.values, &mut out.columns);
        host::launch(on, operands, move |(input, values, columns)| {
            let rows =
                (input.par_chunks(width), values.par_chunks_mut(k), columns.par_chunks_mut(k));
            rows.into_par_iter().for_each_init(Vec::new, |best, (row, values, columns)| {
                select(row, k, best);
                for (at, &(value, column)) in best.iter().enumerate() {
                    (values[at], columns[at]) = (value, column.into());
                }
            });
        })
    }
}

/// Leaves the `k` largest values of `row` in `best`, with their columns.
fn select(row: &[f32], k: usize, best: &mut Vec<(f32, u32)>) {
    let prune = |best: &mut Vec<(f32, u32)>| {
        let kth = best.select_nth_unstable_by(k - 1, |a, b| b.0.total_cmp(&a.0)).1.0;
        best.truncate(k);
        kth
    };
    let (head, rest) = row.split_at(k);
    best.clear();
    best.extend(head.iter().copied().zip(0..));
    let mut threshold = prune(best);
    for (chunk, first) in rest.chunks(LANES).zip((k as u32..).step_by(LANES)) {
        if chunk.iter().fold(false, |any, &value| any | (value > threshold)) {
            best.extend(chunk.iter().copied().zip(first..).filter(|&(value, _)| value > threshold));
            if best.len() >= 2 * k {
                threshold = prune(best);
            }
        }
    }
    prune(best);
}
