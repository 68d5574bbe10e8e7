//! What the supervisor tells its user.

use std::path::Path;
use std::{fmt, io};

use gpu_core::classify::{Class, Verdict};

use super::Size;
use super::history::Precedent;

/// Something that the user should know. It displays as a sentence or two.
#[derive(Debug)]
pub struct Notice<'a>(pub(super) Event<'a>);

#[derive(Debug)]
pub(super) enum Event<'a> {
    NoPlaceholder,
    Rounded { asked: u32, size: Size },
    Remembered(Size, Precedent),
    FileUnusable(&'a Path, io::Error),
    Failed { attempt: u32, size: Size, verdict: &'a Verdict },
    Rerunning(Size),
    StdinIsSpent,
    OneRank(&'a str),
    UnexplainedKill,
    Smallest { size: Size, first: &'a Verdict },
    NoDifference { size: Size, last: &'a Verdict },
    Hopeless(&'a Verdict),
    Succeeded { asked: u32, size: Size },
}

impl fmt::Display for Notice<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Event::NoPlaceholder => write!(
                f,
                "warning: the command has no {{batch}} in it, so it cannot be rerun smaller"
            ),
            Event::Rounded { asked, size } => {
                write!(f, "{asked} does not divide the effective batch; starting with {size}")
            }
            Event::Remembered(size, precedent) => {
                write!(f, "starting with {size}, ")?;
                match precedent {
                    Precedent::Worked(_) => write!(f, "remembered for this command and device"),
                    Precedent::Reached(_) => write!(f, "remembered from an unfinished run"),
                    Precedent::Died(batch) => {
                        write!(f, "since the whole job was killed with batch {batch}")
                    }
                }?;
                write!(f, " (--fresh ignores it)")
            }
            Event::FileUnusable(file, error) => {
                write!(f, "warning: cannot use the remembered sizes in {}: {error}", file.display())
            }
            Event::Failed { attempt, size, verdict } => {
                let Verdict { class, evidence, .. } = verdict;
                write!(f, "attempt {attempt}, with {size}, failed ({class}): {evidence}")
            }
            Event::Rerunning(size @ Size { accum: Some(_), .. }) => {
                write!(f, "rerunning with {size}")
            }
            Event::Rerunning(size) => {
                write!(f, "rerunning with {size}; a changed batch can change the results")
            }
            Event::StdinIsSpent => write!(
                f,
                "not rerunning, since the failed attempt may have read from a pipe on stdin, and \
                 a rerun would get only the rest. Give the input as a file, or use < /dev/null"
            ),
            Event::OneRank(evidence) => write!(
                f,
                "refusing to rerun one rank of a distributed job ({evidence}), since the others \
                 would hang. Wrap the launcher instead: gpu-headroom run ... -- torchrun ... \
                 (--alone says that this process has no peers)"
            ),
            Event::UnexplainedKill => write!(
                f,
                "not rerunning after a SIGKILL, since the cgroup records no out-of-memory kill \
                 (--retry-killed overrides this)"
            ),
            Event::Smallest { size, first } => {
                let Verdict { class, evidence, advice, .. } = first;
                write!(f, "giving up: {size} is the smallest allowed. ")?;
                if *class == Class::SuspectedOom {
                    write!(f, "Lack of memory is suspected, but not proven. ")?;
                }
                write!(f, "The first failure was {class}: {evidence}\n{advice}")
            }
            Event::NoDifference { size, last } => write!(
                f,
                "giving up at {size}: a smaller batch changes nothing in the failure's figures. \
                 Either {{batch}} does not set what ran out, or the data has fewer rows.\n{}",
                last.advice
            ),
            Event::Hopeless(verdict) => write!(f, "giving up. {}", verdict.advice),
            Event::Succeeded { asked, size } => match size.accum {
                Some(_) => write!(f, "finished with {size}; the effective batch is as asked"),
                None => write!(
                    f,
                    "finished, but the batch changed from {asked} to {}. To keep a training run's \
                     effective batch, use --effective-batch with {{accum}}",
                    size.batch
                ),
            },
        }
    }
}
