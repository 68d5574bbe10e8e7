//! What fits, going by which batches have succeeded and which have failed.
//!
//! Outcomes alone do not say how memory depends on length, so a bracket is kept for each of a range
//! of curves, from flat to quadratic. A curve is ruled out once it has a batch that failed costing
//! no more than one that succeeded. When that leaves none the limit is noisy, and the curves with
//! the least such overlap stand.

use std::sync::LazyLock;

use gpu_core::policy::BatchShape;

const SUBLINEAR: usize = 8;
const CURVES: usize = SUBLINEAR + 48;
/// Successes and failures that overlap by more than this factor show a limit that has moved.
const MOST_NOISE: f64 = 1.12;
/// Under noise, a curve stands while its overlap is within this factor of the least.
const TOLERANCE: f64 = 1.02;
/// Under noise, this share of the least cost that failed is taken to fit.
const GUARD: f64 = 0.98;

/// The weights of 1, L and L² in the cost of an item of length L.
static WEIGHTS: LazyLock<[[f64; 3]; CURVES]> = LazyLock::new(|| {
    std::array::from_fn(|curve| match curve.checked_sub(SUBLINEAR) {
        None => [4f64.powi(curve as i32), 1.0, 0.0],
        Some(step) => [0.0, 2f64.powf(step as f64 * 0.45), 1.0],
    })
});

#[derive(Clone, Copy, Debug)]
struct Curve {
    weights: [f64; 3],
    /// The greatest cost that succeeded, and the least that failed.
    succeeded: f64,
    failed: f64,
}

impl Curve {
    fn item_cost(&self, length: usize) -> f64 {
        let ([flat, linear, square], length) = (self.weights, length as f64);
        flat + length * (linear + length * square)
    }

    fn overlap(&self) -> f64 {
        self.succeeded / self.failed
    }
}

#[derive(Clone, Debug)]
pub(super) struct Bracket {
    /// By rising overlap, so that those which stand come first.
    curves: Vec<Curve>,
    standing: usize,
}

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
        let open = |weights| Curve { weights, succeeded: 0.0, failed: f64::INFINITY };
        Self { curves: WEIGHTS.map(open).into(), standing: CURVES }
    }
}

impl Bracket {
    pub(super) fn add_success(&mut self, batch: BatchShape) {
        self.narrow(batch, |curve, cost| {
            let is_news = cost > curve.succeeded;
            curve.succeeded = curve.succeeded.max(cost);
            is_news
        });
    }

    pub(super) fn add_failure(&mut self, batch: BatchShape) {
        self.narrow(batch, |curve, cost| {
            let is_news = cost < curve.failed;
            curve.failed = curve.failed.min(cost);
            is_news
        });
    }

    pub(super) fn forget_failures(&mut self) {
        self.curves.iter_mut().for_each(|curve| curve.failed = f64::INFINITY);
        self.standing = CURVES;
    }

    /// Whether no one limit explains the outcomes, even with noise.
    pub(super) fn is_contradictory(&self) -> bool {
        self.curves[0].overlap() > MOST_NOISE
    }

    /// Whether a batch has failed that cost no more than one which succeeded.
    pub(super) fn is_noisy(&self) -> bool {
        self.curves[0].overlap() >= 1.0
    }

    /// Gives `update` each curve with the batch's cost on it. It says whether that was news.
    fn narrow(&mut self, batch: BatchShape, update: impl Fn(&mut Curve, f64) -> bool) {
        let mut is_news = false;
        for curve in &mut self.curves {
            is_news |= update(curve, curve.item_cost(batch.longest) * batch.size as f64);
        }
        if is_news {
            self.curves.sort_by(|a, b| a.overlap().total_cmp(&b.overlap()));
            let most = if self.is_noisy() { self.curves[0].overlap() * TOLERANCE } else { 1.0 };
            self.standing = self.curves.partition_point(|curve| curve.overlap() < most).max(1);
        }
    }

    pub(super) fn sizes(&self, length: usize) -> Sizes {
        let mut sizes = Sizes { fits: f64::INFINITY, may_fail: f64::INFINITY, fails: 0.0 };
        for curve in &self.curves[..self.standing] {
            let items = curve.item_cost(length).recip();
            sizes.fits = sizes.fits.min(curve.succeeded * items);
            sizes.may_fail = sizes.may_fail.min(curve.failed * items);
            sizes.fails = sizes.fails.max(curve.failed * items);
        }
        if self.is_noisy() {
            sizes.fits = sizes.may_fail * GUARD;
        }
        // Dividing a cost by its own factor must give back a whole size.
        Sizes { fits: sizes.fits * (1.0 + 1e-12), fails: sizes.fails * (1.0 - 1e-12), ..sizes }
    }
}
