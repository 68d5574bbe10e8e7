//! One user of the pool, and the things that it does.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_lite::future::block_on;
use gpu_core::pool::Sharing;
use gpu_core::{Buffer, Result, Stream};

use super::Round;
use super::graph::RandomGraph;
use super::tracked::{Claim, End, Sample, Tracked, compare};
use crate::check::{Check, MIB, PATIENCE, poll_once};
use crate::raw::Raw;

const STREAMS: usize = 3;
const MOST_BUFFERS: usize = 48;
const MOST_SAMPLES: usize = 24;
const MOST_IN_EXCHANGE: usize = 16;

type Operation = fn(&mut Actor<'_>) -> Check;

/// Each operation, with how often in about a thousand it is chosen.
const OPERATIONS: [(u32, Operation); 21] = [
    (270, |actor| actor.allocate()),
    (230, |actor| actor.free()),
    (120, |actor| actor.fill()),
    (120, |actor| actor.copy()),
    (50, |actor| actor.record_use()),
    (50, |actor| actor.hand_over()),
    (40, |actor| actor.sample()),
    (30, |actor| actor.upload()),
    (40, |actor| actor.use_graph_buffer()),
    (20, |actor| actor.launch()),
    (10, |actor| actor.hold_stream()),
    (6, |actor| actor.replace_stream()),
    (5, |actor| actor.capture()),
    (5, |actor| actor.link_streams()),
    (5, |actor| actor.synchronize()),
    (3, |actor| actor.allocate_async()),
    (2, |actor| actor.fill_all()),
    (2, |actor| actor.wait_async()),
    (2, |actor| actor.move_co_tenant()),
    (1, |actor| actor.trim()),
    (1, |actor| actor.round.gpu.verify()),
];

pub(super) struct Actor<'a> {
    round: &'a Round<'a>,
    rng: Rng,
    streams: Vec<Stream>,
    buffers: Vec<Tracked>,
    samples: VecDeque<Sample>,
    graph: Option<RandomGraph>,
    /// Memory taken from the device behind the pool's back.
    co_tenant: Option<(Claim, Raw)>,
}

impl<'a> Actor<'a> {
    pub(super) fn new(round: &'a Round<'a>, rng: Rng) -> Check<Self> {
        let streams = (0..STREAMS).map(|_| round.gpu.stream()).collect::<Result<_>>()?;
        let (buffers, samples, graph, co_tenant) = Default::default();
        Ok(Self { round, rng, streams, buffers, samples, graph, co_tenant })
    }

    pub(super) fn step(&mut self) -> Check {
        let mut ticket = self.rng.u32(..OPERATIONS.iter().map(|(weight, _)| weight).sum::<u32>());
        for (weight, operation) in OPERATIONS {
            match ticket.checked_sub(weight) {
                Some(rest) => ticket = rest,
                None => return operation(self),
            }
        }
        unreachable!("the ticket is below the sum of the weights")
    }

    /// Compares everything that the actor still has.
    pub(super) fn finish(mut self) -> Check {
        for tracked in std::mem::take(&mut self.buffers) {
            self.take_sample(&tracked, End::Head)?;
            self.take_sample(&tracked, End::Tail)?;
        }
        std::mem::take(&mut self.samples).into_iter().try_for_each(|sample| self.collect(sample))
    }

    fn attempt(&self, result: Result<()>) -> Check {
        self.round.tolerate(result).map(drop)
    }

    fn any_stream(&mut self) -> Stream {
        self.streams[self.rng.usize(..STREAMS)].clone()
    }

    fn any_end(&mut self) -> End {
        End::any(&mut self.rng)
    }

    /// Mostly small, with enough large ones to keep the pool near its limit.
    fn any_size(&mut self) -> usize {
        let bits = if self.rng.u8(..12) == 0 { self.rng.u32(19..25) } else { self.rng.u32(..19) };
        if self.rng.u8(..4) == 0 { 1 << bits } else { self.rng.usize(..1 << bits) }
    }

    fn take_any_buffer(&mut self) -> Option<Tracked> {
        self.rng.choice(0..self.buffers.len()).map(|at| self.buffers.swap_remove(at))
    }

    /// Does something to any buffer, at either end, on any stream, with any value.
    fn with_any_buffer(
        &mut self,
        action: impl FnOnce(&mut Tracked, End, u8, &Stream) -> Result<()>,
    ) -> Check {
        let Some(at) = self.rng.choice(0..self.buffers.len()) else { return Ok(()) };
        let (end, value, stream) = (self.any_end(), self.rng.u8(..), self.any_stream());
        let queued = action(&mut self.buffers[at], end, value, &stream);
        self.attempt(queued)
    }

    fn allocate(&mut self) -> Check {
        let buffer = self.any_stream().alloc(self.any_size());
        self.keep(buffer)
    }

    fn allocate_async(&mut self) -> Check {
        let (stream, bytes) = (self.any_stream(), self.any_size() * 4);
        if self.round.is_threaded && self.rng.bool() {
            let deadline = Instant::now() + Duration::from_micros(200);
            return self.keep(block_on(stream.alloc_until(bytes, deadline)));
        }
        // Cancelled if it has to wait. No clock decides that, so the round stays repeatable.
        let answer = poll_once(&mut Box::pin(stream.alloc_until(bytes, Instant::now() + PATIENCE)));
        answer.map_or(Ok(()), |buffer| self.keep(buffer))
    }

    /// Writes a new buffer at once, which is when its memory's last tenant could interfere.
    fn keep(&mut self, buffer: Result<Buffer>) -> Check {
        let Some(buffer) = self.round.tolerate(buffer)? else { return self.free() };
        let (home, value) = (buffer.stream().clone(), self.rng.u8(..));
        let mut tracked = Tracked::new(buffer, &self.round.ranges)?;
        self.attempt(tracked.fill(End::Head, value, &home))?;
        self.buffers.push(tracked);
        if self.buffers.len() > MOST_BUFFERS { self.free() } else { Ok(()) }
    }

    fn free(&mut self) -> Check {
        match self.take_any_buffer() {
            Some(tracked) if self.rng.u8(..5) == 0 => self.take_sample(&tracked, End::Head),
            _ => Ok(()),
        }
    }

    fn fill(&mut self) -> Check {
        self.with_any_buffer(Tracked::fill)
    }

    fn fill_all(&mut self) -> Check {
        self.with_any_buffer(|tracked, _, value, stream| tracked.fill_all(value, stream))
    }

    fn upload(&mut self) -> Check {
        self.with_any_buffer(Tracked::write)
    }

    fn record_use(&mut self) -> Check {
        self.with_any_buffer(|tracked, _, _, stream| tracked.buffer.record_use(stream))
    }

    fn copy(&mut self) -> Check {
        let (Some(source), from) = (self.take_any_buffer(), self.any_end()) else { return Ok(()) };
        self.with_any_buffer(|target, to, _, stream| target.copy(to, &source, from, stream))?;
        self.buffers.push(source);
        Ok(())
    }

    fn hand_over(&mut self) -> Check {
        let (given, exchange) = (self.take_any_buffer(), &self.round.exchange);
        let mut exchange = exchange.lock();
        exchange.extend(given);
        let taken = self.rng.usize(..MOST_IN_EXCHANGE);
        if taken < exchange.len() {
            self.buffers.push(exchange.swap_remove(taken));
        }
        Ok(())
    }

    fn sample(&mut self) -> Check {
        let (Some(tracked), end) = (self.take_any_buffer(), self.any_end()) else { return Ok(()) };
        self.take_sample(&tracked, end)?;
        self.buffers.push(tracked);
        Ok(())
    }

    /// The comparison comes much later, so that taking a sample does not drain the streams.
    fn take_sample(&mut self, tracked: &Tracked, end: End) -> Check {
        let sample = tracked.sample(end, &self.any_stream());
        self.samples.extend(self.round.tolerate(sample)?);
        let is_full = self.samples.len() > MOST_SAMPLES;
        self.samples.pop_front_if(|_| is_full).map_or(Ok(()), |oldest| self.collect(oldest))
    }

    fn collect(&self, Sample { transfer, expected }: Sample) -> Check {
        self.round.tally.comparisons.fetch_add(1, Relaxed);
        compare(&transfer.wait()?, &expected)
    }

    fn wait_async(&mut self) -> Check {
        let Some(Sample { transfer, expected }) = self.samples.pop_back() else { return Ok(()) };
        // Only a blocking wait releases held work by itself.
        self.round.gpu.release();
        let found = self.round.tolerate(block_on(transfer.into_future()))?;
        found.map_or(Ok(()), |found| compare(&found, &expected))
    }

    fn synchronize(&mut self) -> Check {
        Ok(self.any_stream().synchronize()?)
    }

    fn link_streams(&mut self) -> Check {
        let (leader, follower) = (self.any_stream(), self.any_stream());
        self.attempt(leader.record().and_then(|event| follower.wait_for(&event)))
    }

    fn hold_stream(&mut self) -> Check {
        self.round.gpu.hold(&self.any_stream())
    }

    fn replace_stream(&mut self) -> Check {
        let sharing = if self.rng.u8(..8) == 0 { Sharing::Isolated } else { Sharing::Shared };
        if let Some(stream) = self.round.tolerate(self.round.gpu.stream_with(sharing))? {
            self.streams[self.rng.usize(..STREAMS)] = stream;
        }
        Ok(())
    }

    fn capture(&mut self) -> Check {
        self.graph = None;
        if self.round.gpu.info().why_no_graphs().is_none() {
            let given = (0..self.rng.u8(..3)).filter_map(|_| self.take_any_buffer()).collect();
            self.graph = RandomGraph::capture(self.round, &mut self.rng, given)?;
        }
        Ok(())
    }

    fn launch(&mut self) -> Check {
        let stream = self.any_stream();
        let launched = self.graph.as_mut().map_or(Ok(()), |graph| graph.launch(&stream));
        self.attempt(launched)
    }

    /// Writes, reads or drops a buffer that the graph also reaches.
    fn use_graph_buffer(&mut self) -> Check {
        let Some(mut graph) = self.graph.take() else { return Ok(()) };
        if let Some(place) = graph.any_buffer(&mut self.rng) {
            let (end, value, stream) = (self.any_end(), self.rng.u8(..), self.any_stream());
            match (self.rng.u8(..20), place) {
                (0..8, Some(tracked)) => self.attempt(tracked.fill(end, value, &stream))?,
                (8..19, Some(tracked)) => self.take_sample(tracked, end)?,
                (_, place) => *place = None,
            }
        }
        self.graph = Some(graph);
        Ok(())
    }

    fn move_co_tenant(&mut self) -> Check {
        if self.co_tenant.take().is_some() {
            return Ok(());
        }
        let tenant = Raw::new(self.round.gpu.spy()?.clone());
        let taken = tenant.span(self.rng.usize(1..24) * MIB).map(|span| (span.address, span.bytes));
        if let Some(range) = self.round.tolerate(taken)? {
            self.co_tenant = Some((self.round.ranges.claim(range)?, tenant));
        }
        Ok(())
    }

    fn trim(&mut self) -> Check {
        let keep = self.rng.u64(..4) * 16 * MIB as u64;
        self.attempt(self.round.gpu.trim(keep).map(drop))
    }
}
