//! The results as a table, as JSON and as JUnit XML.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use comfy_table::{Table, presets};
use gpu_conformance::Outcome;
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::target::Target;

/// An [`Outcome`] that can cross from a child to its parent.
#[derive(Serialize, Deserialize)]
#[serde(tag = "outcome", content = "reason", rename_all = "lowercase")]
pub(crate) enum Verdict {
    Passed,
    Failed(String),
    Skipped(String),
}

impl From<Outcome> for Verdict {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Passed => Self::Passed,
            Outcome::Failed(why) => Self::Failed(why),
            Outcome::Skipped(why) => Self::Skipped(why),
        }
    }
}

#[derive(Serialize)]
pub(super) struct CaseResult {
    pub(super) name: &'static str,
    #[serde(flatten)]
    pub(super) verdict: Verdict,
    #[serde(skip)]
    pub(super) time: Duration,
}

/// One backend's results. Every column has the same cases.
pub(super) struct Column {
    pub(super) target: Target,
    pub(super) results: Vec<CaseResult>,
}

#[derive(Default)]
struct Counts {
    passed: usize,
    failed: usize,
    skipped: usize,
}

impl Column {
    fn counts(&self) -> Counts {
        let mut counts = Counts::default();
        for result in &self.results {
            match result.verdict {
                Verdict::Passed => counts.passed += 1,
                Verdict::Failed(_) => counts.failed += 1,
                Verdict::Skipped(_) => counts.skipped += 1,
            }
        }
        counts
    }

    pub(super) fn has_failed(&self) -> bool {
        self.counts().failed > 0
    }
}

pub(super) fn print(columns: &[Column], out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "{}", table(columns))?;
    for column in columns {
        let Counts { passed, failed, skipped } = column.counts();
        writeln!(out, "\n{}: {passed} passed, {failed} failed, {skipped} skipped", column.target)?;
        let mut skips = BTreeMap::<_, usize>::new();
        for CaseResult { name, verdict, .. } in &column.results {
            match verdict {
                Verdict::Passed => {}
                Verdict::Failed(why) => writeln!(out, "  FAILED {name}: {why}")?,
                Verdict::Skipped(why) => *skips.entry(why).or_default() += 1,
            }
        }
        skips.iter().try_for_each(|(why, count)| writeln!(out, "  skipped {count}: {why}"))?;
    }
    Ok(())
}

fn table(columns: &[Column]) -> Table {
    let mut table = Table::new();
    let headings = columns.iter().map(|it| format!("{} ({})", it.target.name, it.target.driver()));
    table.load_style(presets::ASCII_MARKDOWN);
    table.set_header(["case (driver)".to_owned()].into_iter().chain(headings));
    for (row, first) in columns.iter().take(1).flat_map(|column| &column.results).enumerate() {
        let cells = columns.iter().map(|column| match column.results[row].verdict {
            Verdict::Passed => "ok",
            Verdict::Failed(_) => "FAILED",
            Verdict::Skipped(_) => "skipped",
        });
        table.add_row([first.name].into_iter().chain(cells));
    }
    table
}

pub(super) fn json(columns: &[Column]) -> Value {
    let backends = columns.iter().map(|column| {
        let Counts { passed, failed, skipped } = column.counts();
        json!({
            "name": column.target.name,
            "driver": column.target.driver(),
            "passed": passed,
            "failed": failed,
            "skipped": skipped,
            "cases": column.results,
        })
    });
    json!({ "backends": backends.collect::<Value>() })
}

pub(super) fn junit(columns: &[Column]) -> Report {
    let mut report = Report::new("conformance");
    for Column { target, results } in columns {
        let mut suite = TestSuite::new(target.name);
        suite.add_property(("driver", target.driver()));
        for CaseResult { name, verdict, time } in results {
            let (mut status, why) = match verdict {
                Verdict::Passed => (TestCaseStatus::success(), ""),
                Verdict::Failed(why) => {
                    (TestCaseStatus::non_success(NonSuccessKind::Failure), &**why)
                }
                Verdict::Skipped(why) => (TestCaseStatus::skipped(), &**why),
            };
            status.set_message(why);
            let mut case = TestCase::new(*name, status);
            case.set_classname(target.name).set_time(*time);
            suite.add_test_case(case);
        }
        report.add_test_suite(suite);
    }
    report
}
