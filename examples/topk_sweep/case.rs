//! One shape of top-k: its input, and the reference that its output is held against.

use std::fmt;
use std::ops::Range;

use gpu_headroom::batch::sweep::Trial;
use gpu_headroom::{Buffer, Result, Stream};
use gpu_headroom_examples::topk::Largest;
use rayon::prelude::*;

/// The host handles this much of a case at a time, so it never holds a second copy.
const PIECE_BYTES: usize = 4 << 20;

/// Only a description: it owns no memory.
#[derive(Clone, Copy)]
pub(crate) struct Case {
    pub(crate) rows: usize,
    pub(crate) width: usize,
    pub(crate) k: usize,
}

impl Case {
    pub(crate) fn grid() -> impl Iterator<Item = Self> {
        let ks = |rows, width| [512, 1024, 2048].map(|k| Self { rows, width, k });
        let widths = move |rows| [4096, 16_384, 65_536, 131_072].map(|width| ks(rows, width));
        [1, 16, 64, 256, 1024, 2048, 3072].into_iter().flat_map(widths).flatten()
    }

    /// Fills `out` with a row of the input: both signs, and coarse enough to have ties.
    fn write_row(&self, row: usize, out: &mut [f32]) {
        let mut rng = fastrand::Rng::with_seed((row * self.width + self.k) as u64);
        out.fill_with(|| (rng.i32(..) >> 12) as f32 / 1024.0);
    }

    fn pieces(&self, bytes_per_row: usize) -> impl Iterator<Item = Range<usize>> {
        let step = PIECE_BYTES.div_ceil(bytes_per_row);
        (0..self.rows).step_by(step).map(move |first| first..self.rows.min(first + step))
    }

    pub(crate) fn input(&self, on: &Stream) -> Result<Buffer<f32>> {
        let mut input = on.alloc(self.rows * self.width)?;
        for rows in self.pieces(4 * self.width) {
            let target = input.slice_mut(rows.start * self.width..rows.end * self.width)?;
            let mut staged = on.context().pinned(target.len())?;
            staged
                .par_chunks_mut(self.width)
                .zip(rows)
                .for_each(|(out, row)| self.write_row(row, out));
            on.upload(staged, target)?.wait()?;
        }
        Ok(input)
    }

    /// Among equal values any columns will do, so columns are checked by what they point at.
    pub(crate) fn check(&self, found: &Largest, trial: &mut Trial) -> Result<()> {
        for rows in self.pieces(32 * self.k) {
            let part = rows.start * self.k..rows.end * self.k;
            let mut values = trial.stream().read(found.values.slice(part.clone())?)?;
            let mut columns = trial.stream().read(found.columns.slice(part)?)?;
            let each_row =
                (rows.clone(), values.par_chunks_mut(self.k), columns.par_chunks_mut(self.k));
            let references = each_row.into_par_iter().map_init(
                || vec![0.0; self.width],
                |input, (row, values, columns)| {
                    self.write_row(row, input);
                    let columns_are_right = point_at(columns, values, input);
                    values.sort_unstable_by(descending);
                    (columns_are_right, largest(input, self.k))
                },
            );
            let references: Vec<_> = references.collect();
            for ((row, values), (columns_are_right, expected)) in
                rows.zip(values.chunks(self.k)).zip(references)
            {
                trial.expect_equal(format_args!("the values of row {row}"), values, &expected);
                let what = format_args!("distinct columns that hold the values of row {row}");
                trial.expect(what, columns_are_right);
            }
        }
        Ok(())
    }
}

fn descending(a: &f32, b: &f32) -> std::cmp::Ordering {
    b.total_cmp(a)
}

/// The reference: the standard library's selection and sort.
fn largest(input: &mut [f32], k: usize) -> Vec<f32> {
    input.select_nth_unstable_by(k - 1, descending);
    input[..k].sort_unstable_by(descending);
    input[..k].to_vec()
}

fn point_at(columns: &mut [i64], values: &[f32], input: &[f32]) -> bool {
    let value_at = |&column: &i64| input.get(usize::try_from(column).ok()?);
    let hold_the_values = columns.iter().map(value_at).eq(values.iter().map(Some));
    columns.sort_unstable();
    hold_the_values && columns.is_sorted_by(|a, b| a < b)
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {}, k = {}", self.rows, self.width, self.k)
    }
}
