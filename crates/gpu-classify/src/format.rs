//! A rules file as it is written. `docs/classify.md` describes the format.

use std::collections::BTreeMap;

use gpu_core::classify::{Class, Diagnosis};
use serde::{Deserialize, Deserializer, de};

const VERSION: u32 = 1;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RulesFile {
    #[serde(default, rename = "version", deserialize_with = "version")]
    _version: (),
    /// The vendor of the rules that name none.
    pub(crate) vendor: Option<String>,
    /// Named lists of phrases. Lists of one name in several files are one list.
    #[serde(default)]
    pub(crate) words: BTreeMap<String, Vec<String>>,
    #[serde(default)]
    pub(crate) vendors: BTreeMap<String, VendorEntry>,
    #[serde(default)]
    pub(crate) sizes: BTreeMap<Figure, Vec<String>>,
    #[serde(default, rename = "rule")]
    pub(crate) rules: Vec<RuleEntry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct VendorEntry {
    pub(crate) words: Vec<String>,
    /// The vendor whose words this stack prints too.
    pub(crate) imitates: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RuleEntry {
    pub(crate) name: String,
    /// `None` is written `oom`: the words around the phrase tell whose memory it was.
    #[serde(deserialize_with = "class")]
    pub(crate) class: Option<Class>,
    #[serde(default, deserialize_with = "diagnosis")]
    pub(crate) diagnosis: Option<Diagnosis>,
    pub(crate) weight: Option<Weight>,
    pub(crate) vendor: Option<String>,
    #[serde(default)]
    pub(crate) in_names: bool,
    pub(crate) any: Vec<String>,
    #[serde(default)]
    pub(crate) with: Vec<String>,
    #[serde(default)]
    pub(crate) and: Vec<String>,
    #[serde(default)]
    pub(crate) near: Vec<String>,
    #[serde(default)]
    pub(crate) unless: Vec<String>,
    pub(crate) advice: Option<String>,
}

/// How much a line says about why the program failed. On one line, the later of these wins.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Weight {
    /// Some error, of no known kind.
    Error,
    /// That a process ended, with no word on why.
    Ending,
    /// What happens to the rest of a job once a part of it has failed.
    Aftermath,
    /// A report that hides its cause.
    Wrapper,
    /// A failure with several possible causes.
    Symptom,
    /// A cause, in words that anything might use.
    Vague,
    /// A cause.
    Cause,
    /// A cause that poisons the device, whatever came before it.
    Fault,
}

/// A size that a message can state.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Figure {
    Requested,
    Total,
    /// A cap on this process, below the total.
    Limit,
    Free,
    Allocated,
    Cached,
    /// Allocated and cached together.
    Reserved,
    /// All that this process holds, outside its allocator too.
    Process,
    /// None of these, so that it is not taken for the request.
    Other,
}

fn class<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Class>, D::Error> {
    let name = String::deserialize(deserializer)?;
    let named = !name.eq_ignore_ascii_case("oom");
    named.then(|| name.parse()).transpose().map_err(de::Error::custom)
}

fn diagnosis<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Diagnosis>, D::Error> {
    String::deserialize(deserializer)?.parse().map(Some).map_err(de::Error::custom)
}

fn version<'de, D: Deserializer<'de>>(deserializer: D) -> Result<(), D::Error> {
    match u32::deserialize(deserializer)? {
        VERSION => Ok(()),
        other => Err(de::Error::custom(format!("version {other} is not known; only {VERSION} is"))),
    }
}
