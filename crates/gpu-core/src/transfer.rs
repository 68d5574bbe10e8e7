//! Copies between the host and the device.

use std::collections::VecDeque;
use std::pin::Pin;

use crate::stream::expect_equal_lengths;
use crate::timeline::Mark;
use crate::{Buffer, Device, ErrorKind, Pinned, Pod, Result, Slice, SliceMut, Stream, Submission};

/// Ordinary host memory passes through pinned pieces of this size.
const STAGING_BYTES: usize = 2 << 20;
/// Two pieces let the host fill one while the device drains the other.
const STAGING_DEPTH: usize = 2;

/// A copy in flight. It owns its host memory, and gives it back when awaited or waited for.
///
/// Dropping it neither blocks nor cancels the copy.
#[derive(Debug)]
pub struct Transfer<T>(Pinned<T>);

impl<T> Transfer<T> {
    /// Blocks until the copy has completed.
    pub fn wait(self) -> Result<Pinned<T>> {
        let outcome = self.0.busy_until().map_or(Ok(()), Mark::wait);
        self.finish(outcome)
    }

    fn finish(mut self, outcome: Result<()>) -> Result<Pinned<T>> {
        self.0.context().call(|_| outcome)?;
        self.0.set_busy_until(None);
        Ok(self.0)
    }
}

impl<T: Pod + Send> IntoFuture for Transfer<T> {
    type Output = Result<Pinned<T>>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let outcome = match self.0.busy_until() {
                Some(mark) => mark.completed().await,
                None => Ok(()),
            };
            self.finish(outcome)
        })
    }
}

impl Stream {
    /// Queues a copy of `source` to the device. The lengths must be equal.
    pub fn upload<'a, T: Pod>(
        &self,
        source: Pinned<T>,
        target: impl Into<SliceMut<'a, T>>,
    ) -> Result<Transfer<T>> {
        let target = target.into();
        expect_equal_lengths(source.len(), target.len())?;
        let submission = self.submission();
        let (bytes, to, from) = (target.bytes(), submission.write(target)?, source.as_raw());
        // SAFETY: the buffer knows that this stream uses it, and the transfer owns the source.
        self.transfer(submission, source, |device| unsafe {
            device.copy_to_device(to, from, bytes, self.raw())
        })
    }

    /// Queues a copy of `source` to the host. The lengths must be equal.
    pub fn download<'a, T: Pod>(
        &self,
        source: impl Into<Slice<'a, T>>,
        target: Pinned<T>,
    ) -> Result<Transfer<T>> {
        let source = source.into();
        expect_equal_lengths(source.len(), target.len())?;
        let submission = self.submission();
        let (to, from, bytes) = (target.as_raw(), submission.read(source)?, source.bytes());
        // SAFETY: the buffer knows that this stream uses it, and the transfer owns the target.
        self.transfer(submission, target, |device| unsafe {
            device.copy_to_host(to, from, bytes, self.raw())
        })
    }

    fn transfer<T: Pod>(
        &self,
        submission: Submission<'_>,
        mut host: Pinned<T>,
        queue_copy: impl FnOnce(&dyn Device) -> Result<()>,
    ) -> Result<Transfer<T>> {
        self.refuse_while_capturing("copy to or from the host")?;
        let context = self.context();
        context.expect_same(host.context(), "pinned memory")?;
        if size_of_val::<[T]>(&host) == 0 {
            return Ok(Transfer(host));
        }
        context.call(queue_copy)?;
        match submission.finish() {
            Ok(mark) => {
                host.set_busy_until(Some(mark));
                Ok(Transfer(host))
            }
            Err(error) => {
                // Only the device itself can say that the copy is over, or will never run.
                // SAFETY: the stream is alive.
                let drained = unsafe { self.0.timeline.synchronize() };
                if drained.is_err_and(|error| error.kind() != ErrorKind::DeviceLost) {
                    host.leak();
                }
                context.call(|_| Err(error))
            }
        }
    }

    /// Allocates a buffer and [writes](Self::write) `values` to it.
    #[track_caller]
    pub fn alloc_from<T: Pod>(&self, values: &[T]) -> Result<Buffer<T>> {
        let mut buffer = self.alloc(values.len())?;
        self.write(values, &mut buffer)?;
        Ok(buffer)
    }

    /// Copies ordinary host memory to the device, in stream order. The lengths must be equal.
    ///
    /// It returns once `source` has been staged, which for more than 4 MiB waits for the stream.
    pub fn write<'a, T: Pod>(
        &self,
        source: &[T],
        target: impl Into<SliceMut<'a, T>>,
    ) -> Result<()> {
        let mut target = target.into();
        expect_equal_lengths(source.len(), target.len())?;
        let mut in_flight = VecDeque::<Transfer<T>>::new();
        for piece in pieces::<T>(source.len()) {
            if in_flight.len() == STAGING_DEPTH {
                in_flight.pop_front().map(Transfer::wait).transpose()?;
            }
            let mut staged = self.context().pinned(piece.len())?;
            staged.copy_from_slice(&source[piece.clone()]);
            in_flight.push_back(self.upload(staged, target.slice_mut(piece)?)?);
        }
        Ok(())
    }

    /// Waits for the stream and returns a copy of `source`.
    pub fn read<'a, T: Pod>(&self, source: impl Into<Slice<'a, T>>) -> Result<Vec<T>> {
        let source = source.into();
        let mut values = Vec::new();
        values.try_reserve_exact(source.len()).map_err(|cause| {
            let message = format!("no host memory for a copy of {} bytes", source.bytes());
            crate::Error::new(ErrorKind::HostOutOfMemory, message).with_source(cause)
        })?;
        let mut in_flight = VecDeque::<Transfer<T>>::new();
        for piece in pieces::<T>(source.len()) {
            if in_flight.len() == STAGING_DEPTH
                && let Some(oldest) = in_flight.pop_front()
            {
                values.extend_from_slice(&oldest.wait()?);
            }
            let staged = self.context().pinned(piece.len())?;
            in_flight.push_back(self.download(source.slice(piece)?, staged)?);
        }
        for transfer in in_flight {
            values.extend_from_slice(&transfer.wait()?);
        }
        Ok(values)
    }
}

fn pieces<T>(len: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    let step = STAGING_BYTES.div_ceil(size_of::<T>().max(1));
    (0..len).step_by(step).map(move |start| start..len.min(start.saturating_add(step)))
}
