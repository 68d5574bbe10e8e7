//! What a dry run saw. `python/ledger.py` writes it, as JSON.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Settings;

/// A script's requests to PyTorch's allocator, in order.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Recording {
    /// Every allocation. Events name them by position.
    pub blocks: Vec<Block>,
    /// What happened to them.
    pub events: Vec<Event>,
    /// The user's lines. Blocks name them by position.
    pub sites: Vec<Site>,
    /// How the script set up the allocator.
    pub settings: Settings,
    /// The share of the card that the script held its allocator to, if it did.
    pub memory_fraction: Option<f64>,
    /// How many forward and backward passes ran.
    pub passes: u64,
    /// Whether the script reached its end.
    pub is_complete: bool,
    /// What had to be invented.
    pub guesses: Vec<Note>,
    /// The parts of the script that did not run.
    pub unseen: Vec<Note>,
}

/// One allocation.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct Block {
    /// The size asked for.
    pub bytes: u64,
    /// The stream that was current.
    pub stream: u16,
    /// A position in [`Recording::sites`].
    pub site: usize,
    /// What the memory is for.
    pub role: Role,
    /// Whether the caller does without it when memory is short, as cuDNN does.
    pub optional: bool,
}

/// What a block is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Parameters and buffers.
    Weights,
    /// The parameters' gradients.
    Gradients,
    /// What an optimizer keeps between steps.
    OptimizerState,
    /// Whatever else is there when a forward pass ends or a backward pass starts.
    Activations,
    /// What comes and goes in between, and the libraries' workspaces.
    #[default]
    Temporaries,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Weights => "weights",
            Self::Gradients => "gradients",
            Self::OptimizerState => "optimizer state",
            Self::Activations => "activations",
            Self::Temporaries => "temporaries",
        })
    }
}

/// One request. Blocks are positions in [`Recording::blocks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    /// The block is allocated.
    Alloc(usize),
    /// `record_stream`: once freed, the block waits for this stream.
    Use(usize, u16),
    /// The block is freed.
    Free(usize),
    /// The work queued on this stream, or on all of them, has finished.
    Sync(Option<u16>),
    /// `torch.cuda.empty_cache()`.
    EmptyCache,
}

/// A line of the user's own code.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Site {
    /// Relative to the working directory, if it lies within.
    pub file: String,
    /// Counted from 1.
    pub line: u32,
    /// The enclosing function.
    pub function: String,
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

/// Something that the reader of an answer should know.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Note {
    /// The user's line, as `file:line`.
    pub at: String,
    /// What happened there.
    pub what: String,
}

impl Recording {
    /// Whether both asked for the same sizes, however often.
    pub(crate) fn has_sizes_of(&self, other: &Self) -> bool {
        let sizes = |of: &Self| of.blocks.iter().map(|block| block.bytes).collect::<BTreeSet<_>>();
        sizes(self) == sizes(other)
    }
}
