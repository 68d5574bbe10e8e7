//! The rows as a table for people, and the summary of many generated jobs.

use serde::Serialize;

use super::replay::{CONTENDERS, Policy, Row};
use super::scenario::Order;

/// How one policy did on all the generated jobs of one kind.
#[derive(Serialize)]
pub(super) struct Summary {
    scenario: String,
    order: Order,
    policy: Policy,
    readings: bool,
    jobs: usize,
    completed: usize,
    median_ratio: f64,
    worst_ratio: f64,
    median_ooms: u64,
    worst_ooms: u64,
}

fn ratio(row: &Row) -> Option<f64> {
    Some(row.time_us as f64 / row.oracle_us.filter(|&time| time > 0)? as f64)
}

/// One summary for each contender, of `rows` that are all of one kind of job.
pub(super) fn summarise(rows: &[Row]) -> impl Iterator<Item = Summary> {
    CONTENDERS.into_iter().filter_map(|(policy, readings)| {
        let rows = || rows.iter().filter(|row| (row.policy, row.readings) == (policy, readings));
        let mut ratios: Vec<_> = rows().filter_map(ratio).collect();
        let mut ooms: Vec<_> = rows().map(|row| row.ooms).collect();
        ratios.sort_by(f64::total_cmp);
        ooms.sort_unstable();
        let first = rows().next()?;
        Some(Summary {
            scenario: first.scenario.clone(),
            order: first.order,
            policy,
            readings,
            jobs: ooms.len(),
            completed: rows().filter(|row| row.completed).count(),
            worst_ratio: *ratios.last()?,
            median_ratio: ratios[ratios.len() / 2],
            median_ooms: ooms[ooms.len() / 2],
            worst_ooms: *ooms.last()?,
        })
    })
}

pub(super) fn print_rows(rows: &[Row]) {
    let cell = |row: &Row| {
        let time = ratio(row).map_or(format!("{} us", row.time_us), |ratio| format!("{ratio:.3}"));
        match (row.class, row.skipped.len()) {
            (Some(class), _) => format!("stops as {class}, {} bug hit(s)", row.bug_hits),
            (None, 0) => format!("{time} ({})", row.ooms),
            (None, skipped) => format!("{time} ({}), {skipped} skipped", row.ooms),
        }
    };
    println!("Time over the oracle's (failed calls)\n");
    print(rows.iter().map(|row| (label(&row.scenario, row.order), cell(row))).collect());
}

pub(super) fn print_summaries(summaries: &[Summary]) {
    let cell = |summary: &Summary| {
        let Summary { median_ratio, worst_ratio, median_ooms, worst_ooms, .. } = summary;
        let figures =
            format!("{median_ratio:.3} ({median_ooms}) / {worst_ratio:.3} ({worst_ooms})");
        match summary.jobs - summary.completed {
            0 => figures,
            stopped => format!("{figures}, {stopped} stopped"),
        }
    };
    println!("Time over the oracle's (failed calls): median / worst\n");
    print(summaries.iter().map(|one| (label(&one.scenario, one.order), cell(one))).collect());
}

fn label(scenario: &str, order: Order) -> String {
    match order {
        Order::Given => scenario.to_owned(),
        Order::LongestFirst => format!("{scenario}, longest first"),
    }
}

/// Prints labelled cells, a line for each run of the contenders.
fn print(cells: Vec<(String, String)>) {
    let line = |label: &str, [a, b, c]: [&str; 3]| println!("{label:31} {a:29} {b:29} {c}");
    line("job", ["Doubling", "Adaptive, outcomes alone", "Adaptive, with readings"]);
    for row in cells.as_chunks().0 {
        line(&row[0].0, row.each_ref().map(|(_, cell)| cell.as_str()));
    }
}
