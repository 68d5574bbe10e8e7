//! The cases. A module is a group, and a function's name says what must hold.

use std::fmt;

use crate::check::{Check, Stop};
use crate::rig::Rig;
use crate::{Outcome, Subject};

/// Lists the cases of the module that calls it. One that is left out shows up as dead code.
macro_rules! cases {
    ($($case:ident),+ $(,)?) => {
        pub(super) const CASES: &[super::Case] = &[$(super::Case {
            path: concat!(module_path!(), "::", stringify!($case)),
            body: $case,
        }),+];
    };
}

mod buffers;
mod capture;
mod classifier;
mod copies;
mod devices;
mod executors;
mod graphs;
mod loss;
mod memory;
mod ordering;
mod paging;
mod policy;
mod pool;
mod pressure;
mod reclaim;
mod registry;
mod reuse;
mod streams;
mod threads;
mod transfers;

// From the bottom layer up, so that the first failure is nearest to its cause. `loss` comes last,
// since its last case may leave the driver unusable.
const GROUPS: &[&[Case]] = &[
    registry::CASES,
    memory::CASES,
    copies::CASES,
    ordering::CASES,
    paging::CASES,
    capture::CASES,
    pool::CASES,
    reuse::CASES,
    reclaim::CASES,
    pressure::CASES,
    buffers::CASES,
    streams::CASES,
    transfers::CASES,
    executors::CASES,
    graphs::CASES,
    threads::CASES,
    devices::CASES,
    classifier::CASES,
    policy::CASES,
    loss::CASES,
];

/// Every case, in the order in which to run them.
pub fn cases() -> impl Iterator<Item = &'static Case> {
    GROUPS.iter().copied().flatten()
}

/// The case with exactly this name.
pub fn case(name: &str) -> Option<&'static Case> {
    cases().find(|case| case.name() == name)
}

/// One behaviour that every backend must have.
pub struct Case {
    path: &'static str,
    body: fn(&Rig<'_>) -> Check,
}

impl Case {
    /// The group and the behaviour, such as `ordering::a_stream_runs_in_order`.
    pub fn name(&self) -> &'static str {
        &self.path[concat!(module_path!(), "::").len()..]
    }

    /// Runs the case in this process. A panic is a failure; a crash or a hang is not caught.
    ///
    /// A case whose pool used paging runs again on plain segments.
    pub fn run(&self, subject: &Subject) -> Outcome {
        let rig = Rig::new(subject, false);
        let mut check = rig.run(self.body);
        if check.is_ok()
            && rig.made_paged_pool()
            // A skip here is a case about paging, which has nothing to add.
            && let Err(Stop::Fail(why)) = Rig::new(subject, true).run(self.body)
        {
            check = Err(Stop::Fail(format!("on plain segments: {why}")));
        }
        Outcome::of(check)
    }
}

impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
