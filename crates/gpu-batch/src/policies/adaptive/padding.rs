//! Ending a batch early where the padding would cost more than another call.

/// Cuts are considered at about this many places, however many items there are.
const PLACES: usize = 256;

/// The size of the first batch in the cheapest way through `lengths`. A batch costs its padded
/// tokens and `call` more, and may hold `most(longest)` items.
pub(super) fn first_cut(lengths: &[usize], call: f64, most: impl Fn(usize) -> usize) -> usize {
    let stride = lengths.len().div_ceil(PLACES);
    let longest_of = |run: &[usize]| run.iter().copied().fold(1, usize::max);
    let runs: Vec<_> = lengths.chunks(stride).map(longest_of).map(|it| (it, most(it))).collect();
    // For each place, the least cost from there to the end, and the size that begins it.
    let mut cheapest = vec![(0.0, 0); runs.len() + 1];
    for start in (0..runs.len()).rev() {
        let (mut longest, mut best) = (runs[start], (f64::INFINITY, 0));
        for end in start..runs.len() {
            longest = longest.max(runs[end]);
            let size = lengths.len().min((end + 1) * stride) - start * stride;
            if end > start && size > longest.1 {
                break;
            }
            let cost = call + size as f64 * longest.0 as f64 + cheapest[end + 1].0;
            best = if cost <= best.0 { (cost, size) } else { best };
        }
        cheapest[start] = best;
    }
    cheapest[0].1
}
