//! Work that runs as a graph where it can, and gives the same results where it cannot.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;

use self::sealed::{Identify, Identity};
use crate::submission::refuse_inside_a_submission;
use crate::{Buffer, Context, Error, Graph, Pod, Result, Slice, SliceMut, Stream};

/// Enough for buffers that take turns. Each graph keeps its scratch memory.
const MOST_GRAPHS: usize = 4;

/// Work that runs as a graph where the capture gate allows, and plainly elsewhere.
#[derive(Debug, Default)]
pub struct Repeatable {
    /// The most recently launched comes first.
    captures: VecDeque<Captured>,
    was_captured: bool,
}

#[derive(Debug)]
struct Captured {
    context: Context,
    identity: Identity,
    graph: Graph,
}

impl Repeatable {
    /// Work that has not run yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Queues `work` on `stream` once. It must keep to what [`Context::capture`] allows.
    ///
    /// The work is a function, so it can reach nothing but its [`Arguments`]. A graph is launched
    /// again only for the same function and arguments; others are captured afresh.
    pub fn replay<A: Arguments, E: From<Error>>(
        &mut self,
        stream: &Stream,
        arguments: A,
        work: fn(&Stream, A) -> Result<(), E>,
    ) -> Result<(), E> {
        // Refused on every device, so that a program does not come to depend on a closed gate.
        stream.refuse_while_capturing("replay work")?;
        refuse_inside_a_submission("replay work")?;
        let context = stream.context();
        self.was_captured = context.info().why_no_graphs().is_none();
        if !self.was_captured {
            return work(stream, arguments);
        }

        let mut identity = Identity { words: vec![work as usize as u64], kept: Vec::new() };
        arguments.identify(&mut identity);
        let is_same = |c: &Captured| c.context == *context && c.identity.words == identity.words;
        let known = self.captures.iter().position(is_same).and_then(|at| self.captures.remove(at));
        let captured = match known {
            Some(captured) => captured,
            None => {
                self.captures.retain(|captured| !captured.graph.outlives_a_buffer());
                self.captures.truncate(MOST_GRAPHS - 1);
                let (graph, ()) = context.capture(|capturing| work(capturing, arguments))?;
                Captured { context: context.clone(), identity, graph }
            }
        };
        self.captures.push_front(captured);
        Ok(self.captures[0].graph.launch(stream)?)
    }

    /// Queues `work` on `stream` once, plainly: nothing can tell whether a closure still uses the
    /// buffers that a graph would have recorded.
    #[deprecated(note = "it never captures; `replay` does, given the buffers as arguments")]
    pub fn run<E: From<Error>>(
        &mut self,
        stream: &Stream,
        work: impl FnOnce(&Stream) -> Result<(), E>,
    ) -> Result<(), E> {
        self.was_captured = false;
        work(stream)
    }

    /// Whether the latest call ran as a graph.
    pub fn is_captured(&self) -> bool {
        self.was_captured
    }
}

/// What [`Repeatable::replay`] can pass to its work.
///
/// | Argument | Is the same if it has |
/// |---|---|
/// | `&Buffer`, `&mut Buffer`, [`Slice`], [`SliceMut`] | The same memory, whatever it holds |
/// | A number or a `bool` | The same value |
/// | `&Arc<T>`, for a kernel or for weights | The same `Arc`, whose contents must not change |
/// | A tuple of up to eight of these, or `()` | The same parts |
pub trait Arguments: Identify {}

impl<A: Identify> Arguments for A {}

mod sealed {
    use super::*;

    #[derive(Debug)]
    pub struct Identity {
        pub(super) words: Vec<u64>,
        /// What must stay alive so that nothing else takes its address.
        pub(super) kept: Vec<Arc<dyn Any + Send + Sync>>,
    }

    pub trait Identify {
        fn identify(&self, identity: &mut Identity);
    }
}

// A graph keeps the buffers that it uses, so no other can come to have their addresses.
impl<T: Pod> Identify for Slice<'_, T> {
    fn identify(&self, identity: &mut Identity) {
        identity.words.extend([self.start_address(), self.len() as u64]);
    }
}

impl<T: Pod> Identify for SliceMut<'_, T> {
    fn identify(&self, identity: &mut Identity) {
        self.0.identify(identity);
    }
}

impl<T: Pod> Identify for &Buffer<T> {
    fn identify(&self, identity: &mut Identity) {
        Slice::from(*self).identify(identity);
    }
}

impl<T: Pod> Identify for &mut Buffer<T> {
    fn identify(&self, identity: &mut Identity) {
        Slice::from(&**self).identify(identity);
    }
}

impl<T: Any + Send + Sync> Identify for &Arc<T> {
    fn identify(&self, identity: &mut Identity) {
        identity.words.push(Arc::as_ptr(self).addr() as u64);
        identity.kept.push(Arc::<T>::clone(self));
    }
}

macro_rules! values {
    ($($Value:ty),* => |$value:ident| $word:expr) => {$(
        impl Identify for $Value {
            fn identify(&self, identity: &mut Identity) {
                let $value = *self;
                identity.words.push($word as u64);
            }
        }
    )*};
}

values!(bool, u8, u16, u32, u64, usize, i8, i16, i32, i64, isize => |value| value);
values!(f32, f64 => |value| value.to_bits());

macro_rules! tuples {
    ($(($($Part:ident $index:tt),*))*) => {$(
        #[allow(unused_variables)]
        impl<$($Part: Identify),*> Identify for ($($Part,)*) {
            fn identify(&self, identity: &mut Identity) {
                $(self.$index.identify(identity);)*
            }
        }
    )*};
}

tuples! {
    ()
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}
