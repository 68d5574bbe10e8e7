//! A graph of random shape, with a model of what each launch does to its buffers.

use fastrand::Rng;
use gpu_core::{Graph, Result, Stream};

use super::Round;
use super::tracked::{End, Expected, Tracked};
use crate::check::{Check, KIB, MIB};

const MOST_STEPS: usize = 12;
/// Few sizes, so that a new buffer often lands on memory that the graph has used as scratch.
const SIZES: [usize; 5] = [100, 100, 4 * KIB, 4 * KIB, 2 * MIB];

/// One end of one of the graph's buffers.
type Window = (usize, End);

#[derive(Clone, Copy)]
enum Step {
    Fill(Window, u8),
    Copy { to: Window, from: Window },
}

/// A buffer that the graph was given or made.
struct Slot {
    /// `None` once dropped, inside the capture or later.
    tracked: Option<Tracked>,
    widths: [usize; 2],
    /// One that the capture made may share memory with scratch, so a launch forgets its contents.
    is_given: bool,
}

impl Slot {
    fn new(tracked: Tracked, is_given: bool) -> Self {
        let widths = [End::Head, End::Tail].map(|end| tracked.window(end).len());
        Self { tracked: Some(tracked), widths, is_given }
    }

    fn before_launch(&self) -> [Expected; 2] {
        let known = self.tracked.as_ref().filter(|_| self.is_given);
        known.map_or_else(|| self.widths.map(|width| vec![None; width]), |t| t.expected.clone())
    }
}

#[derive(Default)]
struct Shape {
    slots: Vec<Slot>,
    steps: Vec<Step>,
}

pub(super) struct RandomGraph {
    graph: Graph,
    shape: Shape,
}

impl RandomGraph {
    /// Captures random allocations, frees, fills and copies. `None` after a tolerated failure.
    pub(super) fn capture(
        round: &Round,
        rng: &mut Rng,
        given: Vec<Tracked>,
    ) -> Check<Option<Self>> {
        let mut shape = Shape::default();
        shape.slots.extend(given.into_iter().map(|tracked| Slot::new(tracked, true)));
        let before: Vec<_> = shape.slots.iter().map(Slot::before_launch).collect();
        let mut check = Ok(());
        let captured = round.gpu.capture(|stream| {
            for _ in 0..rng.usize(..=MOST_STEPS) {
                match rng.u8(..3) {
                    0 => {
                        let buffer = stream.alloc(SIZES[rng.usize(..SIZES.len())])?;
                        match Tracked::new(buffer, &round.ranges) {
                            Ok(tracked) => shape.slots.push(Slot::new(tracked, false)),
                            Err(overlap) => check = Err(overlap),
                        }
                    }
                    _ => shape.use_or_drop(rng, stream)?,
                }
            }
            Ok(())
        });
        check?;
        // Nothing has run yet.
        for slot in &mut shape.slots {
            slot.tracked.iter_mut().flat_map(|t| &mut t.expected).for_each(|end| end.fill(None));
        }
        shape.set_expected(before);
        Ok(round.tolerate(captured)?.map(|(graph, ())| Self { graph, shape }))
    }

    pub(super) fn launch(&mut self, stream: &Stream) -> Result<()> {
        self.graph.launch(stream)?;
        let mut contents: Vec<_> = self.shape.slots.iter().map(Slot::before_launch).collect();
        for &step in &self.shape.steps {
            match step {
                Step::Fill((slot, end), value) => contents[slot][end as usize].fill(Some(value)),
                Step::Copy { to, from } => {
                    let source = contents[from.0][from.1 as usize].clone();
                    let target = contents[to.0][to.1 as usize].iter_mut();
                    target.zip(source).for_each(|(ours, theirs)| *ours = theirs);
                }
            }
        }
        self.shape.set_expected(contents);
        Ok(())
    }

    /// The place of any buffer that is still alive. Emptying it drops the buffer.
    pub(super) fn any_buffer(&mut self, rng: &mut Rng) -> Option<&mut Option<Tracked>> {
        self.shape.any_window(rng).map(|(slot, _)| &mut self.shape.slots[slot].tracked)
    }
}

impl Shape {
    fn any_window(&self, rng: &mut Rng) -> Option<Window> {
        let live = (0..self.slots.len()).filter(|&at| self.slots[at].tracked.is_some());
        Some((rng.choice(live.collect::<Vec<_>>())?, End::any(rng)))
    }

    fn use_or_drop(&mut self, rng: &mut Rng, stream: &Stream) -> Result<()> {
        let Some(to) = self.any_window(rng) else { return Ok(()) };
        let Some(mut target) = self.slots[to.0].tracked.take() else { return Ok(()) };
        let from = self.any_window(rng).filter(|_| rng.bool());
        match from.and_then(|from| Some((from, self.slots[from.0].tracked.as_ref()?))) {
            Some((from, source)) => {
                target.copy(to.1, source, from.1, stream)?;
                self.steps.push(Step::Copy { to, from });
            }
            None => {
                let value = rng.u8(..);
                target.fill(to.1, value, stream)?;
                self.steps.push(Step::Fill(to, value));
            }
        }
        self.slots[to.0].tracked = Some(target).filter(|_| rng.u8(..3) > 0);
        Ok(())
    }

    fn set_expected(&mut self, contents: Vec<[Expected; 2]>) {
        for (slot, expected) in self.slots.iter_mut().zip(contents) {
            if let Some(tracked) = &mut slot.tracked {
                tracked.expected = expected;
            }
        }
    }
}
