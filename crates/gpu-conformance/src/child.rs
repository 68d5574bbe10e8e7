//! Work in a process of its own, so that a crash or a hang costs one result.

use std::io::{self, Read, Seek};
use std::process::{Command, Stdio};
use std::time::Duration;

use wait_timeout::ChildExt;

/// Names the file to which a child writes its reply. Drivers print to both standard streams, so
/// neither will do.
pub const REPLY_VARIABLE: &str = "HEADROOM_REPLY_TO";

/// How much of what a dead child printed is shown.
const LAST_LINES: usize = 20;

/// Runs a child. The inner error says how it ended, if not with a reply and a clean exit.
pub fn ask(command: &mut Command, limit: Duration) -> io::Result<Result<String, String>> {
    let (reply, mut log) = (tempfile::NamedTempFile::new()?, tempfile::tempfile()?);
    command.env(REPLY_VARIABLE, reply.path());
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?);
    let mut child = command.spawn()?;
    let ending = match child.wait_timeout(limit)? {
        Some(status) if status.success() => match io::read_to_string(reply)? {
            reply if reply.is_empty() => "the process exited before it had finished".to_owned(),
            reply => return Ok(Ok(reply)),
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
