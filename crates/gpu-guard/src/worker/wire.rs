//! What a worker and its parent say to each other, and the worker's end of that.
//!
//! A frame is the length of its body, as 8 bytes in little-endian order, and then the body. The
//! parent's bodies are requests. The worker's end with its readings, and one byte that tells
//! their kind.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use gpu_core::classify::{Class, Verdict};
use gpu_core::policy::{Headroom, Outcome};
use serde::{Deserialize, Serialize};

pub(super) const READY: u8 = 0;
pub(super) const REPLY: u8 = 1;
pub(super) const FAILURE: u8 = 2;

/// What the worker has measured: the peaks of the last call, and the room for the next.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Readings {
    room: Option<(u64, bool, Option<u64>, Option<u64>)>,
    peaks: (Option<u64>, Option<u64>),
}

impl Readings {
    /// The peaks of `outcome`, and the `room` that there is now.
    pub fn new(outcome: &Outcome, room: Option<Headroom>) -> Self {
        let room = room.map(|room| (room.available, room.uncontested, room.fatal, room.ample));
        Self { room, peaks: (outcome.peak, outcome.host_peak) }
    }

    pub(super) fn room(&self) -> Option<Headroom> {
        let (available, uncontested, fatal, ample) = self.room?;
        let room = Headroom::new(available).with_uncontested(uncontested);
        Some(room.with_fatal(fatal).with_ample(ample))
    }

    pub(super) fn add_to(&self, outcome: Outcome) -> Outcome {
        outcome.with_peak(self.peaks.0).with_host_peak(self.peaks.1)
    }

    /// Takes them off the end of a frame, where their length is the last byte.
    pub(super) fn split_from(frame: &mut Vec<u8>) -> Option<Self> {
        let length = frame.pop()?.into();
        rmp_serde::from_slice(&frame.split_off(frame.len().checked_sub(length)?)).ok()
    }
}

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
    diagnosis: Option<String>,
}

impl From<Verdict> for SentVerdict {
    fn from(mut verdict: Verdict) -> Self {
        let sizes = sizes_of(&mut verdict).map(|size| *size);
        let diagnosis = verdict.diagnosis.map(|diagnosis| diagnosis.name().into());
        let Verdict { class, rule, evidence, vendor, advice, .. } = verdict;
        Self { class: class.to_string(), rule, evidence, vendor, sizes, advice, diagnosis }
    }
}

fn sizes_of(verdict: &mut Verdict) -> [&mut Option<u64>; 5] {
    let Verdict { requested_bytes, total_bytes, free_bytes, allocated_bytes, cached_bytes, .. } =
        verdict;
    [requested_bytes, total_bytes, free_bytes, allocated_bytes, cached_bytes]
}

impl Complaint {
    /// The worker's own verdict, if it gave one.
    pub(super) fn verdict(&mut self) -> Option<Verdict> {
        let sent = self.verdict.take()?;
        let class: Class = sent.class.parse().ok()?;
        let mut verdict = Verdict::new(class, sent.rule, sent.evidence);
        (verdict.vendor, verdict.advice) = (sent.vendor, sent.advice);
        verdict.diagnosis = sent.diagnosis.and_then(|name| name.parse().ok());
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
            self.send(READY, &[], Readings::default())?;
        }
        match read_frame(&self.socket) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
            other => other.map(Some),
        }
    }

    /// Answers the request.
    pub fn reply(&mut self, body: &[u8], readings: Readings) -> io::Result<()> {
        self.send(REPLY, body, readings)
    }

    /// Answers the request with an error or, before the first one, says why the worker cannot
    /// start.
    ///
    /// `message` should hold the error's causes too. With no `verdict`, the parent
    /// classifies it together with stderr. `detail` is for the caller, such as a pickled exception.
    pub fn fail(
        &mut self,
        message: &str,
        verdict: Option<Verdict>,
        detail: &[u8],
        readings: Readings,
    ) -> io::Result<()> {
        let verdict = verdict.map(SentVerdict::from);
        let complaint = Complaint { message: message.into(), detail: detail.into(), verdict };
        let body = rmp_serde::to_vec(&complaint).map_err(io::Error::other)?;
        self.send(FAILURE, &body, readings)
    }

    fn send(&self, kind: u8, body: &[u8], readings: Readings) -> io::Result<()> {
        let readings = rmp_serde::to_vec(&readings).map_err(io::Error::other)?;
        write_frame(&self.socket, &[body, &readings, &[readings.len() as u8, kind]])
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
