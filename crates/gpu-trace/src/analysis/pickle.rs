//! A reader for pickles of plain data. It has no way to import or call anything.
//!
//! Values live in one table and refer to each other by number, so a memoised value is stored once
//! however often it is used, and nothing recurses. Opcodes are those of CPython's `pickletools`.

use std::io::{self, BufRead, Read};

use gpu_core::{Error, Result};

use crate::analysis::input::{HOW_TO_RECORD, checkpoint, unreadable};

/// A snapshot nests 8 deep.
const DEEPEST: u8 = 64;
/// Values waiting for their container. PyTorch's C++ pickler queues a whole list at once.
const MOST_WAITING: usize = 1 << 25;
/// Only this many of a dict's keys are searched, and this much of a text is kept, so that using
/// one large value many times costs no more than using a small one.
const MOST_KEYS: usize = 256;
const LONGEST_TEXT: u64 = 1024;
/// The number that opens a file in `torch.save`'s older format.
const TORCH_SAVE_MAGIC: [u8; 10] = *b"\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

type Id = u32;

enum Node {
    /// `None`, a float, bytes or a huge integer: nothing that a snapshot's figures need.
    Other,
    /// Also a boolean. Numbers from 2^63 keep their bits.
    Int(i64),
    Text(Box<str>),
    /// Also a tuple or a set.
    List(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
}

#[derive(Clone, Copy, Default)]
struct Nesting {
    height: u8,
    /// A pickler fills a container before it puts it in another, unless there is a cycle.
    is_contained: bool,
}

/// A whole pickle.
pub(crate) struct Pickle {
    nodes: Vec<Node>,
    root: Id,
    references: usize,
}

impl Pickle {
    pub(crate) fn read(input: impl BufRead) -> Result<Self> {
        let mut machine = Machine {
            input,
            nodes: Vec::new(),
            nesting: Vec::new(),
            stack: Vec::new(),
            marks: Vec::new(),
            memo: Vec::new(),
            references: 0,
        };
        let root = machine.run()?;
        Ok(Self { nodes: machine.nodes, root, references: machine.references })
    }

    pub(crate) fn root(&self) -> Value<'_> {
        Value { nodes: &self.nodes, id: self.root }
    }

    /// How many values there are. Every [`Value::identity`] is below this.
    pub(crate) fn len(&self) -> usize {
        self.nodes.len()
    }

    /// The summed length of all containers, each counted once.
    pub(crate) fn references(&self) -> usize {
        self.references
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Value<'a> {
    nodes: &'a [Node],
    id: Id,
}

impl<'a> Value<'a> {
    /// The same for every use of a memoised value.
    pub(crate) fn identity(self) -> usize {
        self.id as usize
    }

    pub(crate) fn int(self) -> Option<i64> {
        if let Node::Int(int) = self.nodes[self.identity()] { Some(int) } else { None }
    }

    pub(crate) fn text(self) -> Option<&'a str> {
        if let Node::Text(text) = &self.nodes[self.identity()] { Some(text) } else { None }
    }

    pub(crate) fn items(self) -> Option<impl ExactSizeIterator<Item = Self>> {
        let Node::List(items) = &self.nodes[self.identity()] else { return None };
        Some(items.iter().map(move |&id| Self { id, ..self }))
    }

    pub(crate) fn get(self, key: &str) -> Option<Self> {
        let Node::Dict(entries) = &self.nodes[self.identity()] else { return None };
        let is_key = |id| Self { id, ..self }.text() == Some(key);
        entries
            .chunks_exact(2)
            .take(MOST_KEYS)
            .find(|entry| is_key(entry[0]))
            .map(|entry| Self { id: entry[1], ..self })
    }
}

struct Machine<R> {
    input: R,
    nodes: Vec<Node>,
    nesting: Vec<Nesting>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: Vec<Id>,
    references: usize,
}

impl<R: BufRead> Machine<R> {
    fn run(&mut self) -> Result<Id> {
        loop {
            match self.bytes::<1>()?[0] {
                b'h' => self.number::<1>().and_then(|index| self.recall(index)), // BINGET
                b'j' => self.number::<4>().and_then(|index| self.recall(index)), // LONG_BINGET
                0x94 => self.memorize(self.memo.len() as u64),                   // MEMOIZE
                b'q' => self.number::<1>().and_then(|index| self.memorize(index)), // BINPUT
                b'r' => self.number::<4>().and_then(|index| self.memorize(index)), // LONG_BINPUT

                b'K' => self.number::<1>().and_then(|n| self.int(n as i64)), // BININT1
                b'M' => self.number::<2>().and_then(|n| self.int(n as i64)), // BININT2
                b'J' => self.number::<4>().and_then(|n| self.int((n as i32).into())), // BININT
                0x8a => self.long(),                                         // LONG1
                0x88 => self.int(1),                                         // NEWTRUE
                0x89 => self.int(0),                                         // NEWFALSE
                b'N' => self.make(Node::Other),                              // NONE
                b'G' => self.bytes::<8>().and_then(|_| self.make(Node::Other)), // BINFLOAT

                0x8c | b'U' => self.text::<1>(), // SHORT_BINUNICODE, SHORT_BINSTRING
                b'X' | b'T' => self.text::<4>(), // BINUNICODE, BINSTRING
                0x8d => self.text::<8>(),        // BINUNICODE8
                b'C' => self.blob::<1>(),        // SHORT_BINBYTES
                b'B' => self.blob::<4>(),        // BINBYTES
                0x8e | 0x96 => self.blob::<8>(), // BINBYTES8, BYTEARRAY8

                b'(' => self.mark(),                                     // MARK
                b'}' => self.make(Node::Dict(Vec::new())),               // EMPTY_DICT
                b']' | b')' | 0x8f => self.make(Node::List(Vec::new())), // EMPTY_LIST, _TUPLE, _SET
                b'a' => self.last(1).and_then(|from| self.fill(from)),   // APPEND
                b's' => self.last(2).and_then(|from| self.fill(from)),   // SETITEM
                // APPENDS, SETITEMS, ADDITEMS
                b'e' | b'u' | 0x90 => self.marked().and_then(|from| self.fill(from)),
                b't' | 0x91 => self.marked().and_then(|from| self.tuple(from)), // TUPLE, FROZENSET
                // TUPLE1, TUPLE2, TUPLE3
                op @ 0x85..=0x87 => self.last((op - 0x84).into()).and_then(|from| self.tuple(from)),

                0x80 => self.protocol(),                             // PROTO
                0x95 => self.bytes::<8>().map(drop),                 // FRAME
                b'.' => return self.stack.pop().ok_or_else(damaged), // STOP
                b'0' | b'1' => Err(cyclic()),                        // POP, POP_MARK
                b'c' => Err(self.global()),                          // GLOBAL
                0x93 => Err(self.stack_global()),                    // STACK_GLOBAL
                op => Err(Error::invalid_input(format!(
                    "the pickle is damaged, or holds more than plain data (opcode {op:#04x})"
                ))),
            }?;
        }
    }

    #[inline]
    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.input.read_exact(&mut bytes).map_err(unreadable)?;
        Ok(bytes)
    }

    #[inline]
    fn number<const N: usize>(&mut self) -> Result<u64> {
        let mut wide = [0; 8];
        wide[..N].copy_from_slice(&self.bytes::<N>()?);
        Ok(u64::from_le_bytes(wide))
    }

    fn skip(&mut self, length: u64) -> Result<()> {
        let skipped = io::copy(&mut self.input.by_ref().take(length), &mut io::sink());
        if skipped.map_err(unreadable)? < length {
            return Err(unreadable(io::ErrorKind::UnexpectedEof.into()));
        }
        Ok(())
    }

    fn protocol(&mut self) -> Result<()> {
        match self.number::<1>()? {
            2..=5 => Ok(()),
            other => {
                Err(Error::invalid_input(format!("pickle protocol {other} is not one of 2 to 5")))
            }
        }
    }

    fn int(&mut self, int: i64) -> Result<()> {
        self.make(Node::Int(int))
    }

    fn long(&mut self) -> Result<()> {
        let mut buffer = [0; 255];
        let digits = &mut buffer[..self.number::<1>()? as usize];
        self.input.read_exact(digits).map_err(unreadable)?;
        let sign = -i64::from(digits.last().is_some_and(|&top| top >= 0x80));
        match *digits {
            _ if *digits == TORCH_SAVE_MAGIC => Err(checkpoint("torch.save's older format")),
            _ if digits.len() > 9 => self.make(Node::Other),
            [_, _, _, _, _, _, _, _, 1..=255] => self.make(Node::Other),
            _ => self.int(digits.iter().rfold(sign, |int, &digit| int << 8 | i64::from(digit))),
        }
    }

    fn text<const N: usize>(&mut self) -> Result<()> {
        let length = self.number::<N>()?;
        let mut kept = vec![0; length.min(LONGEST_TEXT) as usize];
        self.input.read_exact(&mut kept).map_err(unreadable)?;
        if length > LONGEST_TEXT {
            self.skip(length - LONGEST_TEXT)?;
        }
        self.make(Node::Text(String::from_utf8_lossy(&kept).into()))
    }

    fn blob<const N: usize>(&mut self) -> Result<()> {
        self.number::<N>().and_then(|length| self.skip(length))?;
        self.make(Node::Other)
    }

    #[inline]
    fn make(&mut self, node: Node) -> Result<()> {
        let id = self.add(node)?;
        self.push(id)
    }

    #[inline]
    fn add(&mut self, node: Node) -> Result<Id> {
        let id = Id::try_from(self.nodes.len())
            .map_err(|_| Error::invalid_input("the pickle has more than 2^32 values"))?;
        self.nodes.push(node);
        self.nesting.push(Nesting::default());
        Ok(id)
    }

    #[inline]
    fn push(&mut self, id: Id) -> Result<()> {
        if self.stack.len() == MOST_WAITING {
            return Err(Error::invalid_input("the pickle nests or queues more than 2^25 values"));
        }
        self.stack.push(id);
        Ok(())
    }

    #[inline]
    fn recall(&mut self, index: u64) -> Result<()> {
        self.push(*self.memo.get(index as usize).ok_or_else(damaged)?)
    }

    /// Picklers number their memo in order, from 0 or from 1.
    #[inline]
    fn memorize(&mut self, index: u64) -> Result<()> {
        let (top, index) = (*self.stack.last().ok_or_else(damaged)?, index as usize);
        if index > self.memo.len() + 1 {
            return Err(damaged());
        }
        self.memo.resize(self.memo.len().max(index + 1), top);
        self.memo[index] = top;
        Ok(())
    }

    fn mark(&mut self) -> Result<()> {
        self.marks.push(self.stack.len());
        if self.marks.len() > DEEPEST.into() { Err(too_deep()) } else { Ok(()) }
    }

    /// Where the values since the latest mark start.
    fn marked(&mut self) -> Result<usize> {
        self.marks.pop().filter(|&from| from <= self.stack.len()).ok_or_else(damaged)
    }

    /// Where the latest `count` values start.
    fn last(&self, count: usize) -> Result<usize> {
        self.stack.len().checked_sub(count).ok_or_else(damaged)
    }

    fn tuple(&mut self, from: usize) -> Result<()> {
        let tuple = self.add(Node::List(Vec::new()))?;
        self.move_into(tuple, from)?;
        self.push(tuple)
    }

    /// Moves the stack's values from `from` on into the container below them.
    fn fill(&mut self, from: usize) -> Result<()> {
        self.move_into(self.stack[from.checked_sub(1).ok_or_else(damaged)?], from)
    }

    fn move_into(&mut self, container: Id, from: usize) -> Result<()> {
        let (values, mut height) = (&self.stack[from..], 0);
        for &value in values {
            let nesting = &mut self.nesting[value as usize];
            nesting.is_contained = true;
            height = height.max(nesting.height + 1);
        }
        match &mut self.nesting[container as usize] {
            Nesting { is_contained: true, .. } => return Err(cyclic()),
            _ if height > DEEPEST => return Err(too_deep()),
            nesting => nesting.height = nesting.height.max(height),
        }
        match &mut self.nodes[container as usize] {
            Node::List(items) => items.extend_from_slice(values),
            Node::Dict(entries) if values.len() % 2 == 0 => entries.extend_from_slice(values),
            _ => return Err(damaged()),
        }
        self.references += values.len();
        self.stack.truncate(from);
        Ok(())
    }

    fn global(&mut self) -> Error {
        let lines = self.input.by_ref().take(256).lines().take(2);
        import_refused(&lines.map_while(Result::ok).collect::<Vec<_>>().join("."))
    }

    fn stack_global(&self) -> Error {
        let names = &self.stack[self.stack.len().saturating_sub(2)..];
        let names = names.iter().filter_map(|&id| Value { nodes: &self.nodes, id }.text());
        import_refused(&names.collect::<Vec<_>>().join("."))
    }
}

#[cold]
fn import_refused(name: &str) -> Error {
    let name: String = name.chars().take(80).collect();
    Error::invalid_input(format!(
        "the pickle holds a Python object ({name:?}), as a model checkpoint does. A memory \
         snapshot is plain data, and nothing else is ever loaded. To make one, {HOW_TO_RECORD}"
    ))
}

#[cold]
fn damaged() -> Error {
    Error::invalid_input("the pickle is damaged")
}

#[cold]
fn cyclic() -> Error {
    Error::invalid_input(
        "the pickle refers to itself: a container holds itself, as no snapshot does",
    )
}

#[cold]
fn too_deep() -> Error {
    Error::invalid_input(format!("the pickle is nested deeper than the limit of {DEEPEST} levels"))
}
