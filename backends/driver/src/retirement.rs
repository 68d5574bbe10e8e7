//! Destroying streams later than their owners ask.

use std::collections::HashMap;

use gpu_core::device::{RawEvent, RawStream};
use parking_lot::Mutex;

/// Streams that their owners are done with, but that the driver must not be told of yet.
///
/// [`Device::destroy_stream`](gpu_core::Device::destroy_stream) leaves a stream's work running and
/// its events usable. Some drivers block until the work ends, and look at the stream whenever one
/// of its events is queried. There a stream goes only once it is idle and no event stands on it.
#[derive(Debug, Default)]
pub struct Retirement(Mutex<Books>);

#[derive(Debug, Default)]
struct Books {
    recorded_on: HashMap<RawEvent, RawStream>,
    /// How many events stand on each stream that has any.
    events: HashMap<RawStream, usize>,
    retired: Vec<RawStream>,
}

impl Retirement {
    /// Notes the stream that an event was last recorded on, or with `None` that it is destroyed.
    pub fn move_event(&self, event: RawEvent, to: Option<RawStream>) {
        let books = &mut *self.0.lock();
        let from = match to {
            Some(stream) => {
                *books.events.entry(stream).or_default() += 1;
                books.recorded_on.insert(event, stream)
            }
            None => books.recorded_on.remove(&event),
        };
        if let Some(from) = from
            && let Some(count) = books.events.get_mut(&from)
        {
            *count -= 1;
            if *count == 0 {
                books.events.remove(&from);
            }
        }
    }

    /// Takes over a stream from its owner.
    pub fn retire(&self, stream: RawStream) {
        self.0.lock().retired.push(stream);
    }

    /// Offers `destroy` each retired stream that no event stands on. One for which it returns false
    /// is offered again next time.
    pub fn sweep(&self, mut destroy: impl FnMut(RawStream) -> bool) {
        let mut offered: Vec<_> = {
            let Books { events, retired, .. } = &mut *self.0.lock();
            retired.extract_if(.., |stream| !events.contains_key(stream)).collect()
        };
        // The driver is called without the lock, so that other threads go on recording.
        offered.retain(|&stream| !destroy(stream));
        if !offered.is_empty() {
            self.0.lock().retired.append(&mut offered);
        }
    }

    /// All the retired streams, for a device that is closing.
    pub fn take_all(&mut self) -> Vec<RawStream> {
        std::mem::take(&mut self.0.get_mut().retired)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offered(retirement: &Retirement, is_destroyed: bool) -> Vec<u64> {
        let mut streams = Vec::new();
        retirement.sweep(|stream| {
            streams.push(stream.0);
            is_destroyed
        });
        streams
    }

    #[test]
    fn a_stream_is_offered_once_its_last_event_has_left_and_until_it_is_destroyed() {
        let retirement = Retirement::default();
        let (old, new) = (RawStream(1), RawStream(2));
        for event in [10, 10, 11] {
            retirement.move_event(RawEvent(event), Some(old));
        }
        retirement.retire(old);
        retirement.move_event(RawEvent(10), Some(new));
        assert_eq!(offered(&retirement, true), []);

        retirement.move_event(RawEvent(11), None);
        assert_eq!(offered(&retirement, false), [1]);
        assert_eq!(offered(&retirement, true), [1]);
        assert_eq!(offered(&retirement, true), []);
    }
}
