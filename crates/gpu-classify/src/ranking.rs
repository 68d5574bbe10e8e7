//! Picks the root cause among all that a log reports, in constant memory.
//!
//! A log is a series of episodes. One begins with a line that a rule matches, and ends when the
//! program is seen to carry on. Within an episode the weightiest line is the cause, and among
//! equals the first. Between episodes the last one counts, since the program outlived the others.

use gpu_core::classify::Class;

use crate::format::Weight;

/// This many lines of progress show that the program outlived a failure. For a warning, one does.
const PROGRESS_LINES: u32 = 3;
/// So do this many lines of anything, other than failures and tracebacks.
const QUIET_LINES: u32 = 300;
/// How many lines after the evidence may state its sizes.
const FOLLOWING_LINES: u8 = 8;
/// The most evidence that is shown on either side of the marker, in bytes.
const EVIDENCE_REACH: usize = 480;

/// How a line reports its failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Tone {
    /// It says that the program works around it.
    Recovering,
    Warning,
    Failure,
}

/// A line that a rule matched.
#[derive(Clone, Copy)]
pub(crate) struct Finding {
    pub(crate) rule: usize,
    pub(crate) class: Class,
    /// Whether it is the host's memory only because nothing has named a device yet.
    pub(crate) unplaced: bool,
    pub(crate) weight: Weight,
    pub(crate) tone: Tone,
    pub(crate) rank: Option<u32>,
    pub(crate) vendor: Option<usize>,
    /// The offset of the phrase that set the rule off.
    pub(crate) marker: usize,
    pub(crate) number: Option<u64>,
}

impl Finding {
    /// Weight as it counts between lines, where any error says more than an after-effect does.
    fn standing(&self) -> Weight {
        match self.weight {
            Weight::Error => Weight::Wrapper,
            weight => weight,
        }
    }

    /// Whether `other` says nothing that would not follow from this.
    fn explains(&self, other: &Self) -> bool {
        (other.weight == Weight::Aftermath && self.tone != Tone::Recovering)
            || (other.class == Class::SuspectedOom && self.class.smaller_batch_can_help())
    }

    /// Whether this displaces `earlier`, a finding of the same episode.
    fn displaces(&self, earlier: &Self) -> bool {
        let other_rank = self.rank.zip(earlier.rank).is_some_and(|(this, that)| this != that);
        let weightier = self.standing() > earlier.standing();
        match (earlier.tone == Tone::Failure, self.tone == Tone::Failure) {
            // A rank that dies takes its peers' transfers with it, and they report faults.
            (true, true) if other_rank && earlier.weight >= Weight::Cause => false,
            // Start-up is full of errors that programs get past, and none of them takes memory.
            (true, true) if self.standing() == earlier.standing() => {
                self.weight >= Weight::Vague
                    && self.class.smaller_batch_can_help()
                    && !earlier.class.smaller_batch_can_help()
            }
            (true, true) => weightier,
            (false, false) => (self.standing(), self.tone) > (earlier.standing(), earlier.tone),
            (false, true) => weightier || !earlier.explains(self),
            (true, false) => weightier && self.tone == Tone::Warning && self.explains(earlier),
        }
    }
}

/// A finding with its line and the few after it.
#[derive(Clone)]
pub(crate) struct Kept {
    pub(crate) finding: Finding,
    text: Vec<u8>,
    line_length: usize,
    wanted: u8,
    /// The line that this one displaced, if it told of the same shortage. It may have the sizes.
    displaced: Vec<u8>,
}

impl Kept {
    fn start(&self) -> usize {
        self.finding.marker.saturating_sub(EVIDENCE_REACH)
    }

    fn excerpt(&self) -> &[u8] {
        &self.text[self.start()..self.line_length.min(self.finding.marker + EVIDENCE_REACH)]
    }

    pub(crate) fn evidence(&self) -> String {
        String::from_utf8_lossy(self.excerpt()).replace(char::is_control, " ").trim().to_owned()
    }

    /// The lines that may state the sizes, the evidence first.
    pub(crate) fn passage(&self) -> String {
        let lines = [&self.text[self.start()..], &self.displaced].join(&b'\n');
        String::from_utf8_lossy(&lines).into_owned()
    }
}

#[derive(Clone, Default)]
pub(crate) struct Ranking {
    /// The cause of the episode under way.
    current: Option<Kept>,
    /// The weightiest cause of the episodes that are over.
    outlived: Option<Kept>,
    /// Whether the episode under way began with an after-effect, whose cause must lie before it.
    sequel: bool,
    progress_lines: u32,
    quiet_lines: u32,
}

impl Ranking {
    /// Whether a line that no rule matches can be left unseen.
    pub(crate) fn is_idle(&self) -> bool {
        self.current.is_none()
    }

    /// Sees every line, before it is offered or passed.
    pub(crate) fn follow(&mut self, line: &[u8], names_device: bool) {
        if let Some(kept) = self.current.as_mut().filter(|kept| kept.wanted > 0) {
            if kept.finding.unplaced && names_device {
                kept.finding.class = Class::DeviceOom;
            }
            kept.wanted -= 1;
            kept.text.push(b'\n');
            kept.text.extend_from_slice(line);
        }
    }

    /// Counts a line that no rule matched.
    pub(crate) fn pass(&mut self, shows_progress: bool) {
        let Some(kept) = &self.current else { return };
        self.progress_lines += u32::from(shows_progress);
        self.quiet_lines += 1;
        if shows_progress && kept.finding.tone != Tone::Failure {
            self.current = None;
        } else if self.progress_lines >= PROGRESS_LINES || self.quiet_lines >= QUIET_LINES {
            self.end_episode();
        }
    }

    fn end_episode(&mut self) {
        let ended = self.current.take().filter(|kept| kept.finding.tone != Tone::Recovering);
        let order = |kept: &Option<Kept>| {
            kept.as_ref().map(|kept| (kept.finding.standing(), kept.finding.tone))
        };
        if order(&ended) >= order(&self.outlived) {
            self.outlived = ended;
        }
    }

    pub(crate) fn offer(&mut self, finding: Finding, line: &[u8]) {
        if finding.tone == Tone::Failure {
            self.quiet_lines = 0;
        }
        match &self.current {
            None => self.sequel = finding.weight == Weight::Aftermath,
            Some(kept) if finding.displaces(&kept.finding) => {}
            Some(_) => return,
        }
        let same_shortage = |kept: &&Kept| {
            kept.wanted > 0
                && kept.finding.tone != Tone::Recovering
                && kept.finding.class.smaller_batch_can_help()
        };
        let displaced = self.current.as_ref().filter(same_shortage).map(Kept::excerpt);
        self.current = Some(Kept {
            finding,
            text: line.to_vec(),
            line_length: line.len(),
            wanted: FOLLOWING_LINES,
            displaced: displaced.unwrap_or_default().to_vec(),
        });
        (self.progress_lines, self.quiet_lines) = (0, 0);
    }

    /// Drops a warning from long before the end, once it is known how the program ended.
    pub(crate) fn forget_old_warning(&mut self) {
        self.outlived.take_if(|kept| kept.finding.tone != Tone::Failure);
    }

    pub(crate) fn root_cause(&self) -> Option<&Kept> {
        let (Some(outlived), Some(current)) = (&self.outlived, &self.current) else {
            return self.current.as_ref().or(self.outlived.as_ref());
        };
        let (then, now) = (&outlived.finding, &current.finding);
        // The other ranks may print progress for long after one of them has died.
        let still_counts = then.tone == Tone::Failure
            && then.standing() > now.standing()
            && (self.sequel || then.explains(now) || then.weight == Weight::Fault);
        let only_warned = now.tone != Tone::Failure && then.tone == Tone::Failure;
        Some(if still_counts || (only_warned && then.weight > Weight::Error) {
            outlived
        } else {
            current
        })
    }
}
