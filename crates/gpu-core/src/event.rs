//! Waiting for part of a stream's work.

use crate::timeline::Mark;
use crate::{Context, Result};

/// The work that was queued on a stream when [`Stream::record`](crate::Stream::record) was called.
#[derive(Debug)]
pub struct Event {
    pub(crate) mark: Mark,
    pub(crate) context: Context,
}

impl Event {
    /// Whether that work has completed. Never blocks.
    pub fn is_complete(&self) -> Result<bool> {
        self.context.call(|_| self.mark.poll())
    }

    /// Blocks until that work has completed.
    pub fn wait(&self) -> Result<()> {
        self.context.call(|_| self.mark.wait())
    }

    /// Resolves once that work has completed, on any executor.
    pub async fn completed(&self) -> Result<()> {
        let outcome = self.mark.completed().await;
        self.context.call(|_| outcome)
    }
}
