//! Work in a process of its own, so that a crash or a hang costs one result.

use std::io::{Read, Seek};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::Context;
use serde::Serialize;
use serde::de::DeserializeOwned;
use wait_timeout::ChildExt;

/// How much of what a dead child printed is shown.
const LAST_LINES: usize = 20;

/// The hidden option that makes this program a child.
#[derive(clap::Args)]
pub(crate) struct Reply {
    /// Do one piece of the work in this process, and write the result to this file. Drivers print
    /// to both standard streams, so neither will do.
    #[arg(long, hide = true)]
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
    let (reply, mut log) = (tempfile::NamedTempFile::new()?, tempfile::tempfile()?);
    command.arg("--reply-to").arg(reply.path());
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?);
    let mut child = command.spawn().context("cannot start a child process")?;
    let ending = match child.wait_timeout(limit)? {
        Some(status) if status.success() => match serde_json::from_reader(reply) {
            Ok(reply) => return Ok(Ok(reply)),
            Err(_) => "the process exited before it had finished".to_owned(),
        },
        Some(status) => format!("the process ended with {status}"),
        None => {
            child.kill()?;
            child.wait()?;
            format!("no result within {limit:?}")
        }
    };
    let mut printed = Vec::new();
    log.rewind()?;
    log.read_to_end(&mut printed)?;
    let printed = String::from_utf8_lossy(&printed);
    let earlier = printed.lines().count().saturating_sub(LAST_LINES);
    Ok(Err(printed.lines().skip(earlier).fold(ending, |text, line| text + "\n    " + line)))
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
