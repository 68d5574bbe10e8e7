//! The text that is kept of a finding: its line, and those around it that may state its sizes.

/// How many lines after the evidence may state its sizes.
const FOLLOWING_LINES: u8 = 8;
/// The most evidence that is shown on either side of the marker, in bytes.
const REACH: usize = 480;

#[derive(Clone)]
pub(crate) struct Passage {
    /// The evidence, the rest of its line, and the lines after it.
    text: Vec<u8>,
    evidence_length: usize,
    wanted: u8,
    /// The evidence that this displaced.
    displaced: Vec<u8>,
}

impl Passage {
    pub(crate) fn new(line: &[u8], marker: usize, displaced: Option<&Self>) -> Self {
        let start = marker.saturating_sub(REACH);
        Self {
            text: line[start..].to_vec(),
            evidence_length: line.len().min(marker + REACH) - start,
            wanted: FOLLOWING_LINES,
            displaced: displaced.map(|other| other.excerpt().to_vec()).unwrap_or_default(),
        }
    }

    pub(crate) fn is_open(&self) -> bool {
        self.wanted > 0
    }

    /// Adds the next line, and tells whether it was still wanted.
    pub(crate) fn extend(&mut self, line: &[u8]) -> bool {
        let is_open = self.is_open();
        if is_open {
            self.wanted -= 1;
            self.text.push(b'\n');
            self.text.extend_from_slice(line);
        }
        is_open
    }

    fn excerpt(&self) -> &[u8] {
        &self.text[..self.evidence_length]
    }

    pub(crate) fn evidence(&self) -> String {
        String::from_utf8_lossy(self.excerpt()).replace(char::is_control, " ").trim().to_owned()
    }

    /// All its lines, the evidence first.
    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(&[&self.text[..], &self.displaced].join(&b'\n')).into_owned()
    }
}
