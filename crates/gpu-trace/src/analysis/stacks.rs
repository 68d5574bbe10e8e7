//! Call stacks, reduced to the line of the user's own code that they are charged to.

use std::fmt;

use indexmap::IndexSet;
use serde::Serialize;

use crate::analysis::paths::{Owner, normalise, owner_of};

/// An index into [`Stacks`]. Equal stacks have equal ids.
pub(crate) type StackId = u32;
/// An index into [`Stacks`]. Many stacks share a line.
pub(crate) type LineId = u32;

/// Stands for a stack, and a line, that was not recorded.
pub(crate) const UNKNOWN: u32 = 0;
/// The same for a block that is older than the recording, and known only from its free.
pub(crate) const EARLIER: u32 = 1;

/// Functions of PyTorch and its ecosystem that loop over a model's layers or parameters.
const MODEL_WALKS: [&str; 5] =
    ["_apply", "_call_impl", "backward", "from_pretrained", "load_state_dict"];

/// A place in a program's source.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub struct SourceLine {
    /// The path as the program knew it. Empty if there is no source to name.
    pub file: String,
    /// The line number, or 0.
    pub line: u64,
    /// The enclosing function, where it is known. Without a file, what is known instead.
    pub function: String,
}

impl fmt::Display for SourceLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Names come from a file, and must not be able to steer a terminal.
        let [file, function] =
            [&self.file, &self.function].map(|name| name.replace(char::is_control, "\u{fffd}"));
        match (file.as_str(), function.as_str()) {
            ("", function) => write!(f, "({function})"),
            (file, "") => write!(f, "{file}:{}", self.line),
            (file, function) => write!(f, "{file}:{} in {function}", self.line),
        }
    }
}

/// What one frame says about the stack that it is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Frame {
    pub(crate) line: LineId,
    owner: Owner,
    role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Role {
    Plain,
    Model,
    Autograd,
}

/// Whether a stack can come round many times within one step of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Depth {
    /// Nothing says so.
    Step,
    /// It is in a layer of a model, or in a loop over a model's parts.
    Inner,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Stack {
    pub(crate) line: LineId,
    pub(crate) depth: Depth,
}

#[derive(Clone, Debug)]
pub(crate) struct Stacks {
    lines: IndexSet<SourceLine>,
    stacks: Vec<Stack>,
}

impl Stacks {
    pub(crate) fn new() -> Self {
        let mut stacks = Self { lines: IndexSet::new(), stacks: Vec::new() };
        for label in ["no stack recorded", "allocated before the recording"] {
            let line = stacks.intern("", 0, label);
            stacks.push(Stack { line, depth: Depth::Inner });
        }
        stacks
    }

    pub(crate) fn get(&self, id: StackId) -> Stack {
        self.stacks[id as usize]
    }

    pub(crate) fn line(&self, id: LineId) -> &SourceLine {
        &self.lines[id as usize]
    }

    pub(crate) fn line_count(&self) -> usize {
        self.lines.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.stacks.len() == EARLIER as usize + 1
    }

    /// Whether any stack is known to lie within a model.
    pub(crate) fn show_a_model(&self) -> bool {
        self.stacks[EARLIER as usize + 1..].iter().any(|stack| stack.depth == Depth::Inner)
    }

    /// Adds a stack of which only the caller is known.
    pub(crate) fn add_site(&mut self, file: &str, line: u64) -> StackId {
        let line = self.intern(file, line, "");
        self.push(Stack { line, depth: Depth::Step })
    }

    pub(crate) fn frame(&mut self, file: &str, line: u64, function: &str) -> Frame {
        let path = normalise(file);
        let owner = owner_of(&path, function);
        let role = match owner {
            Owner::Native if function.starts_with("torch::autograd::Engine::") => Role::Autograd,
            Owner::Library | Owner::User if function == "forward" => Role::Model,
            Owner::Library if MODEL_WALKS.contains(&function) => Role::Model,
            Owner::Library if path.contains("/torch/optim/") => Role::Model,
            _ => Role::Plain,
        };
        let line = if owner == Owner::Native { UNKNOWN } else { self.intern(file, line, function) };
        Frame { line, owner, role }
    }

    /// Adds a stack, given innermost frame first.
    pub(crate) fn add(&mut self, frames: &[Frame]) -> StackId {
        let line = match frames.iter().min_by_key(|frame| frame.owner) {
            Some(frame) if frame.owner != Owner::Native => frame.line,
            // The backward pass runs on a thread that has no Python frames.
            _ if frames.iter().any(|frame| frame.role == Role::Autograd) => {
                self.intern("", 0, "backward pass")
            }
            _ => return UNKNOWN,
        };
        let is_inner = frames.iter().any(|frame| frame.role != Role::Plain);
        let depth = if is_inner { Depth::Inner } else { Depth::Step };
        self.push(Stack { line, depth })
    }

    fn push(&mut self, stack: Stack) -> StackId {
        self.stacks.push(stack);
        (self.stacks.len() - 1) as StackId
    }

    fn intern(&mut self, file: &str, line: u64, function: &str) -> LineId {
        let line = SourceLine { file: file.into(), line, function: function.into() };
        self.lines.insert_full(line).0 as LineId
    }
}
