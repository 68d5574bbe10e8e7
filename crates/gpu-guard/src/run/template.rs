//! A command line with `{batch}` and `{accum}` in it, and the sizes that may go there.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

pub(super) const BATCH: &str = "{batch}";
pub(super) const ACCUM: &str = "{accum}";

/// The sizes of one attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Size {
    /// What `{batch}` stands for.
    pub batch: u32,
    /// What `{accum}` stands for, given an effective batch.
    pub accum: Option<u32>,
}

impl Size {
    /// The largest size with a batch in `least..=most` that divides `effective`, if that is given.
    pub(super) fn largest(least: u32, most: u32, effective: Option<u32>) -> Option<Self> {
        let batch = match effective {
            None => most,
            Some(total) => (1..=total.isqrt())
                .filter(|&divisor| total.is_multiple_of(divisor))
                .flat_map(|divisor| [divisor, total / divisor])
                .filter(|&divisor| divisor <= most)
                .max()?,
        };
        (batch >= least).then(|| Self { batch, accum: effective.map(|total| total / batch) })
    }

    /// Half this size or, where that is too small, the last step above `least`.
    pub(super) fn smaller(self, least: u32) -> Option<Self> {
        let effective = self.accum.map(|accum| accum * self.batch);
        Self::largest(least, (self.batch / 2).max(least).min(self.batch - 1), effective)
            .or_else(|| Self::largest(least, self.batch - 1, effective))
    }

    /// `word` with its placeholders filled. Other braces stay as they are.
    pub(super) fn fill(self, word: &OsStr) -> OsString {
        let values = [(BATCH, self.batch), (ACCUM, self.accum.unwrap_or(1))];
        let (mut rest, mut filled) = (word.as_bytes(), Vec::new());
        while let Some(&byte) = rest.first() {
            let found = values.iter().find(|(name, _)| rest.starts_with(name.as_bytes()));
            match found {
                Some((_, value)) => filled.extend(value.to_string().bytes()),
                None => filled.push(byte),
            }
            rest = &rest[found.map_or(1, |(name, _)| name.len())..];
        }
        OsString::from_vec(filled)
    }
}

impl std::fmt::Display for Size {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "batch {}", self.batch)?;
        self.accum.map_or(Ok(()), |accum| write!(f, " x {accum} accumulation steps"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ladder(least: u32, most: u32, effective: Option<u32>) -> Vec<u32> {
        std::iter::successors(Size::largest(least, most, effective), |size| size.smaller(least))
            .inspect(|size| assert_eq!(size.accum.map(|accum| accum * size.batch), effective))
            .map(|size| size.batch)
            .collect()
    }

    #[test]
    fn sizes_halve_through_divisors_down_to_the_least() {
        assert_eq!(ladder(1, 13, None), [13, 6, 3, 1]);
        assert_eq!(ladder(5, 16, None), [16, 8, 5]);
        assert_eq!(ladder(1, 64, Some(90)), [45, 18, 9, 3, 1]);
        assert_eq!(ladder(7, 12, Some(60)), [12, 10]);
        assert_eq!(ladder(1, 500, Some(97)), [97, 1]);
        assert_eq!(ladder(2, 50, Some(97)), [0; 0]);
    }

    #[test]
    fn only_placeholders_are_filled() {
        let size = Size { batch: 8, accum: Some(4) };
        let filled = size.fill(OsStr::from_bytes(b"{\"b\":{batch}}\xff{accum}{batch}{other}"));
        assert_eq!(filled.as_bytes(), b"{\"b\":8}\xff48{other}");
    }
}
