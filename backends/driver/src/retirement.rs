//! Destroying streams later than their owners ask.

use std::collections::hash_map::{Entry, HashMap};

use gpu_core::device::{RawEvent, RawStream};
use gpu_core::{ErrorKind, Result};
use parking_lot::Mutex;

use crate::log_failure;

/// Streams that their owners are done with, but that the driver must not be told of yet.
///
/// [`Device::destroy_stream`](gpu_core::Device::destroy_stream) leaves a stream's work running and
/// its events usable. Some drivers block until the work ends, or look at the stream whenever one of
/// its events is queried, and a library that was lent a stream may still hold it. So a stream goes
/// only once nothing needs it.
#[derive(Debug, Default)]
pub struct Retirement(Mutex<Books>);

#[derive(Debug, Default)]
struct Books {
    recorded_on: HashMap<RawEvent, RawStream>,
    /// How many events stand on each stream that has any.
    events: HashMap<RawStream, usize>,
    retired: Vec<RawStream>,
}

impl Books {
    fn leave(&mut self, stream: Option<RawStream>) {
        if let Some(Entry::Occupied(mut count)) = stream.map(|stream| self.events.entry(stream)) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}

impl Retirement {
    /// Notes that an event now stands on `stream`. Only for a driver whose events need theirs.
    pub fn note_record(&self, event: RawEvent, stream: RawStream) {
        let books = &mut *self.0.lock();
        *books.events.entry(stream).or_default() += 1;
        let earlier = books.recorded_on.insert(event, stream);
        books.leave(earlier);
    }

    /// Runs `destroy`, which destroys `event`, while the event still keeps its stream.
    pub fn destroy_event<R>(&self, event: RawEvent, destroy: impl FnOnce() -> R) -> R {
        // The driver may hand the same handle to another thread as soon as it is destroyed.
        let stream = self.0.lock().recorded_on.remove(&event);
        let outcome = destroy();
        self.0.lock().leave(stream);
        outcome
    }

    /// Takes over a stream from its owner.
    pub fn retire(&self, stream: RawStream) {
        self.0.lock().retired.push(stream);
    }

    /// Offers `destroy` each retired stream that no event stands on. It returns whether it did
    /// destroy it. A stream that stays is offered again next time, unless its device is lost.
    pub fn sweep(&self, mut destroy: impl FnMut(RawStream) -> Result<bool>) {
        let mut offered: Vec<_> = {
            let Books { events, retired, .. } = &mut *self.0.lock();
            retired.extract_if(.., |stream| !events.contains_key(stream)).collect()
        };
        // The driver is called without the lock, so that other threads go on recording.
        offered.retain(|&stream| match destroy(stream) {
            Ok(is_destroyed) => !is_destroyed,
            Err(error) => {
                log_failure("destroy a stream", Err(&error));
                error.kind() != ErrorKind::DeviceLost
            }
        });
        if !offered.is_empty() {
            self.0.lock().retired.append(&mut offered);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offered(retirement: &Retirement, is_destroyed: bool) -> Vec<u64> {
        let mut streams = Vec::new();
        retirement.sweep(|stream| {
            streams.push(stream.0);
            Ok(is_destroyed)
        });
        streams
    }

    #[test]
    fn a_stream_is_offered_once_its_last_event_has_left_and_until_it_is_destroyed() {
        let retirement = Retirement::default();
        let (old, new) = (RawStream(1), RawStream(2));
        for event in [10, 10, 11] {
            retirement.note_record(RawEvent(event), old);
        }
        retirement.retire(old);
        retirement.note_record(RawEvent(10), new);
        assert_eq!(offered(&retirement, true), [0; 0]);

        retirement.destroy_event(RawEvent(11), || assert_eq!(offered(&retirement, true), [0; 0]));
        assert_eq!(offered(&retirement, false), [1]);
        assert_eq!(offered(&retirement, true), [1]);
        assert_eq!(offered(&retirement, true), [0; 0]);
    }
}
