//! Streams, events, and the work that is queued on them.

#![allow(clippy::undocumented_unsafe_blocks, reason = "the simulator checks all it is given")]

use gpu_core::Device;
use gpu_core::device::{RawEvent, RawStream};

use crate::{Machine, Outcome, Refusal};

/// Streams. No stream is ordered against another, the default one included.
impl Machine {
    /// Creates a stream.
    pub fn create_stream(&mut self, device: usize) -> Outcome<u64> {
        let raw = self.on(device, |sim| sim.create_stream())?;
        let handle = self.new_handle();
        self.streams.insert(handle, (device, raw));
        Ok(handle)
    }

    /// The stream that a null handle stands for on `device`.
    pub fn default_stream(&mut self, device: usize) -> Outcome<u64> {
        if let Some(&stream) = self.default_streams.get(&device) {
            return Ok(stream);
        }
        let stream = self.create_stream(device)?;
        self.default_streams.insert(device, stream);
        Ok(stream)
    }

    pub(crate) fn stream(&mut self, stream: u64) -> Outcome<(usize, RawStream)> {
        self.live(self.streams.get(&stream).copied(), "stream", stream)
    }

    /// The device of a live stream.
    pub fn device_of_stream(&mut self, stream: u64) -> Outcome<usize> {
        Ok(self.stream(stream)?.0)
    }

    /// Destroys a stream. Its work still runs.
    pub fn destroy_stream(&mut self, stream: u64) -> Outcome {
        let (device, raw) = self.running_stream(stream)?;
        let is_default = self.default_streams.get(&device) == Some(&stream);
        self.require(!is_default, "the default stream cannot be destroyed")?;
        let forget = |machine: &mut Self| _ = machine.streams.remove(&stream);
        self.release(device, |sim| unsafe { sim.destroy_stream(raw) }, forget)
    }

    /// Runs the stream's work.
    pub fn synchronize(&mut self, stream: u64) -> Outcome {
        let (device, raw) = self.running_stream(stream)?;
        self.on(device, self.waiting(|sim| unsafe { sim.synchronize(raw) }))
    }

    /// Runs the work of every stream of a device.
    pub fn synchronize_device(&mut self, device: usize) -> Outcome {
        let on_device = self.streams.iter().filter(|(_, entry)| entry.0 == device);
        for stream in on_device.map(|(&stream, _)| stream).collect::<Vec<_>>() {
            self.running_stream(stream)?;
        }
        self.sim(device).complete_all();
        if self.sim(device).is_lost() { Err(Refusal::Lost) } else { Ok(()) }
    }

    /// Whether all of the stream's work has run.
    pub fn is_idle(&mut self, stream: u64) -> Outcome<bool> {
        let (device, raw) = self.running_stream(stream)?;
        // Any call gives the device a chance to advance, and reports its loss.
        self.on(device, |sim| sim.memory())?;
        Ok(self.sim(device).is_idle(raw))
    }
}

/// Events. One that was never recorded counts as complete.
impl Machine {
    /// Creates an event.
    pub fn create_event(&mut self, device: usize) -> Outcome<u64> {
        let raw = self.on(device, |sim| sim.create_event())?;
        let handle = self.new_handle();
        self.events.insert(handle, (device, raw));
        Ok(handle)
    }

    fn event(&mut self, event: u64) -> Outcome<(usize, RawEvent)> {
        self.live(self.events.get(&event).copied(), "event", event)
    }

    /// The device of a live event.
    pub fn device_of_event(&mut self, event: u64) -> Outcome<usize> {
        Ok(self.event(event)?.0)
    }

    /// Destroys an event, which may be pending.
    pub fn destroy_event(&mut self, event: u64) -> Outcome {
        let (device, raw) = self.event(event)?;
        let forget = |machine: &mut Self| _ = machine.events.remove(&event);
        self.release(device, |sim| unsafe { sim.destroy_event(raw) }, forget)
    }

    /// Records an event on a stream of the same device.
    pub fn record(&mut self, event: u64, stream: u64) -> Outcome {
        let ((owner, event), (device, stream)) = (self.event(event)?, self.running_stream(stream)?);
        if owner != device {
            return Err(self.violation(Refusal::BadHandle, "the event is another device's"));
        }
        self.on(device, |sim| unsafe { sim.record(event, stream) })
    }

    /// Whether the event has completed.
    pub fn poll(&mut self, event: u64) -> Outcome<bool> {
        let (device, raw) = self.event(event)?;
        self.on(device, self.waiting(|sim| unsafe { sim.poll(raw) }))
    }

    /// Runs the work that the event stands for.
    pub fn wait(&mut self, event: u64) -> Outcome {
        let (device, raw) = self.event(event)?;
        self.on(device, self.waiting(|sim| unsafe { sim.wait(raw) }))
    }

    /// Makes a stream wait for an event. Another device's event is completed on the spot.
    pub fn queue_wait(&mut self, stream: u64, event: u64) -> Outcome {
        let ((owner, raw), (device, stream)) = (self.event(event)?, self.running_stream(stream)?);
        if owner != device {
            return self.wait(event);
        }
        self.on(device, |sim| unsafe { sim.queue_wait(stream, raw) })
    }
}

/// Work. A size of zero succeeds and does nothing.
impl Machine {
    /// Queues a copy to the device. One from pageable memory waits for the stream, and is made at
    /// once.
    ///
    /// # Safety
    ///
    /// Unless it is pinned, `from` is valid for reading `bytes`.
    pub unsafe fn copy_to_device(
        &mut self,
        to: u64,
        from: *const u8,
        bytes: u64,
        stream: u64,
    ) -> Outcome {
        let Some((device, raw)) = self.admit(stream, &[to], bytes)? else { return Ok(()) };
        if self.is_pinned_on(device, from) {
            return self.on(device, |sim| unsafe { sim.copy_to_device(to, from, bytes, raw) });
        }
        self.require(!from.is_null(), "the source is null")?;
        self.synchronize(stream)?;
        // SAFETY: the caller's promise.
        let source = unsafe { std::slice::from_raw_parts(from, bytes as usize) };
        self.on(device, |sim| sim.write(to, source))
    }

    /// Queues a copy to the host. One to pageable memory waits for the stream, and is made at once.
    ///
    /// # Safety
    ///
    /// Unless it is pinned, `to` is valid for writing `bytes`.
    pub unsafe fn copy_to_host(
        &mut self,
        to: *mut u8,
        from: u64,
        bytes: u64,
        stream: u64,
    ) -> Outcome {
        let Some((device, raw)) = self.admit(stream, &[from], bytes)? else { return Ok(()) };
        if self.is_pinned_on(device, to) {
            return self.on(device, |sim| unsafe { sim.copy_to_host(to, from, bytes, raw) });
        }
        self.require(!to.is_null(), "the destination is null")?;
        self.synchronize(stream)?;
        // SAFETY: the caller's promise, and the bytes are initialised before they are borrowed.
        let target = unsafe {
            to.write_bytes(0, bytes as usize);
            std::slice::from_raw_parts_mut(to, bytes as usize)
        };
        self.on(device, |sim| sim.read(from, target))
    }

    /// Queues a copy between two ranges to which the stream's device has access.
    pub fn copy_on_device(&mut self, to: u64, from: u64, bytes: u64, stream: u64) -> Outcome {
        let Some((device, raw)) = self.admit(stream, &[to, from], bytes)? else { return Ok(()) };
        let is_a_peers = |address| self.owner_of(address).is_some_and(|owner| owner != device);
        if is_a_peers(to) || is_a_peers(from) {
            return self.copy_between_devices(to, from, bytes, stream);
        }
        self.on(device, |sim| unsafe { sim.copy_on_device(to, from, bytes, raw) })
    }

    /// Copies between any two devices, with no need of access. It waits for the stream, and is
    /// made at once.
    pub fn copy_between_devices(&mut self, to: u64, from: u64, bytes: u64, stream: u64) -> Outcome {
        let owners = self.owner_of(to).zip(self.owner_of(from));
        let (target, source) = self.live(owners, "device memory at one end, such as", to)?;
        self.synchronize(stream)?;
        let mut contents = vec![0; bytes as usize];
        self.on(source, |sim| sim.read(from, &mut contents))?;
        self.on(target, |sim| sim.write(to, &contents))
    }

    /// Queues setting every byte of a range.
    pub fn fill(&mut self, address: u64, value: u8, bytes: u64, stream: u64) -> Outcome {
        let Some((device, raw)) = self.admit(stream, &[address], bytes)? else { return Ok(()) };
        self.on(device, |sim| unsafe { sim.fill(address, value, bytes, raw) })
    }

    /// The stream for work on the ranges at `starts`, or `None` if there is nothing to do.
    fn admit(
        &mut self,
        stream: u64,
        starts: &[u64],
        bytes: u64,
    ) -> Outcome<Option<(usize, RawStream)>> {
        let found = self.stream(stream)?;
        self.refuse_if_spoilt(stream)?;
        let is_granted = starts.iter().all(|&start| self.can_access(found.0, start, bytes));
        self.require(is_granted, "access to a mapping was never granted")?;
        Ok((bytes > 0).then_some(found))
    }
}
