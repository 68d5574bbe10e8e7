//! Points as the user gave them: one a row, in the precision of their file.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;

pub(crate) enum Values {
    Half(Vec<f16>),
    Single(Vec<f32>),
    Double(Vec<f64>),
}

pub(crate) struct Matrix {
    values: Values,
    rows: usize,
    width: usize,
    /// The greatest absolute value.
    magnitude: f64,
}

impl Matrix {
    pub(crate) fn new(values: Values, rows: usize, width: usize, magnitude: f64) -> Self {
        Self { values, rows, width, magnitude }
    }

    /// Points spread evenly over a cube.
    pub(crate) fn seeded(rows: usize, width: usize, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let values = (0..rows * width).map(|_| rng.f32()).collect();
        Self::new(Values::Single(values), rows, width, 1.0)
    }

    pub(crate) fn rows(&self) -> usize {
        self.rows
    }

    pub(crate) fn width(&self) -> usize {
        self.width
    }

    pub(crate) fn magnitude(&self) -> f64 {
        self.magnitude
    }

    /// Copies a row into `out`, which loses nothing.
    pub(crate) fn read_row(&self, row: usize, out: &mut [f64]) {
        let range: Range<usize> = row * self.width..(row + 1) * self.width;
        match &self.values {
            Values::Half(all) => all[range].convert_to_f64_slice(out),
            Values::Single(all) => {
                out.iter_mut().zip(&all[range]).for_each(|(to, &x)| *to = x.into())
            }
            Values::Double(all) => out.copy_from_slice(&all[range]),
        }
    }

    pub(crate) fn row(&self, row: usize) -> Vec<f64> {
        let mut values = vec![0.0; self.width];
        self.read_row(row, &mut values);
        values
    }
}
