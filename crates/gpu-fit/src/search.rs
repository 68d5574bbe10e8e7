//! Finds the largest batch that fits, in few dry runs.
//!
//! The need is close to a line in the batch size, so each run aims where the last two point.

use gpu_core::Result;

use crate::answer::TIGHT;
use crate::{Answer, Card, Recording};

/// Not 1, at which batch normalisation fails and tensors change their layout.
const FIRST_BATCH: u32 = 2;
/// A line through two small batches can point anywhere, and the host must build the batch.
const MOST_GROWTH: u32 = 32;
/// The search ends when its bounds are within one part in this many.
const PRECISION: u32 = 40;
const MOST_BATCH: u32 = 1 << 24;

/// What a search found.
#[derive(Debug)]
#[non_exhaustive]
pub struct Search {
    /// A batch that fits, where one more, or at most 2.5% more, does not. 0 if 1 is too many.
    pub largest_batch: u32,
    /// What ended the search, if it was not the card's memory.
    pub stopped_by: Option<String>,
    /// About the largest batch that is not tight.
    pub roomy_batch: u32,
    /// How many dry runs it took.
    pub runs: usize,
    /// The batch that was asked about, or else the largest, or else 1.
    pub batch: u32,
    /// The dry run at `batch`.
    pub recording: Recording,
    /// The answer at `batch`.
    pub answer: Answer,
}

struct Trial {
    batch: u32,
    recording: Recording,
    answer: Answer,
}

impl Trial {
    fn fits(&self) -> bool {
        self.answer.fits == Some(true)
    }

    /// How many bytes more it needs than `share` of what is available.
    fn excess(&self, share: f64) -> f64 {
        self.answer.needed_bytes as f64 - self.answer.available_bytes.unwrap_or(0) as f64 * share
    }
}

/// Searches with `run`, which makes a dry run at a batch size, starting from the `asked` one.
pub fn largest_batch(
    card: Card,
    asked: Option<u32>,
    mut run: impl FnMut(u32) -> Result<Recording>,
) -> Result<Search> {
    let mut trials: Vec<Trial> = Vec::new();
    let (mut fitting, mut too_many, mut stopped_by) = (0, None, None);
    let mut batch = asked.unwrap_or(FIRST_BATCH);
    let mut runs = 0;
    loop {
        runs += 1;
        let below = trials.iter().find(|trial| trial.batch == fitting);
        match (run(batch), below) {
            (Err(error), None) => return Err(error),
            (Err(error), Some(_)) => {
                too_many = Some(batch);
                stopped_by = Some(format!("at batch {batch}, {error}"));
            }
            (Ok(recording), Some(below)) if recording.passes == 0 && below.recording.passes > 0 => {
                too_many = Some(batch);
                stopped_by = Some(format!("at batch {batch} the script takes no step"));
            }
            (Ok(recording), Some(below)) if recording.has_sizes_of(&below.recording) => {
                stopped_by = Some(format!("batch {batch} allocates the same as batch {fitting}"));
                break;
            }
            (Ok(recording), _) => {
                let trial = Trial { batch, answer: Answer::new(&recording, Some(card)), recording };
                if trial.fits() {
                    fitting = batch;
                } else {
                    (too_many, stopped_by) = (Some(batch), None);
                }
                trials.push(trial);
            }
        }
        let step = (fitting / PRECISION).max(1);
        if too_many.unwrap_or(MOST_BATCH) <= fitting.saturating_add(step) {
            break;
        }
        batch = match too_many {
            Some(too_many) if stopped_by.is_some() => fitting.midpoint(too_many),
            _ => next_batch(&trials, fitting, too_many, step),
        };
    }
    let roomy = batch_needing(nearest_first(&trials, 1.0 - TIGHT), 1.0 - TIGHT);
    let roomy_batch = roomy.unwrap_or(fitting).min(fitting);
    let batch = asked.unwrap_or(fitting.max(1));
    let shown = trials.iter().position(|trial| trial.batch == batch).unwrap_or(0);
    let Trial { batch, recording, answer } = trials.swap_remove(shown);
    Ok(Search { largest_batch: fitting, stopped_by, roomy_batch, runs, batch, recording, answer })
}

/// Strictly between the bounds, and far enough from them that the next outcome can end the search.
fn next_batch(trials: &[Trial], fitting: u32, too_many: Option<u32>, step: u32) -> u32 {
    let nearest = nearest_first(trials, 1.0);
    let aim = batch_needing(nearest.iter().copied(), 1.0);
    let Some(too_many) = too_many else {
        let most = fitting.saturating_mul(MOST_GROWTH).min(MOST_BATCH);
        return aim.unwrap_or(most).clamp(fitting + step, most);
    };
    // Where the need bends, the trials below the bend point far beyond the bounds.
    let failing = nearest.iter().copied().filter(|trial| !trial.fits());
    let bounds = trials.iter().filter(|trial| [fitting, too_many].contains(&trial.batch));
    let aims = [aim, batch_needing(failing, 1.0), batch_needing(bounds, 1.0)];
    let aim = aims.into_iter().flatten().find(|aim| (fitting..too_many).contains(aim));
    let creeps = trials
        .last_chunk::<4>()
        .is_some_and(|last| fitting > 0 && last.iter().all(|trial| trial.fits() == last[0].fits()));
    let aim = aim.filter(|_| !creeps).unwrap_or(fitting.midpoint(too_many));
    aim.min(too_many - (aim / (PRECISION + 1)).max(1)).max(fitting + step)
}

fn nearest_first(trials: &[Trial], share: f64) -> Vec<&Trial> {
    let mut trials: Vec<_> = trials.iter().collect();
    trials.sort_by(|a, b| a.excess(share).abs().total_cmp(&b.excess(share).abs()));
    trials
}

/// Where the line through the first two trials reaches `share` of what is available.
fn batch_needing<'a>(trials: impl IntoIterator<Item = &'a Trial>, share: f64) -> Option<u32> {
    let mut points = trials.into_iter().map(|trial| (f64::from(trial.batch), trial.excess(share)));
    let ((first, first_excess), (second, second_excess)) = points.next().zip(points.next())?;
    let slope = (second_excess - first_excess) / (second - first);
    (slope > 0.0).then(|| (first - first_excess / slope) as u32)
}
