//! What fits, going by which batches have succeeded and which have failed.
//!
//! Outcomes alone do not say how memory depends on length, so a bracket is kept for each of a range
//! of curves, from flat to quadratic. A curve is ruled out once it has a batch that failed costing
//! no more than one that succeeded.

use std::sync::LazyLock;

use gpu_core::policy::BatchShape;

const SUBLINEAR: usize = 8;
const CURVES: usize = SUBLINEAR + 48;

/// The weights of 1, L and L² in the cost of an item of length L.
static WEIGHTS: LazyLock<[[f64; 3]; CURVES]> = LazyLock::new(|| {
    std::array::from_fn(|curve| match curve.checked_sub(SUBLINEAR) {
        None => [4f64.powi(curve as i32), 1.0, 0.0],
        Some(step) => [0.0, 2f64.powf(step as f64 * 0.45), 1.0],
    })
});

fn item_costs(length: usize) -> impl Iterator<Item = f64> {
    let length = length as f64;
    WEIGHTS.iter().map(move |[flat, linear, square]| flat + length * (linear + length * square))
}

/// For each curve, the greatest cost that succeeded and the least that failed.
#[derive(Clone, Debug)]
pub(super) struct Bracket([(f64, f64); CURVES]);

/// What the standing curves say about items of one length.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    /// This many fit, by every curve. Zero before any success.
    pub(super) fits: f64,
    /// This many fail, by some curve. Infinite before any failure.
    pub(super) may_fail: f64,
    /// This many fail, by every curve.
    pub(super) fails: f64,
}

impl Default for Bracket {
    fn default() -> Self {
        Self([(0.0, f64::INFINITY); CURVES])
    }
}

impl Bracket {
    /// Adds an outcome. If it contradicts every curve then the limit has moved: the bracket starts
    /// afresh from that outcome, and returns what it was.
    pub(super) fn add(&mut self, batch: BatchShape, succeeded: bool) -> Option<Self> {
        let mut narrowed = self.clone();
        for ((fit, failed), item) in narrowed.0.iter_mut().zip(item_costs(batch.longest)) {
            let cost = item * batch.size as f64;
            if succeeded {
                *fit = fit.max(cost);
            } else {
                *failed = failed.min(cost);
            }
        }
        if narrowed.0.iter().any(|(fit, failed)| fit < failed) {
            *self = narrowed;
            return None;
        }
        let before = std::mem::take(self);
        self.add(batch, succeeded);
        Some(before)
    }

    pub(super) fn forget_failures(&mut self) {
        self.0.iter_mut().for_each(|(_, failed)| *failed = f64::INFINITY);
    }

    pub(super) fn sizes(&self, length: usize) -> Sizes {
        let mut sizes = Sizes { fits: f64::INFINITY, may_fail: f64::INFINITY, fails: 0.0 };
        for (&(fit, failed), item) in self.0.iter().zip(item_costs(length)) {
            if fit < failed {
                sizes.fits = sizes.fits.min(fit / item);
                sizes.may_fail = sizes.may_fail.min(failed / item);
                sizes.fails = sizes.fails.max(failed / item);
            }
        }
        // Dividing a cost by its own factor must give back a whole size.
        Sizes { fits: sizes.fits * (1.0 + 1e-12), fails: sizes.fails * (1.0 - 1e-12), ..sizes }
    }
}
