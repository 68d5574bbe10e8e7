//! The `HEADROOM_STAND_IN_*` variables.

use gpu_headroom_sim::Progress;

use crate::Vendor;

/// What the stand-in poses as. The crate's documentation describes each field.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each is named after its variable")]
pub struct Settings {
    pub devices: usize,
    pub capacity: u64,
    pub(crate) context: u64,
    pub(crate) unreported: u64,
    pub integrated: bool,
    pub name: String,
    /// `None` where the query should fail.
    pub architecture: Option<String>,
    pub version: i32,
    pub paging: bool,
    pub(crate) abort_on_capture: bool,
    pub(crate) progress: Progress,
    pub(crate) seed: u64,
    pub(crate) failing: Vec<(String, i32)>,
}

impl Settings {
    pub(crate) fn from_environment<V: Vendor>() -> Self {
        let architecture = read("ARCH", parse).unwrap_or_else(|| V::ARCHITECTURE.to_owned());
        Self {
            devices: read("DEVICES", parse).unwrap_or(2),
            capacity: read("CAPACITY", size).unwrap_or(4 << 30),
            context: read("CONTEXT", size).unwrap_or(0),
            unreported: read("UNREPORTED", size).unwrap_or(0),
            integrated: read("INTEGRATED", switch).unwrap_or(false),
            name: read("NAME", parse).unwrap_or_else(|| V::NAME.to_owned()),
            architecture: Some(architecture).filter(|name| name != "unknown"),
            version: read("VERSION", parse).unwrap_or(V::VERSION),
            paging: read("PAGING", switch).unwrap_or(true),
            abort_on_capture: read("ABORT_ON_CAPTURE", switch).unwrap_or(false),
            progress: read("PROGRESS", progress).unwrap_or_default(),
            seed: read("SEED", parse).unwrap_or(0),
            failing: read("FAIL", statuses).unwrap_or_default(),
        }
    }
}

/// A test that goes on with a setting that it did not ask for would prove the wrong thing.
fn read<T>(name: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
    let name = format!("HEADROOM_STAND_IN_{name}");
    let text = std::env::var(&name).ok()?;
    parse(text.trim()).or_else(|| {
        eprintln!("stand-in: {name} cannot be {text:?}");
        std::process::abort()
    })
}

fn parse<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.parse().ok()
}

fn size(text: &str) -> Option<u64> {
    gpu_core::parse_size(text).ok()
}

fn switch(text: &str) -> Option<bool> {
    parse::<u8>(text).map(|number| number != 0)
}

fn progress(text: &str) -> Option<Progress> {
    crate::control::by_name(&[Progress::Seeded, Progress::Eager, Progress::Manual], text).ok()
}

fn statuses(text: &str) -> Option<Vec<(String, i32)>> {
    let status = |entry: &str| {
        let (function, status) = entry.split_once('=')?;
        Some((function.trim().to_owned(), parse(status.trim())?))
    };
    text.split_terminator(',').map(status).collect()
}
