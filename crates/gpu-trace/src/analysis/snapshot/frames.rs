//! A snapshot's call stacks, which make up most of its size.

use std::num::NonZeroU32;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::text;
use crate::analysis::pickle::{Pickle, Value};
use crate::analysis::stacks::{Frame, StackId, Stacks, UNKNOWN};

/// Converts each list of frames, and each frame, once.
pub(super) struct StackReader<'p> {
    pub(super) stacks: Stacks,
    /// By a value's identity: 1 more than the stack made of that list.
    lists: Vec<Option<NonZeroU32>>,
    /// By a value's identity: 1 more than the position in `frames` of that frame.
    dicts: Vec<Option<NonZeroU32>>,
    frames: IndexMap<(&'p str, u64, &'p str), Frame, RandomState>,
    known: HashMap<Box<[u32]>, StackId>,
    scratch: Vec<u32>,
}

impl<'p> StackReader<'p> {
    pub(super) fn new(pickle: &Pickle) -> Self {
        Self {
            stacks: Stacks::new(),
            lists: vec![None; pickle.len()],
            dicts: vec![None; pickle.len()],
            frames: IndexMap::default(),
            known: HashMap::default(),
            scratch: Vec::new(),
        }
    }

    /// The stack in the `frames` of an event or a block.
    pub(super) fn of(&mut self, holder: Value<'p>) -> StackId {
        let Some(frames) = holder.get("frames") else { return UNKNOWN };
        if let Some(cached) = self.lists[frames.identity()] {
            return cached.get() - 1;
        }
        self.scratch.clear();
        for frame in frames.items().into_iter().flatten() {
            let position = self.frame(frame);
            self.scratch.push(position);
        }
        let stack = self.known.get(&self.scratch[..]).copied().unwrap_or_else(|| {
            let frames: Vec<_> = self.scratch.iter().map(|&at| self.frames[at as usize]).collect();
            let stack = self.stacks.add(&frames);
            self.known.insert(self.scratch[..].into(), stack);
            stack
        });
        self.lists[frames.identity()] = NonZeroU32::new(stack + 1);
        stack
    }

    fn frame(&mut self, frame: Value<'p>) -> u32 {
        if let Some(cached) = self.dicts[frame.identity()] {
            return cached.get() - 1;
        }
        let line = frame.get("line").and_then(Value::int).unwrap_or(0).max(0) as u64;
        let (file, function) = (text(frame, "filename"), text(frame, "name"));
        let entry = self.frames.entry((file, line, function));
        let position = entry.index() as u32;
        entry.or_insert_with(|| self.stacks.frame(file, line, function));
        self.dicts[frame.identity()] = NonZeroU32::new(position + 1);
        position
    }
}
