//! The answer as one page. Every name in it passes through `maud`, which escapes it.

mod chart;
mod map;

use gpu_core::{Result, display_size as size};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::findings::short;
use super::{Diagnosis, Explanation, LineUse};

/// These limits keep the page under 5 MB, however long the trace and its names are.
const MOST_LINES: usize = 400;
const MOST_FAILURES: usize = 100;
const LONGEST_NAME: usize = 400;
/// The lines that held the most get a colour each.
const COLOURS: usize = 7;

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";

pub(super) fn render(explanation: &Explanation, title: &str) -> Result<String> {
    let chart =
        explanation.has_history.then(|| chart::render(&explanation.timeline)).transpose()?;
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                title { (title) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { (title) " " small { "device " (explanation.device) } }
                (summary(explanation))
                @if let Some(chart) = chart {
                    h2 { "Memory over time" }
                    (chart)
                }
                h2 { "Layout at the peak" }
                (map::render(explanation))
                h2 { "Source lines" }
                (lines(explanation))
                @if !explanation.diagnoses.is_empty() {
                    h2 { "Failures" }
                    (failures(&explanation.diagnoses))
                }
                script { (PreEscaped(include_str!("page.js"))) }
            }
        }
    };
    Ok(page.into_string())
}

fn summary(explanation: &Explanation) -> Markup {
    let findings = explanation.findings();
    html! {
        dl.figures {
            div { dt { "Peak live" } dd { (size(explanation.peak_live_bytes)) } }
            div { dt { "Peak reserved" } dd { (size(explanation.peak_reserved_bytes)) } }
            div { dt { "Failed requests" } dd {
                    @if explanation.is_truncated { "at least " }
                    (explanation.ooms.len())
                } }
            div {
                dt { "Lines that leak" }
                dd { @if explanation.has_steps { (explanation.leaks.len()) } @else { "unknown" } }
            }
        }
        @if findings.is_empty() {
            section.finding.clear { p { (explanation.all_clear()) } }
        }
        @for finding in findings {
            section.finding {
                h2 { (finding.title) }
                @for evidence in finding.evidence { p { (evidence) } }
                p { b { "Cure: " } (finding.cure) }
            }
        }
        p { (explanation.smallest_device_in_words()) }
        @for note in &explanation.notes { p.aside { (note) } }
    }
}

fn lines(explanation: &Explanation) -> Markup {
    let name =
        |line: &LineUse| line.source.to_string().chars().take(LONGEST_NAME).collect::<String>();
    let row = |rank, line: &LineUse| {
        let leak = explanation.leaks.iter().find(|leak| leak.source == line.source);
        html! {
            td.name title=(name(line)) { (swatch(rank)) (short(&line.source)) }
            (bytes_cell(line.at_peak_bytes))
            td data-value=(line.at_peak_bytes) { (format!("{:.1}%", explanation.share_of_peak(line))) }
            td data-value=(line.at_peak_blocks) { (line.at_peak_blocks) }
            (bytes_cell(line.most_bytes))
            (bytes_cell(line.end_bytes))
            (bytes_cell(leak.map_or(0, |leak| leak.bytes_per_step)))
            td data-value=(line.allocations) { (line.allocations) }
        }
    };
    let headings = [
        "Line",
        "At the peak",
        "Share",
        "Blocks",
        "Most held",
        "At the end",
        "Leak a step",
        "Allocations",
    ];
    let rows = explanation.lines.iter().enumerate().map(|(rank, line)| row(rank, line));
    table("lines", &headings, rows, MOST_LINES)
}

fn failures(diagnoses: &[Diagnosis]) -> Markup {
    let row = |(number, failure): (usize, &Diagnosis)| {
        html! {
            td data-value=(number) { (number + 1) }
            td.name { (short(&failure.source)) }
            td.words { (failure.cause.in_words()) }
            (bytes_cell(failure.requested_bytes))
            (bytes_cell(failure.live_bytes))
            (bytes_cell(failure.idle_bytes))
            (bytes_cell(failure.other_streams_bytes))
            (bytes_cell(failure.other_pools_bytes))
            (bytes_cell(failure.outside_bytes))
            (bytes_cell(failure.device_free_bytes))
        }
    };
    let headings = [
        "#",
        "Line",
        "Cause",
        "Asked for",
        "Live",
        "Idle",
        "Other streams",
        "Other pools",
        "Outside",
        "Free",
    ];
    table("failures", &headings, diagnoses.iter().enumerate().map(row), MOST_FAILURES)
}

fn table(
    id: &str,
    headings: &[&str],
    rows: impl ExactSizeIterator<Item = Markup>,
    most: usize,
) -> Markup {
    let count = rows.len();
    html! {
        div.scroll {
            table id=(id) {
                thead { tr {
                    @for &heading in headings {
                        th.words[matches!(heading, "Line" | "Cause")] { button { (heading) } }
                    }
                } }
                tbody { @for row in rows.take(most) { tr { (row) } } }
            }
        }
        @if count > most {
            p.aside { "These are the first " (most) " of " (count) ". --json lists them all." }
        }
    }
}

fn bytes_cell(bytes: u64) -> Markup {
    html! { td data-value=(bytes) { @if bytes > 0 { (size(bytes)) } @else { "–" } } }
}

/// The CSS class of the line at `rank` in the table.
fn colour(rank: usize) -> String {
    if rank < COLOURS { format!("c{rank}") } else { "rest".into() }
}

fn swatch(rank: usize) -> Markup {
    html! { i.swatch.(colour(rank)) {} }
}
