//! Reads a program's output as it arrives.

use std::collections::VecDeque;
use std::process::ExitStatus;
use std::{fmt, io};

use gpu_core::classify::{Failure, Verdict};

use crate::Classifier;
use crate::lines::{Lines, Page};
use crate::ranking::{Kept, Standing};
use crate::reader::{Reader, Source};

/// How much of the end of the log is kept for the classifiers that are not made of rules.
const TAIL: usize = 64 << 10;

/// Reads output of any length, cut anywhere, in under 1 MiB. Made by [`Classifier::scanner`].
///
/// It is also an [`io::Write`], so `io::copy` can feed it.
#[derive(Clone)]
pub struct Scanner {
    classifier: Classifier,
    stderr: Lines,
    stdout: Lines,
    reader: Reader,
    tail: VecDeque<u8>,
}

/// Puts logs in order. See [`Scanner::significance`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Significance(Option<(Standing, bool)>);

impl Scanner {
    pub(crate) fn new(classifier: Classifier) -> Self {
        let reader = Reader::new(classifier.book());
        let (stderr, stdout) = Default::default();
        Self { classifier, stderr, stdout, reader, tail: VecDeque::new() }
    }

    /// Reads the next bytes of stderr, or of a log.
    pub fn feed(&mut self, bytes: &[u8]) {
        let book = self.classifier.book();
        self.stderr.feed(bytes, &mut |page| self.reader.read(book, page, Source::Log));
        self.keep_tail(bytes);
    }

    /// Reads the next bytes of stdout, whose unfinished lines do not mix with those of stderr.
    pub fn feed_stdout(&mut self, bytes: &[u8]) {
        let book = self.classifier.book();
        self.stdout.feed(bytes, &mut |page| self.reader.read(book, page, Source::Beside));
        self.keep_tail(bytes);
    }

    /// The verdict on all that was fed so far, given how the process ended if that is known.
    ///
    /// If nothing is recognised, its class is `Other` and its rule is `unrecognised`.
    pub fn verdict(&self, status: Option<ExitStatus>) -> Verdict {
        let ours = self.clone().conclude(&[], status).verdict(self.classifier.book());
        let tail: Vec<_> = self.tail.iter().copied().collect();
        let mut failure = Failure::default().with_stderr(&tail);
        failure.status = status;
        self.classifier.consult_others(ours, &failure)
    }

    /// How much the log so far says about why a job failed. Among the logs of a job's ranks, the
    /// one with the most has the cause.
    pub fn significance(&self) -> Significance {
        Significance(self.clone().conclude(&[], None).root_cause().map(Kept::order))
    }

    fn keep_tail(&mut self, bytes: &[u8]) {
        if self.classifier.has_others() {
            self.tail.extend(&bytes[bytes.len().saturating_sub(TAIL)..]);
            self.tail.drain(..self.tail.len().saturating_sub(TAIL));
        }
    }

    /// Ends the log, then reads an error's `messages`, innermost first, and the exit status.
    pub(crate) fn conclude(self, messages: &[String], status: Option<ExitStatus>) -> Reader {
        let Self { classifier, mut stderr, mut stdout, mut reader, .. } = self;
        let book = classifier.book();
        stdout.flush(&mut |page| reader.read(book, page, Source::Beside));
        stderr.flush(&mut |page| reader.read(book, page, Source::Log));
        reader.outline.hold();
        let ending = status.filter(|status| !status.success()).map(describe);
        let messages = messages.iter().map(|text| (text, Source::Beside));
        for (text, source) in messages.chain(ending.iter().map(|text| (text, Source::Status))) {
            let visit = &mut |page: &Page| reader.read(book, page, source);
            stderr.feed(text.as_bytes(), visit);
            stderr.flush(visit);
        }
        reader
    }
}

/// The status in the words of the standard library: `exit status: 3` or `signal: 9 (SIGKILL)`.
fn describe(status: ExitStatus) -> String {
    format!("the process ended with {status}")
}

impl io::Write for Scanner {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.feed(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Scanner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scanner").field("classifier", &self.classifier).finish_non_exhaustive()
    }
}
