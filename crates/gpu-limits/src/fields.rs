//! The kernel's small text files.

use std::fs::File;
use std::io::Read;
use std::path::Path;

/// The text of such a file. One that cannot be read is empty, and so sets no limit.
pub(crate) struct Fields(String);

impl Fields {
    pub(crate) fn read(path: &Path) -> Self {
        // These files do not know their length, and `fs::read` would take them in many sips.
        let mut bytes = Vec::with_capacity(4096);
        let _ = File::open(path).and_then(|file| file.take(u64::MAX).read_to_end(&mut bytes));
        Self(String::from_utf8_lossy(&bytes).into_owned())
    }

    pub(crate) fn lines(&self) -> std::str::Lines<'_> {
        self.0.lines()
    }

    /// The number that is all of the file.
    pub(crate) fn number(&self) -> Option<u64> {
        self.0.trim().parse().ok()
    }

    /// The number on the line that starts with the word `key`.
    pub(crate) fn get(&self, key: &str) -> Option<u64> {
        self.lines().find_map(|line| {
            let rest = line.strip_prefix(key)?.strip_prefix([' ', '\t'])?;
            rest.split_whitespace().next()?.parse().ok()
        })
    }

    pub(crate) fn kibibytes(&self, key: &str) -> Option<u64> {
        self.get(key)?.checked_mul(1024)
    }
}
