//! How long calls take, by padded size.

/// Sizes within a quarter of an octave count as one.
const BANDS_PER_OCTAVE: f64 = 4.0;
const KEPT: usize = 3;

/// A call's time in seconds, as a straight line in its padded size.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cost {
    pub(super) per_call: f64,
    pub(super) per_unit: f64,
}

impl Cost {
    /// For want of timings: only the number of calls counts.
    pub(super) const EVEN: Self = Self { per_call: 1.0, per_unit: 0.0 };

    pub(super) fn of(&self, padded: f64) -> f64 {
        self.per_call + self.per_unit * padded
    }

    /// The padded size whose work takes as long as the call itself.
    pub(super) fn break_even(&self) -> f64 {
        self.per_call / self.per_unit
    }

    /// The line through `timings` with the least relative error, if there are two.
    pub(super) fn through(timings: impl Iterator<Item = Timing> + Clone) -> Option<Self> {
        timings.clone().nth(1)?;
        let [mut total, mut x, mut y, mut xx, mut xy] = [0.0; 5];
        for Timing { padded, seconds } in timings {
            let weight = seconds.powi(-2);
            total += weight;
            (x, y) = (x + weight * padded, y + weight * seconds);
            (xx, xy) = (xx + weight * padded * padded, xy + weight * padded * seconds);
        }
        let per_unit = ((total * xy - x * y) / (total * xx - x * x)).max(0.0);
        Some(Self { per_call: (y - per_unit * x).max(y * 1e-3) / total, per_unit })
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Timing {
    pub(super) padded: f64,
    pub(super) seconds: f64,
}

/// The calls of about one padded size.
#[derive(Clone, Copy, Debug)]
pub(super) struct Band {
    pub(super) key: u32,
    pub(super) calls: usize,
    /// The fastest of the recent calls, since interruptions only ever add time.
    pub(super) timing: Timing,
    /// Its padded size a second.
    pub(super) speed: f64,
    recent: [Timing; KEPT],
}

impl Band {
    pub(super) fn key_of(padded: f64) -> u32 {
        (padded.log2() * BANDS_PER_OCTAVE) as u32
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Timings {
    /// By rising size.
    bands: Vec<Band>,
    /// The band that holds only the first call, which also paid for loading and compiling.
    cold: Option<u32>,
}

impl Timings {
    pub(super) fn add(&mut self, timing: Timing) {
        let key = Band::key_of(timing.padded);
        self.cold = if self.bands.is_empty() { Some(key) } else { self.cold.filter(|&k| k != key) };
        let at = self.bands.binary_search_by_key(&key, |band| band.key).unwrap_or_else(|at| {
            let band = Band { key, calls: 0, timing, speed: 0.0, recent: [timing; KEPT] };
            self.bands.insert(at, band);
            at
        });
        let band = &mut self.bands[at];
        band.recent[band.calls % KEPT] = timing;
        band.calls += 1;
        band.speed = 0.0;
        for timing in band.recent {
            if timing.padded / timing.seconds > band.speed {
                (band.timing, band.speed) = (timing, timing.padded / timing.seconds);
            }
        }
    }

    pub(super) fn bands(&self) -> &[Band] {
        &self.bands
    }

    /// The line through the first `count` bands, without the cold one if that can be spared.
    pub(super) fn cost(&self, count: usize) -> Option<Cost> {
        let bands = self.bands[..count].iter();
        let warm = bands.clone().filter(|band| Some(band.key) != self.cold);
        Cost::through(warm.map(|band| band.timing))
            .or_else(|| Cost::through(bands.map(|band| band.timing)))
    }
}
