//! Picks the failure that ended the program among all that a log reports, in constant memory.
//!
//! A log is a series of episodes. One ends when the program is seen to carry on, or when it raises
//! an exception that owes nothing to what came before. Findings are in one order:
//!
//! 1. a later episode before an earlier one;
//! 2. a higher [`Standing`];
//! 3. a proven lack of memory before another cause, since programs get past many at start-up;
//! 4. an earlier line.

use gpu_core::classify::Class;

use crate::format::Weight;
use crate::outline::{Exception, Reach, Report};
use crate::passage::Passage;

/// This many lines of progress end an episode. After a mere warning, one does.
const PROGRESS_LINES: u32 = 3;
/// So do this many lines of anything, other than failures and tracebacks.
const QUIET_LINES: u32 = 300;

/// How much a line says about why the program ended, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Standing {
    /// The line says that the program works around it.
    Handled,
    Ending,
    Aftermath,
    /// A cause or a symptom that is only warned of.
    Warning,
    /// An error of no known kind, or a wrapper.
    Error,
    Symptom,
    Vague,
    /// An exception that came all the way up, and says what is wrong.
    Uncaught,
    Cause,
    Fault,
}

/// How a line reports its failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tone {
    /// It says that the program works around it.
    Recovering,
    Warning,
    Failure,
}

/// A line that reports a failure.
#[derive(Clone, Copy)]
pub(crate) struct Finding {
    /// `None` for an exception that no rule knows.
    pub(crate) rule: Option<usize>,
    pub(crate) class: Class,
    /// Whether it is the host's memory only because nothing has named a device yet.
    pub(crate) unplaced: bool,
    /// Whether a model was being loaded.
    pub(crate) loading: bool,
    pub(crate) weight: Weight,
    pub(crate) tone: Tone,
    pub(crate) exception: Option<Exception>,
    /// Whether its words only pass on that something else has failed.
    pub(crate) relays: bool,
    pub(crate) rank: Option<u32>,
    pub(crate) vendor: Option<usize>,
    /// The offset of the phrase that set the rule off.
    pub(crate) marker: usize,
    pub(crate) number: Option<u64>,
}

impl Finding {
    fn report(&self) -> Option<Report> {
        self.exception?.report
    }

    fn standing(&self) -> Standing {
        match (self.tone, self.weight) {
            (Tone::Recovering, _) => Standing::Handled,
            (Tone::Warning, weight) if weight < Weight::Symptom => Standing::Handled,
            (Tone::Warning, _) => Standing::Warning,
            (_, Weight::Ending) => Standing::Ending,
            (_, Weight::Aftermath) => Standing::Aftermath,
            (_, Weight::Error | Weight::Wrapper) => Standing::Error,
            (_, Weight::Symptom) => Standing::Symptom,
            (_, Weight::Vague) => Standing::Vague,
            (_, Weight::Cause) => Standing::Cause,
            (_, Weight::Fault) => Standing::Fault,
        }
    }

    fn is_shortage(&self) -> bool {
        self.weight >= Weight::Vague && self.class.smaller_batch_can_help()
    }

    /// Whether it is an exception that says what is wrong, so that nothing need explain it.
    fn stands_alone(&self) -> bool {
        let Some(Exception { is_mute, report, .. }) = self.exception else { return false };
        let is_own = self.weight == Weight::Error && !is_mute && !self.relays;
        self.tone == Tone::Failure
            && (is_own || self.weight >= Weight::Vague)
            && !report.is_some_and(|report| report.is_aside)
    }

    /// Whether `later` is another process's. PyTorch marks a rank's traceback, but not a parent's.
    fn is_elsewhere(&self, later: &Self) -> bool {
        self.rank.is_some()
            && self.rank != later.rank
            && (later.rank.is_some() || self.report().is_some())
    }
}

/// The leading finding of an episode.
#[derive(Clone)]
pub(crate) struct Kept {
    pub(crate) finding: Finding,
    pub(crate) passage: Passage,
    /// How far up its chain of exceptions came.
    reach: Reach,
    /// Lines of progress since.
    progress: u32,
    /// Whether a process was seen to end with it.
    was_fatal: bool,
    /// Whether others have begun to fail of it.
    is_spreading: bool,
}

impl Kept {
    /// Its place within an episode.
    pub(crate) fn order(&self) -> (Standing, bool) {
        let is_uncaught = self.reach >= Reach::Top && self.finding.stands_alone();
        let least = if is_uncaught { Standing::Uncaught } else { Standing::Handled };
        (self.finding.standing().max(least), self.finding.is_shortage())
    }

    /// Whether more progress has followed than could be late output of a program that died.
    fn went_on(&self) -> bool {
        self.progress
            >= match self.reach {
                Reach::Inner => 5,
                // Bars redraw as they close, and other ranks get a little further.
                Reach::Top => 20,
                // About what fills stdout's buffer.
                Reach::TopOfModule => 400,
            }
    }

    fn was_outlived(&self) -> bool {
        self.went_on() && !self.was_fatal
    }

    /// Whether `later` begins an episode of its own.
    fn is_ended_by(&self, later: &Finding) -> bool {
        let earlier = &self.finding;
        let is_report = match later.report() {
            Some(report) => !report.is_chained,
            None => earlier.exception.is_none(),
        };
        let may_follow = earlier.standing() == Standing::Fault
            || self.is_spreading
            || earlier.is_elsewhere(later)
            || (earlier.is_shortage() && later.is_shortage() && later.weight < earlier.weight);
        is_report && later.stands_alone() && !may_follow
    }

    /// Whether `later`, of the same episode, comes before it in the order.
    fn yields_to(&self, later: &Finding, in_chain: bool) -> bool {
        let earlier = &self.finding;
        let (standing, is_shortage) = self.order();
        let ours = (if in_chain { earlier.standing() } else { standing }, is_shortage);
        // A rank that dies takes its peers' transfers with it, and they report faults.
        let is_echo =
            standing >= Standing::Cause && later.rank.is_some() && earlier.is_elsewhere(later);
        // A banner or a stray `error:` is no more than the lead-up to an exception.
        let is_lead_up = [earlier.weight, later.weight] == [Weight::Error; 2]
            && later.exception.is_some_and(|exception| !exception.is_mute)
            && !earlier.stands_alone();
        let theirs = (later.standing(), later.is_shortage());
        !is_echo && (theirs > ours || (theirs == ours && is_lead_up))
    }

    /// Whether `later`, the first finding since this one's episode ended, is still due to it.
    fn is_resumed_by(&self, later: &Finding) -> bool {
        match later.standing() {
            Standing::Ending => !self.was_outlived(),
            // The other ranks may print progress for long after one of them has died.
            Standing::Aftermath => !self.was_outlived() || self.finding.rank != later.rank,
            _ => false,
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Ranking {
    /// The lead of the episode under way.
    current: Option<Kept>,
    /// The lead of an episode that is over, in case the program did not get past it after all.
    earlier: Option<Kept>,
    quiet_lines: u32,
}

impl Ranking {
    /// Whether a line that no rule matches can be left unseen.
    pub(crate) fn is_idle(&self) -> bool {
        self.current.is_none() && self.earlier.as_ref().is_none_or(Kept::went_on)
    }

    /// Sees every line, before it is offered or passed.
    pub(crate) fn follow(&mut self, line: &[u8], names_device: bool) {
        if let Some(kept) = &mut self.current
            && kept.passage.extend(line)
            && kept.finding.unplaced
            && names_device
        {
            kept.finding.class = Class::DeviceOom;
        }
    }

    /// Counts a line that reports no failure.
    pub(crate) fn pass(&mut self, shows_progress: bool) {
        for kept in [&mut self.current, &mut self.earlier].into_iter().flatten() {
            kept.progress = kept.progress.saturating_add(shows_progress.into());
        }
        let Some(kept) = &self.current else { return };
        self.quiet_lines += 1;
        let has_failed = kept.finding.tone == Tone::Failure;
        let enough = if has_failed { PROGRESS_LINES } else { 1 };
        if kept.progress >= enough || self.quiet_lines >= QUIET_LINES {
            let replaces = |ended: &Kept| {
                ended.finding.stands_alone()
                    || self.earlier.as_ref().is_none_or(|earlier| ended.order() >= earlier.order())
            };
            if let Some(ended) = self.current.take().filter(|ended| has_failed && replaces(ended)) {
                self.earlier = Some(ended);
            }
        }
    }

    /// `is_status` is whether `line` is the exit status, which no exception overrules.
    pub(crate) fn offer(&mut self, finding: Finding, line: &[u8], is_status: bool) {
        if finding.tone == Tone::Failure || self.current.is_none() {
            self.quiet_lines = 0;
        }
        if self.current.as_ref().is_none_or(|kept| kept.finding.tone != Tone::Failure)
            && let Some(resumed) = self.earlier.take_if(|kept| kept.is_resumed_by(&finding))
        {
            self.current = Some(Kept { progress: 0, ..resumed });
        }
        let Report { is_chained, reach, .. } = finding.report().unwrap_or_default();
        let (mut passage, mut is_spreading) = (None, finding.standing() == Standing::Aftermath);
        if let Some(kept) = &mut self.current {
            if !kept.is_ended_by(&finding) {
                is_spreading |= kept.is_spreading;
                if !kept.yields_to(&finding, is_chained || is_status) {
                    kept.is_spreading = is_spreading;
                    kept.was_fatal |= finding.standing() == Standing::Ending;
                    kept.reach = if is_chained { kept.reach.max(reach) } else { kept.reach };
                    kept.progress *= u32::from(finding.standing() < kept.finding.standing());
                    return;
                }
            }
            // An earlier line on the same shortage may be the one that has its sizes.
            let is_same = kept.finding.class.smaller_batch_can_help()
                && kept.finding.tone != Tone::Recovering
                && (kept.passage.is_open()
                    || (kept.finding.exception.is_none() && kept.progress == 0));
            passage = is_same.then_some(&kept.passage);
        }
        let passage = Passage::new(line, finding.marker, passage);
        self.current =
            Some(Kept { finding, passage, reach, progress: 0, was_fatal: false, is_spreading });
    }

    pub(crate) fn root_cause(&self) -> Option<&Kept> {
        let failed = self.current.as_ref().filter(|kept| kept.finding.tone == Tone::Failure);
        let earlier = self.earlier.as_ref().filter(|kept| !kept.was_outlived());
        failed.or(earlier).or(self.current.as_ref())
    }

    /// A lack of memory that the program got past.
    pub(crate) fn outlived_shortage(&self) -> Option<&Finding> {
        let outlived = self.earlier.as_ref().filter(|kept| kept.was_outlived());
        outlived.map(|kept| &kept.finding).filter(|finding| finding.is_shortage())
    }
}
