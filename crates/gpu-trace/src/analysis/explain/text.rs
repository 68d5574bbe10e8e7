//! The answer for a terminal.

use std::fmt::{self, Display, Formatter};

use gpu_core::display_size as size;
use textwrap::{Options, WordSplitter};

use super::Explanation;
use super::findings::short;
use crate::analysis::stacks::UNKNOWN;

const WIDTH: usize = 100;
const MOST_LINES: usize = 5;
/// A line that holds this many times less than the largest is left out.
const NEGLIGIBLE: u64 = 100;

impl Display for Explanation {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (live, reserved) = (size(self.peak_live_bytes), size(self.peak_reserved_bytes));
        writeln!(f, "Device {}: peak live {live}, peak reserved {reserved}\n", self.device)?;

        let findings = self.findings();
        if findings.is_empty() {
            writeln!(f, "{}\n", self.all_clear())?;
        }
        for finding in findings {
            writeln!(f, "{}", finding.title)?;
            finding.evidence.iter().try_for_each(|text| paragraph(f, "  ", text))?;
            paragraph(f, "  ", &format!("Cure: {}", finding.cure))?;
            writeln!(f)?;
        }

        let largest = self.lines.first().map_or(0, |line| line.at_peak_bytes);
        let holders = self.lines.iter().filter(|line| line.at_peak_bytes > largest / NEGLIGIBLE);
        if holders.clone().any(|line| line.id != UNKNOWN) {
            writeln!(f, "Held at the peak")?;
            for line in holders.take(MOST_LINES) {
                let (bytes, share) =
                    (size(line.at_peak_bytes).to_string(), self.share_of_peak(line));
                writeln!(f, "{bytes:>12} {share:>4.0}%  {}", short(&line.source))?;
            }
            writeln!(f)?;
        }

        writeln!(f, "{}", self.smallest_device_in_words())?;
        self.notes.iter().try_for_each(|note| paragraph(f, "", note))
    }
}

fn paragraph(f: &mut Formatter<'_>, indent: &str, text: &str) -> fmt::Result {
    let options = Options::new(WIDTH).initial_indent(indent).subsequent_indent(indent);
    // Paths and flags stay whole, so that they can be copied.
    let options = options.break_words(false).word_splitter(WordSplitter::NoHyphenation);
    writeln!(f, "{}", textwrap::fill(text, options))
}
