//! An exact search on top of an inexact matrix product.
//!
//! The device ranks points in float32, where `|q|^2 - 2 q.x + |x|^2` cancels badly. So its score
//! is built to give a *lower bound* on each distance, and the host measures the best candidates
//! from the original values. A point is ruled out only when its bound shows that it is too far.

use anyhow::Context as _;
use gpu_headroom::{Buffer, Gpu, Result, Stream, display_size};
use gpu_headroom_examples::topk::TopK;
use rayon::prelude::*;

use crate::gemm::Gemm;
use crate::matrix::Matrix;

/// Candidates beyond `k`, so that the bounds nearly always settle a query at once.
const SPARE_CANDIDATES: usize = 8;
const ROWS_SAMPLED_FOR_CENTRE: usize = 101;
const UPLOAD_BYTES: usize = 2 << 20;
/// The most that a batch's candidates and results may take of ordinary memory.
const HOST_BYTES_PER_BATCH: usize = 16 << 20;
const HOST_BYTES_PER_CANDIDATE: usize = 20;

pub(crate) struct Kernels {
    gemm: Gemm,
    topk: TopK,
}

impl Kernels {
    pub(crate) fn load(gpu: &Gpu) -> anyhow::Result<Self> {
        Ok(Self { gemm: Gemm::load(gpu)?, topk: TopK::load(gpu)? })
    }
}

pub(crate) struct Search<'a> {
    kernels: Kernels,
    problem: Problem<'a>,
    /// The data as [`Role::Point`].
    points: Buffer<f32>,
}

impl<'a> Search<'a> {
    /// Puts the data on the device. `k` is from 1 to its number of rows.
    pub(crate) fn new(
        gpu: &Gpu,
        kernels: Kernels,
        data: &'a Matrix,
        queries: &'a Matrix,
        k: usize,
    ) -> anyhow::Result<Self> {
        let problem = Problem::new(data, queries, k);
        let on = gpu.stream()?;
        let points = problem.upload(&on, Role::Point, data.rows(), |row| row);
        let mut points = points.with_context(|| {
            let bytes = display_size((4 * data.rows() * problem.depth()) as u64);
            format!("cannot put the data, which takes {bytes}, on the device")
        })?;
        kernels.gemm.arrange(&on, &mut points, problem.depth())?;
        Ok(Self { kernels, problem, points })
    }

    pub(crate) fn largest_batch(&self) -> usize {
        HOST_BYTES_PER_BATCH.div_ceil(HOST_BYTES_PER_CANDIDATE * self.problem.candidates())
    }

    /// The neighbours of each query in `batch`, nearest first, and among equals the earlier row.
    pub(crate) fn neighbours(&self, on: &Stream, batch: &[usize]) -> Result<Vec<Vec<i64>>> {
        let Self { kernels, problem, points } = self;
        let (rows, candidates) = (problem.data.rows(), problem.candidates());
        let mut queries = problem.upload(on, Role::Query, batch.len(), |at| batch[at])?;
        kernels.gemm.arrange(on, &mut queries, problem.depth())?;
        let scores = kernels.gemm.products(on, &queries, points, problem.depth())?;
        let best = kernels.topk.largest(on, &scores, rows, candidates)?;
        let (values, columns) = (on.read(&best.values)?, on.read(&best.columns)?);

        let shortlists = (batch, values.par_chunks(candidates), columns.par_chunks(candidates));
        let settle = |(at, (&query, values, columns)): (usize, (&usize, &[f32], &[i64]))| {
            let query = problem.queries.row(query);
            let mut found = problem.nearest(&query, columns.iter().map(|&row| row as usize));
            let least = problem.least_score(&query, found[problem.k - 1].0);
            if candidates < rows && values.iter().all(|&score| f64::from(score) >= least) {
                // Points that missed the shortlist may be near enough too.
                let scores = on.read(scores.slice(at * rows..(at + 1) * rows)?)?;
                let possible = (0..rows).filter(|&row| f64::from(scores[row]) >= least);
                found = problem.nearest(&query, possible);
            }
            Ok(found.iter().map(|&(_, row)| row as i64).collect())
        };
        shortlists.into_par_iter().enumerate().map(settle).collect()
    }
}

/// How a row is written for the device. The product of the two is the score.
#[derive(Clone, Copy)]
enum Role {
    /// `[2q, 1]`
    Query,
    /// `[x, -|x|^2]`, with the square made smaller by the most that rounding can add.
    Point,
}

struct Problem<'a> {
    data: &'a Matrix,
    queries: &'a Matrix,
    k: usize,
    /// Rounding errors grow with the distance from the origin, so it moves to the data's middle.
    centre: Vec<f64>,
    /// A power of two that keeps squares within float32's range.
    scale: f64,
    /// A score is off by less than this share of `|q|^2 + |x|^2`.
    rounding: f64,
}

impl<'a> Problem<'a> {
    fn new(data: &'a Matrix, queries: &'a Matrix, k: usize) -> Self {
        let magnitude = data.magnitude().max(queries.magnitude()).max(f64::MIN_POSITIVE);
        let scale = 0.5f64.powi(magnitude.log2().ceil() as i32);
        // A sum of n products is off by about n * EPSILON / 2 of the sum of their sizes at most, in
        // any order. Here that sum is under |q|^2 + 2 |x|^2, and rounding the inputs adds a little.
        let rounding = 1.25 * (data.width() + 8) as f64 * f64::from(f32::EPSILON);
        Self { data, queries, k, centre: median_row(data), scale, rounding }
    }

    fn depth(&self) -> usize {
        self.data.width() + 1
    }

    fn candidates(&self) -> usize {
        self.data.rows().min(self.k + self.k / 8 + SPARE_CANDIDATES)
    }

    /// Writes `count` rows of the data or the queries, the `n`th being `row(n)`, to a new buffer.
    fn upload(
        &self,
        on: &Stream,
        role: Role,
        count: usize,
        row: impl Fn(usize) -> usize + Sync,
    ) -> Result<Buffer<f32>> {
        let (width, depth) = (self.data.width(), self.depth());
        let mut buffer = on.alloc(count * depth)?;
        let step = UPLOAD_BYTES.div_ceil(4 * depth);
        for first in (0..count).step_by(step) {
            let range = first * depth..count.min(first + step) * depth;
            let mut staged = on.context().pinned(range.len())?;
            staged.par_chunks_mut(depth).enumerate().for_each_init(
                || vec![0.0; width],
                |values, (at, out)| self.encode(role, row(first + at), values, out),
            );
            on.upload(staged, buffer.slice_mut(range)?)?.wait()?;
        }
        Ok(buffer)
    }

    fn encode(&self, role: Role, row: usize, values: &mut [f64], out: &mut [f32]) {
        let (matrix, factor) = match role {
            Role::Query => (self.queries, 2.0 * self.scale),
            Role::Point => (self.data, self.scale),
        };
        matrix.read_row(row, values);
        for ((out, value), centre) in out.iter_mut().zip(&*values).zip(&self.centre) {
            *out = ((value - centre) * factor) as f32;
        }
        out[values.len()] = match role {
            Role::Query => 1.0,
            Role::Point => ((self.rounding - 1.0) * self.distance(values, &self.centre)) as f32,
        };
    }

    /// No point within `distance` of the query can score less than this.
    fn least_score(&self, query: &[f64], distance: f64) -> f64 {
        let underflow = 16.0 * self.depth() as f64 * f64::from(f32::MIN_POSITIVE);
        (1.0 - self.rounding) * self.distance(query, &self.centre) - distance - underflow
    }

    /// The `k` nearest of `rows` with their distances, in order.
    fn nearest(&self, query: &[f64], rows: impl Iterator<Item = usize>) -> Vec<(f64, usize)> {
        let mut point = vec![0.0; query.len()];
        let measure = |row| {
            self.data.read_row(row, &mut point);
            (self.distance(query, &point), row)
        };
        let order = |a: &(f64, usize), b: &(f64, usize)| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1));
        let mut found: Vec<_> = rows.map(measure).collect();
        if found.len() > self.k {
            found.select_nth_unstable_by(self.k, order);
            found.truncate(self.k);
        }
        found.sort_unstable_by(order);
        found
    }

    /// The squared distance, scaled.
    fn distance(&self, a: &[f64], b: &[f64]) -> f64 {
        let square = |(a, b): (&f64, &f64)| ((a - b) * self.scale).powi(2);
        // Independent sums let the compiler use SIMD.
        let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
        let mut sums = [0.0; 8];
        for (a, b) in a.iter().zip(b) {
            sums.iter_mut().zip(a.iter().zip(b)).for_each(|(sum, pair)| *sum += square(pair));
        }
        sums.into_iter().chain(a_rest.iter().zip(b_rest).map(square)).sum()
    }
}

/// The median of each column over a sample of rows. Unlike a mean, it ignores outliers.
fn median_row(data: &Matrix) -> Vec<f64> {
    let step = data.rows().div_ceil(ROWS_SAMPLED_FOR_CENTRE);
    let sample: Vec<_> = (0..data.rows()).step_by(step).map(|row| data.row(row)).collect();
    let median = |column: usize| {
        let mut values: Vec<_> = sample.iter().map(|row| row[column]).collect();
        *values.select_nth_unstable_by(sample.len() / 2, f64::total_cmp).1
    };
    (0..data.width()).map(median).collect()
}
