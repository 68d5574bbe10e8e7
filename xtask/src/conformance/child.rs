//! Work in a process of its own, so that a crash or a hang costs one result.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::Context;
use gpu_conformance::child::{self, REPLY_VARIABLE};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The hidden option that makes this program a child.
#[derive(clap::Args)]
pub(crate) struct Reply {
    /// Do one piece of the work in this process, and write the result to this file
    #[arg(long, hide = true, env = REPLY_VARIABLE)]
    reply_to: Option<PathBuf>,
}

impl Reply {
    pub(crate) fn is_wanted(&self) -> bool {
        self.reply_to.is_some()
    }

    pub(crate) fn send(&self, reply: &impl Serialize) -> anyhow::Result<u8> {
        let path = self.reply_to.as_ref().context("no reply was asked for")?;
        std::fs::write(path, serde_json::to_vec(reply)?)?;
        Ok(0)
    }
}

/// Runs a child. The inner error says how it ended, if not with a reply and a clean exit.
pub(crate) fn ask<T: DeserializeOwned>(
    command: &mut Command,
    limit: Duration,
) -> anyhow::Result<Result<T, String>> {
    Ok(match child::ask(command, limit).context("cannot run a child process")? {
        Ok(reply) => Ok(serde_json::from_str(&reply)?),
        Err(ending) => Err(ending),
    })
}

/// The options that say how children are run.
#[derive(clap::Args)]
pub(crate) struct Limits {
    /// Fail a process that takes longer than this
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = seconds)]
    pub(crate) timeout: Duration,
    /// How many processes run at once
    #[arg(long, short, value_name = "N", default_value = "2")]
    jobs: std::num::NonZeroUsize,
}

fn seconds(text: &str) -> anyhow::Result<Duration> {
    let limit = Duration::try_from_secs_f64(text.parse()?)?;
    anyhow::ensure!(!limit.is_zero(), "a limit must be above zero");
    Ok(limit)
}

impl Limits {
    /// Does `work` for each item, several at once, and returns the results in order.
    pub(crate) fn map<I: Send, T: Send>(
        &self,
        items: impl Iterator<Item = I> + Send,
        work: impl Fn(I) -> anyhow::Result<T> + Sync,
    ) -> anyhow::Result<Vec<T>> {
        let items = Mutex::new(items.enumerate());
        let next = || items.lock().ok()?.next();
        let drain = || -> anyhow::Result<Vec<_>> {
            std::iter::from_fn(next).map(|(at, item)| Ok((at, work(item)?))).collect()
        };
        let mut results = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..self.jobs.get()).map(|_| scope.spawn(drain)).collect();
            threads.into_iter().try_fold(Vec::new(), |mut all, thread| {
                all.extend(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
                anyhow::Ok(all)
            })
        })?;
        results.sort_by_key(|(at, _)| *at);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    }
}
