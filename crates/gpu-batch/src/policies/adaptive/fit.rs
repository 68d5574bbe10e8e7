//! Every formula for a batch's peak that agrees with the peaks seen so far.
//!
//! A formula is a sum of the terms 1, b, bL, bL² and b², for b items of length L, with no negative
//! weight. A few samples leave several formulas standing. Their greatest prediction is safe, and
//! it tightens as samples rule them out.

use gpu_core::policy::BatchShape;

pub(super) const TERMS: usize = 5;
type Vector = [f64; TERMS];

/// A formula stands while its squared error is within this factor of the best one's.
const TOLERANCE: f64 = 3.0;

#[derive(Clone, Copy, Debug)]
pub(super) struct Sample {
    pub(super) batch: BatchShape,
    pub(super) peak: f64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Formula {
    weights: Vector,
    /// The most by which a sample exceeded it.
    slack: f64,
}

fn terms(batch: BatchShape) -> Vector {
    let (b, l) = (batch.size as f64, batch.longest as f64);
    [1.0, b, b * l, b * l * l, b * b]
}

fn dot(a: &Vector, b: &Vector) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl Formula {
    /// What every batch needs, whatever its size.
    pub(super) fn fixed(&self) -> f64 {
        self.weights[0]
    }

    /// Whether the sample holds no news for this formula.
    pub(super) fn expects(&self, sample: &Sample) -> bool {
        let predicted = dot(&self.weights, &terms(sample.batch));
        (sample.peak - predicted).abs() <= self.slack + 0.002 * (predicted - self.fixed())
    }

    /// How many items of `length` fit in `available` bytes, less a `margin` of what can vary.
    pub(super) fn capacity(&self, length: usize, available: f64, margin: f64) -> f64 {
        let [fixed, per_item, per_token, per_token_squared, per_pair] = self.weights;
        let room = (available - fixed - self.slack) * (1.0 - margin);
        if room <= 0.0 {
            return 0.0;
        }
        let length = length as f64;
        let slope = per_item + length * (per_token + length * per_token_squared);
        2.0 * room / (slope + (slope * slope + 4.0 * per_pair * room).sqrt())
    }
}

/// Fits every subset of the terms by least squares, and keeps those that fit about best.
pub(super) fn formulas(samples: &[Sample]) -> Vec<Formula> {
    let rows: Vec<_> = samples.iter().map(|sample| (terms(sample.batch), sample.peak)).collect();
    let (mut gram, mut moments) = ([[0.0; TERMS]; TERMS], [0.0; TERMS]);
    for (row, peak) in &rows {
        for i in 0..TERMS {
            moments[i] += row[i] * peak;
            (0..TERMS).for_each(|j| gram[i][j] += row[i] * row[j]);
        }
    }
    let fits: Vec<_> = (1..1 << TERMS)
        .filter_map(|subset| solve(gram, moments, subset))
        .map(|weights| {
            let errors = rows.iter().map(|(row, peak)| peak - dot(&weights, row));
            let (squares, slack) = errors
                .fold((0.0, 0.0), |(sum, most), error| (sum + error * error, error.max(most)));
            (squares, Formula { weights, slack })
        })
        .collect();
    let best = fits.iter().map(|fit| fit.0).fold(f64::INFINITY, f64::min);
    let rounding = rows.iter().map(|(_, peak)| (peak * 1e-6).powi(2)).sum::<f64>();
    fits.into_iter().filter(|fit| fit.0 <= best * TOLERANCE + rounding).map(|fit| fit.1).collect()
}

/// Solves the normal equations for the terms whose bits are set in `subset`. `None` if the samples
/// cannot tell those terms apart, or if a weight comes out negative.
fn solve(mut gram: [Vector; TERMS], mut moments: Vector, subset: u32) -> Option<Vector> {
    let chosen = || (0..TERMS).filter(|term| subset >> term & 1 == 1);
    let scale: Vector = std::array::from_fn(|i| gram[i][i]);
    for i in chosen() {
        let pivot = gram[i];
        if pivot[i] <= scale[i] * 1e-10 {
            return None;
        }
        for j in chosen().filter(|&j| j != i) {
            let factor = gram[j][i] / pivot[i];
            gram[j].iter_mut().zip(pivot).for_each(|(entry, above)| *entry -= factor * above);
            moments[j] -= factor * moments[i];
        }
    }
    let mut weights = [0.0; TERMS];
    chosen().for_each(|i| weights[i] = moments[i] / gram[i][i]);
    weights.iter().all(|&weight| weight >= 0.0).then_some(weights)
}
