//! A verdict as it is printed.

use std::io::{self, Write};

use gpu_core::classify::Diagnosis;
use gpu_headroom::{Verdict, display_size};
use serde::Serialize;
use serde_json::value::RawValue;

#[derive(Serialize)]
pub(super) struct Report<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) id: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) file: Option<&'a str>,
    class: &'static str,
    diagnosis: Option<&'static str>,
    retry: bool,
    vendor: &'a str,
    requested_bytes: Option<u64>,
    total_bytes: Option<u64>,
    free_bytes: Option<u64>,
    allocated_bytes: Option<u64>,
    cached_bytes: Option<u64>,
    rule: &'a str,
    evidence: &'a str,
    line: Option<u64>,
    advice: &'a str,
    /// The verdict on each file, if there were several.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) files: Vec<Self>,
}

impl<'a> From<&'a Verdict> for Report<'a> {
    fn from(verdict: &'a Verdict) -> Self {
        Self {
            id: None,
            file: None,
            class: verdict.class.name(),
            diagnosis: verdict.diagnosis.map(Diagnosis::name),
            retry: verdict.smaller_batch_can_help(),
            vendor: verdict.vendor.as_deref().unwrap_or("none"),
            requested_bytes: verdict.requested_bytes,
            total_bytes: verdict.total_bytes,
            free_bytes: verdict.free_bytes,
            allocated_bytes: verdict.allocated_bytes,
            cached_bytes: verdict.cached_bytes,
            rule: &verdict.rule,
            evidence: &verdict.evidence,
            line: verdict.line,
            advice: &verdict.advice,
            files: Vec::new(),
        }
    }
}

impl Report<'_> {
    pub(super) fn print_json(&self, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "{}", serde_json::to_string(self)?)
    }

    pub(super) fn print(&self, out: &mut impl Write) -> io::Result<()> {
        for file in &self.files {
            row(out, &format!("{:<13}", file.class), file.file.unwrap_or_default())?;
        }
        if let Some(file) = self.file {
            writeln!(out)?;
            row(out, "file", file)?;
        }
        let outlook = if self.retry { "can help" } else { "will not help" };
        row(out, "verdict", &format!("{}: a smaller batch {outlook}", self.class))?;
        if self.vendor != "none" {
            row(out, "vendor", self.vendor)?;
        }
        row(out, "rule", self.rule)?;
        if !self.evidence.is_empty() {
            let label = self.line.map_or("evidence".into(), |line| format!("line {line}"));
            row(out, &label, self.evidence)?;
        }
        let figures = [
            (self.requested_bytes, "requested"),
            (self.free_bytes, "free"),
            (self.allocated_bytes, "allocated"),
            (self.cached_bytes, "cached"),
            (self.total_bytes, "in total"),
        ];
        let stated = figures.map(|(bytes, name)| Some(format!("{} {name}", display_size(bytes?))));
        let stated: Vec<_> = stated.into_iter().flatten().collect();
        if !stated.is_empty() {
            row(out, "sizes", &stated.join(", "))?;
        }
        row(out, "advice", self.advice)
    }
}

/// Names and advice come from files, and must not be able to steer a terminal.
fn row(out: &mut impl Write, label: &str, text: &str) -> io::Result<()> {
    writeln!(out, "{label:<9} {}", text.replace(char::is_control, " "))
}
