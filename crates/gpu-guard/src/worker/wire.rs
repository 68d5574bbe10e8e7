//! What a worker and its parent say to each other, and the worker's end of that.
//!
//! A frame is the length of its body, as 8 bytes in little-endian order, and then the body. The
//! parent's bodies are requests. The worker's end with one byte that tells their kind.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use gpu_core::classify::{Class, Verdict};
use serde::{Deserialize, Serialize};

pub(super) const READY: u8 = 0;
pub(super) const REPLY: u8 = 1;
pub(super) const FAILURE: u8 = 2;

/// The classifier's rule for a message that says only that something failed.
const ANY_ERROR: &str = "error";

/// An error that the worker has survived.
#[derive(Serialize, Deserialize)]
pub(super) struct Complaint {
    pub(super) message: String,
    pub(super) detail: Vec<u8>,
    verdict: Option<SentVerdict>,
}

#[derive(Serialize, Deserialize)]
struct SentVerdict {
    class: String,
    rule: String,
    evidence: String,
    vendor: Option<String>,
    sizes: [Option<u64>; 5],
    advice: String,
}

impl From<Verdict> for SentVerdict {
    fn from(mut verdict: Verdict) -> Self {
        let sizes = sizes_of(&mut verdict).map(|size| *size);
        let Verdict { class, rule, evidence, vendor, advice, .. } = verdict;
        Self { class: class.to_string(), rule, evidence, vendor, sizes, advice }
    }
}

fn sizes_of(verdict: &mut Verdict) -> [&mut Option<u64>; 5] {
    let Verdict { requested_bytes, total_bytes, free_bytes, allocated_bytes, cached_bytes, .. } =
        verdict;
    [requested_bytes, total_bytes, free_bytes, allocated_bytes, cached_bytes]
}

impl Complaint {
    /// The worker's own verdict, if it names a cause. Otherwise stderr may know more.
    pub(super) fn definite_verdict(&mut self) -> Option<Verdict> {
        let sent = self.verdict.take()?;
        let class = sent.class.parse().ok()?;
        if class == Class::SuspectedOom || sent.rule == ANY_ERROR {
            return None;
        }
        let mut verdict = Verdict::new(class, sent.rule, sent.evidence);
        (verdict.vendor, verdict.advice) = (sent.vendor, sent.advice);
        sizes_of(&mut verdict).into_iter().zip(sent.sizes).for_each(|(size, sent)| *size = sent);
        Some(verdict)
    }
}

/// The worker's end of the line to its [`Worker`](super::Worker).
#[derive(Debug)]
pub struct Parent {
    socket: UnixStream,
    is_ready: bool,
}

impl Parent {
    /// Takes the line, which arrives as stdin, and leaves an empty stdin in its place.
    pub fn connect() -> io::Result<Self> {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        socket.peer_addr().map_err(|_| io::Error::other("this process is no worker"))?;
        rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
        Ok(Self { socket, is_ready: false })
    }

    /// Waits for the next request. `None` means that the worker should exit.
    ///
    /// The first call tells the parent that the worker has finished starting.
    pub fn receive(&mut self) -> io::Result<Option<Vec<u8>>> {
        if !std::mem::replace(&mut self.is_ready, true) {
            write_frame(&self.socket, &[&[READY]])?;
        }
        match read_frame(&self.socket) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
            other => other.map(Some),
        }
    }

    /// Answers the request.
    pub fn reply(&mut self, body: &[u8]) -> io::Result<()> {
        write_frame(&self.socket, &[body, &[REPLY]])
    }

    /// Answers the request with an error or, before the first one, says why the worker cannot
    /// start.
    ///
    /// `message` should hold the error's causes too. Unless `verdict` names a cause, the parent
    /// classifies it together with stderr. `detail` is for the caller, such as a pickled exception.
    pub fn fail(
        &mut self,
        message: &str,
        verdict: Option<Verdict>,
        detail: &[u8],
    ) -> io::Result<()> {
        let verdict = verdict.map(SentVerdict::from);
        let complaint = Complaint { message: message.into(), detail: detail.into(), verdict };
        let body = rmp_serde::to_vec(&complaint).map_err(io::Error::other)?;
        write_frame(&self.socket, &[&body, &[FAILURE]])
    }
}

pub(crate) fn write_frame(mut socket: &UnixStream, parts: &[&[u8]]) -> io::Result<()> {
    let length: usize = parts.iter().map(|part| part.len()).sum();
    socket.write_all(&(length as u64).to_le_bytes())?;
    parts.iter().try_for_each(|part| socket.write_all(part))
}

pub(crate) fn read_frame(socket: &UnixStream) -> io::Result<Vec<u8>> {
    Incoming::default().read(socket)
}

/// A frame that has partly arrived. It grows with what comes, whatever length is claimed.
#[derive(Default)]
pub(super) struct Incoming {
    header: Vec<u8>,
    body: Vec<u8>,
}

impl Incoming {
    /// Reads the rest. After `WouldBlock` it can be called again.
    pub(super) fn read(&mut self, socket: &UnixStream) -> io::Result<Vec<u8>> {
        fill(socket, &mut self.header, 8)?;
        let length = u64::from_le_bytes(self.header[..].try_into().unwrap_or_default());
        fill(socket, &mut self.body, length)?;
        Ok(std::mem::take(self).body)
    }
}

fn fill(socket: &UnixStream, buffer: &mut Vec<u8>, length: u64) -> io::Result<()> {
    socket.take(length - buffer.len() as u64).read_to_end(buffer)?;
    if buffer.len() as u64 == length { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}
